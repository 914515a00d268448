import gc

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

import arena
from arena.onnx import BlobTensor, fold, load, session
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


@pytest.mark.parametrize("location", [None, "weights.bin"])
def test_a_session_finds_weights_wherever_they_are(ctx, tmp_path, location):
    model = load(ctx, write(weights_everywhere(), tmp_path / "m.onnx", location))
    for file in tmp_path.iterdir():
        file.unlink()
    assert_allclose(session(model).run(None, X)[0], run(weights_everywhere()), atol=1e-5)


@pytest.mark.parametrize("name", ["w", "c", "inner"])
def test_a_session_reads_the_arenas_bytes_and_no_copy(ctx, tmp_path, name):
    model = load(ctx, write(weights_everywhere(), tmp_path / "m.onnx"))
    memory = weights(0)
    borrowed = BlobTensor(ctx.adopt(memory))
    if name == "c":
        model.graph[0].attributes["value"] = ir.AttrTensor("value", borrowed)
    for graph in model.graphs():
        if name in graph.initializers:
            graph.initializers[name].const_value = borrowed
    running = session(model)
    assert running.run(None, X)[0].any()
    memory[:] = 0  # Breaks the promise of `adopt`, to see whose memory is read.
    assert not running.run(None, X)[0].any()


def test_a_session_outlives_its_model_and_its_context(tmp_path):
    with arena.Context() as ctx:
        model = load(ctx, write(dense(), tmp_path / "m.onnx"))
        fold(model)
        running = session(model)
        ctx.gc([])
    del model
    gc.collect()
    assert_allclose(running.run(None, X)[0], run(dense()), atol=1e-5)


def test_the_bytes_go_when_the_session_does(ctx, tmp_path):
    model = load(ctx, write(dense(), tmp_path / "m.onnx"))
    fold(model)
    running = session(model)
    ctx.gc([])
    assert ctx.stats().pinned_bytes >= 2 * weights(0).nbytes
    del running
    assert ctx.stats().pinned_bytes == 0


def test_a_weight_that_is_an_output_outlives_the_session(ctx, tmp_path):
    proto = model_of([], [tensor("y", weights(0))])
    result = session(load(ctx, write(proto, tmp_path / "m.onnx"))).run(None, X)[0]
    ctx.gc([])
    assert_array_equal(result, weights(0))


@pytest.mark.parametrize("dtype", [ir.DataType.INT4, ir.DataType.FLOAT8E4M3FN], ids=str)
def test_types_that_numpy_lacks_are_borrowed_too(ctx, tmp_path, dtype):
    values = (np.arange(64 * 64).reshape(64, 64) % 7).astype(dtype.numpy())
    node = helper.make_node("DequantizeLinear", ["w", "scale"], ["y"])
    proto = model_of([node], [tensor("w", values), tensor("scale", np.float32(2))])
    result = session(load(ctx, write(proto, tmp_path / "m.onnx"))).run(None, X)[0]
    assert_array_equal(result, values.astype("f4") * 2)


def test_an_initializer_that_is_an_input_can_still_be_overridden(ctx, tmp_path):
    inputs = [matrix("x"), helper.make_tensor_value_info("w", TensorProto.FLOAT, [64, 64])]
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    path = write(model_of([node], [tensor("w", weights(0))], inputs), tmp_path / "m.onnx")
    running = session(load(ctx, path))
    assert_allclose(running.run(None, X)[0], X["x"] @ weights(0), atol=1e-5)
    assert_allclose(running.run(None, X | {"w": weights(1)})[0], X["x"] @ weights(1), atol=1e-5)


def test_configure_sets_any_option(ctx, tmp_path, capfd):
    def configure(options):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "0")

    running = session(load(ctx, write(dense(), tmp_path / "m.onnx")), configure=configure)
    options = running.get_session_options()
    assert options.get_session_config_entry("session.disable_prepacking") == "0"
    assert_allclose(running.run(None, X)[0], run(dense()), atol=1e-5)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("given", ["model.onnx", onnx.ModelProto()], ids=["path", "message"])
def test_what_is_no_loaded_model_is_refused_with_the_way_to_get_one(given):
    with pytest.raises(TypeError, match=r"arena\.onnx\.load"):
        arena.onnx.session(given)
    with pytest.raises(TypeError, match=r"arena\.onnx\.load"):
        arena.onnx.verify(given, given)
