"""A folded model computes what it did, and looks the same from outside."""

import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import pytest
from numpy.testing import assert_array_equal

import arena
from tests.onnx.fold.support import CheckedFold, assert_same_outputs, model, normal, run

SIZES = pytest.mark.parametrize("copies", [1, 3000], ids=["small", "lazy"])


def test_an_initializer_that_is_an_input_is_no_constant(fold):
    text = """(float[N] w, float[2] unused) => (float[N] y, int64[1] n) {
        y = Neg(w)
        n = Shape(w) }"""
    before = model(text, w=normal(2), unused=normal(2))
    after = fold(before).proto
    assert [tensor.name for tensor in after.graph.initializer] == ["w", "unused"]
    assert_same_outputs(before, after, {"w": normal(5)})


def test_before_ir_version_4_every_initializer_is_a_constant_and_an_input(fold):
    text = "(float[2] x, float[2] w) => (float[2] y) { n = Neg(w)  y = Add(x, n) }"
    folded = fold(model(text, opset=8, ir_version=3, w=normal(2)))
    assert folded.ops == ["Add"]
    assert folded.proto.ir_version == 3
    assert [value.name for value in folded.proto.graph.input] == ["x", "n"]


@pytest.mark.parametrize(
    "call",
    [
        "RandomNormal<shape=[4]>()",
        "RandomUniform<shape=[4], seed=1.0>()",
        "RandomNormalLike(w)",
        "RandomUniformLike(w)",
        "Bernoulli(w)",
        "Dropout(w, half, yes)",
        "local.Noise(w)",
    ],
)
def test_random_operators_are_neither_folded_nor_merged(fold, call):
    text = f"""() => (float[4] y) {{ a = {call}  b = {call}  y = Sub(a, b) }}
        <domain: "local", opset_import: ["": 18]> Noise (x) => (y) {{ y = RandomNormalLike(x) }}"""
    noisy = model(text, w=np.full(4, 0.5, "f"), half=np.float32(0.5), yes=True)
    folded = fold(noisy, runs=False, force=call.partition("(")[0].partition("<")[0])
    assert [reason for _, reason in folded.left] == ["random", "random"]


@pytest.mark.parametrize(("mode", "ops"), [("no", ["Relu"]), ("k", ["Relu", "Dropout"])])
def test_dropout_goes_only_if_it_surely_does_nothing(fold, mode, ops):
    text = f"(float[4] x, bool k) => (float[4] y) {{ r = Relu(x)  y = Dropout(r, half, {mode}) }}"
    assert fold(model(text, half=np.float32(0.5), no=False), runs=False).ops == ops


