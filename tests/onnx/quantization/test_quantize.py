"""A quantised model computes what the float one would with onnxruntime's rounded weights."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

import arena
from arena._graph.editing import editing
from arena.onnx import QuantizeReport, constants, quantize
from arena.onnx.quantization import Settings
from arena.onnx.quantization.rounding import quantize_program
from tests.onnx.builders import (
    FLOAT,
    X,
    dense,
    model_of,
    tensor,
    weights,
    weights_everywhere,
    write,
)
from tests.onnx.transforms.support import onnxruntime_quantized, op_types, outputs, refused, rounded

node, info = helper.make_node, helper.make_tensor_value_info
IDS = {"ids": np.array([[0, 7, -1], [3, 3, 2]])}
PRODUCT = [node("MatMul", ["x", "w"], ["y"], name="layer")]


def graph(nodes, *, dtype=FLOAT, opset=21, **arrays):
    ids = any("ids" in each.input for each in nodes)
    inputs = [info("ids", TensorProto.INT64, ["b", "n"]) if ids else info("x", dtype, [None] * 2)]
    tensors = [tensor(name, array) for name, array in arrays.items()]
    proto = model_of(nodes, tensors, inputs, [info("y", dtype, None)])
    proto.opset_import[0].version = opset
    return proto


def assert_near(found, expected, share=0.002):
    assert_allclose(found, expected, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "k, block, dtype",
    [
        *((k, 32, "f4") for k in (7, 33, 64, 65, 97, 384)),
        (101, 16, "f4"),
        (512, 256, "f4"),
        (96, 32, "f2"),
        (150, 32, "f2"),
    ],
)
def test_codes_and_scales_are_onnxruntimes(load, bits, k, block, dtype):
    w, x = weights(0, (k, 24)).astype(dtype), weights(1, (3, k)).astype(dtype)
    model = load(graph(PRODUCT, dtype=helper.np_dtype_to_tensor_dtype(w.dtype), w=w))
    (weight,) = quantize(model, bits, block=block).weights

    (product,) = model.graph
    assert (product.op_type, product.name) == ("MatMulNBits", "layer")
    found = (value.const_value.numpy() for value in product.inputs[1:])
    for ours, theirs in zip(found, onnxruntime_quantized(w.T, bits, block), strict=True):
        assert_array_equal(ours, theirs, strict=True)
    exact, near = w.astype("f8"), rounded(w.T, bits, block).T
    error = np.linalg.norm(near - exact) / np.linalg.norm(exact)
    assert weight[:3] == ("w", bits, pytest.approx(error, rel=1e-4))
    assert_near(outputs(model, {"x": x})[0], x @ near)


@pytest.mark.parametrize("bias", [None, (), (24,), (5, 1)])
@pytest.mark.parametrize(
    "attrs", [{}, {"transB": 1, "beta": 0.0}, {"transA": 1, "alpha": 0.5, "beta": -2.0}]
)
def test_gemm_keeps_its_options(load, attrs, bias):
    rows, x = weights(0, (24, 40)), weights(1, (40, 5) if "transA" in attrs else (5, 40))
    arrays = {} if bias is None else {"c": np.float32(weights(2, bias))}

    def gemm(rows):
        nodes = [node("Gemm", ["x", "w", *arrays], ["y"], **attrs)]
        return graph(nodes, w=rows if "transB" in attrs else rows.T, **arrays)

    model = load(gemm(rows))
    quantize(model, 4)
    assert "Gemm" not in op_types(model)
    assert_near(outputs(model, {"x": x})[0], outputs(gemm(rounded(rows, 4)), {"x": x})[0])


@pytest.mark.parametrize(
    "step, dims",
    [
        (node("Gemm", ["x", "w", "c"], ["y"], alpha=2.0), ["b", 40]),
        (node("Gather", ["w", "ids"], ["y"]), ["b", "n", 40]),
    ],
)
def test_a_node_that_becomes_several_keeps_its_notes_and_its_results(load, step, dims):
    proto = graph([step], w=weights(0, (24, 40)), c=weights(1, (40,)))
    proto.graph.output[0].CopyFrom(info("y", FLOAT, dims, doc_string="scores"))
    proto.graph.node[0].name = "layer"
    proto.graph.node[0].metadata_props.add(key="device", value="npu")
    model = load(proto)
    quantize(model, 8)
    found = ir.to_proto(model)
    onnx.checker.check_model(found, full_check=True)
    assert found.graph.output == proto.graph.output
    first = found.graph.node[0]
    assert (first.name, first.metadata_props) == ("layer", proto.graph.node[0].metadata_props)


@pytest.mark.parametrize("bits, width, opset", [(4, 64, 21), (8, 50, 21), (4, 33, 9)])
def test_a_table_of_any_width(load, bits, width, opset):
    table = weights(0, (20, width))
    model = load(graph([node("Gather", ["w", "ids"], ["y"])], opset=opset, w=table))
    quantize(model, bits)
    assert op_types(model)[0] == "GatherBlockQuantized"
    assert_array_equal(outputs(model, IDS)[0], rounded(table, bits)[IDS["ids"]])


@pytest.mark.parametrize("width", [64, 40])
@pytest.mark.parametrize("head", ["transposed", "copied"])
def test_a_tied_table_is_one_copy(load, head, width):
    table = weights(0, (3000, width))
    nodes = [node("Gather", ["w", "ids"], ["rows"]), node("MatMul", ["rows", "t"], ["y"])]
    if head == "copied":
        model = load(graph(nodes, w=table, t=table.T))
    else:
        model = load(graph([node("Transpose", ["w"], ["t"]), *nodes], w=table))
    assert [weight.name for weight in quantize(model, 8).weights] == ["w"]
    arena.onnx.fold(model)
    assert [name for name, blob in constants(model).items() if blob.size > 9] == [
        "w_Q8",
        "w_scales",
    ]
    near = rounded(table, 8)
    assert_near(outputs(model, IDS)[0], near[IDS["ids"]] @ near.T)


def test_an_output_layer_that_differs_in_one_element_is_not_tied(load):
    table = weights(0, (300, 64))
    head = table.T.copy()
    head[0, 0] = 9
    nodes = [node("Gather", ["w", "ids"], ["rows"]), node("MatMul", ["rows", "t"], ["y"])]
    assert len(quantize(load(graph(nodes, w=table, t=head)), 8).weights) == 2


def test_a_weight_is_found_behind_a_cast_and_in_both_directions(load):
    w = weights(0).astype("f2")
    nodes = [
        node("Cast", ["w"], ["wide"], to=FLOAT),
        node("MatMul", ["x", "wide"], ["code"]),
        node("Transpose", ["wide"], ["back"]),
        node("MatMul", ["code", "back"], ["y"]),
    ]
    model = load(graph(nodes, w=w))
    quantize(model, 4)
    assert op_types(model) == ["MatMulNBits"] * 2
    wide = w.astype("f4")
    assert_near(outputs(model, X)[0], X["x"] @ rounded(wide.T, 4).T @ rounded(wide, 8).T)


def test_weights_in_constants_branches_and_functions(load):
    model = load(weights_everywhere())
    assert [weight.bits for weight in quantize(model, 8).weights] == [8] * 5
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    assert "MatMul" not in (*op_types(model), *(n.op_type for n in proto.functions[0].node))
    for feeds in X, {"x": np.minimum(X["x"], 0)}:
        assert_near(outputs(proto, feeds)[0], outputs(weights_everywhere(), feeds)[0], 0.04)


def test_a_weight_that_fails_at_four_bits_gets_eight(load):
    proto = dense(layers=3)
    proto.graph.initializer[1].CopyFrom(tensor("w1", np.clip(np.rint(weights(1) * 200), -8, 7)))
    report = quantize(load(proto), 4, max_error=0.01)
    assert [weight.bits for weight in report.weights] == [8, 4, 8]
    assert all(weight.error <= 0.01 for weight in report.weights)
    assert report.bytes_after == 64 * 64 * 5 // 2 + 3 * 64 * 2 * 4


def test_a_rejected_trial_leaves_no_byte_behind(ctx, load):
    model = load(dense())
    before, stats = ir.to_proto(model), ctx.stats()
    report = quantize(model, 4, max_error=1e-4)
    assert [(w.bits, 1e-4 < w.error < 0.01) for w in report.weights] == [(None, True)] * 2
    assert ir.to_proto(model) == before
    after = ctx.stats()
    assert (after.live_blobs, after.live_bytes) == (stats.live_blobs, stats.live_bytes)

    def added_blobs(bits, **options):
        with ctx.speculate():
            quantize(model.clone(), bits, **options)
            return ctx.stats().live_blobs

    assert added_blobs(4, max_error=0.01) == added_blobs(8)


def spoilt(value):
    w = weights(0)
    w[63, 5] = value
    return graph(PRODUCT, w=w)


def with_default():
    proto = graph(PRODUCT, w=weights(0))
    proto.graph.input.append(info("w", FLOAT, [64, 64]))
    return proto


@pytest.mark.parametrize(
    "proto, cause",
    [
        (spoilt(np.nan), "NaN"),
        (spoilt(-np.inf), "infinity"),
        (with_default(), "also an input"),
        (graph(PRODUCT, dtype=TensorProto.DOUBLE, w=weights(0).astype("f8")), "float64"),
        (graph(PRODUCT, dtype=16, w=weights(0).astype(ml_dtypes.bfloat16)), "bfloat16"),
        (graph(PRODUCT, w=weights(0, (1, 9000))), "would grow"),
        (graph([node("MatMul", ["w", "w"], ["y"], name="own")], w=weights(0)), "'own' needs it"),
    ],
)
def test_what_is_left_is_reported(load, proto, cause):
    model = load(proto)
    report = quantize(model, 4)
    assert [weight[:3] for weight in report.weights] == [("w", None, None)]
    assert cause in report.weights[0].detail and cause in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["weights"][0]["bits"] is None
    assert op_types(model) == ["MatMul"] and list(model.opset_imports) == [""]


@pytest.mark.parametrize("skip", ["w1", ["t1"], {"[tw]1"}, iter(["y"])])
def test_skip_takes_names_and_patterns(load, skip):
    assert [weight.bits for weight in quantize(load(dense()), 8, skip=skip).weights] == [8, None]


@pytest.mark.parametrize(
    "options, error, cause",
    [
        ({"bits": 3}, ValueError, "4 or 8"),
        ({"bits": "4"}, TypeError, "whole number"),
        ({"block": 48}, ValueError, "16, 32"),
        ({"max_error": float("nan")}, ValueError, "0 or more"),
        ({"max_error": "1%"}, TypeError, "a number"),
        ({"skip": ["w2"]}, ValueError, "'w2'.*'w0', 'w1'"),
        ({"skip": 3}, TypeError, "names"),
    ],
)
def test_a_wrong_argument_changes_nothing(ctx, load, options, error, cause):
    model = load(dense())
    with refused(ctx, model, error, cause):
        quantize(model, **{"bits": 4} | options)


def test_a_second_time_finds_nothing_to_do_and_says_so(load, caplog):
    model = load(dense())
    quantize(model, 8)
    assert not caplog.text
    report = quantize(model, 4)
    assert report.weights == []
    assert "nothing was quantised" in str(report) and "nothing was quantised" in caplog.text


@pytest.mark.parametrize("k", [2048, 2047])
def test_a_weight_larger_than_the_budget_is_streamed(tmp_path, k):
    w = weights(0, (k, 2048))
    with arena.Context(budget="4MiB") as ctx:
        model = arena.onnx.load(ctx, write(graph(PRODUCT, w=w), tmp_path / "in.onnx"))
        quantize(model, 4)
        assert ctx.stats().live_bytes == 0
        arena.onnx.save(model, tmp_path / "out.onnx")
    codes = onnx.numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0])
    assert np.array_equal(codes, onnxruntime_quantized(w.T, 4)[0])


def for_arena(model, bits):
    with editing(model) as program:
        return quantize_program(program, Settings.of(bits, arena_kernels=True))


@pytest.mark.parametrize("bits, width", [(4, 512), (8, 512), (8, 2000)])
def test_a_large_channel_spares_its_neighbours_and_nan_comes_through(load, bits, width):
    w, x = weights(0, (256, width)), weights(1, (9, 256))
    w[7], x[:, 7], x[8, 40] = 0, 1e6, np.nan
    model = load(graph(PRODUCT, w=w))
    quantize(model, bits)
    (y,) = outputs(model, {"x": x})
    assert_near(y[:8], x[:8] @ rounded(w.T, bits).T)
    assert np.isnan(y[8]).all()


@pytest.mark.parametrize("width, dtype", [(64, "f4"), (70, "f4"), (96, "f2")])
def test_a_large_matrix_at_eight_bits_is_two_halves_with_the_same_values(load, width, dtype):
    table = weights(0, (5000, width)).astype(dtype)
    nodes = [node("Gather", ["w", "ids"], ["rows"]), node("Gemm", ["row", "w"], ["y"], transB=1)]
    nodes.insert(1, node("Flatten", ["rows"], ["row"], axis=2))
    model = load(graph(nodes, dtype=helper.np_dtype_to_tensor_dtype(table.dtype), w=table))
    report = quantize(model, 8)
    assert [each.attributes["bits"].value for each in model.graph if each.domain] == [4] * 4
    assert report.bytes_after < 1.2 * 5000 * 32 * -(-width // 32)
    near = rounded(table, 8)
    assert_near(outputs(model, IDS)[0], near[IDS["ids"].ravel()] @ near.T)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("factor, narrow", [(1, True), (2e-3, True), (1e-7, False), (1e9, False)])
def test_scales_for_arenas_kernels_are_float16_where_that_has_the_range(load, bits, factor, narrow):
    w = weights(0)
    w[:, 3] *= factor
    model = load(graph(PRODUCT, w=w))
    for_arena(model, bits)
    (product,) = model.graph
    assert product.attributes["accuracy_level"].value == 4
    scales = constants(model)["w_scales"]
    assert scales.dtype == "f4" and (scales.operands[0].dtype == "f2") == narrow
    (found,) = outputs(model, {"x": np.eye(64, dtype="f4")})
    errors, plain = (np.linalg.norm(each - w, axis=0) for each in (found, rounded(w.T, bits).T))
    assert (errors < 1.3 * plain).all()


def language_model(*, tied):
    """Its first product also gives an output, as the keys of an attention layer do."""
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("MatMul", ["rows", "keys"], ["cache"]),
        node("MatMul", ["cache", "down"], ["change"]),
        node("Add", ["rows", "change"], ["state"]),
        node("MatMul", ["state", "head"], ["scores"]),
        node("Softmax", ["scores"], ["y"]),
    ]
    table, head = weights(0, (200, 64)), weights(0 if tied else 1, (200, 64)).T
    proto = graph(nodes, table=table, keys=weights(2), down=weights(3), head=head)
    proto.graph.output.append(info("cache", FLOAT, None))
    return proto


@pytest.mark.parametrize("tied, bits", [(True, [8, 4, 4]), (False, [4, 4, 4, 8])])
def test_the_output_layer_and_its_table_keep_eight_bits(load, tied, bits):
    report = quantize(load(language_model(tied=tied)), 4)
    assert [weight.bits for weight in report.weights] == bits
    assert QuantizeReport.from_dict(json.loads(json.dumps(report.to_dict()))) == report


@pytest.mark.parametrize("narrow, bits", [(1, 4), (8, 8), (16, 4)])
def test_many_small_weights_keep_eight_bits_if_that_costs_little(load, narrow, bits):
    shapes = {f"w{at}": (64, 16 if at < narrow else 512) for at in range(narrow + 4)}
    nodes = [node("MatMul", ["x", name], [f"{name}x"]) for name in shapes]
    nodes.append(node("Concat", [f"{name}x" for name in shapes], ["y"], axis=1))
    arrays = {name: weights(at, shape) for at, (name, shape) in enumerate(shapes.items())}
    report = quantize(load(graph(nodes, **arrays)), 4)
    assert [weight.bits for weight in report.weights] == [bits] * narrow + [4] * 4


def test_settings_load_without_onnx():
    code = "import sys, arena.onnx.quantization; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
