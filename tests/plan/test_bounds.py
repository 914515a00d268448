import numpy as np
import onnx_ir as ir
import pytest

import arena
from arena.plan import PlanError, plan
from tests.plan.support import Guarded, check, feeds_for, parse, run, values

RELU = "(float[batch, seq] x) => (float[batch, seq] y) { y = Relu(x) }"
# The length of `r` is the largest element of the input.
COUNTING = """(float[4] x) => (float[steps] y) {
    most = ReduceMax<keepdims=0>(x)  limit = Cast<to=7>(most)
    r = Range(zero, limit, one)  y = Cast<to=1>(r) }"""


def test_a_dimension_with_no_bound_is_named():
    with pytest.raises(PlanError, match="no bound for dimension 'seq'") as caught:
        plan(parse(RELU), {"batch": (1, 8)})
    assert isinstance(caught.value, arena.ArenaError)


@pytest.mark.parametrize("high", [None, float("inf")])
def test_a_dimension_with_no_upper_bound_is_named(high):
    with pytest.raises(PlanError, match="'seq' has no upper bound"):
        plan(parse(RELU), {"batch": (1, 8), "seq": (1, high)})


def test_a_misspelt_dimension_lists_the_real_ones():
    with pytest.raises(PlanError, match=r"'bacth'\. Did you mean 'batch'\? .* 'batch', 'seq'"):
        plan(parse(RELU), {"bacth": (1, 8), "seq": (1, 4)})


@pytest.mark.parametrize(
    ("bound", "error"),
    [((8, 1), PlanError), ((-1, 8), PlanError), (8, TypeError), ((1, 2.5), TypeError)],
)
def test_a_wrong_bound_is_named(bound, error):
    with pytest.raises(error, match="'batch'"):
        plan(parse(RELU), {"batch": bound, "seq": (1, 4)})


def test_a_bound_that_would_do_nothing_is_refused():
    with pytest.raises(PlanError, match="'y' takes no bound"):
        plan(parse(RELU), {"batch": (1, 8), "seq": (1, 4), "y": (1, 2)})


def test_an_axis_without_a_name_is_called_after_its_input():
    model = parse("(float[?, 16] x) => (float[?, 16] y) { y = Relu(x) }")
    with pytest.raises(PlanError, match=r"'x\[0\]'"):
        plan(model, {})
    assert plan(model, {"x[0]": (1, 4)}).size == 4 * 16 * 4


def test_a_size_may_peak_between_the_ends_of_large_bounds():
    nodes = "s = Shape(x)  k = Sub(top, s)  t = Concat<axis=0>(s, k)  y = ConstantOfShape(t)"
    model = parse(f"(float[seq] x) => (float[?, ?] y) {{ {nodes} }}", top=[32768])
    assert values(plan(model, {"seq": (1, 32768)}))["y"]["size"] == 4 * 16384**2


def test_stale_declared_shapes_are_not_believed():
    model = parse(
        "(float[n] x) => (float[2] y) <float[2] t> { t = Relu(x)  y = Tile(t, k) }", k=[3]
    )
    assert values(plan(model, {"n": (1, 100)}))["y"]["size"] == 1200


def test_a_value_with_no_bound_is_named_with_its_operator():
    with pytest.raises(PlanError, match=r"'r' has no bound: Range node .*'r\[0\]'"):
        plan(parse(COUNTING, zero=0, one=1), {})


@pytest.mark.parametrize("name", ["r[0]", "r", "y", "steps", "limit"])
def test_a_value_can_be_bounded_by_name_and_a_run_is_held_to_it(name):
    model = parse(COUNTING, zero=0, one=1)
    planned = plan(model, {name: (0, 100)})
    assert values(planned)["y"]["size"] == 400
    for most in (0, 7, 100):
        check(model, planned, {"x": np.full(4, most, np.float32)})
    for most in (101, 1e15):
        with pytest.raises(PlanError, match=r"outside its bound 0\.\.100"):
            run(planned, {"x": np.full(4, most, np.float32)})


