import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arena.plan import plan
from arena.plan._kernels import KERNEL_ERRORS
from arena.plan._lifetimes import IN_PLACE
from tests.plan.support import assert_same, check, feeds_for, parse, reference, run, values


def planned_and_checked(nodes, outputs="y", **constants):
    """Plans nodes that follow `t = Exp(x)`, for an `x` of [n, 1, 16]."""
    declared = ", ".join(f"float {name}" for name in outputs.split())
    model = parse(f"(float[n, 1, 16] x) => ({declared}) {{ t = Exp(x) {nodes} }}", **constants)
    planned = plan(model, {"n": (1, 16)})
    for n in (16, 1, 5):
        check(model, planned, feeds_for(model, n=n))
    return planned


@pytest.mark.parametrize(
    "view",
    [
        "Reshape(t, flat)",
        "Flatten(t)",
        "Squeeze(t, one)",
        "Unsqueeze(t, one)",
        "Identity(t)",
        "Dropout(t)",
        "Cast<to=1>(t)",
        "Expand(t, one)",
        "Transpose<perm=[1, 0, 2]>(t)",
    ],
)
def test_a_view_shares_its_operand(view):
    planned = planned_and_checked(f"y = {view}", flat=[-1], one=[1])
    assert planned.size == 16 * 16 * 4


def test_a_transpose_of_an_axis_that_is_only_sometimes_1_is_a_copy():
    assert planned_and_checked("y = Transpose(t)").size == 2 * 16 * 16 * 4


def test_an_output_that_is_a_view_keeps_the_intermediate_to_the_end():
    planned = planned_and_checked("y = Flatten(t)  u = Neg(t)  w = Transpose(u)  z = Sin(w)", "y z")
    assert planned.offsets["y"] == planned.offsets["t"]
    assert planned.offsets["y"] not in (planned.offsets[name] for name in "uwz")
    assert values(planned)["t"]["upper"] > len(planned.to_dict()["steps"])


def test_a_chain_of_elementwise_operators_needs_one_slot():
    planned = planned_and_checked("a = Neg(t)  b = Mul(a, a)  c = Sub(x, b)  y = Softmax(c)")
    assert planned.size == 16 * 16 * 4


def test_an_operand_is_not_overwritten_while_a_view_of_it_is_needed():
    planned = planned_and_checked("v = Identity(t)  a = Neg(t)  y = Sub(a, v)")
    assert planned.offsets["a"] != planned.offsets["t"]


def test_an_operand_that_is_broadcast_is_not_overwritten():
    planned = planned_and_checked("v = Squeeze(t, one)  y = Add(t, v)", one=[1])
    assert planned.offsets["y"] != planned.offsets["t"]


@pytest.mark.parametrize("operands", ["t, x, t", "x, x, t"])
def test_a_sum_of_many_is_right(operands):
    planned = planned_and_checked(f"y = Sum({operands})")
    assert planned.offsets["y"] != planned.offsets["t"]


def test_feeds_and_views_of_them_are_never_written():
    model = parse("(float[4] x) => (float[4] y, float[4] v) { v = Identity(x)  y = Neg(v) }")
    planned, x = plan(model, {}), np.ones(4, np.float32)
    y, v = run(planned, {"x": x})
    assert list(planned.offsets) == ["y"]
    assert (x.tolist(), y.tolist(), v.tolist()) == ([1] * 4, [-1] * 4, [1] * 4)
    assert not np.shares_memory(v, x)


def test_steps_are_reordered_when_that_lowers_the_peak():
    nodes = "a = Tile(t, k)  b = Tile(t, k)  c = ReduceMax(a)  d = ReduceMin(b)  y = Add(c, d)"
    assert planned_and_checked(nodes, k=[8, 1, 1]).size < 10 * 16 * 16 * 4


def test_nodes_out_of_order_and_dead_nodes_are_accepted():
    planned = planned_and_checked("y = Neg(a)  a = Sin(t)  dead = Tile(t, k)", k=[8, 1, 1])
    assert "dead" not in planned.offsets


