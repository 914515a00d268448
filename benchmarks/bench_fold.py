"""The ONNX folder: how much it folds, how it scales, and what it holds in memory."""

import collections
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import arena
from benchmarks.harness import Figure, MiB, benchmark, command, isolated


def through_arena(proto, folder):
    import onnx

    path = Path(folder, "model.onnx")
    onnx.save(proto, path)
    with arena.Context() as ctx:
        model = arena.onnx.load(ctx, path)
        arena.onnx.fold(model)
        arena.onnx.save(model, path)
    return onnx.load(path)


def through_onnxscript(proto, folder):
    import onnxscript.optimizer

    return onnxscript.optimizer.optimize(proto, input_size_limit=2**62, output_size_limit=2**62)


def verdicts(fold):
    import logging
    import warnings

    from benchmarks import node_cases

    logging.disable()
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for case, proto in node_cases.cases():
            try:
                counts[node_cases.verdict(case, fold(proto, folder))] += 1
            except Exception:
                counts["wrong"] += 1
    return counts


@benchmark
def node_tests():
    """ONNX's own node tests with their inputs made constant, through load, fold and save. The
    expanded float16 LogSoftmax cases are left out, and no absolute tolerance is below 1e-7.
    """
    ours, theirs = (isolated(verdicts, fold).result for fold in (through_arena, through_onnxscript))
    share, peer_share = (100 * counts["right"] / counts.total() for counts in (ours, theirs))
    yield Figure("Node tests folded right", share, "%", "onnxscript", peer_share, at_least=95.3)
    wrong = ours["wrong"], "cases", "onnxscript", theirs["wrong"]
    yield Figure("Node tests wrong or crashing", *wrong, at_most=0)


def write_long_graph(path, nodes):
    """Layers of ten nodes: constant arithmetic, shape arithmetic, a repeat, and nodes that stay."""
    import onnx

    layer = """
        c{i} = Constant<value = float[1] {{{i}}}>()
        k{i} = Add(c{i}, w)
        n{i} = Neg(k{i})
        a{i} = Mul(x{i}, n{i})
        b{i} = Mul(x{i}, n{i})
        s{i} = Shape(a{i})
        r{i} = Reshape(b{i}, s{i})
        d{i} = Add(r{i}, a{i})
        e{i} = Identity(d{i})
        x{j} = Tanh(e{i})"""
    layers = nodes // 10
    body = "".join(layer.format(i=i, j=i + 1) for i in range(layers))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        long (float[N,64] x0) => (float[N,64] x{layers}) {{ {body} }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(64, dtype="f"), "w"))
    onnx.save(model, path)


def seconds_to_fold(path):
    with arena.Context() as ctx:
        model = arena.onnx.load(ctx, path)
        start = time.perf_counter()
        arena.onnx.fold(model)
        return time.perf_counter() - start