@SIZES
def test_integer_division_truncates_and_is_exact(fold, copies):
    a, b = np.tile([[-7, 7, -7, 2**62 + 1], [2, -2, -2, 3]], copies)
    text = "() => (int64[N] q, int64[N] r) { q = Div(a, b)  r = Mod(a, b) }"
    folded = fold(model(text, a=a, b=b), runs=False)
    assert folded["q"][-4:].tolist() == [-3, -3, 3, (2**62 + 1) // 3]
    assert folded["r"][-4:].tolist() == [1, -1, -1, (2**62 + 1) % 3]


@SIZES
@pytest.mark.parametrize("op", ["Div", "Mod"])
@pytest.mark.parametrize(("a", "b"), [(1, 0), (-(2**31), -1)])
def test_undefined_integer_division_is_left(fold, op, a, b, copies):
    arrays = {"a": np.int32([5, 6] * copies + [a]), "b": np.int32([1, -1] * copies + [b])}
    text = f"() => (int32[N] y) {{ y = {op}(a, b) }}"
    assert fold(model(text, **arrays), runs=False).left == [(op, "undefined")]


@SIZES
@pytest.mark.parametrize("bad", [np.nan, np.inf, 2.0**31])
def test_a_cast_of_what_no_integer_holds_is_left(fold, bad, copies):
    text = "() => (int32[N] y) { y = Cast<to=6>(a) }"
    assert fold(model(text, a=np.float32([1, 2] * copies + [bad]))).left == [("Cast", "undefined")]


@SIZES
def test_constants_merge_only_if_type_and_bytes_are_equal(fold, copies):
    zero = np.zeros(2 * copies, np.float32)
    last = np.append(zero[1:], np.float32(-0.0))
    text = """(float[1] x, int32[1] i) => (float[N] y, int32[N] z) {
        y = Concat<axis=0>(x, a, b, c)
        z = Concat<axis=0>(i, d) }"""
    folded = fold(model(text, a=zero, b=last, c=zero, d=zero.view(np.int32)))
    assert [tensor.name for tensor in folded.proto.graph.initializer] == ["a", "b", "d"]


def test_the_sign_of_zero_survives_neutral_operands_and_attributes(fold):
    text = """(float[1] x) => (float[N] y) {
        a = Add(x, plus)
        b = Add(x, minus)
        c = LeakyRelu<alpha=0.0>(x)
        d = LeakyRelu<alpha=-0.0>(x)
        y = Concat<axis=0>(a, b, c, d) }"""
    before = model(text, plus=np.float32(0), minus=np.float32(-0.0))
    after = fold(before).proto
    for x in np.float32([[-0.0], [-1]]):
        assert run(after, {"x": x})[0].tobytes() == run(before, {"x": x})[0].tobytes()


@pytest.mark.parametrize(
    ("kind", "there", "back", "casts"),
    [("float16", 1, 10, 0), ("int32", 11, 6, 0), ("float", 10, 1, 2), ("int64", 11, 7, 2)],
)
def test_a_cast_and_its_inverse_go_only_if_nothing_is_lost(fold, kind, there, back, casts):
    text = f"""({kind}[2] x) => ({kind}[2] y) {{
        a = Cast<to={there}>(x)
        b = Cast<to={back}>(a)
        y = Neg(b) }}"""
    assert fold(model(text), runs=False).ops.count("Cast") == casts


def test_empty_tensors_and_scalars_fold(fold):
    text = """() => (float[0,3] t, float s, float[2] c, float e) {
        t = Transpose(empty)
        s = Mul(two, two)
        c = Concat<axis=0>(none, pair)
        e = ReduceSum<keepdims=0>(empty) }"""
    arrays = {"empty": normal(3, 0), "none": normal(0), "pair": normal(2), "two": np.float32(2)}
    assert fold(model(text, **arrays)).ops == []


def test_outputs_keep_their_names_whatever_they_are_merged_with(fold):
    text = """(float[2] x) => (float[2] a, float[2] b, float[2] c, float[2] d, float[2] e,
                               float[2] f, float[2] w, float[2] g) {
        r = Relu(x)
        a = Identity(r)
        b = Relu(x)
        c = Identity(x)
        d = Neg(w)
        e = Neg(w)
        f = Identity(w)
        g = Constant<value = float[2] {1, 2}>() }"""
    assert fold(model(text, w=np.float32([1, 2]))).ops == ["Relu", "Relu", "Identity"]


@pytest.mark.parametrize("rows", [3, 2001])
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "float4_e2m1fn", "str"]
)
def test_unusual_types_keep_their_type_and_bytes(fold, dtype, rows):
    bits = np.random.default_rng(0).integers(0, 16 if "4" in dtype[:6] else 256, (rows, 3))
    if dtype == "str":
        w = np.char.add(bits.astype(str), "é").astype(object)
    else:
        dtype = np.dtype(getattr(ml_dtypes, dtype))
        w = bits.astype(f"u{dtype.itemsize}").view(dtype)
    kind = onnx.TensorProto.DataType.Name(onnx.numpy_helper.from_array(w).data_type).lower()
    text = f"() => ({kind}[N] y) {{ t = Transpose(w)  y = Reshape(t, flat) }}"
    y = fold(model(text, opset=23, ir_version=11, w=w, flat=[-1]), runs=False)["y"]
    assert onnx.numpy_helper.from_array(y) == onnx.numpy_helper.from_array(w.T.reshape(-1))


def test_every_form_of_constant_counts(fold):
    text = """() => (float[2] f, int64[2] i, string[3] s) <float[2] typed = {1, 2}> {
        a = Constant<value_float = 0.5>()
        b = Constant<value_floats = [1.0, 2.0]>()
        c = Constant<value_int = 3>()
        d = Constant<value_ints = [4, 5]>()
        e = Constant<value_strings = ["x", ""]>()
        g = Constant<value = string[1] {"z"}>()
        f = Sum(a, b, typed)
        i = Mul(c, d)
        s = Concat<axis=0>(e, g) }"""
    assert fold(model(text)).ops == []


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (9, "Slice<starts=[1], ends=[9], axes=[2]>(w)"),
        (9, "Clip<min=0.0>(w)"),
        (9, "Pad<pads=[0,1,0,0,0,2], value=3.0>(w)"),
        (11, "Softmax<axis=1>(w)"),
        (11, "ReduceSum<axes=[1]>(w)"),
        (13, "Softmax<axis=1>(w)"),
        (13, "Slice(w, far, farther, axis, back)"),
    ],
)
def test_an_operator_means_what_its_opset_says(fold, opset, call):
    bounds = {"far": [-9], "farther": [-99], "axis": [1], "back": [-1]}
    text = f"() => (float[A,B,C] y) {{ y = {call} }}"
    assert fold(model(text, opset=opset, w=normal(2, 3, 4), **bounds)).ops == []


