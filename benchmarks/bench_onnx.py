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
from benchmarks.harness import Figure, MiB, benchmark, best_seconds, command, isolated, resident

PEER = "onnxruntime"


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
    imports included. The faster of two runs each. Both BERTs are held against onnxruntime's
    figures on the inline file, and the external one is shown beside its own too."""
    inline = None
    for name in models.NAMES:
        source = models.path(name)
        runs = [(fold_command(source), peer_command(PEER, source)) for _ in range(2)]
        ours, theirs = map(min, zip(*runs, strict=True))
        inline = theirs if name == "bert" else inline
        against = [(PEER, theirs, {"bert": 0.15, "resnet50": 0.45}.get(name), name == "bert")]
        if name == "bert-external":
            against.append((f"{PEER}, inline", inline, 0.15, True))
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


def _best_in_process(source, *budgets, peer=False, repeat=3):
    """The best time of arena under each budget, then onnxruntime's. Each writes a new file."""

    def ours(budget, source, target):
        with arena.Context(budget=budget, spill_dir=target.parent if budget else None) as ctx:
            _compile(ctx, source, target)

    def seconds(folder):
        with tempfile.TemporaryDirectory() as empty:
            start = time.perf_counter()
            folder(source, Path(empty, "out.onnx"))
            return time.perf_counter() - start

    folders = [partial(ours, budget) for budget in budgets] + [onnx_peers.onnxruntime] * peer
    rounds = [[seconds(folder) for folder in folders] for _ in range(repeat)]
    return map(min, zip(*rounds, strict=True))


@benchmark
def running_process():
    """Load, fold and save in a process that has done so before. The best of three, in turns."""
    for name in models.NAMES:
        ours, theirs = _best_in_process(models.path(name), None, peer=True)
        yield Figure(name, ours, "s", PEER, theirs, max_ratio=0.4)


@benchmark
def collection():
    """`ctx.gc([bert])` after a fold, against the compilation itself."""
    with arena.Context() as ctx, tempfile.TemporaryDirectory() as folder:
        bert = _compile(ctx, models.path("bert"), Path(folder, "out.onnx"))
        [first] = best_seconds(lambda: ctx.gc([bert]), repeat=1)
    [whole] = _best_in_process(models.path("bert"), None)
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
    `InferenceSession` with the same options. `session` turns prepacking off by default."""
    for what, prepack, ratio in ("peak", False, 0.65), ("peak with prepacking", True, None):
        ours, theirs = (
            isolated(function, models.path("bert"), prepack)
            for function in (_borrowing_session, _plain_session)
        )
        np.testing.assert_allclose(ours.result, theirs.result, atol=1e-4)
        yield Figure(what, ours.peak / MiB, "MiB", PEER, theirs.peak / MiB, max_ratio=ratio)


@benchmark
def many_compilations():
    """ResNet-50 is loaded, folded, read in full and collected 200 times in one context."""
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
    bounded, free = _best_in_process(models.path("bert"), "64MiB", None, repeat=7)
    yield Figure("BERT under the budget", bounded, "s", "no budget", free, max_ratio=1.05)