@benchmark
def graph_scaling():
    """The time of `fold` on a generated graph, against one of a tenth the size."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for nodes in 100_000, 10_000:
            path = Path(folder, f"{nodes}.onnx")
            write_long_graph(path, nodes)
            runs = range(1 if nodes > 10_000 else 3)  # Only a short run is at the mercy of noise.
            seconds.append(min(isolated(seconds_to_fold, path).result for _ in runs))
    yield Figure("Fold of 100,000 nodes", seconds[0], "s", "10,000 nodes", seconds[1], max_ratio=12)


STREAMED = {
    "a Concat": "f = Concat<axis=1>(w, a)",
    "a Pad": "f = Pad(w, pads)",
    "`W + A @ B`": "p = MatMul(a, b)  f = Add(w, p)",
}


def write_model_of_one_matrix(path, nodes):
    """A fold of a matrix of 256 MiB, whose output is one row of the result."""
    import onnx

    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        matrix (int64 row) => (float[N] y) <int64[4] pads = {{1, 2, 3, 4}}> {{
            {nodes}  y = Gather(f, row) }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"w": (8192, 8192), "a": (8192, 16), "b": (16, 8192)}.items():
        array = rng.random(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def fold_in_arena(source, target):
    with arena.Context(budget="16MiB") as ctx:
        return len(arena.onnx.fold_file(ctx, source, target).left)


def fold_in_onnxruntime(source, target):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3  # It would name each initializer that a model leaves unused.
    options.optimized_model_filepath = str(target)
    data = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(data, f"{target.name}.data")
    onnxruntime.InferenceSession(source, options)


@benchmark
def streamed_folds():
    """`fold_file` on a mapped matrix of 256 MiB, under a budget of 16 MiB with no spill folder.
    The product has rank 16. onnxruntime folds and saves the same model, and checks the result.
    """
    for what, nodes in STREAMED.items():
        with tempfile.TemporaryDirectory() as folder:
            source, target, peer = (Path(folder, f"{name}.onnx") for name in "abc")
            isolated(write_model_of_one_matrix, source, nodes)
            ours = isolated(fold_in_arena, source, target)
            theirs = isolated(fold_in_onnxruntime, source, peer)
            expected, actual = (isolated(sample_outputs, path).result for path in (source, target))
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
        assert not ours.result, f"{what} was not folded"
        peaks = ours.peak / MiB, "MiB", "onnxruntime", theirs.peak / MiB
        yield Figure(f"Peak of the process that folds {what}", *peaks, max_ratio=0.2)
        yield Figure(f"Time to fold {what}", ours.seconds, "s", "onnxruntime", theirs.seconds)


def write_huge_model(path):
    """4 GiB of weights: one of 1 GiB, and 192 of 16 MiB. Each output is a sample of one fold."""
    import onnx

    stored = ["Erf({})", "Softmax<axis=0>({})", "Softmax({})", "CumSum({}, one)"]
    shapes = [(16384, 16384)] + [(2048, 2048)] * 192
    folds = ["Erf({})", *stored * 4, *["Mul({}, factor)"] * 8, *["Transpose({})"] * 168]
    body = "".join(
        f"f{i} = {call.format(f'w{i}')}  y{i} = Gather(f{i}, row) " for i, call in enumerate(folds)
    )
    outputs = ", ".join(f"float[N] y{i}" for i in range(len(folds)))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        huge (int64 row) => ({outputs}) <float half = {{0.5}}, int64 one = {{1}}> {{
            factor = Erf(half) {body} }}""")
    block = np.random.default_rng(0).standard_normal(MiB, np.float32)
    with open(f"{path}.data", "wb") as data:
        for i, shape in enumerate(shapes):
            start = data.tell()
            for part in range(shape[0] * shape[1] // block.size):
                data.write(block + np.float32(i / 8 + part / 512))
            tensor = model.graph.initializer.add(name=f"w{i}", data_type=1, dims=shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {
                "location": f"{path.name}.data",
                "offset": start,
                "length": data.tell() - start,
            }
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def sample_outputs(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    return np.concatenate(
        onnxruntime.InferenceSession(path, options).run(None, {"row": np.array(-7)})
    )


@benchmark
def fold_under_a_budget():
    """`arena fold --budget 64MiB` with a spill folder, on 4 GiB of weights. The largest has 1 GiB.
    It and 16 others go through operators that onnxruntime computes. onnxruntime checks the outputs.
    """
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "huge.onnx"), Path(folder, "folded.onnx")
        write_huge_model(source)
        options = "--budget", "64MiB", "--spill-dir", folder, "--json"
        run = command(sys.executable, "-m", "arena", "fold", source, "-o", target, *options)
        expected, actual = (isolated(sample_outputs, path).result for path in (source, target))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    yield Figure("Peak of `arena fold` on 4 GiB, budget 64 MiB", run.peak / MiB, "MiB", at_most=200)
    yield Figure("Folds left for lack of memory, of 193", len(json.loads(run.result)["left"]), "")
