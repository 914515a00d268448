"""The direct way from file to file. The tests in `fold` compare its results with `fold`'s."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

from arena._graph.io.message import walk
from arena.onnx import fold_file
from tests.onnx.builders import (
    X,
    dense,
    matrix,
    model_of,
    run,
    tensor,
    weights,
    weights_everywhere,
    write,
)


@pytest.mark.parametrize("external", [None, False, True])
@pytest.mark.parametrize("location", [None, "m.onnx.data"])
def test_a_file_is_folded_in_place_and_nothing_stays_in_the_context(
    ctx, tmp_path, location, external
):
    path, mine = write(weights_everywhere(), tmp_path / "m.onnx", location), ctx.put(weights(1))
    assert fold_file(ctx, path, path, external_data=external).folded == {"Constant": 1}
    assert_allclose(run(path), run(weights_everywhere()), atol=1e-5)
    stored = onnx.load(path, load_external_data=False).graph.initializer[0]
    assert bool(stored.external_data) == (bool(location) if external is None else external)
    assert (mine.alive, ctx.stats().live_blobs) == (True, 1)


def test_what_survives_is_copied_as_it_was(ctx, tmp_path):
    attributes = {"text": b"\xff\xfe", "table": tensor("t", weights(2)), "few": [tensor("f", 1)]}
    node = helper.make_node("Odd", ["x", "w"], ["y", ""], "n", "doc", "custom", **attributes)
    helper.set_metadata_props(node, {"key": "value"})
    typed = helper.make_tensor("w", onnx.TensorProto.FLOAT, [2], [1, 2])
    given = model_of([node], [typed], domains=["custom"])
    for message in walk(given):
        message.MergeFromString(b"\xf8\x7f\x01")  # A field of some later ONNX.
    fold_file(ctx, write(given, tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == given


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("dtype", ["FLOAT16", "BOOL", "INT4", "UINT2"])
def test_vectors_that_were_read_to_be_compared_keep_their_bytes(ctx, tmp_path, dtype, external):
    kind = getattr(onnx.TensorProto, dtype)
    size = 3000 if dtype == "FLOAT16" else 4096
    bits = np.random.default_rng(0).integers(0, 2, (2, size))
    arrays = bits.astype(helper.tensor_dtype_to_np_dtype(kind))
    node = helper.make_node("Odd", ["x", "a", "b"], ["y"], domain="custom")
    given = model_of([node], [*map(tensor, "ab", arrays)], domains=["custom"])
    fold_file(ctx, write(given, tmp_path / "m.onnx"), tmp_path / "o.onnx", external_data=external)
    written = onnx.load(tmp_path / "o.onnx").graph.initializer
    assert [t.raw_data for t in written] == [t.raw_data for t in given.graph.initializer]


def test_nodes_out_of_order_keep_their_own_weights(ctx, tmp_path):
    def constant(name, seed):
        return helper.make_node("Constant", [], [name], value=tensor("", weights(seed)))

    first = helper.make_node("MatMul", ["x", "a"], ["h"])
    second = helper.make_node("MatMul", ["h", "b"], ["y"])
    given = model_of([constant("a", 0), constant("b", 1), second, first])
    fold_file(ctx, write(given, tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert_allclose(run(tmp_path / "out.onnx"), X["x"] @ weights(0) @ weights(1), atol=1e-5)


def test_sparse_initializers_stay_initializers(ctx, tmp_path):
    given = model_of([helper.make_node("Add", ["x", "s"], ["y"])])
    sparse = helper.make_sparse_tensor(tensor("s", np.ones(1, "f4")), tensor("", [3]), [64])
    given.graph.sparse_initializer.append(sparse)
    fold_file(ctx, write(given, tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == given


def test_a_model_for_training_is_written_unchanged(ctx, tmp_path):
    given = dense()
    given.graph.initializer.append(tensor("rate", np.float32(0.1)))
    given.training_info.add().algorithm.CopyFrom(helper.make_graph([], "step", [], [matrix("y")]))
    report = fold_file(ctx, write(given, tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert [left.reason for left in report.left] == ["unsupported"]
    assert onnx.load(tmp_path / "out.onnx") == given


def test_progress_may_collect_and_ends_when_the_file_is_there(ctx, tmp_path):
    target, seen = tmp_path / "out.onnx", []

    def progress(done, total):
        ctx.gc([])
        seen.append((done, total, target.exists()))

    fold_file(ctx, write(dense(), tmp_path / "m.onnx"), target, progress=progress)
    assert seen == [(1, 4, False), (2, 4, False), (3, 4, False), (4, 4, True)]
    assert_array_equal(
        onnx.numpy_helper.to_array(onnx.load(target).graph.initializer[0]), weights(0).T
    )


def test_the_sources_data_file_is_no_target(ctx, tmp_path):
    path = write(dense(), tmp_path / "m.onnx", "out.onnx.data")
    with pytest.raises(ValueError, match=r"out\.onnx\.data"):
        fold_file(ctx, path, tmp_path / "out.onnx")
    assert_allclose(run(path), run(dense()))


def test_a_wrong_policy_is_refused(ctx, tmp_path):
    with pytest.raises(TypeError, match="FoldPolicy"):
        fold_file(ctx, write(dense(), tmp_path / "m.onnx"), tmp_path / "out.onnx", {"skip": "Add"})


def test_the_slow_libraries_are_not_imported(tmp_path):
    script = f"""
import sys, arena.onnx, arena.cli
assert "onnx" not in sys.modules
path = {str(write(dense(), tmp_path / "m.onnx"))!r}
arena.onnx.fold_file(arena.Context(), path, path + ".1")
assert not arena.cli.main(["fold", path, "-o", path + ".2"]) + arena.cli.main(["inspect", path])
print(*sys.modules)"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "arena.onnx._fold" in modules
    assert not {"onnx_ir", "sympy", "onnxruntime"} & {*modules}
