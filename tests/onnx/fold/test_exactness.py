"""What a step function reads has onnxruntime's bits, or is left."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arena
from arena._host import one_node
from tests.onnx.fold.support import feeds_for, model, normal, run

POWERS = np.float32(2) ** np.arange(-60, 60, dtype="f4")
RAMP = np.linspace(0.01, 9, 5000, dtype="f4")
LOG2 = "l = Log(w)  u = Log(two)  e = Div(l, u)"
TWO = np.float32(2)


def folded_exactly(fold, proto, feeds=None):
    folded = fold(proto, runs=False)
    feeds = feeds or feeds_for(proto)
    for got, want in zip(run(folded.proto, feeds), run(proto, feeds), strict=True):
        assert_array_equal(got, want, strict=True)
    return folded


@pytest.mark.parametrize(
    "step",
    [
        "s = Floor(e)",
        "s = Ceil(e)",
        "s = Cast<to=7>(e)",
        "s = CastLike(e, one)",
        "s = GreaterOrEqual(e, whole)",
        "d = Sub(e, whole)  s = Sign(d)",
        "d = Sub(e, whole)  s = Cast<to=9>(d)",
        "d = Sub(e, whole)  s = NonZero(d)",
        "d = Sub(e, whole)  s = ArgMax(d)",
        "s = Mod<fmod=1>(e, two)",
    ],
)
def test_a_constant_step_is_folded_to_onnxruntimes_value(fold, step):
    text = f"() => (float[A] y) {{ {LOG2} {step} f = Cast<to=1>(s) y = Reshape(f, flat) }}"
    proto = model(text, w=POWERS, two=TWO, one=1, whole=np.log2(POWERS), flat=[-1])
    assert folded_exactly(fold, proto).ops == []


@pytest.mark.parametrize(
    "op",
    ["Log", "Exp", "Sqrt", "Reciprocal", "Tanh", "Sigmoid", "Sin", "Erf", "Softmax", "ReduceSum"],
)
def test_a_step_at_run_time_reads_onnxruntimes_bits(fold, op):
    text = (
        f"(float[1] x) => (float[A] e, float[A] y) {{ e = {op}(w)  p = Mul(x, e)  y = Round(p) }}"
    )
    assert folded_exactly(fold, model(text, w=RAMP)).ops == ["Mul", "Round"]


@pytest.mark.parametrize("test", ["r = Sqrt(d)  y = IsNaN(r)", "r = Div(x, d)  y = IsInf(r)"])
def test_a_last_bit_does_not_decide_what_is_finite(fold, test):
    text = f"(float[A] x) => (bool[A] y) {{ e = Tanh(w)  d = Sub(e, x)  {test} }}"
    (x,) = run(model("() => (float[A] e) { e = Tanh(w) }", w=RAMP), {})
    assert "Tanh" not in folded_exactly(fold, model(text, w=RAMP), {"x": x}).ops


BRANCHES = """then_branch = a () => (float[A] t) {{ {} }},
    else_branch = b () => (float[A] f) {{ f = Neg(x) }}"""
BODY = "body = b (int64 i, bool c, float[A] p, float[A] q) => (bool d, float[A] r, float[A] s)"
CALLED = '<domain: "local", opset_import: ["": 18]>'


@pytest.mark.parametrize(
    "nodes, functions",
    [
        (f"{LOG2} y = If<{BRANCHES.format('m = Mul(e, x)  t = Floor(m)')}>(flag)", ""),
        (f"t0 = If<{BRANCHES.format(f'{LOG2} t = Mul(e, x)')}>(flag)  y = Floor(t0)", ""),
        (  # It reaches the step in the second iteration.
            f"""{LOG2} y, z = Loop<{BODY} {{ d = Identity(c)  r = Floor(q)  s = Mul(e, x) }}>
            (trips, flag, x, x)""",
            "",
        ),
        (
            f"{LOG2} y = local.Down(e, x)",
            f"{CALLED} Down (a, b) => (c) {{ m = Mul(a, b)  c = Floor(m) }}",
        ),
        (
            "e = local.Log2(w, two)  m = Mul(e, x)  y = Floor(m)",
            f"{CALLED} Log2 (w, two) => (e) {{ {LOG2} }}",
        ),
        (
            f"t = Log(w)  {LOG2}  m = Mul(e, x)  s = Floor(m)  o = Shape(t)  y = Reshape(s, o)",
            "",
        ),
    ],
)
def test_a_step_counts_through_subgraphs_and_functions(fold, nodes, functions):
    text = f"(float[A] x, bool flag) => (float[A] y) {{ {nodes} }} {functions}"
    feeds = {"x": np.ones_like(POWERS), "flag": np.array(True)}
    folded = folded_exactly(fold, model(text, w=POWERS, two=TWO, trips=2), feeds)
    assert "Log" not in folded.ops


def test_a_repeat_does_not_take_the_bits_of_a_node_that_no_step_reads(fold):
    text = f"() => (float[A] twin, float[A] y) {{ t = Log(w) twin = Neg(t) {LOG2} y = Floor(e) }}"
    proto = model(text, w=POWERS[60:90], two=TWO)
    assert_array_equal(fold(proto)["y"], run(proto, {})[1])


def test_halves_are_folded_only_where_no_rounding_is_at_stake(fold):
    text = "() => (float16[A] y) { q = Div(w, d)  p = Mul(q, d)  y = Floor(p) }"
    w = np.arange(1, 200, dtype="f2")
    assert ("Div", "undefined") in folded_exactly(fold, model(text, w=w, d=np.float16(7))).left
    assert folded_exactly(fold, model(text, w=w, d=np.float16(4))).ops == []


def test_a_node_that_only_rounds_halves_stays(fold):
    nodes = "d = Sub(x, w)  t = Transpose(d)  u = Transpose(t)  p = Mul(u, w)  y = Floor(p)"
    text = f"(float16[70,70] x) => (float16[70,70] y) {{ {nodes} }}"
    folded_exactly(fold, model(text, w=normal(70, 70, dtype="f2") * 9))


@pytest.mark.parametrize("buckets, farthest", [(32, 128), (256, 512)])
def test_position_buckets_of_a_fixed_length_are_onnxruntimes(fold, buckets, farthest):
    text = """(float[600] x) => (float[A] y) {
        n = Size(x)  r = Range(one, n, one)  f = Cast<to=1>(r)  q = Div(f, near)  l = Log(q)
        u = Log(ratio)  d = Div(l, u)  m = Mul(d, near)  i = Cast<to=7>(m)
        y = Gather(table, i) }"""
    near = np.float32(buckets // 4)
    proto = model(text, one=1, near=near, ratio=farthest / near, table=normal(400))
    assert folded_exactly(fold, proto).ops == []


@pytest.mark.parametrize("rows", [1, 8])
def test_a_product_has_onnxruntimes_bits_or_is_left(fold, rows):
    text = "() => (float[A,B] p, float[A,B] y) { p = MatMul(a, b)  y = Floor(p) }"
    folded_exactly(fold, model(text, a=normal(rows, 600), b=normal(600, 16)))


def test_no_fusion_changes_what_a_step_reads(fold):
    def network(last):
        nodes = f"c = Conv(x, w)  m = Mul(c, gain)  r = Relu(m)  {last}"
        text = f"(float[N,4,6,6] x) => (float[A,B,C,D] y) {{ {nodes} }}"
        return model(text, w=normal(4, 4, 3, 3), gain=normal(4, 1, 1))

    assert folded_exactly(fold, network("y = Sign(r)")).left == [("Mul", "undefined")]
    assert "Mul" not in fold(network("y = Sign(r)"), force={"Mul"}).ops
    only_the_shape = "s = Shape(r)  b = Greater(s, s)  i = Where(b, s, s)  y = Reshape(r, i)"
    assert "Mul" not in fold(network(only_the_shape)).ops


@pytest.mark.parametrize("filters", [(8, 64, 3, 3), (96, 40, 1, 5), (8, 300, 1, 1), (4, 1, 3, 11)])
def test_padding_joins_a_convolution_only_where_its_sums_stay(fold, filters):
    nodes = "p = Pad(x, pads)  c = Conv(p, w)  y = Floor(c)"
    text = f"(float[1,{filters[1]},9,9] x) => (float[A,B,C,D] c, float[A,B,C,D] y) {{ {nodes} }}"
    folded = folded_exactly(fold, model(text, w=normal(*filters), pads=[0, 0, 1, 1] * 2))
    assert ("Pad" in folded.ops) == (filters[1] in (1, 300))


@pytest.mark.parametrize("call", ["session", "run"])
@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Exception: std::bad_alloc")])
def test_a_lack_of_memory_is_raised_and_leaves_no_verdict(fold, monkeypatch, call, error):
    def fail(*_):
        raise error

    loaded = fold.load(model("() => (float[A] y) { y = Erf(w) }", w=RAMP))
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(one_node, call, fail)
        arena.onnx.fold(loaded)
    assert arena.onnx.fold(loaded).nodes_after == 0
