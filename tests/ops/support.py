import os

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose

import arena
from arena._graph.io.message import embed
from arena._targets.onnxruntime.ops import DOMAIN, library_path
from arena._targets.onnxruntime.ops.lowering import lower
from arena.onnx.options import Options
from arena.onnx.pipeline import transform_file

LIBRARY = os.environ.get("ARENA_TEST_OPS_LIBRARY", str(library_path()))
BFLOAT16 = ml_dtypes.bfloat16
UNOPTIMISED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
OPTIMISED = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL


def normal(*shape, seed=0, fits="f4", dtype="f4"):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape) / 4
    return values.astype(fits).astype(dtype)


def build(text, opset=18, ir_version=10, **weights):
    opsets = f'"": {opset}, "com.microsoft": 1, "local": 1, "{DOMAIN}": 1'
    model = onnx.parser.parse_model(
        f"<ir_version: {ir_version}, opset_import: [{opsets}]> g {text}"
    )
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def lowered(model, folder, **options):
    onnx.save(model, folder / "source.onnx")
    with arena.Context() as ctx:
        options = Options.of(**options)
        proto, weights, _ = transform_file(ctx, folder / "source.onnx", options, last_pass=lower)
        embed(weights)
    return proto


def session(model, *, library=True, level=OPTIMISED, threads=1, save_to=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = level, threads
    options.log_severity_level, options.optimized_model_filepath = 4, str(save_to)
    options.enable_cpu_mem_arena = False  # So that a sanitizer sees where each tensor ends.
    if library:
        options.register_custom_ops_library(LIBRARY)
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def assert_runs_like(source, model, feeds, tolerance=1e-5):
    """With the library, and without it both optimised and not."""
    expected = session(source, library=False, level=UNOPTIMISED).run(None, feeds)
    for library, level in (True, OPTIMISED), (False, OPTIMISED), (False, UNOPTIMISED):
        results = session(model, library=library, level=level).run(None, feeds)
        for result, right in zip(results, expected, strict=True):
            assert (result.dtype, result.shape) == (right.dtype, right.shape)
            largest = np.abs(right[np.isfinite(right)]).max(initial=0)
            assert_allclose(result, right, rtol=0, atol=tolerance * largest, err_msg=f"{library=}")


def operators(graph):
    """The types of a graph's or a model's nodes, with those of its subgraphs."""
    nodes = getattr(graph, "graph", graph).node
    inner = [a.g for node in nodes for a in node.attribute if a.HasField("g")]
    return [node.op_type for node in nodes] + [kind for g in inner for kind in operators(g)]


def large_tensors(model):
    arrays = map(onnx.numpy_helper.to_array, model.graph.initializer)
    return [array for array in arrays if array.size > 2048]
