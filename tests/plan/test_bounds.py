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
    [
        *((bound, PlanError) for bound in [(8, 7), (-1, 8), (1, 2**62)]),
        *((bound, TypeError) for bound in [8, (1, 2.5)]),
    ],
)
def test_a_wrong_bound_is_named(bound, error):
    with pytest.raises(error, match="the bound of 'batch'"):
        plan(parse(RELU), {"batch": bound, "seq": (1, 4)})


def test_bounds_that_are_no_mapping_are_refused():
    with pytest.raises(TypeError, match="bounds must be like"):
        plan(parse(RELU), [("batch", (1, 8))])


def test_an_input_with_no_shape_is_named():
    model = parse(RELU)
    model.graph.inputs[0].shape = None
    with pytest.raises(PlanError, match="input 'x' has no shape"):
        plan(model, {})


def test_a_bound_on_a_name_that_follows_from_the_inputs_changes_nothing():
    model = parse("(float[n] x) => (float[twice] y) { y = Concat<axis=0>(x, x) }")
    assert values(plan(model, {"n": (1, 9), "twice": (1, 4)}))["y"]["size"] == 72


def test_the_bound_of_an_input_does_not_bound_data_of_the_same_name():
    model = parse("(float[n, 5] x) => (int64[2, n] y) { y = NonZero(x) }")
    assert values(plan(model, {"n": (1, 6)}))["y"]["size"] == 2 * 30 * 8


def test_a_bound_that_would_do_nothing_is_refused():
    with pytest.raises(PlanError, match="'y' takes no bound"):
        plan(parse(RELU), {"batch": (1, 8), "seq": (1, 4), "y": (1, 2)})


@pytest.mark.parametrize("blank", [None, "?", -1])
def test_an_axis_without_a_name_is_called_after_its_input(blank):
    model = parse(RELU)
    model.graph.inputs[0].shape = ir.Shape([blank, 16])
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
    planned = plan(model, {name: (3, 100)})
    assert values(planned)["y"]["size"] == 400
    for most in (3, 7, 100):
        check(model, planned, {"x": np.full(4, most, np.float32)})
    for most in (2, 101, 1e15):
        with pytest.raises(PlanError, match=r"outside its bound 3\.\.100"):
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
        ("m = ReduceMax<keepdims=0>(x, last)  c = Cast<to=9>(m)  y = Compress(x, c)", 6),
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


def test_a_bound_does_not_widen_a_natural_limit_and_has_to_meet_it():
    model = parse("(float[10] x) => (int64[1, found] y) { y = NonZero(x) }")
    assert values(plan(model, {"found": (0, 999)}))["y"]["size"] == 80
    with pytest.raises(PlanError, match=r"'found' is 0\.\.10, so never 11\.\.20"):
        plan(model, {"found": (11, 20)})


@pytest.mark.parametrize(
    ("node", "argument"),
    [("y, i = TopK(x, k)", [2]), ("y, z = Split(x, k)", [1, 2]), ("y = ReduceSum(x, k)", [1])],
)
def test_a_fed_argument_cannot_make_a_result_larger_than_its_operand(node, argument):
    model = parse(f"(float[n, 5] x, int64[{len(argument)}] k) => (float y) {{ {node} }}")
    planned = plan(model, {"n": (1, 6)})
    assert values(planned)["y"]["size"] == 4 * 30
    check(model, planned, feeds_for(model, n=3) | {"k": np.array(argument)})


@pytest.mark.parametrize(("boxes", "kept"), [(50, 4), (3, 3)])
def test_suppression_keeps_at_most_so_many_boxes_for_each_class(boxes, kept):
    text = (
        "(float[1, n, 4] b, float[1, 3, n] s) => (int64[?, 3] y) { y = NonMaxSuppression(b, s, k) }"
    )
    model = parse(text, k=[4])
    planned = plan(model, {"n": (1, boxes)})
    assert values(planned)["y"]["size"] == 3 * kept * 3 * 8
    check(model, planned, feeds_for(model, n=boxes))


def test_a_reshape_to_a_fed_shape_keeps_its_count():
    nodes = "r = Reshape(x, s)  y = Transpose(r)"
    model = parse(f"(float[n, 6] x, int64[3] s) => (float[?, ?, ?] y) {{ {nodes} }}")
    planned = plan(model, {"n": (1, 8)})
    assert values(planned)["y"]["size"] == 8 * 6 * 4
    check(model, planned, {"x": np.ones((8, 6), np.float32), "s": np.array([0, -1, 2])})


def test_an_empty_operand_may_be_reshaped_to_a_fed_shape():
    model = parse("(float[n, 6] x, int64[2] s) => (float y) { y = Reshape<allowzero=1>(x, s) }")
    check(model, plan(model, {"n": (0, 2)}), feeds_for(model, n=0) | {"s": np.array([0, 12])})


def test_a_length_that_may_wrap_around_is_not_followed():
    nodes = "s = Shape(x)  b = Cast<to=2>(s)  k = Cast<to=7>(b)  y = ConstantOfShape(k)"
    model = parse(f"(float[n] x) => (float y) {{ {nodes} }}")
    planned = plan(model, {"n": (1, 300)})
    assert values(planned)["y"]["size"] == 4 * 255
    check(model, planned, feeds_for(model, n=300))


def test_a_random_length_is_not_taken_for_a_constant():
    nodes = "r = RandomUniform<shape=[1], high=9.0>()  k = Cast<to=7>(r)  y = ConstantOfShape(k)"
    with pytest.raises(PlanError, match="'y' has no bound"):
        plan(parse(f"() => (float y) {{ {nodes} }}"), {})


def test_a_search_that_is_cut_short_errs_on_the_large_side(monkeypatch):
    monkeypatch.setattr("arena.plan._work.may_search", lambda steps: False)
    nodes = "s = Shape(x)  k = Sub(top, s)  t = Concat<axis=0>(s, k)  y = ConstantOfShape(t)"
    model = parse(f"(float[seq] x) => (float y) {{ {nodes} }}", top=[64])
    assert values(plan(model, {"seq": (1, 64)}))["y"]["size"] > 4 * 32**2


def test_a_long_chain_of_arithmetic_on_data_is_planned():
    nodes = " ".join(f"p{i} = Mul(v{i}, v{i})  v{i + 1} = Add(p{i}, v0)" for i in range(40))
    model = parse(f"(int64[2] v0) => (int64[2] v40) {{ {nodes} }}")
    check(model, plan(model, {}), {"v0": np.array([0, -1])})


def test_the_model_is_left_as_it_was():
    model = parse(
        """(float[n] x) => (float[?] y) { k = Constant<value = int64[1] inner {2}>()
            y = local.twice(t)  t = Tile(x, k) }
        <domain: "local", opset_import: ["" : 20]> twice (a) => (b) { b = Add(a, a) }"""
    )
    before = ir.to_proto(model)
    planned = plan(model, {"n": (1, 9)})
    check(model, planned, feeds_for(model, n=9))
    assert ir.to_proto(model) == before


@pytest.mark.parametrize(
    ("kind", "node", "message"),
    [("float", "Resize(x, , k)", "'y' has no bound"), ("int64", "Unsqueeze(x, k)", "rank of 'y'")],
)
def test_a_declared_shape_does_not_stand_in_for_what_data_decides(kind, node, message):
    with pytest.raises(PlanError, match=message):
        plan(parse(f"(float[2] x, {kind}[1] k) => (float[1, 2] y) {{ y = {node} }}"), {})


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
        ("(float[n, 3] x, float[4] z) => (float y) { y = Add(x, z) }", "do not broadcast"),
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
