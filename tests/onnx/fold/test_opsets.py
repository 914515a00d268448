"""A fold reads each node as its opset defines it, and writes only what will load."""

import ml_dtypes
import numpy as np
import onnx
import onnx.reference
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arena
from arena.onnx._fold.opsets import KERNEL_TYPES
from tests.onnx.fold.support import assert_same_outputs, model, normal, run

NORM = {"g": normal(4), "b": normal(4, seed=1), "m": normal(4, seed=2), "v": np.ones(4, "f")}


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="onnx has no Gemm 29")
@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ((2, 4, 3), "a = Gemm(x, w)  y = BatchNormalization(a, g, b, m, v)"),
        ((3,), "a = Gemm(x, w)  y = Mul(a, row)"),
        ((2, 3), "a = MatMul(x, w)  y = Add(a, b)"),
        ((2, 3), "a = MatMul(x, w)  y = BatchNormalization(a, g, b, m, v)"),
        ((3, 2), "a = Transpose(x)  y = Gemm(a, w)"),
    ],
)
def test_no_rewrite_reads_or_writes_a_gemm_of_any_rank(fold, shape, nodes):
    rank = ",".join("?" * max(2, len(shape)))
    text = f"(float{[*shape]} x) => (float[{rank}] y) {{ {nodes} }}"
    before = model(text, opset=29, ir_version=13, w=normal(3, 4), row=normal(1, 4), **NORM)
    folded = fold(before, runs=False)
    assert folded.ops == [node.op_type for node in before.graph.node]
    results = (
        onnx.reference.ReferenceEvaluator(proto).run(None, {"x": normal(*shape)})[0]
        for proto in (before, folded.proto)
    )
    assert_allclose(*results)


def test_onnxruntime_has_each_kernel_that_a_fold_counts_on():
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    for kind, types in KERNEL_TYPES.items():
        known = {
            name
            for kernel in get_all_opkernel_def()
            if (kernel.op_name, kernel.provider) == (kind, "CPUExecutionProvider")
            for names in kernel.type_constraints.values()
            for name in names
        }
        assert {f"tensor({dtype.name.lower()})" for dtype in types} <= known


@pytest.mark.parametrize(("dtype", "op"), [(ml_dtypes.int4, "Transpose"), (np.int8, "Reshape")])
def test_a_transpose_becomes_a_reshape_only_of_a_type_that_can_be_reshaped(fold, dtype, op):
    text = """(float[1,4] x) => (float[4,1] y) {
        q = QuantizeLinear(x, s, z)  t = Transpose(q)  y = DequantizeLinear(t, s, z) }"""
    assert fold(model(text, opset=21, s=np.float32(0.5), z=np.array(0, dtype))).ops[1] == op


def test_no_identity_is_written_for_a_type_that_it_cannot_take(fold):
    text = """(float s) => (int4[400,400] y, float[400,400] z) {
        y = Transpose<perm=[0,1]>(w)  z = DequantizeLinear(w, s) }"""
    before = model(text, opset=21, w=np.ones((400, 400), ml_dtypes.int4))
    assert fold(before, runs=False).ops == ["Transpose", "DequantizeLinear"]


@pytest.mark.parametrize(("opset", "kept"), [(8, True), (9, False)])
@pytest.mark.parametrize(
    "nodes",
    [
        "s = Shape(x)  r = Reshape(z, s)",
        "t = Transpose(x)  n = Neg(t)  r = Transpose(n)",
        "k = Constant<value = float[2] {1, 6}>()  s = Cast<to=7>(k)  r = Reshape(z, s)",
    ],
)
def test_a_constant_node_gets_only_a_type_of_its_opset(fold, nodes, opset, kept):
    text = f"""(float[1,6] x, float[6] z, bool c) => (float[A,B] y) {{
        y = If(c) <then_branch = t () => (float[A,B] r) {{ {nodes} }},
                   else_branch = e () => (float[A,B] a) {{ a = Abs(x) }}> }}"""
    folded = fold(model(text, opset=opset, ir_version=3))
    onnx.checker.check_model(folded.proto, full_check=True)
    assert bool({"Shape", "Transpose", "Cast"} & {*folded.ops}) == kept


def test_a_function_that_imports_no_standard_opset_gets_no_constant(fold):
    text = """(float[2,3] x) => (float[2,3] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 18]> G () => (k) {
            k = Constant<value = float[3,3] {1, 2, 3, 4, 5, 6, 7, 8, 9}>() }
        <domain: "local", opset_import: ["local": 1, "com.microsoft": 1]> F (x) => (y) {
            k = local.G()  y = com.microsoft.FusedMatMul(x, k) }"""
    before = model(text)
    before.opset_import.add(domain="com.microsoft", version=1)
    assert fold(before).left == [("G", "unsupported")]


def test_a_function_with_the_name_of_an_operator_is_not_taken_for_it(fold):
    text = """(float[2] x) => (float[2] y) { t = Relu(w)  y = Add(t, x) }
        <domain: "", opset_import: ["": 18]> Relu (x) => (y) { y = Neg(x) }"""
    before = model(text, w=np.float32([1, -1]))
    arena.onnx.fold(loaded := fold.load(before))
    assert_same_outputs(before, fold.proto(loaded), {"x": normal(2)})


def test_an_if_that_gives_one_sequence_twice_needs_no_identity_before_its_time(fold):
    text = """(float[2] x) => (seq(float[2]) a, seq(float[2]) b) {
        a = SequenceConstruct(x)
        b = If(yes) <then_branch = t () => (seq(float[2]) p) { p = SequenceConstruct(x) },
                     else_branch = e () => (seq(float[2]) q) { q = SequenceConstruct(x, x) }> }"""
    after = fold(model(text, opset=13, yes=True), runs=False).proto
    assert_array_equal(*run(after, {"x": normal(2)}))