def test_broadcasting_before_opset_7_starts_at_its_axis(fold):
    text = "() => (float[2,2] y) { y = Add<broadcast=1, axis=0>(a, b) }"
    folded = fold(model(text, opset=6, a=np.zeros((2, 2), "f"), b=np.float32([1, 2])), runs=False)
    assert folded["y"].tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize(
    "call",
    [
        "Gather(w, picks)",
        "Gather<axis=1>(w, picks)",
        "Gather(w, run)",
        "Concat<axis=1>(w, v, w)",
        "Concat<axis=0>(w, row)",
        "Trilu<upper=0>(w, one)",
        "Erf(w)",
        "PRelu(w, row)",
        "Softmax(w)",
        "Softmax<axis=0>(w)",
        "ReduceL2(w, last)",
        "MatMul(w, thin)",
        "CumSum(w, one)",
    ],
)
def test_big_operands_give_the_same_values_in_blocks(fold, call):
    arrays = {"w": normal(1100, 1000), "row": normal(1, 1000), "thin": normal(1000, 3)}
    indices = {"picks": [900, -1, 3, 3], "run": [9, 6, 3, 0], "one": 1, "last": [1]}
    text = f"() => (float[A,B] y) {{ v = Neg(w)  y = {call} }}"
    assert fold(model(text, **arrays, **indices), allowance=1 << 24).ops == []


@pytest.mark.parametrize(
    "call",
    [
        *("Sigmoid(w)", "Softplus(w)", "Softsign(w)", "Mish(w)", "HardSwish(w)", "Asinh(w)"),
        *("Elu<alpha=0.5>(w)", "LeakyRelu(w)", "HardSigmoid<beta=0.25>(w)", "Mean(w, w, row)"),
    ],
)
def test_activations_of_big_operands_stay_lazy(fold, ctx, call):
    text = f"() => (float[A,B] y) {{ y = {call} }}"
    given = model(text, w=normal(300, 300) * 3, row=normal(1, 300))
    arena.onnx.fold(loaded := fold.load(given))
    assert len(loaded.graph) == 0 and ctx.stats().live_bytes < 4096
    assert fold(given).ops == []


@pytest.mark.parametrize(
    "call", ["Gather(w, nine)", "Reshape(w, nine)", "Add(w, nine)", "GatherElements(w, nine)"]
)
def test_an_invalid_node_is_left_for_the_runtime_to_report(fold, call):
    invalid = model(f"() => (float[N] y) {{ y = {call} }}", w=normal(4), nine=[9])
    assert [reason for _, reason in fold(invalid, runs=False).left] == ["undefined"]


@pytest.mark.parametrize(
    "call", ["Constant()", "Reshape(w)", 'Conv("", w)', "Transpose<perm=1.0>(w)", "Neg<odd=1>(w)"]
)
def test_a_malformed_node_stays_as_it_is(fold, call):
    loaded = fold.load(model(f"() => (float[N] y) {{ y = {call} }}", w=normal(4)))
    report = arena.onnx.fold(loaded)
    assert (len(report.left), report.nodes_after) == (1, 1)


def test_a_result_that_the_libraries_dispute_is_left(fold):
    text = """() => (float[1,1,N] y) {
        y = AveragePool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(w) }"""
    disputed = model(text, opset=19, w=normal(1, 1, 7))
    reference = onnx.reference.ReferenceEvaluator(disputed).run(None, {})[0]
    agree = np.array_equal(reference, run(disputed, {})[0])
    assert fold(disputed).left == ([] if agree else [("AveragePool", "undefined")])


def test_unknown_operators_and_opsets_stay_as_they_are(fold):
    text = """() => (float[2] y) {
        unused = local.Print(w)
        a = local.Neg(w)
        b = local.Neg(w)
        y = Add(a, b) }"""
    before = model(text, w=normal(2))
    before.graph.node[1].doc_string = "kept"
    after = fold(before, runs=False).proto
    assert [(n.input, n.doc_string) for n in after.graph.node] == [
        (n.input, n.doc_string) for n in before.graph.node
    ]
    future = fold.load(model("() => (float[2] y) { y = Neg(w) }", opset=999, w=normal(2)))
    assert [left.reason for left in arena.onnx.fold(future).left] == ["unsupported"]