@pytest.mark.parametrize("name", ["n", "y"])
def test_a_fed_size_past_its_bound_is_refused_before_anything_is_written(name):
    nodes = "z = Neg(n)  y = ConstantOfShape(n)"
    planned = plan(parse(f"(int64[1] n) => (int64[1] z, float[?] y) {{ {nodes} }}"), {name: (1, 9)})
    memory = Guarded(planned.size)
    with pytest.raises(PlanError, match=f"'{name}' is 10"):
        planned.run({"n": np.array([10])}, memory.buffer)
    assert memory.untouched


@pytest.mark.parametrize(
    ("nodes", "most"),
    [
        ("i = NonZero(x)  y = Cast<to=1>(i)", 2 * 30),
        ("i = NonZero(x)  t = Transpose(i)  g = GatherND(x, t)  y = Concat<axis=0>(g, g)", 60),
        ("y, first, back, counts = Unique(x)", 30),
        ("m = ReduceMax<keepdims=0>(x, last)  c = Cast<to=9>(m)  y = Compress<axis=0>(x, c)", 30),
        ("m = ArgMax<axis=1, keepdims=0>(x)  k = ReduceMax(m)  y, i = TopK(x, k)", 24),
        ("m = ArgMax<axis=1, keepdims=0>(x)  k = ReduceMax(m)  y = Slice(x, k, far, last)", 30),
    ],
)
def test_a_size_that_depends_on_data_has_its_natural_limit(nodes, most):
    model = parse(f"(float[n, 5] x) => (float y) {{ {nodes} }}", last=[1], far=[99])
    planned = plan(model, {"n": (1, 6)})
    assert values(planned)["y"]["size"] == 4 * most
    for x in (np.arange(1, 31).reshape(6, 5), np.eye(3, 5, 1), np.zeros((2, 5))):
        check(model, planned, {"x": x.astype(np.float32)})


def test_a_natural_limit_can_be_tightened():
    model = parse("(float[1000] x) => (int64[1, found] y) { y = NonZero(x) }")
    planned = plan(model, {"found": (0, 8)})
    assert planned.size == 64
    check(model, planned, {"x": (np.arange(1000) < 8).astype(np.float32)})
    with pytest.raises(PlanError, match="'found' is 1000"):
        run(planned, {"x": np.ones(1000, np.float32)})


def test_suppression_keeps_at_most_so_many_boxes_for_each_class():
    text = (
        "(float[1, n, 4] b, float[1, 3, n] s) => (int64[?, 3] y) { y = NonMaxSuppression(b, s, k) }"
    )
    model = parse(text, k=[4])
    planned = plan(model, {"n": (1, 50)})
    assert values(planned)["y"]["size"] == 3 * 4 * 3 * 8
    check(model, planned, feeds_for(model, n=50))


def test_a_reshape_to_a_fed_shape_keeps_its_count():
    nodes = "r = Reshape(x, s)  y = Relu(r)"
    model = parse(f"(float[n, 6] x, int64[3] s) => (float[?, ?, ?] y) {{ {nodes} }}")
    planned = plan(model, {"n": (1, 8)})
    assert values(planned)["y"]["size"] == 8 * 6 * 4
    check(model, planned, {"x": np.ones((8, 6), np.float32), "s": np.array([0, -1, 2])})


def test_a_long_chain_of_arithmetic_on_data_stays_quick_to_plan():
    nodes = " ".join(f"p{i} = Mul(v{i}, v{i})  v{i + 1} = Add(p{i}, v0)" for i in range(40))
    model = parse(f"(int64[2] v0) => (int64[2] v40) {{ {nodes} }}")
    check(model, plan(model, {}), {"v0": np.array([0, -1])})


