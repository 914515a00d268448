"""What is left for its cost, and how the user changes that."""

import json

import numpy as np
import pytest

import arena
from tests.onnx.fold.support import model, normal

TIED = """(int64[2] i, float[2,256] x) => (float[2,256] e, float[2,512] y) {
    e = Gather(w, i)
    t = Transpose(w)
    y = MatMul(x, t) }"""


def test_tied_weights_are_not_stored_twice(fold):
    tied = model(TIED, w=normal(512, 256))
    assert fold(tied).left == [("Transpose", "growth")]
    assert "Transpose" not in fold(tied, allowance=512 << 10).ops
    assert "Transpose" not in fold(tied, force=["Transpose"]).ops


def test_slices_that_together_replace_their_weight_are_folded(fold):
    text = """(float[2,256] x) => (float[2,256] y) {
        q = Slice(w, zero, cut)
        k = Slice(w, cut, end)
        a = MatMul(x, q)
        y = MatMul(a, k) }"""
    folded = fold(model(text, w=normal(512, 256), zero=[0], cut=[256], end=[512]), allowance=0)
    assert folded.ops == ["MatMul", "MatMul"]
    assert [tensor.name for tensor in folded.proto.graph.initializer] == ["q", "k"]


def test_an_expression_is_folded_up_to_the_node_that_inflates_it(fold):
    text = """(float[1] x) => (float[8,200,300] y) {
        t = Transpose(w)
        e = Expand(t, shape)
        n = Neg(e)
        y = Add(x, n) }"""
    folded = fold(model(text, w=normal(300, 200), shape=[8, 1, 1]))
    assert folded.ops == ["Expand", "Neg", "Add"]
    assert folded.report.bytes_after == folded.report.bytes_before


def test_many_small_folds_share_one_allowance(fold):
    nodes = "".join(f"c{i} = ConstantOfShape<value=float[1] {{{i}}}>(n) " for i in range(40))
    names = ", ".join(f"c{i}" for i in range(40))
    text = f"(float[1] x) => (float[N] y) {{ {nodes} y = Sum(x, {names}) }}"
    folded = fold(model(text, n=[4096]))
    assert (folded.report.folded, len(folded.left)) == ({"ConstantOfShape": 4}, 36)


@pytest.mark.parametrize(
    "call",
    [
        "ConstantOfShape(huge)",
        "Expand(w, huge)",
        "Tile(w, huge)",
        "Range(zero, far, one)",
        "Pad(w, wide)",
        'Resize(w, "", "", huge)',
        "OneHot(index, far, pair)",
    ],
)
def test_a_huge_result_is_left_before_it_is_computed(fold, ctx, call):
    numbers = {"zero": 0, "one": 1, "far": 10**12}
    sizes = {"huge": [1 << 20] * 2, "wide": [1 << 20] * 4, "index": [0], "pair": normal(2)}
    text = f"(float[1] x) => (float[N,M] y) {{ c = {call}  y = Add(x, c) }}"
    folded = fold(model(text, w=normal(1, 1), **numbers, **sizes), runs=False)
    assert folded.left == [(call.partition("(")[0], "growth")]
    assert ctx.stats().peak_resident_bytes < 1 << 20


@pytest.mark.parametrize(
    "call",
    ["GlobalMaxPool(c)", "MaxPool<kernel_shape=[30000,30000]>(c)", "ReduceSum(c)", "MatMul(c, c)"],
)
def test_work_on_a_huge_broadcast_is_left(fold, ctx, call):
    text = f"() => (float[A,B,C,D] y) {{ c = Expand(w, huge)  r = {call}  y = ReduceMax(r) }}"
    folded = fold(model(text, w=normal(1), huge=[1, 1, 30000, 30000]), runs=False)
    assert (call.partition("(")[0].partition("<")[0], "work") in folded.left
    assert ctx.stats().peak_resident_bytes < 1 << 20


def test_the_limit_on_work_can_be_set(fold):
    product = model("() => (float[50,50] y) { y = MatMul(w, w) }", w=normal(50, 50))
    assert fold(product, work=100_000).left == [("MatMul", "work")]
    assert fold(product, work=200_000).ops == []
    assert fold(product, work=0, force=["MatMul"]).ops == []


