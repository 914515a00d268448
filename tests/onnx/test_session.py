import gc
import mmap
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

import arena
from arena._host import c_heap
from arena.onnx import BlobTensor, fold, load, session
from tests.jit.support import assert_runs_like, layers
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

NO_PACKING = "session.disable_prepacking"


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
        options.add_session_config_entry(NO_PACKING, "0")

    running = session(load(ctx, write(dense(), tmp_path / "m.onnx")), configure=configure)
    options = running.get_session_options()
    assert options.get_session_config_entry(NO_PACKING) == "0"
    assert_allclose(running.run(None, X)[0], run(dense()), atol=1e-5)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("given", ["model.onnx", onnx.ModelProto()], ids=["path", "message"])
def test_what_is_no_loaded_model_is_refused_with_the_way_to_get_one(given):
    with pytest.raises(TypeError, match=r"arena\.onnx\.load"):
        arena.onnx.session(given)
    with pytest.raises(TypeError, match=r"arena\.onnx\.load"):
        arena.onnx.verify(given, given)


def _branch(name, dtype):
    codes = np.random.default_rng(len(name)).integers(0, 7, (64, 64)).astype(dtype.numpy())
    nodes = [
        helper.make_node("DequantizeLinear", [f"{name}.q", f"{name}.s"], [f"{name}.w"]),
        helper.make_node("MatMul", ["x", f"{name}.w"], [name]),
    ]
    constants = [tensor(f"{name}.q", codes), tensor(f"{name}.s", np.float32(0.5))]
    return helper.make_graph(nodes, name, [], [matrix(name)], constants)


@pytest.mark.parametrize("dtype", [ir.DataType.INT8, ir.DataType.INT4], ids=str)
def test_quantised_weights_in_branches(ctx, tmp_path, dtype):
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["largest"], keepdims=0),
        helper.make_node("Cast", ["largest"], ["flag"], to=TensorProto.BOOL),
        helper.make_node(
            "If", ["flag"], ["y"], then_branch=_branch("a", dtype), else_branch=_branch("bb", dtype)
        ),
    ]
    path = write(model_of(nodes, []), tmp_path / "m.onnx")
    expected = onnxruntime.InferenceSession(path).run(None, X)[0]
    assert_array_equal(session(load(ctx, path)).run(None, X)[0], expected)


def _large_layers(ctx, tmp_path, rows="batch"):
    """Two folded weights of 4 MiB."""
    model = load(ctx, write(layers(1024, 2), tmp_path / "m.onnx"))
    arena.onnx.specialize(model, dims={} if rows == "batch" else {"batch": rows})
    return model


def _packs(running):
    return running.get_session_options().get_session_config_entry(NO_PACKING) == "0"


@pytest.mark.parametrize(
    ("rows", "bits", "packs"),
    [("batch", None, True), (8, None, True), (1, None, False), (1, 4, True)],
)
def test_weights_are_packed_where_that_is_faster(ctx, tmp_path, rows, bits, packs):
    model = _large_layers(ctx, tmp_path, rows)
    if bits:
        arena.onnx.quantize(model, bits)
    assert _packs(session(model)) == packs


def test_sessions_share_a_lazy_weight_also_between_clones(ctx, tmp_path):
    def unpacked(options):
        options.add_session_config_entry(NO_PACKING, "1")

    base = load(ctx, write(layers(1024, 2), tmp_path / "m.onnx"))
    sessions, pinned = [], []
    for batch in 1, 2, 3:
        model = base.clone()
        arena.onnx.specialize(model, dims={"batch": batch})
        sessions += (session(model, configure=unpacked) for _ in range(2))
        pinned.append(ctx.stats().pinned_bytes)
    assert pinned == [8 << 20] * 3
    assert_runs_like(sessions[-1], tmp_path / "m.onnx", atol=1e-4)


def test_originals_that_were_packed_do_not_stay_resident(ctx, tmp_path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    model = _large_layers(ctx, tmp_path)
    session(model).run(None, {"x": np.ones((2, 1024), "f4")})  # Brings the code into memory.
    c_heap.trim()
    before = resident()
    running = session(model)
    assert _packs(running) and resident() - before < 12 << 20
    assert_runs_like(running, tmp_path / "m.onnx", atol=1e-4)


@pytest.mark.parametrize("packs", ["0", "1"])
@pytest.mark.parametrize("size", [0, 1 << 20])
def test_a_source_that_is_overwritten_changes_no_answer(ctx, tmp_path, packs, size):
    table = weights(0, (2048, 64))
    node = helper.make_node("Gather", ["table", "rows"], ["y"])
    rows = helper.make_tensor_value_info("rows", TensorProto.INT64, ["batch"])
    path = write(model_of([node], [tensor("table", table)], [rows]), tmp_path / "m.onnx", "data")
    running = session(
        load(ctx, path),
        configure=lambda options: options.add_session_config_entry(NO_PACKING, packs),
    )
    (tmp_path / "data").write_bytes(bytes(size))
    assert_array_equal(running.run(None, {"rows": np.array([3, 2000])})[0], table[[3, 2000]])


def test_a_provider_that_configure_adds_is_kept(ctx):
    provider = onnxruntime.get_available_providers()[0]
    added = session(
        load(ctx, dense()), configure=lambda options: options.add_provider(provider, {})
    )
    assert added.get_providers()[0] == provider
    assert session(load(ctx, dense())).get_providers() == ["CPUExecutionProvider"]