def in_place_models(op):
    """The operator in its oldest and newest form, for several types, on each operand in turn."""
    since = min(s.since_version for s in onnx.defs.get_all_schemas_with_history() if s.name == op)
    types = ["float", "double", "float16", "int32", "int64", "uint8", "bool"]
    for opset, kind in itertools.product({max(since, 8), 21}, types):
        count = 2 if op in ("Max", "Min", "Sum") else onnx.defs.get_schema(op, opset).min_input
        call = {"BitShift": 'BitShift<direction="LEFT">', "Cast": "Cast<to=6>"}.get(op, op)
        shape = "n, 3" if op == "BatchNormalization" else "3, n"
        inputs = [f"{kind}[{shape}] x{index}" for index in range(count)]
        if op == "BatchNormalization":
            inputs[1:] = [f"{kind}[3] x{index}" for index in range(1, count)]
        if op == "Where":
            inputs[0] = f"bool[{shape}] x0"
        for index in range(count)[IN_PLACE[op]]:
            operands = ", ".join("t" if i == index else f"x{i}" for i in range(count))
            nodes = f"t = Concat<axis=0>(x{index})  y = {call}({operands})"
            result = "int32" if op == "Cast" else kind
            yield parse(f"({', '.join(inputs)}) => ({result}[{shape}] y) {{ {nodes} }}", opset)


@pytest.mark.ci
@pytest.mark.parametrize("op", IN_PLACE)
def test_each_kernel_that_works_in_place_gives_the_same_result(op):
    shared = 0
    for model in in_place_models(op):
        try:
            session = reference(model)
            session.run(None, {k: np.ones_like(v) for k, v in feeds_for(model, n=1).items()})
        except KERNEL_ERRORS:  # not for this type
            continue
        planned = plan(model, {"n": (1, 7001)})
        shared += planned.offsets["y"] == planned.offsets["t"]
        for n in (1, 13, 7001):  # a vector's tail, and enough for several threads
            feeds = feeds_for(model, n=n)
            if op in ("Div", "Mod"):
                feeds["x1"][feeds["x1"] == 0] = 3
            assert_same(run(planned, feeds), session.run(None, feeds))
    assert shared


OPS = ["Neg({0})", "Tanh({0})", "Identity({0})", "Transpose({0})", "Softmax({0})", "Gelu({0})"]
OPS += ["Sub({0}, {1})", "Max({0}, {1})", "MatMul({0}, {1})", "ReduceMax({0}, last)"]


@settings(max_examples=40)
@given(st.data())
def test_values_that_live_at_once_overlap_only_on_purpose(data):
    names, nodes = ["x"], []
    for index in range(data.draw(st.integers(2, 14))):
        op = data.draw(st.sampled_from(OPS))
        call = op.format(*(data.draw(st.sampled_from(names[-4:])) for _ in range(2)))
        if "Reduce" in op:
            nodes.append(f"r{index} = {call}")
            call = f"Add(r{index}, {data.draw(st.sampled_from(names))})"
        nodes.append(f"v{index} = {call}")
        names.append(f"v{index}")
    outputs = sorted({names[-1], *data.draw(st.lists(st.sampled_from(names[1:]), max_size=3))})
    declared = ", ".join(f"float[n, n] {name}" for name in outputs)
    model = parse(f"(float[n, n] x) => ({declared}) {{ {' '.join(nodes)} }}", last=[-1])
    planned = plan(model, {"n": (1, 9)})
    check(model, planned, feeds_for(model, n=data.draw(st.integers(1, 9))))

    layout = planned.to_dict()
    owner = {}
    for step in layout["steps"]:
        if step["view"]:
            owner[step["outputs"][0]] = owner.get(step["inputs"][0], step["inputs"][0])
    for a, b in itertools.combinations(sorted(layout["values"], key=lambda v: v["lower"]), 2):
        apart = a["offset"] + a["size"] <= b["offset"] or b["offset"] + b["size"] <= a["offset"]
        if apart or a["upper"] <= b["lower"]:
            continue
        step = layout["steps"][b["lower"]]
        source = owner.get(a["name"], a["name"])
        overwritten = step["op"] in IN_PLACE and a["upper"] == b["lower"] + 1
        assert a["offset"] == b["offset"]
        assert owner.get(b["name"]) == source or overwritten


@pytest.mark.parametrize("opset", [9, 20])
def test_dropout_as_exporters_write_it_is_a_view(opset):
    operands = "h" if opset == 9 else "h, ratio, training"
    text = f"(float[64] x) => (float y) {{ h = Relu(x)  y, mask = Dropout({operands}) }}"
    model = parse(text, opset, ratio=0.5, training=False)
    planned = plan(model, {})
    assert planned.offsets == {"h": 0, "y": 0}
    check(model, planned, feeds_for(model))
