"""What must still be true of a model after it was edited in the IR and written, either way."""

import math

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arena
from arena._graph.editing import editing, reading
from arena._graph.io.writing import write
from arena._graph.ir import Op, Value
from arena._graph.to_proto import to_proto
from tests.onnx.fold.support import CheckedFold, essence, model, normal, run


@pytest.fixture
def fold(ctx, tmp_path):
    return CheckedFold(ctx, tmp_path)


def annotated(proto, *names):
    for name in names:
        entries = [{"key": "SCALE_TENSOR", "value": "scale"}]
        proto.graph.quantization_annotation.add(
            tensor_name=name, quant_parameter_tensor_names=entries
        )
    return proto


def annotations(folded):
    return sorted(entry.tensor_name for entry in folded.proto.graph.quantization_annotation)


def test_an_annotation_follows_its_value(fold):
    text = """(float[2] x) => (float[2] y) {
        a = Relu(x)  b = Identity(a)  n = Neg(w)  c = Mul(b, n)  y = Identity(c) }"""
    before = model(text, w=normal(2), scale=np.float32(2), same=np.float32(2))
    folded = fold(annotated(before, "b", "n", "y"))
    assert (folded.ops, annotations(folded), folded["scale"]) == (["Relu", "Mul"], [*"any"], 2)


def test_an_annotation_never_moves_to_another_value(fold):
    text = "(float[1,1,2,2] x) => (float[1,1,2,2] y) { t = Conv(x, w)  y = Mul(t, k) }"
    before = model(text, w=normal(1, 1, 1, 1), k=np.float32(3), scale=np.float32(1))
    folded = fold(annotated(before, "t", "w"))
    assert annotations(folded) == (["t", "w"] if "Mul" in folded.ops else [])


def test_sharding_specs_follow_their_operands(fold):
    text = """(float[2,4] x) => (float[2,4] y) {
        same = Identity(x)  t = Transpose(w)  y = MatMul(same, t) }"""
    before = model(text, ir_version=11, w=normal(4, 4))
    before.configuration.add(name="c", num_devices=2)
    specs = [{"tensor_name": name, "device": [0, 1]} for name in ("same", "t", "y")]
    before.graph.node[2].device_configurations.add(configuration_id="c", sharding_spec=specs)
    node = fold(before).proto.graph.node[-1]
    specs = node.device_configurations[0].sharding_spec
    assert [spec.tensor_name for spec in specs] == [*node.input, "y"]


def test_a_subgraph_keeps_the_names_of_its_inputs_and_outputs(fold):
    text = """(float[2] x) => (float[2] y, float[2] z) {
        n = Neg(x)
        y = Loop(two, yes, n) <body = b (int64 i, bool yes, float[2] x) => (bool on, float[2] z) {
            on = Identity(yes)
            z = Add(x, n) }>
        z = Identity(y) }"""
    graph = fold(model(text, two=2, yes=True)).proto.graph
    [body] = [node.attribute[0].g for node in graph.node if node.op_type == "Loop"]
    assert [info.name for info in (*body.input, *body.output)] == ["i", "yes", "x", "on", "z"]


def test_an_output_that_becomes_constant_does_not_clash_with_a_subgraphs(fold):
    text = """(float[2] x, bool c) => (float[2] y, int64[1] z) {
        y = If(c) <then_branch = t () => (float[2] z) { z = Neg(x) },
                   else_branch = e () => (float[2] z) { z = Abs(x) }>
        z = Shape(y) }"""
    assert fold(model(text)).ops == ["If", "Neg", "Abs"]


def test_nodes_from_a_branch_get_names_of_their_own(fold):
    text = """(float[2] x) => (float[2] y) {
        [same] a = Relu(x)
        y = If(yes) <then_branch = t () => (float[2] p) { [same] p = Neg(a) },
                     else_branch = e () => (float[2] q) { q = Abs(a) }> }"""
    assert len({node.name for node in fold(model(text, yes=True)).proto.graph.node}) == 2


def test_a_scaled_weight_is_still_known_after_saving(ctx, fold):
    loaded = fold.load(model("(float[2] x) => (float[2] y) { y = Mul(x, w) }", w=normal(2)))

    def scale(program):
        [weight] = program.main.constants
        assert not weight.is_scaled
        weight.replace_data(weight.data * 2)
        weight.is_scaled = True

    with reading(ctx, fold.path) as program:
        scale(program)
        write(to_proto(program), fold.direct_path, program.files)
    with editing(loaded) as program:
        scale(program)
    for opening in editing(fold.load(fold.proto(loaded))), reading(ctx, fold.direct_path):
        with opening as program:
            assert program.main.constants[0].is_scaled


def test_an_input_that_is_also_an_output_keeps_both_declarations(fold):
    fold(model("(float[N,3] x) => (float[1,3] x, float[N,3] y) { y = Relu(x) }"))


@pytest.mark.parametrize("wrong", [-1, 7])
def test_a_length_that_was_declared_wrong_does_not_start_to_fail_the_checker(ctx, fold, wrong):
    text = """(float[1,8] x) => (float[1,2,4] y) <float[1,2,4] r> {
        s = Shape<end=1>(x)  c = Concat<axis=0>(s, rest)  r = Reshape(x, c)  y = Relu(r) }"""
    before = model(text, rest=[-1, 4])
    for info in before.graph.output[0], before.graph.value_info[0]:
        info.type.tensor_type.shape.dim[1].dim_value = wrong
    onnx.checker.check_model(before, full_check=True)
    loaded = fold.load(before)
    arena.onnx.fold_file(ctx, fold.path, fold.direct_path)
    arena.onnx.fold(loaded)
    for after in fold.proto(loaded), fold.direct_path:
        onnx.checker.check_model(after, full_check=True)


