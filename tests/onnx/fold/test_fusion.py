import numpy as np
import pytest

from tests.onnx.fold.support import model, normal


def norm(channels, suffix="", dtype=np.float32):
    arrays = [normal(channels, seed=seed + len(suffix) * 4, dtype=dtype) for seed in range(4)]
    arrays[3] = np.abs(arrays[3]) + dtype(0.5)
    return {name + suffix: array for name, array in zip("gbmv", arrays, strict=True)}


@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("bias", ["", ", c"])
@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose"])
def test_norm_scale_and_shift_follow_the_output_channels(fold, layer, bias, groups, width):
    outputs = 2 * width
    shape = (outputs, width // groups) if layer == "Conv" else (width, outputs // groups)
    text = f"""(float[N,{width},5,5] x) => (float[N,{outputs},H,W] y) {{
        a = {layer}<group={groups}>(x, w{bias})
        n = BatchNormalization<epsilon=0.1>(a, g, b, m, v)
        p = Mul(s, n)
        y = Add(p, t) }}"""
    scales = {"s": normal(outputs, 1, 1), "t": normal(1, outputs, 1, 1), "c": normal(outputs)}
    folded = fold(model(text, w=normal(*shape, 3, 3), **norm(outputs), **scales), allowance=1024)
    assert folded.ops == [layer]
    assert len(folded.proto.graph.initializer) == 2


@pytest.mark.parametrize("bias", [(), (1,), (5,), (1, 5), (3, 1), (3, 5), None])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_keeps_its_attributes(fold, trans_a, trans_b, bias):
    text = f"""(float[{"5,3" if trans_a else "3,5"}] x) => (float[3,5] y) {{
        a = Gemm<alpha=0.5, beta=-3.0, transA={trans_a}, transB={trans_b}>(
            x, w{"" if bias is None else ", c"})
        y = BatchNormalization(a, g, b, m, v) }}"""
    assert fold(model(text, w=normal(5, 5), c=normal(*bias or ()), **norm(5))).ops == ["Gemm"]


SHARED = """(float[1,64,3,3] x) => (float[1,64,1,1] y, float[1,64,1,1] z) {
    r = Relu(x)
    a = Conv(x, w)
    c = Conv(r, w)
    y = BatchNormalization(a, g, b, m, v)
    z = BatchNormalization(c, g2, b2, m2, v2) }"""


def test_a_shared_weight_is_copied_only_if_the_allowance_covers_it(fold):
    shared = model(SHARED, w=normal(64, 64, 3, 3), **norm(64), **norm(64, "2"))
    assert fold(shared).left == [("BatchNormalization", "growth")] * 2
    assert fold(shared, allowance=1 << 20).ops == ["Relu", "Conv", "Conv"]


def test_weights_that_are_equal_by_chance_are_both_fused(fold):
    weights = {"w": normal(64, 64, 3, 3), "w2": normal(64, 64, 3, 3)}
    twins = model(SHARED.replace("(r, w)", "(r, w2)"), **weights, **norm(64), **norm(64, "2"))
    assert fold(twins).ops == ["Relu", "Conv", "Conv"]


@pytest.mark.parametrize(
    "other_use",
    [
        "z = Identity(a)",
        "z = Relu(a)",
        """z = If(k) <then_branch = t () => (float[1,4,3,3] p) { p = Neg(a) },
                      else_branch = e () => (float[1,4,3,3] q) { q = Neg(x) }>""",
    ],
)
def test_a_result_with_another_use_is_not_fused(fold, other_use):
    text = f"""(float[1,4,3,3] x, bool k) => (float[1,4,3,3] y, float[1,4,3,3] z) {{
        a = Conv(x, w)
        y = BatchNormalization(a, g, b, m, v)
        {other_use} }}"""
    assert fold(model(text, w=normal(4, 4, 1, 1), **norm(4))).left == [
        ("BatchNormalization", "shared")
    ]


@pytest.mark.parametrize("width", [4, 80])
@pytest.mark.parametrize(("weight", "fused"), [(0.01, True), (1000, False)])
def test_float16_with_no_variance_gains_no_infinity(fold, weight, fused, width):
    text = f"""(float16[1,{width},2,2] x) => (float16[1,{width},2,2] y) {{
        a = Conv(x, w)
        y = BatchNormalization<epsilon=1e-8>(a, g, b, m, v) }}"""
    ones = np.ones(width, np.float16)
    w = np.full((width, width, 1, 1), weight, np.float16)
    half = model(text, w=w, g=ones, b=ones, m=ones * 0, v=ones * 0)
    folded = fold(half, tolerance=1e-2)
    assert folded.left == ([] if fused else [("BatchNormalization", "non-finite")])
    assert np.isfinite(folded["w"]).all()


@pytest.mark.parametrize("width", [4, 80])
def test_float16_weights_are_not_scaled_until_they_vanish(fold, width):
    text = f"(float16[2,{width}] x) => (float16[2,{width}] y) {{ a = Gemm(x, w)  y = Div(a, k) }}"
    half = model(text, w=normal(width, width, dtype="f2") / 100, k=np.float16(60000))
    assert fold(half).left == [("Div", "unsupported")]


@pytest.mark.parametrize("shape", [(4,), (4, 1), (4, 4, 4), (2, 4, 1, 1), (1, 1, 4, 1, 1)])
def test_a_factor_that_is_not_per_channel_is_not_fused(fold, shape):
    result = ",".join(map(str, np.broadcast_shapes(shape, (1, 4, 4, 4))))
    text = f"(float[1,4,4,4] x) => (float[{result}] y) {{ a = Conv(x, w)  y = Mul(a, s) }}"
    assert fold(model(text, w=normal(4, 4, 1, 1), s=normal(*shape))).ops == ["Conv", "Mul"]


def test_a_norm_in_training_is_not_fused(fold):
    text = """(float[2,4,3,3] x) => (float[2,4,3,3] y) {
        a = Conv(x, w)
        y, mean, variance = BatchNormalization<training_mode=1>(a, g, b, m, v) }"""
    assert fold(model(text, w=normal(4, 4, 1, 1), **norm(4))).ops == ["Conv", "BatchNormalization"]


@pytest.mark.parametrize(
    ("pads", "fill", "ops"),
    [
        ([0, 0, 1, 2, 0, 0, 0, 1], 0, ["Conv"]),
        ([0, 0, 1, 2, 0, 0, 0, 1], 1, ["Pad", "Conv"]),
        ([0, 0, -1, 2, 0, 0, 0, 1], 0, ["Pad", "Conv"]),
        ([1, 0, 0, 0, 0, 0, 0, 0], 0, ["Pad", "Conv"]),
    ],
)
def test_only_zeros_around_the_image_become_the_padding_of_a_conv(fold, pads, fill, ops):
    text = """(float[1,2,5,5] x) => (float[N,2,H,W] y) {
        a = Pad(x, pads, fill)
        y = Conv<pads=[1,0,0,1]>(a, w) }"""
    assert fold(model(text, pads=pads, fill=np.float32(fill), w=normal(2, 2, 3, 3))).ops == ops


def test_a_dense_layer_with_a_norm_becomes_one_gemm(fold):
    text = """(float[3,N] x) => (float[N,5] y) {
        t = Transpose(x)
        a = MatMul(t, w)
        c = Add(bias, a)
        y = BatchNormalization(c, g, b, m, v) }"""
    assert fold(model(text, w=normal(3, 5), bias=normal(5), **norm(5))).ops == ["Gemm"]


@pytest.mark.parametrize(
    ("shape", "perm", "op"),
    [
        ("N,1,4", [0, 2, 1], "Reshape"),
        ("N,1,4", [1, 0, 2], "Reshape"),
        ("N,3,4", [0, 2, 1], "Transpose"),
        ("N,1,M", [0, 2, 1], "Transpose"),
        ("1,0,4", [1, 0, 2], "Transpose"),
    ],
)
def test_a_transpose_that_moves_only_axes_of_length_one_is_a_reshape(fold, shape, perm, op):
    text = f"(float[{shape}] x) => (float[A,B,C] y) {{ y = Transpose<perm={perm}>(x) }}"
    assert fold(model(text)).ops == [op]


@pytest.mark.parametrize(
    ("call", "left"),
    [("Sub(a, k)", []), ("Div(a, k)", []), ("Sub(k, a)", ["Sub"]), ("Div(k, a)", ["Div"])],
)
def test_a_subtracted_mean_and_a_divisor_are_fused(fold, call, left):
    text = f"(float[N,4,5,5] x) => (float[N,4,3,3] y) {{ a = Conv(x, w)  y = {call} }}"
    assert fold(model(text, w=normal(4, 4, 3, 3), k=normal(4, 1, 1))).ops == ["Conv", *left]


@pytest.mark.parametrize(
    ("shape", "ops"), [("N,4", ["Gemm"]), ("N,4,4", ["MatMul", "BatchNormalization"])]
)
def test_a_norm_is_fused_into_a_product_of_matrices_only(fold, shape, ops):
    text = f"""(float[{shape}] x) => (float[{shape}] y) {{
        a = MatMul(x, w)  y = BatchNormalization(a, g, b, m, v) }}"""
    assert fold(model(text, w=normal(4, 4), **norm(4))).ops == ops


def test_the_report_says_when_weights_that_are_inputs_stand_in_the_way(fold):
    text = """(float[N,4] x, float[4,4] w, float[4] k) => (float[N,4] y) {
        a = Gemm(x, w)  n = BatchNormalization(a, g, b, m, v)  o = Neg(k)  y = Add(n, o) }"""
    folded = fold(model(text, w=normal(4, 4), k=normal(4), **norm(4)))
    assert folded.left == [("BatchNormalization", "overridable"), ("Neg", "overridable")]


def test_a_shift_that_rounds_is_not_fused(fold):
    text = "(float[N,2] x) => (float[N,2] y) { g = Gemm(x, w)  s = Add(g, big)  y = Sub(s, big) }"
    assert fold(model(text, w=normal(2, 2), big=np.float32(3 << 22))).ops == ["Gemm", "Add", "Sub"]
