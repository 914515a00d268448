import numpy as np
import pytest

from tests.onnx.fold.support import assert_same_outputs, model, normal, run

INDICES = {"zero": [0], "one": [1], "two": [2], "heads": [2, 3], "rest": [-1]}


def test_known_lengths_fold_beside_unknown_ones(fold):
    text = """(float[N,4,6] x) => (int64[1] y) {
        r = Relu(x)
        s = Shape(r)
        a = Gather(s, one)
        b = Gather(s, two)
        y = Mul(a, b) }"""
    folded = fold(model(text, **INDICES))
    assert (folded.ops, folded["y"].tolist()) == ([], [24])


def test_a_reshape_that_keeps_unknown_lengths_needs_no_arithmetic(fold):
    text = """(float[B,S,4] x) => (float[B,S,2,3] y) {
        s = Shape(x)
        lead = Slice(s, zero, two)
        target = Concat<axis=0>(lead, heads)
        m = MatMul(x, w)
        y = Reshape(m, target) }"""
    before = model(text, w=normal(4, 6), **INDICES)
    folded = fold(before)
    assert folded.ops == ["MatMul", "Reshape"]
    for shape in (1, 5, 4), (0, 5, 4), (3, 0, 4):
        assert_same_outputs(before, folded.proto, {"x": normal(*shape)})


def test_equal_names_of_dimensions_prove_nothing(fold):
    text = "(float[N,N] x, float[N,N] z) => (float[N,N] y) { s = Shape(z)  y = Reshape(x, s) }"
    before = model(text)
    assert_same_outputs(before, fold(before).proto, {"x": normal(2, 6), "z": normal(4, 3)})


def test_stale_declarations_are_not_believed(fold):
    text = "(float[N,3] x) => (int64[2] y) <float[1,3] r> { r = Relu(x)  y = Shape(r) }"
    assert fold(model(text), runs=False).ops == ["Relu", "Shape"]


@pytest.mark.parametrize(
    ("given", "declared", "believed"),
    [("2,3", "2,8", True), ("N,3", "N,8", True), ("N,3", "2,8", False), ("N,M", "K,1", False)],
)
def test_an_unknown_operator_is_believed_unless_it_looks_stale(fold, given, declared, believed):
    text = f"""(float[{given}] x) => (int64[1] y) <float[{declared}] r> {{
        r = local.Custom(x)
        y = Shape<start=1>(r) }}"""
    assert ("Shape" not in fold(model(text), runs=False).ops) == believed


def test_a_length_that_may_be_broadcast_is_not_taken_for_either_operand(fold):
    text = """(float[A] x, float[B] z) => (int64[3] y) {
        m = Add(x, z)
        a = Shape(x)
        b = Shape(z)
        c = Shape(m)
        y = Concat<axis=0>(a, b, c) }"""
    before = model(text)
    after = fold(before).proto
    for a, b in (1, 4), (4, 1):
        assert_same_outputs(before, after, {"x": normal(a), "z": normal(b)})


@pytest.mark.parametrize("length", range(3, 8))
@pytest.mark.parametrize(
    "call",
    [
        "MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[1], strides=[3], ceil_mode=1>(x)",
        'MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
        'ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, w)',
        'Resize(x, "", scales)',
    ],
)
def test_a_folded_shape_is_the_one_that_the_runtime_gives(fold, call, length):
    text = f"(float[1,1,{length}] x) => (int64[3] y) {{ r = {call}  y = Shape(r) }}"
    fold(model(text, w=normal(1, 1, 2), scales=np.float32([1, 1, 1.4])))


def test_shapes_that_depend_on_big_constants_fold_in_a_later_round(fold):
    text = """(float[1] x) => (int64[1] y) {
        found = NonZero(mask)
        n = Shape<start=1>(found)
        e = Expand(x, n)
        y = Shape(e) }"""
    assert fold(model(text, mask=np.arange(9000) % 3 == 0))["y"].tolist() == [3000]


def test_shapes_are_followed_through_each_call_on_its_own(fold):
    text = """(float[N,2,3] a, float[4,5,6] b) => (int64[2] s, int64[3] t, int64[3] open) {
        p = local.Outer<order=[0,2,1]>(a)  s = Shape<start=1>(p)  open = Shape(p)
        q = local.Outer<order=[2,1,0]>(b)  t = Shape(q) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <order> (x) => (y) {
            r = local.Inner(x)  y = Transpose<perm: ints=@order>(r) }
        <domain: "local", opset_import: ["": 18]> Inner (x) => (y) {
            shape = Shape(x)  r = Relu(x)  y = Expand(r, shape) }"""
    folded = fold(model(text))
    assert folded.ops == ["Outer", "Shape"]
    assert (folded["s"].tolist(), folded["t"].tolist()) == ([3, 2], [6, 5, 4])


def test_an_attribute_that_a_function_only_passes_on_tells_no_shape(fold):
    text = """(float[2,3] x) => (int64[2] y) { y = local.Outer<exact=0>(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <exact> (x) => (y) {
            r = local.Inner<exact: int=@exact>(x)  y = Shape(r) }
        <domain: "local", opset_import: ["": 18]> Inner <exact> (x) => (y) {
            to = Constant<value_ints=[0,3]>()  y = Reshape<allowzero: int=@exact>(x, to) }"""
    assert run(fold(model(text)).proto, {"x": normal(2, 3)})[0].tolist() == [2, 3]