def test_a_function_does_not_replace_a_standard_operator(fold):
    text = """(float[2] x) => (float[2] y) { t = Relu(w)  y = Add(t, x) }
        <domain: "", opset_import: ["": 18]> Relu (a) => (b) { b = Neg(a) }"""
    assert len(fold(model(text, w=normal(2))).proto.functions) == 1


def test_a_constant_that_is_no_text_keeps_its_bytes(fold):
    before = model('() => (string y) { y = Constant<value_string="">() }')
    before.graph.node[0].attribute[0].s = b"\xff"
    assert fold(before, runs=False).proto.graph.node[0].attribute[0].s == b"\xff"


@pytest.mark.parametrize("ir_version", [3, 10])
def test_both_writers_carry_out_what_a_transform_does(ctx, fold, ir_version):
    text = """(float[N,4] x, float[4] bias, float[4] w) => (float[N,4] y) {
        a = Mul(x, w)  b = Add(a, bias)  y = Relu(b) }"""

    def transform(program):
        body = program.main
        x, bias, *rest = body.inputs
        (body.overridable[rest[0]] if rest else body.constants[0]).replace_data(normal(4, seed=1))
        program.bind_input(bias, normal(4, seed=2))
        for value in x, *body.outputs:
            value.declare((2, 4))
        zeros = Value(body, "a").become(np.zeros(4, "f4"))
        relu, domain = body.ops.pop(), "com.microsoft"
        opset = program.import_opset(domain, 1)
        body.ops.append(Op("BiasGelu", [*relu.inputs, zeros], relu.outputs, opset, domain=domain))

    loaded = fold.load(model(text, opset=8, ir_version=ir_version, w=normal(4)))
    with reading(ctx, fold.path) as program:
        transform(program)
        write(to_proto(program), fold.direct_path, program.files)
    with editing(loaded) as program:
        transform(program)
    after = fold.proto(loaded)
    assert essence(after) == essence(onnx.load(fold.direct_path))
    assert after.graph.output[0].type.tensor_type.shape.dim[0].dim_value == 2
    summed = normal(2, 4) * normal(4, seed=1) + normal(4, seed=2)
    gelu = summed / 2 * (1 + np.vectorize(math.erf)(summed / 2**0.5))
    assert_allclose(run(after, {"x": normal(2, 4)})[0], gelu, atol=1e-5)


SPLIT = f"{', '.join(f'o{i}' for i in range(128))} = Split(x, sizes)"
READ_BY_INFERENCE = {
    "split": (18, f"(float[128] x) => (float[1] o5) {{ {SPLIT} }}"),
    "call": (
        18,
        f"""(float[128] x) => (float[1] y) {{ y = local.F(x, sizes) }}
        <domain: "local", opset_import: ["": 18]> F (x, sizes) => (o5) {{ {SPLIT} }}""",
    ),
    "one-hot": (10, "(float[128] x) => (float[128,3] y) { y = OneHot(sizes, three, values) }"),
}


@pytest.mark.parametrize("case", READ_BY_INFERENCE)
def test_operands_that_inference_reads_stay_inside_the_model(fold, case):
    opset, text = READ_BY_INFERENCE[case]
    before = model(text, opset=opset, sizes=np.ones(128, "i8"), three=3, values=normal(2))
    loaded, feeds = fold.load(before), {"x": normal(128)}
    arena.onnx.save(loaded, fold.path, external_data=True)
    for found in (
        run(onnx.load(fold.path, load_external_data=False), feeds),
        arena.onnx.session(loaded).run(None, feeds),
    ):
        assert_array_equal(found[0], run(before, feeds)[0])


def test_weights_in_a_functions_subgraph_stay_where_onnx_finds_them(fold):
    text = """(float[512] x, bool c) => (float[512] y) { y = local.F(x, c) }
        <domain: "local", opset_import: ["": 18]> F (x, c) => (y) {
            y = If(c) <then_branch = t () => (float[512] p) { p = Add(x, w) },
                       else_branch = e () => (float[512] q) { q = Neg(x) }> }"""
    before, feeds = model(text), {"x": normal(512), "c": np.array(True)}
    weight = onnx.numpy_helper.from_array(normal(512, seed=1), "w")
    before.functions[0].node[0].attribute[0].g.initializer.append(weight)
    arena.onnx.save(fold.load(before), fold.path, external_data=True)
    assert_array_equal(run(onnx.load(fold.path), feeds)[0], run(before, feeds)[0])


@pytest.mark.parametrize("at_once", [True, False])
def test_a_wide_node_is_rewired_with_or_without_onnx_irs_private_members(
    fold, monkeypatch, at_once
):
    if not at_once:
        monkeypatch.setattr("arena._graph.to_onnx_ir._CAN_REWIRE_AT_ONCE", False)
    names = [f"i{index}" for index in range(300)]
    nodes = " ".join(f"{name} = Identity(x)" for name in names)
    text = f"(float[1] x) => (float[300] y) {{ {nodes} y = Concat<axis=0>({', '.join(names)}) }}"
    loaded = fold.load(model(text))
    arena.onnx.fold(loaded)
    [x], [concat] = loaded.graph.inputs, loaded.graph
    assert {*x.uses()} == {(concat, index) for index in range(300)}
