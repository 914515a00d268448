"""Real ONNX models through load, fold, save and session, beside onnxruntime."""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import arena
from benchmarks import models, onnx_peers
from benchmarks.bench_fold import write_long_graph
from benchmarks.harness import Figure, MiB, benchmark, best_seconds, command, isolated, resident

PEER = "onnxruntime"
MANY_BYTES = "resnet50", "bert"
MANY_NODES = "minilm-quantized", "piper", "dinov2", "llm"
MOST_PEAK = {"bert": 0.085, "resnet50": 0.45}  # Of the peer's.


class Folded(NamedTuple):
    seconds: float
    peak: int
    nodes: int
    size: int


def _run(argv_for):
    """Run a folder's command into an empty folder, and look at what it wrote."""
    with tempfile.TemporaryDirectory() as folder, arena.Context() as ctx:
        target = Path(folder, "out.onnx")
        run = command(sys.executable, "-m", *argv_for(target))
        nodes = sum(1 for _ in arena.onnx.load(ctx, target).graph.all_nodes())
        return Folded(run.seconds, run.peak, nodes, _size(target.parent))


def _size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def fold_command(source, *options):
    return _run(lambda target: ("arena", "fold", source, "-o", target, *options))


def peer_command(peer, source):
    return _run(lambda target: ("benchmarks.onnx_peers", peer, source, target))


@benchmark
def whole_process():
    """`arena fold` against onnxruntime's basic level without prepacking, from file to file,
    imports included. The fastest of two runs each, or of five where a run takes under a second.
    Both BERTs are held against onnxruntime's figures on the inline file, and the external one is
    shown beside its own too."""
    inline = None
    for name in (*MANY_BYTES, "bert-external", "minilm", "distilgpt2", *MANY_NODES):
        source = models.path(name)
        runs = []
        while len(runs) < (5 if runs and runs[0][1].seconds < 1 else 2):
            runs.append((fold_command(source), peer_command(PEER, source)))
        ours, theirs = map(min, zip(*runs, strict=True))
        inline = theirs if name == "bert" else inline
        against = [(PEER, theirs, MOST_PEAK.get(name), name in ("bert", *MANY_NODES))]
        if name == "bert-external":
            against.append((f"{PEER}, inline", inline, MOST_PEAK["bert"], True))
        for peer, run, ratio, timed in against:
            seconds = ours.seconds, "s", peer, run.seconds
            yield Figure(f"{name}: time", *seconds, max_ratio=1 if timed else None)
            peak = ours.peak / MiB, "MiB", peer, run.peak / MiB
            yield Figure(f"{name}: peak", *peak, max_ratio=ratio, at_most=160)
        yield Figure(f"{name}: nodes left", ours.nodes, "nodes", PEER, theirs.nodes, max_ratio=1.02)
        size = ours.size / MiB, "MiB", "the input", _size(source.parent) / MiB
        yield Figure(f"{name}: output", *size, max_ratio=1.01)


def _compile(ctx, source, target):
    model = arena.onnx.load(ctx, source)
    arena.onnx.fold(model)
    arena.onnx.save(model, target)
    return model


def _in_three_calls(source, target, budget=None):
    with arena.Context(budget=budget, spill_dir=target.parent if budget else None) as ctx:
        _compile(ctx, source, target)


def _in_one_call(source, target):
    with arena.Context() as ctx:
        arena.onnx.fold_file(ctx, source, target)


def _best_in_process(source, *folders, repeat=3):
    """The best time of each folder. They take turns, and each writes a new file."""

    def seconds(folder):
        with tempfile.TemporaryDirectory() as empty:
            start = time.perf_counter()
            folder(source, Path(empty, "out.onnx"))
            return time.perf_counter() - start

    rounds = [[seconds(folder) for folder in folders] for _ in range(repeat)]
    return map(min, zip(*rounds, strict=True))


@benchmark
def running_process():
    """From file to file in a process that has done so before: with `fold_file`, and with `load`,
    `fold` and `save`, which build an `onnx_ir.Model` on the way. The best of three, in turns."""
    folders = _in_one_call, _in_three_calls, onnx_peers.onnxruntime
    for name in (*MANY_BYTES, *MANY_NODES):
        direct, stepwise, theirs = _best_in_process(models.path(name), *folders)
        yield Figure(f"{name}: `fold_file`", direct, "s", PEER, theirs, max_ratio=1)
        ratio = 0.4 if name in MANY_BYTES else None
        yield Figure(f"{name}: three calls", stepwise, "s", PEER, theirs, max_ratio=ratio)


def _growth(folder, warm_up, source):
    """The seconds and the resident bytes that one model costs, once all is imported."""
    folder(warm_up, source.with_suffix(".out"))
    before = resident()
    [seconds] = _best_in_process(source, folder, repeat=1)
    return seconds, resident("VmHWM") - before


@benchmark
def scaling():
    """From file to file on a generated graph of 50,000 nodes, against one of 10,000. Five times
    the cost is linear. Memory is the growth of the peak. The faster of two runs each."""
    with tempfile.TemporaryDirectory() as folder:
        warm_up, *sources = (Path(folder, f"{name}.onnx") for name in "abc")
        for path, nodes in zip((warm_up, *sources), (10, 50_000, 10_000), strict=True):
            write_long_graph(path, nodes)
        for what, way in ("`fold_file`", _in_one_call), ("three calls", _in_three_calls):
            turns = [[isolated(_growth, way, warm_up, p).result for p in sources] for _ in range(2)]
            large, small = map(min, zip(*turns, strict=True))
            yield Figure(f"{what}: time", large[0], "s", "10,000 nodes", small[0], max_ratio=6.5)
            memory = large[1] / MiB, "MiB", "10,000 nodes", small[1] / MiB
            yield Figure(f"{what}: memory", *memory, max_ratio=6)