@pytest.mark.parametrize("width", [16, 400])
@pytest.mark.parametrize(
    ("call", "dtype"),
    [("DequantizeLinear(w, scale)", "i1"), ("Cast<to=1>(w)", "f2"), ("Cast<to=1>(w)", "i1")],
)
def test_a_small_type_stays_unless_its_operator_is_forced(fold, call, dtype, width):
    text = f"""(float[1,{width}] x) => (float[1,{width}] y) {{
        d = {call}
        t = Transpose(d)
        y = MatMul(x, t) }}"""
    op = call.partition("(")[0].partition("<")[0]
    quantised = model(text, w=normal(width, width, dtype=dtype), scale=np.float32(0.1))
    assert (op, "quantised") in fold(quantised, allowance=1 << 30).left
    assert fold(quantised, force=[op]).ops == ["MatMul"]


def test_a_weight_is_quantised_ahead_of_time_and_not_dequantised(fold):
    text = """(float[1,8] x) => (float[1,8] y) {
        q = QuantizeLinear(w, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        y = MatMul(x, d) }"""
    folded = fold(model(text, w=normal(8, 8), scale=np.float32(0.1), zero=np.int8(0)))
    assert (folded.ops, folded["q"].dtype) == (["DequantizeLinear", "MatMul"], np.int8)


def test_a_detour_through_a_wider_type_is_folded(fold):
    text = "() => (float16[N] y) { a = Cast<to=1>(w)  b = Mul(a, a)  y = Cast<to=10>(b) }"
    assert fold(model(text, w=normal(90000, dtype="f2")), tolerance=1e-3).ops == []


@pytest.mark.parametrize("size", [4, 400, 40000])
def test_a_new_infinity_is_rolled_back_and_an_old_one_is_not(fold, ctx, size):
    text = "() => (float[N] y) { y = Div(two, w) }"
    w = np.append(normal(size), np.float32(0))
    loaded = fold.load(model(text, two=np.float32(2), w=w))
    blobs = ctx.stats().live_blobs
    assert [left.reason for left in arena.onnx.fold(loaded).left] == ["non-finite"]
    assert ctx.stats().live_blobs == blobs
    assert fold(model(text, two=np.float32(np.inf), w=w)).ops == []


@pytest.mark.parametrize(("every", "ops"), [(1, ["NonZero"]), (1000, [])])
def test_a_size_that_only_computing_tells_is_judged_afterwards(fold, every, ops):
    text = "() => (int64[1,N] y) { y = NonZero(mask) }"
    assert fold(model(text, mask=np.arange(100_000) % every == 0)).ops == ops


@pytest.mark.parametrize("op", ["Neg", "Identity", "Constant", "Mul"])
def test_a_skipped_operator_stays(fold, op):
    text = """(float[1,2] x) => (float[1,2] y) {
        c = Constant<value = float[2] {1, 2}>()
        n = Neg(w)
        i = Identity(x)
        g = Gemm(i, n)
        y = Mul(g, c) }"""
    assert fold(model(text, w=normal(2, 2))).ops == ["Gemm"]
    assert op in fold(model(text, w=normal(2, 2)), skip=op).ops


def test_the_report_reads_as_text_and_as_json(fold):
    report = fold(model(TIED.replace("t = T", "n = Identity(x)  t = T"), w=normal(512, 256))).report
    assert "left: Transpose" in str(report)
    assert json.loads(json.dumps(report.to_dict())) == {
        "folded": {"Identity": 1},
        "left": [
            {
                "op": "Transpose",
                "name": report.left[0].name,
                "reason": "growth",
                "detail": "it would add 524,288 bytes, and 65,536 remain of the allowance",
            }
        ],
        "nodes_before": 4,
        "nodes_after": 3,
        "bytes_before": 524_288,
        "bytes_after": 524_288,
    }


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"allowance": -1}, ValueError),
        ({"allowance": 1.5}, TypeError),
        ({"work": 1.5}, TypeError),
        ({"skip": [1]}, TypeError),
        ({"skip": ["Add"], "force": ["Add"]}, ValueError),
    ],
)
def test_a_senseless_policy_is_refused(options, error):
    with pytest.raises(error):
        arena.FoldPolicy(**options)


@pytest.mark.parametrize(("dtype", "left"), [(np.int8, [("Cast", "quantised")]), (np.int32, [])])
def test_integer_weights_stay_narrow_and_indices_need_not(fold, dtype, left):
    text = "() => (int64[1024] y) { y = Cast<to=7>(w) }"
    assert fold(model(text, w=np.arange(1024).astype(dtype))).left == left
