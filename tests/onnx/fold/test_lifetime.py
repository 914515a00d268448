"""What a fold does to the context, and what a failure does to the model."""

import contextlib
import itertools
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arena
from tests.onnx.fold.support import CheckedFold, assert_same_outputs, feeds_for, model, normal

MiB = 1 << 20


def network():
    text = """(float[1,80,2,2] x) => (float[1,80,2,2] y) {
        k = Constant<value = float[1] {3}>()
        t = Transpose<perm=[1,0,2,3]>(w)
        i = Identity(x)
        a = Conv(i, t)
        m = Mul(a, k)
        y = If(yes) <then_branch = t () => (float[1,80,2,2] p) { p = Relu(m) },
                     else_branch = e () => (float[1,80,2,2] q) { q = Neg(x) }> }"""
    return model(text, w=normal(80, 80, 1, 1), yes=True)


def chain(op, length, w):
    nodes = "".join(f"v{i + 1} = {op.format(f'v{i}')} " for i in range(length))
    return model(f"() => (float[A,B] v{length}) {{ {nodes} }}", v0=w, half=np.float32(0.5))


def test_a_lazy_chain_stores_nothing(fold, ctx):
    assert fold(chain("Add({}, half)", 32, normal(512, 512))).ops == []
    loaded = fold.load(chain("Add({}, half)", 32, normal(512, 512)))
    arena.onnx.fold(loaded)
    assert ctx.stats().live_bytes < 1024


def test_intermediates_are_collected_and_the_callers_blobs_are_not(fold, ctx):
    mine = ctx.put(normal(100))
    loaded = fold.load(chain("Erf({})", 12, normal(1024, 1024)))
    assert arena.onnx.fold(loaded).nodes_after == 0
    assert ctx.stats().peak_resident_bytes < 16 * MiB
    assert ctx.stats().live_bytes < 5 * MiB
    assert_array_equal(mine.numpy(), normal(100))


@pytest.mark.parametrize("op", ["Softmax<axis=0>({})", "Hardmax<axis=0>({})"])
def test_a_fold_that_does_not_fit_the_budget_is_left(tmp_path, op):
    with arena.Context(budget="4MiB") as ctx:
        folded = CheckedFold(ctx, tmp_path)(chain(op, 1, normal(1200, 1024)))
        assert [reason for _, reason in folded.left] == ["memory"]
        assert ctx.stats().peak_resident_bytes <= 4 * MiB


def test_results_spill_to_make_room_for_the_next_fold(tmp_path):
    text = "".join(f"y{i} = Softmax<axis=0>(w{i}) " for i in range(8))
    outputs = ", ".join(f"float[A,B] y{i}" for i in range(8))
    weights = {f"w{i}": normal(512, 1024, seed=i) for i in range(8)}
    with arena.Context(budget="12MiB", spill_dir=tmp_path) as ctx:
        proto = model(f"() => ({outputs}) {{ {text} }}", **weights)
        assert CheckedFold(ctx, tmp_path)(proto).ops == []
        assert ctx.stats().peak_resident_bytes <= 12 * MiB


def test_an_eager_context_frees_what_was_folded_away(tmp_path):
    with arena.Context(eager=True) as ctx:
        fold = CheckedFold(ctx, tmp_path)
        loaded = fold.load(chain("Erf({})", 3, normal(100, 100)))
        operand = loaded.graph.initializers["v0"].const_value.blob.id
        arena.onnx.fold(loaded)
        with pytest.raises(arena.StaleBlobError):
            ctx.get(operand)
        assert ctx.stats().live_blobs == 1
        assert fold(network()).ops == ["Conv", "Relu"]


def test_folding_a_clone_leaves_the_original_alone(fold, ctx):
    loaded = fold.load(network())
    before, blobs = fold.proto(loaded), ctx.stats().live_blobs
    names = {name: value.const_value.name for name, value in loaded.graph.initializers.items()}
    with ctx.speculate():
        assert arena.onnx.fold(loaded.clone()).nodes_after == 2
    assert names == {name: v.const_value.name for name, v in loaded.graph.initializers.items()}
    assert (fold.proto(loaded), ctx.stats().live_blobs) == (before, blobs)


def test_a_second_fold_finds_nothing(fold):
    loaded = fold.load(network())
    arena.onnx.fold(loaded)
    once = fold.proto(loaded)
    assert not arena.onnx.fold(loaded).folded
    assert fold.proto(loaded) == once


@contextlib.contextmanager
def interrupt_at(call):
    """Raise KeyboardInterrupt as the fold enters its so-manyth function."""
    calls = itertools.count()

    def trace(frame, event, argument):
        source = frame.f_code.co_filename
        if ("arena/onnx/" in source or "onnx_ir" in source) and next(calls) == call:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield calls
    finally:
        sys.settrace(previous)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_leaves_an_equivalent_model(fold, ctx):
    outcomes = set()
    loaded = fold.load(network())
    arena.onnx.fold(loaded.clone())  # The first fold fills caches, and so makes more calls.
    with interrupt_at(None) as calls:
        arena.onnx.fold(loaded)
    for call in range(next(calls) + 100, 0, -37):
        loaded = fold.load(network())
        blobs = ctx.stats().live_blobs
        with contextlib.suppress(KeyboardInterrupt), interrupt_at(call):
            arena.onnx.fold(loaded)
        outcomes.add(len(loaded.graph))
        assert len(loaded.graph) == 2 or ctx.stats().live_blobs == blobs
        assert_same_outputs(network(), fold.proto(loaded), feeds_for(network()))
    assert outcomes == {6, 2}


def test_progress_rises_to_its_total(fold):
    seen = []
    arena.onnx.fold(fold.load(network()), progress=lambda *pair: seen.append(pair))
    assert seen == sorted(set(seen))
    assert (seen[0], seen[-1]) == ((1, 8), (8, 8))


def test_a_long_graph_needs_no_recursion(fold):
    assert fold(chain("Neg({})", 3000, normal(8, 8)), runs=False).ops == []


def test_common_operators_need_no_library(fold):
    fold.load(network())
    script = f"""
import sys, arena
arena.onnx.fold(arena.onnx.load(arena.Context(), {str(fold.path)!r}))
print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "arena.onnx._fold" in modules
    assert not {"onnxruntime", "onnx.reference"} & {*modules}


def test_the_example_keeps_one_rewrite_and_rolls_back_another(capsys):
    example = Path(__file__).parents[3] / "examples" / "onnxscript_rewrite.py"
    runpy.run_path(str(example), run_name="__main__")
    verdicts = [line.split(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["kept", "rolled back", "outputs agree"]