def test_nodes_may_come_in_any_order_but_not_in_a_cycle(fold):
    loaded = fold.load(model("() => (float[2] y) { y = Abs(a)  a = Neg(w) }", w=np.float32([1, 2])))
    arena.onnx.fold(loaded)
    assert_array_equal(loaded.graph.outputs[0].const_value.numpy(), [1, 2])
    with pytest.raises(arena.FormatError, match="cycle"):
        arena.onnx.fold(fold.load(model("() => (float[2] y) { y = Abs(a)  a = Neg(y) }")))


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceL1"])
@pytest.mark.parametrize("length", [2, 100_000])
def test_integers_are_never_stored_as_doubles_round_them(fold, op, length):
    w = np.zeros(length, np.int64)
    w[:2] = 2**53 + 1, 2
    folded = fold(model(f"() => (int64[1] y) {{ y = {op}(w) }}", w=w), runs=False)
    assert folded.ops == [op] or folded["y"].tolist() == [2**53 + 3]


@pytest.mark.parametrize("op", ["L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare"])
@pytest.mark.parametrize("axes", [[], [1], [-1, 0], [2, 1]])
def test_a_reduction_over_any_axes_needs_no_room_for_its_operand(tmp_path, op, axes):
    y = f"float{['A'] * (3 - len(axes))} y" if axes else "float y"
    text = f"() => ({y}) {{ y = Reduce{op}<keepdims=0>(w, axes) }}".replace("'A'", "?")
    before = model(text, w=normal(1, 700, 600), axes=np.array(axes, np.int64))
    with arena.Context(budget="1MiB") as ctx:
        assert CheckedFold(ctx, tmp_path)(before, tolerance=1e-3).ops == []


def test_a_reduction_that_is_asked_to_do_nothing_sums_nothing(fold):
    text = "() => (float[A,B] y) { y = ReduceSum<noop_with_empty_axes=1>(w) }"
    assert fold(model(text, w=normal(700, 600))).ops == []


def test_reshaping_a_packed_tensor_keeps_its_bytes_in_the_file(tmp_path):
    w = (np.arange(1 << 22) % 15).astype(ml_dtypes.uint4)
    text = "() => (uint4[A,B] y) { y = Reshape(w, shape) }"
    with arena.Context(budget="1MiB") as ctx:
        folded = CheckedFold(ctx, tmp_path)(model(text, opset=21, w=w, shape=[-1, 64]), runs=False)
    assert_array_equal(folded["y"], w.reshape(-1, 64))


def trained(tie):
    text = "(float[2] x) => (float[2] y) { n = Neg(w)  loss = Mul(x, n)  y = Add(x, n) }"
    proto = model(text, w=normal(2), rate=np.float32(0.1))
    proto.opset_import.add(domain="ai.onnx.preview.training", version=1)
    gradient = onnx.helper.make_node(
        "Gradient",
        ["w", "x"],
        ["dw"],
        domain="ai.onnx.preview.training",
        xs=["w"],
        zs=["x"],
        y="loss",
    )
    if tie == "Gradient":
        proto.graph.node.append(gradient)
    else:
        training = proto.training_info.add(update_binding=[{"key": "w", "value": "next"}])
        training.algorithm.node.extend(
            [gradient, onnx.helper.make_node("Mul", ["dw", "rate"], ["next"])]
        )
    return proto


@pytest.mark.parametrize("tie", ["Gradient", "training_info"])
def test_a_model_made_for_training_is_left_whole(fold, tie):
    before = trained(tie)
    clone = fold.load(before).clone()
    report = arena.onnx.fold(clone)
    assert [left.reason for left in report.left] == ["unsupported"]
    after = fold.proto(clone)
    assert [n.op_type for n in after.graph.node] == [n.op_type for n in before.graph.node]
    assert after.graph.initializer == before.graph.initializer
    assert after.training_info == before.training_info


def test_scales_that_an_annotation_names_are_not_merged(fold):
    text = "(float[2] x) => (float[2] y) { h = Mul(x, a)  y = Mul(h, b) }"
    before = model(text, a=np.float32(2), b=np.float32(2))
    scale = {"key": "SCALE_TENSOR", "value": "b"}
    before.graph.quantization_annotation.add(tensor_name="h", quant_parameter_tensor_names=[scale])
    assert fold(before)["b"] == 2


def test_a_sparse_initializer_does_not_become_an_output(fold):
    before = model("() => (float[4] y) { y = Identity(w) }")
    parts = onnx.numpy_helper.from_array(normal(2), "w"), onnx.numpy_helper.from_array(np.arange(2))
    before.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [4]))
    loaded = fold.load(before)
    arena.onnx.fold(loaded)
    assert_same_outputs(before, fold.proto(loaded), {})
