"""Fixed inputs reach every declaration, fold what they can, and never give a broken model."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper

import arena
from arena.onnx import specialize
from benchmarks import models
from tests.onnx.builders import FLOAT, dense, model_of, tensor, weights
from tests.onnx.transforms.support import op_types, outputs, refused

node, info = helper.make_node, helper.make_tensor_value_info


def interface(model):
    values = (*model.graph.inputs, *model.graph.outputs)
    return {v.name: [getattr(dim, "value", dim) for dim in v.shape] for v in values}


def cached(total="total"):
    """A cache and new tokens, a mask for both, and a Reshape by their shape."""
    nodes = [
        node("Concat", ["past", "x"], ["all"], axis=1),
        node("Mul", ["all", "mask"], ["masked"], name="masking"),
        node("Shape", ["masked"], ["shape"]),
        node("Concat", ["shape", "one"], ["deeper"], axis=0),
        node("Reshape", ["masked", "deeper"], ["y"]),
    ]
    dims = {"x": "seq", "past": "past", "mask": total}
    inputs = [info(name, FLOAT, ["batch", dim]) for name, dim in dims.items()]
    return model_of(nodes, [tensor("one", [1])], inputs, [info("y", FLOAT, ["batch", "out", 1])])


def switched(flag_shape=(1,)):
    def branch(op):
        return helper.make_graph([node(op, ["x"], [op])], op, [], [info(op, FLOAT, None)])

    nodes = [node("If", ["flag"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs"))]
    inputs = [info("x", FLOAT, ["n"]), info("flag", TensorProto.BOOL, flag_shape)]
    return model_of(nodes, [], inputs, [info("y", FLOAT, ["n"])])


def test_a_name_is_replaced_in_every_input_and_output(load):
    model = load(cached())
    specialize(model, dims={"batch": np.int64(2)})
    expected = {"x": [2, "seq"], "past": [2, "past"], "mask": [2, "total"], "y": [2, "out", 1]}
    assert interface(model) == expected


@pytest.mark.parametrize(
    "proto, options",
    [
        (cached(), {"dims": {"batch": 2, "seq": 3, "past": 4, "total": 7}}),
        (cached(), {"dims": {"past": 4, "total": 7}, "shapes": {"x": [2, 3]}}),
        (cached("past + seq"), {"dims": {"batch": 2, "seq": 3, "past": 4}}),
        (cached("past + 1"), {"shapes": {"x": (2, 3), "past": (2, 4), "mask": (2, 7)}}),
    ],
)
def test_with_all_inputs_fixed_no_shape_is_left(load, proto, options):
    original = load(proto)
    model = original.clone()
    assert specialize(model, **options).folded["Shape"] == 1
    assert interface(model) == {"x": [2, 3], "past": [2, 4], "mask": [2, 7], "y": [2, 7, 1]}
    assert interface(original) == interface(load(proto))
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert arena.onnx.verify(original, model) == 0


def test_an_input_without_names_or_rank_takes_a_shape(load):
    inputs = [info("x", FLOAT, None), info("z", FLOAT, ["?", "?", -1])]
    model = load(model_of([node("Add", ["x", "z"], ["y"])], [], inputs, [info("y", FLOAT, None)]))
    specialize(model, shapes={"x": (), "z": (2, 0, 4)})
    assert interface(model) == {"x": [], "z": [2, 0, 4], "y": [2, 0, 4]}


def test_what_is_proven_of_an_output_beats_its_name(load):
    proto = cached()
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "seq"
    model = load(proto)
    specialize(model, dims={"batch": 1, "seq": 3, "past": 4, "total": 7})
    assert interface(model)["y"] == [1, 7, 1]


@pytest.mark.parametrize("flag, op", [(np.array([True]), "Neg"), (False, "Abs"), ([1], "Neg")])
def test_an_if_on_a_bound_input_gives_way_to_its_branch(load, flag, op):
    model = load(switched())
    specialize(model, values={"flag": flag})
    assert (op_types(model), interface(model)) == ([op], {"x": ["n"], "y": ["n"]})


def test_a_value_is_copied_fixes_its_names_and_may_be_an_output(load):
    proto = model_of([node("Add", ["x", "z"], ["y"])], [], [info(n, FLOAT, ["n"]) for n in "xz"])
    del proto.graph.output[:]
    proto.graph.output.extend(info(name, FLOAT, ["n"]) for name in "yz")
    model, z = load(proto), np.arange(5000.0)
    specialize(model, values={"z": z})
    z[:] = 0
    assert interface(model) == {"x": [5000], "y": [5000], "z": [5000]}
    assert_array_equal(outputs(model, {"x": np.ones(5000, "f4")}), np.add(range(5000), [[1], [0]]))


def test_a_value_takes_the_place_of_a_default(ctx, load):
    proto = dense(layers=1)
    proto.graph.input.append(info("w0", FLOAT, ["out", 64]))
    model, x = load(proto), weights(5, (1, 64))
    with refused(ctx, model, ValueError, "has a default"):
        specialize(model, dims={"out": 3})
    specialize(model, values={"w0": weights(9)})
    assert list(interface(model)) == ["x", "y"]
    assert_allclose(outputs(model, {"x": x})[0], x @ weights(9).T, atol=1e-6)


@pytest.mark.parametrize(
    "options, error, cause",
    [
        ({"dims": {"Seq": 3}}, ValueError, "'Seq'.*'batch', 'seq', 'past', 'total', 'out'"),
        ({"shapes": {"y": (1, 2)}}, ValueError, "no input is named 'y'.*'x', 'past', 'mask'"),
        ({"values": {"one": [2]}}, ValueError, "no input is named 'one'"),
        ({"shapes": {"x": (1, 2, 3)}}, ValueError, r"cannot be \[1, 2, 3\]"),
        ({"dims": {"batch": 2, "past": 1}, "shapes": {"x": (1, 2)}}, ValueError, "batch=2.*'all'"),
        ({"shapes": {"x": (1, 2), "past": (3, 2)}}, ValueError, "cannot be joined"),
        ({"dims": {"seq": 3, "past": 4, "total": 6}}, ValueError, "total=6.*'masking'"),
        ({"dims": {"seq": 3, "past": 4, "total": 7, "out": 8}}, ValueError, "'out' is 7"),
        ({"values": {"x": [["a"]]}}, ValueError, "is float"),
        ({"values": {"x": [[1e300]]}}, ValueError, "cannot hold"),
        ({"values": {"x": None}}, TypeError, "array of numbers"),
        ({"dims": {"seq": -1}}, ValueError, "from 0"),
        ({"dims": {"seq": 2.0}}, TypeError, "whole number"),
        ({"dims": [("seq", 2)]}, TypeError, "mapping"),
        ({"shapes": {"x": "1,2"}}, TypeError, "sequence"),
    ],
)
def test_a_mistake_changes_nothing(ctx, load, options, error, cause):
    model = load(cached())
    with refused(ctx, model, error, cause):
        specialize(model, **options)


def test_a_fixed_length_and_a_flag_cannot_be_changed(ctx, load):
    model = load(switched())
    for options in {"shapes": {"flag": [2]}}, {"values": {"flag": [2]}}, {"values": {"flag": 0.5}}:
        with refused(ctx, model, ValueError, "input 'flag' is"):
            specialize(model, **options)


def test_positions_beyond_their_table_are_refused(ctx, load):
    nodes = [
        node("Size", ["x"], ["n"]),
        node("Range", ["zero", "n", "one"], ["positions"]),
        node("Gather", ["table", "positions"], ["y"]),
    ]
    tensors = [tensor("zero", 0), tensor("one", 1), tensor("table", weights(0, (100, 64)))]
    model = load(model_of(nodes, tensors, [info("x", FLOAT, ["batch"])]))
    with refused(ctx, model, ValueError, "cannot run with batch=101"):
        specialize(model, dims={"batch": 101})
    specialize(model, dims={"batch": 100})
    assert interface(model)["y"] == [100, 64]


@pytest.mark.ci
@pytest.mark.parametrize("past", [0, 5])
def test_the_llm_becomes_static(ctx, past):
    original = arena.onnx.load(ctx, models.path("llm-tiny"))
    model = original.clone()
    with refused(ctx, model, ValueError, "cannot run"):
        specialize(model, dims={"batch": 1, "seq": 4, "past": past, "total": 2})
    specialize(model, dims={"batch": 1, "seq": 4, "past": past, "total": past + 4})
    assert "Shape" not in op_types(model)
    assert all(output.shape.is_static() for output in model.graph.outputs)
    assert arena.onnx.verify(original, model) < 1e-5


@pytest.mark.ci
@pytest.mark.parametrize("name", ["bert", "distilgpt2"])
def test_real_models_refuse_more_tokens_than_positions(ctx, name):
    model = arena.onnx.load(ctx, models.path(name))
    with pytest.raises(ValueError, match="cannot run with batch=1, sequence=2000"):
        specialize(model, dims={"batch": 1, "sequence": 2000})
    specialize(model, dims={"batch": 1, "sequence": 512})
    assert "Shape" not in op_types(model) and model.graph.outputs[0].shape.is_static()