INT4 = {"s": np.float32(1), "z": np.array(0, ml_dtypes.int4)}
FLOAT8 = {"s": np.float32(0.3), "z": np.array(0, ml_dtypes.float8_e4m3fn)}


@pytest.mark.parametrize("copies", [1, 20_000])
@pytest.mark.parametrize(
    ("call", "w", "others"),
    [
        ("Cast<to=22>(w)", np.float32([1.7, -2.7, 0.6, 6.9]), {}),
        ("Cast<to=21>(w)", np.float32([1.7, 14.7, 0.6, 17]), {}),
        ("Cast<to=26>(w)", np.float16([0.7, -1.7, 0, 1]), {}),
        ("Cast<to=17>(w)", np.float64([1.0625 + 1e-12, 500, -1e-3, 0]), {}),
        ("Cast<to=24>(w)", np.float32([1.5, 3, 0.3, 1e-40]), {}),
        ("QuantizeLinear(w, s, z)", np.float32([1e10, 3, np.inf, -1e10]), INT4),
        ("QuantizeLinear(w, s, z)", normal(8, dtype="f2") * 2, INT4 | {"s": np.float16(0.37)}),
        ("QuantizeLinear(w, s, z)", normal(8) * 99, FLOAT8),
    ],
)
def test_onnxruntime_is_the_witness_for_narrow_types(fold, call, w, others, copies):
    text = f"(float[1] x) => (float[N] y) {{ t = {call}  f = Cast<to=1>(t)  y = Mul(f, x) }}"
    before = model(text, opset=25, ir_version=13, w=np.tile(w, copies), **others)
    fold(before, tolerance=0, allowance=1 << 20)


def test_a_narrow_type_is_folded_where_the_libraries_agree(fold):
    text = "() => (float[4] y) { q = QuantizeLinear(w, s, z)  y = Cast<to=1>(q) }"
    assert fold(model(text, opset=21, w=np.float32([1, -3, 9, 0.2]), **INT4)).report.left == []


@pytest.mark.parametrize(
    ("opset", "call", "arrays"),
    [
        (21, "Gemm(w, u)", {"w": [[2**53 + 1, 0]], "u": np.eye(2, dtype="i8")}),
        (13, "Gemm<alpha=0.5>(w, w)", {"w": np.int32([[3]])}),
        (13, "ReduceMean(w)", {"w": np.uint64([2**63 + 1, 1])}),
        (19, "Cast<to=18>(w)", {"w": np.float32([np.inf])}),
        (21, "Cast<to=20>(w)", {"w": np.float16([-np.inf])}),
        (6, "PRelu(w, u)", {"w": -np.ones((1, 3, 3, 3), "f"), "u": np.float32([1, 2, 3])}),
        (1, "Pad<paddings=[0,1,2,0]>(w)", {"w": normal(2, 2)}),
        (
            23,
            "QuantizeLinear(w, s)",
            {"w": np.array([1e10], ml_dtypes.bfloat16), "s": np.array(1, ml_dtypes.bfloat16)},
        ),
    ],
)
def test_the_reference_is_not_believed_alone_where_it_departs_from_the_schema(
    fold, opset, call, arrays
):
    folded = fold(model(f"() => (float[N] y) {{ y = {call} }}", opset=opset, **arrays), runs=False)
    assert len(folded.ops) == len(folded.left) == 1


def test_the_reference_folds_what_onnxruntime_lacks_and_it_follows(fold):
    text = "() => (uint32[2] y) { y = CumSum(w, axis) }"
    folded = fold(model(text, w=np.uint32([3, 4]), axis=0), runs=False)
    assert folded.report.left == [] and folded["y"].tolist() == [3, 7]


def annotated(proto, name):
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.1), "scale"))
    scale = {"key": "SCALE_TENSOR", "value": "scale"}
    proto.graph.quantization_annotation.add(tensor_name=name, quant_parameter_tensor_names=[scale])
    return proto


@pytest.mark.parametrize(
    ("nodes", "name"),
    [
        ("t = Conv(x, w)  y = Mul(t, k)", "t"),
        ("t = Conv(x, w)  y = Mul(t, k)", "w"),
        ("t = Pad(x, pads)  y = Conv(t, w)", "t"),
        ("t = Transpose<perm=[0,1,3,2]>(x)  y = Transpose<perm=[0,2,1,3]>(t)", "t"),
    ],
)
def test_no_rewrite_changes_or_bypasses_an_annotated_value(fold, nodes, name):
    text = f"(float[2,2,3,3] x) => (float[A,B,C,D] y) {{ {nodes} }}"
    arrays = {"w": normal(2, 2, 1, 1), "k": np.float32(3), "pads": [0, 0, 1, 1] * 2}
    before = annotated(model(text, **arrays), name)
    folded = fold(before)
    assert len(folded.ops) == 2
    assert folded.proto.graph.quantization_annotation == before.graph.quantization_annotation


@pytest.mark.parametrize("sharded", [0, 1])
def test_a_node_with_a_sharding_spec_is_not_fused(fold, sharded):
    text = "(float[2,4] x) => (float[2,4] y) { t = MatMul(x, w)  y = Add(t, b) }"
    before = model(text, ir_version=11, w=normal(4, 4), b=normal(4))
    before.configuration.add(name="pair", num_devices=2)
    place = before.graph.node[sharded].device_configurations.add(configuration_id="pair")
    place.sharding_spec.add(tensor_name="t", device=[0, 1])
    after = fold(before).proto
    assert after.graph.node[sharded].device_configurations[0] == place
    assert_same_outputs(before, after, {"x": normal(2, 4)})