def test_the_model_is_left_as_it_was():
    model = parse(
        """(float[n] x) => (float[?] y) { k = Constant<value = int64[1] inner {2}>()
            t = Tile(x, k)  y = local.twice(t) }
        <domain: "local", opset_import: ["" : 20]> twice (a) => (b) { b = Add(a, a) }"""
    )
    before = ir.to_proto(model)
    planned = plan(model, {"n": (1, 9)})
    check(model, planned, feeds_for(model, n=9))
    assert ir.to_proto(model) == before


def test_large_constants_are_not_read():
    model = parse(
        "(float[n, 99] x) => (float[n, 99] y) { t = Transpose(w)  y = MatMul(x, t) }", w=0
    )
    unreadable = ir.LazyTensor(pytest.fail, ir.DataType.FLOAT, ir.Shape([99, 99]))
    model.graph.initializers["w"].const_value = unreadable
    assert values(plan(model, {"n": (1, 2)}))["y"]["size"] == 2 * 99 * 4


BRANCHING = """(float[n] x) => (float[?] y) {
    s = Size(x)  long = Greater(s, four)
    y = If(long) <then_branch = a () => (float[?] t) { t = Concat<axis=0>(x, x) },
                  else_branch = b () => (float[?] t) { t = Neg(x) }> }"""


@pytest.mark.parametrize(("bound", "size"), [((5, 9), 72), ((1, 4), 16)])
def test_an_if_that_the_bounds_decide_is_planned(bound, size):
    model = parse(BRANCHING, four=4)
    planned = plan(model, {"n": bound})
    assert values(planned)["y"]["size"] == size
    check(model, planned, feeds_for(model, n=bound[1]))


@pytest.mark.parametrize("taken", [0, 1])
def test_a_bound_on_the_condition_chooses_a_branch_and_a_run_is_held_to_it(taken):
    model = parse(BRANCHING, four=4)
    planned = plan(model, {"n": (1, 9), "long": (taken, taken)})
    check(model, planned, feeds_for(model, n=4 + taken))
    with pytest.raises(PlanError, match=f"'long' is {1 - taken}, outside its bound"):
        run(planned, feeds_for(model, n=5 - taken))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BRANCHING, "If node 'y': both of its branches"),
        (
            """(float[n] x) => (float[n] y) { y = Loop(four, , x) <body =
            b (int64 i, bool c, float[n] v) => (bool c, float[n] w) { w = Neg(v) }> }""",
            "Loop node 'y': loops are not planned",
        ),
        ("(float[n] x) => (float y) { y = Squeeze(x) }", "Squeeze node 'y': it has no axes"),
        ("(float[n] x) => (string[n] y) { y = Cast<to=8>(x) }", "'y' is not a tensor of numbers"),
        ("(float[n] x) => (seq(float) y) { y = SplitToSequence(x) }", "gives a sequence"),
        ("(float[n] x) => (float[?] y) { y = local.Mystery(x) }", "'y' has no bound: local.Myst"),
        ("(float[n] x) => (float[n] y) { y = Add(x, ghost) }", "'ghost' is used"),
        ("(float[n] x) => (float[n] y) { t = Add(x, y)  y = Neg(t) }", "cycle"),
        ("(float[n] x) => (float[n] y) { y = Concat<axis=3>(x, x) }", "Concat node 'y'"),
    ],
)
def test_what_cannot_be_planned_is_named(text, message):
    with pytest.raises(PlanError, match=message):
        plan(parse(text, four=4), {"n": (1, 9)})


def test_an_unknown_operator_is_planned_by_its_declared_shape_but_not_run():
    model = parse("(float[n] x) => (float[n, 16] y) { y = local.Mystery(x) }")
    planned = plan(model, {"n": (1, 9)})
    assert planned.size == 9 * 16 * 4
    with pytest.raises(PlanError, match=r"onnxruntime cannot run local\.Mystery"):
        run(planned, feeds_for(model, n=2))


def test_a_node_that_lacks_an_attribute_is_named():
    with pytest.raises(PlanError, match="Einsum node 'y': attribute 'equation' is missing"):
        plan(parse("(float[2] x) => (float y) { y = Einsum(x) }"), {})