@benchmark
def collection():
    """`ctx.gc([bert])` after a fold, against the compilation itself."""
    with arena.Context() as ctx, tempfile.TemporaryDirectory() as folder:
        bert = _compile(ctx, models.path("bert"), Path(folder, "out.onnx"))
        [first] = best_seconds(lambda: ctx.gc([bert]), repeat=1)
    [whole] = _best_in_process(models.path("bert"), _in_three_calls)
    yield Figure("gc", first * 1000, "ms", "load, fold and save", whole * 1000, max_ratio=0.05)


def _infer(session):
    return session.run(None, {value.name: np.ones((1, 16), "i8") for value in session.get_inputs()})


def _borrowing_session(source, prepack):
    def configure(options):
        options.add_session_config_entry("session.disable_prepacking", str(int(not prepack)))

    model = arena.onnx.load(arena.Context(), source)
    arena.onnx.fold(model)
    return _infer(arena.onnx.session(model, configure=configure))


def _plain_session(source, prepack):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", str(int(not prepack)))
    return _infer(onnxruntime.InferenceSession(source, options))


@benchmark
def session():
    """The peak of load, fold, `session` and one inference on BERT, against a plain
    `InferenceSession` with the same options. Both pack BERT's matrices by default."""
    for what, prepack, ratio in ("without packing", False, 0.65), ("with packing", True, None):
        ours, theirs = (
            isolated(function, models.path("bert"), prepack)
            for function in (_borrowing_session, _plain_session)
        )
        np.testing.assert_allclose(ours.result, theirs.result, atol=1e-4)
        yield Figure(what, ours.peak / MiB, "MiB", PEER, theirs.peak / MiB, max_ratio=ratio)


@benchmark
def many_compilations():
    """ResNet-50 is loaded, folded, read in full and collected 200 times in one context. What
    grows is dropped graphs, until Python's next full collection: `load` starts none."""
    with arena.Context() as ctx:
        after = []
        for _ in range(200):
            model = arena.onnx.load(ctx, models.path("resnet50"))
            arena.onnx.fold(model)
            for blob in arena.onnx.constants(model).values():
                blob.materialize()
            ctx.gc([])
            after.append(resident())
    yield Figure("most growth after the tenth", (max(after[9:]) - after[9]) / MiB, "MiB", at_most=2)


def _write_4_gib(path):
    """Writes a model that gathers rows of each folded weight. Gives what row 5 of each must be."""
    import onnx_ir as ir

    rng = np.random.default_rng(0)
    rows = ir.val("rows", ir.DataType.INT64, [1])
    graph = ir.Graph([rows], [], nodes=[], opset_imports={"": 18}, name="large")
    expected = []
    shapes = [("Transpose", 16384, 16384)] + [("Neg", 4096, 4096)] * 32
    shapes += [("Softmax", 2048, 1024)] * 128
    with arena.Context() as ctx:
        for index, (op, height, width) in enumerate(shapes):
            column, row = rng.random((height, 1), "f4"), rng.random(width, "f4")
            tensor = arena.onnx.BlobTensor(ctx.put(column) * ctx.put(row))
            graph.register_initializer(weight := ir.Value(name=f"w{index}", const_value=tensor))
            [folded] = ir.node(op, [weight], graph=graph).outputs
            [output] = ir.node("Gather", [folded, rows], graph=graph).outputs
            output.dtype = ir.DataType.FLOAT
            graph.outputs.append(output)
            powers = np.exp(column[5] * row)
            results = {"Transpose": column[:, 0] * row[5], "Neg": -column[5] * row}
            expected.append(results.get(op, powers / powers.sum()))
        arena.onnx.save(ir.Model(graph, ir_version=10), path)
    return expected


@benchmark
def budget():
    """`arena fold --budget 64MiB` on a generated model of 4 GiB: a transposed tensor of 1 GiB,
    2 GiB of lazy folds, and 1 GiB of Softmax results, which have to be stored. Its outputs are
    checked in onnxruntime. Then BERT, which stays under that budget, with it and without."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder, arena.Context() as ctx:
        source, target = Path(folder, "in.onnx"), Path(folder, "out.onnx")
        expected = _write_4_gib(source)
        run = command(sys.executable, "-m", "arena", "fold", source, "-o", target, "--budget=64MiB")
        left = sum(node.op_type != "Gather" for node in arena.onnx.load(ctx, target).graph)
        outputs = onnxruntime.InferenceSession(target).run(None, {"rows": np.array([5])})
    for output, row in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(output[0], row, rtol=1e-4)
    yield Figure("4 GiB: peak", run.peak / MiB, "MiB", at_most=200)
    yield Figure("4 GiB: time", run.seconds, "s")
    yield Figure("4 GiB: folds left", left, "nodes", at_most=0)
    folders = partial(_in_three_calls, budget="64MiB"), _in_three_calls
    bounded, free = _best_in_process(models.path("bert"), *folders, repeat=7)
    yield Figure("BERT under the budget", bounded, "s", "no budget", free, max_ratio=1.05)
