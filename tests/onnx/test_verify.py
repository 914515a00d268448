"""`verify` fails for a model that is wrong anywhere near what the graph itself mentions."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import arena
from arena.onnx import _verify
from tests.onnx.builders import FLOAT, model_of, tensor, weights, write

node, info = helper.make_node, helper.make_tensor_value_info
SAME = [node("Identity", ["x"], ["y"])]


@pytest.fixture
def load(ctx, tmp_path):
    def load(nodes, dims=(1, "seq"), inputs=(), opset=21, **constants):
        tensors = [tensor(name, array) for name, array in constants.items()]
        inputs = [info("x", FLOAT, dims), *inputs]
        proto = model_of(nodes, tensors, inputs, [info("y", FLOAT, None)])
        proto.opset_import[0].version = opset
        return arena.onnx.load(ctx, write(proto, tmp_path / "m.onnx"))

    return load


def length_of_x(axis=1):
    return [node("Shape", ["x"], ["n"], start=axis, end=axis + 1)]


@pytest.mark.parametrize("start, end", [(0, 512), (-512, 2**63 - 1), (0, 9), (0, 100_000)])
@pytest.mark.parametrize("dims, axis", [((1, "seq"), 1), (("n", "seq"), 0), ((None, 2, None), 2)])
def test_a_lost_slice_fails(load, start, end, dims, axis):
    cut = [node("Slice", ["x", "start", "end", "axis"], ["y"])]
    original = load(cut, dims, start=[start], end=[end], axis=[axis])
    with pytest.raises(arena.ArenaError, match=r"output 'y' is float32.*inputs of the shapes"):
        arena.onnx.verify(original, load(SAME, dims))


def test_a_bound_is_found_in_an_attribute_and_through_arithmetic(load):
    old = load([node("Slice", ["x"], ["y"], starts=[0], ends=[300], axes=[1])], opset=9)
    nodes = [
        node("Constant", [], ["side"], value_int=30),
        node("Mul", ["side", "side"], ["area"]),
        node("Unsqueeze", ["area", "zero"], ["end"]),
        node("Slice", ["x", "zero", "end", "one"], ["y"]),
    ]
    for original in old, load(nodes, zero=[0], one=[1]):
        with pytest.raises(arena.ArenaError, match="verification failed"):
            arena.onnx.verify(original, load(SAME))
        assert arena.onnx.verify(original, original) == 0


@pytest.mark.parametrize("test, bound", [("Greater", 4096), ("Equal", 77), ("Less", 2)])
def test_a_lost_branch_fails(load, test, bound):
    nodes = [
        *length_of_x(),
        node(test, ["n", "bound"], ["special"]),
        node("Neg", ["x"], ["other"]),
        node("Where", ["special", "other", "x"], ["y"]),
    ]
    with pytest.raises(arena.ArenaError, match="output 'y' differs"):
        arena.onnx.verify(load(nodes, bound=[bound]), load(SAME))


@pytest.mark.parametrize("op", ["Relu", "Abs"])
def test_a_lost_operator_that_only_negative_numbers_show_fails(load, op):
    with pytest.raises(arena.ArenaError, match="output 'y' differs"):
        arena.onnx.verify(load([node(op, ["x"], ["y"])], (2, 8)), load(SAME, (2, 8)))


def test_a_flag_is_tried_both_ways(load):
    flag = [info("flag", TensorProto.BOOL, [])]
    nodes = [node("Neg", ["x"], ["other"]), node("Where", ["flag", "x", "other"], ["y"])]
    with pytest.raises(arena.ArenaError, match="output 'y' differs"):
        arena.onnx.verify(load(nodes, inputs=flag), load(SAME, inputs=flag))


def test_a_mask_over_a_cache_and_new_tokens_gets_its_length(load):
    inputs = [info("past", FLOAT, [1, "past"]), info("mask", FLOAT, [1, "total"])]
    join = [node("Concat", ["past", "x"], ["all"], axis=1), node("Mul", ["all", "mask"], ["z"])]
    cut = node("Slice", ["z", "start", "end", "axis"], ["y"])
    original = load([*join, cut], inputs=inputs, start=[0], end=[200], axis=[1])
    with pytest.raises(arena.ArenaError, match="verification failed"):
        arena.onnx.verify(original, load([*join, node("Identity", ["z"], ["y"])], inputs=inputs))


def test_lengths_that_the_original_refuses_do_not_count_nor_upset_random_numbers(load):
    nodes = [
        node("RandomNormalLike", ["x"], ["noise"]),
        *length_of_x(),
        node("Slice", ["positions", "zero", "n"], ["some"]),
        node("Add", ["noise", "some"], ["y"]),
    ]
    model = load(nodes, ("batch", "seq"), positions=weights(0, (20,)), zero=[0])
    longer = load(nodes, ("batch", "seq"), positions=weights(0, (40,)), zero=[0])
    nodes.append(node("Greater", ["n", "bound"], ["unused"]))
    bounded = load(nodes, ("batch", "seq"), positions=weights(0, (20,)), zero=[0], bound=[30])
    assert arena.onnx.verify(bounded, model) == arena.onnx.verify(bounded, longer) == 0


def test_a_length_that_only_the_folded_model_refuses_fails(load):
    broken = load([node("Reshape", ["x", "shape"], ["y"])], shape=[1, 8])
    with pytest.raises(arena.ArenaError, match=r"verification failed.*does not run the folded"):
        arena.onnx.verify(load(SAME), broken)


def test_a_bound_that_is_out_of_reach_gives_a_warning(load, monkeypatch):
    model = load([node("Slice", ["x", "a", "b", "axis"], ["y"])], a=[0], b=[512], axis=[1])
    monkeypatch.setattr(_verify, "_COSTLY_SECONDS", -1)
    with pytest.warns(UserWarning, match="cost too much"):
        arena.onnx.verify(model, model)


def test_an_input_that_is_gone_needs_its_value(load):
    original = load([node("Add", ["x", "b"], ["y"])], inputs=[info("b", FLOAT, [])])
    bound = load([node("Add", ["x", "b"], ["y"])], (1, 3), b=np.float32(2))
    with pytest.raises(arena.ArenaError, match=r"\['b'\] are gone"):
        arena.onnx.verify(original, bound)
    feeds = {"x": np.ones((1, 3), "f4"), "b": np.array(2, "f4")}
    assert arena.onnx.verify(original, bound, feeds=feeds) == 0
