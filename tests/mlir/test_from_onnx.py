"""ONNX models through `from_onnx` and real IREE, against onnxruntime."""

import re

import numpy as np
import onnx
import onnx_ir
import pytest
from numpy.testing import assert_allclose

import arena
from arena.mlir._skeleton import skeleton
from benchmarks import iree_by_hand
from tests.mlir.modules import operations
from tests.mlir.running import in_iree, keep_weights
from tests.onnx.builders import X, dense, weights_everywhere
from tests.onnx.fold.support import model, normal, run


@pytest.fixture
def load(ctx, tmp_path):
    def load(proto, **options):
        onnx.save(
            onnx.ModelProto.FromString(proto.SerializeToString()), tmp_path / "m.onnx", **options
        )
        return arena.onnx.load(ctx, tmp_path / "m.onnx")

    return load


@pytest.fixture
def imported(iree):
    return lambda loaded: arena.mlir.from_onnx(loaded, iree.Context.current)


def large_blobs(ctx, module):
    holders = [op for op in operations(module) if "torch.onnx.value" in op.attributes]
    values = [op.attributes["torch.onnx.value"] for op in holders]
    return [arena.mlir.blob(ctx, value) for value in values if "<arena_" in str(value)]


def assert_runs_like(proto, ctx, module, feeds):
    parameters = arena.mlir.externalize(ctx, module)
    ctx.gc([module, parameters])
    assert "<arena_" not in str(module)
    expected = run(proto, feeds)[0]
    assert_allclose(in_iree(module, parameters, *feeds.values()), expected, rtol=1e-4, atol=1e-4)
    return parameters


def test_the_weights_are_the_models_own_blobs_and_the_module_keeps_them(ctx, load, imported):
    loaded = load(dense())
    before, weights = onnx_ir.to_proto(loaded), list(arena.onnx.constants(loaded).values())
    module = imported(loaded)
    assert onnx_ir.to_proto(loaded) == before
    assert "func.func @main(%arg0: !torch.vtensor<[?,64],f32>)" in str(module)
    ctx.gc([module])
    assert large_blobs(ctx, module) == weights
    assert list(arena.mlir.externalize(ctx, module).values()) == weights


def test_a_mapped_weight_is_not_copied_wherever_it_lies_in_its_file(ctx, load, imported):
    for name in "w", "ww", "www", "wwww":
        text = f"(float[1,512] x) => (float[1,512] y) {{ y = MatMul(x, {name}) }}"
        module = imported(load(model(text, **{name: normal(512, 512)})))
        assert ctx.stats().peak_resident_bytes < 1 << 20
        assert normal(512, 512)[-1].tobytes().hex().upper() in str(module)


@pytest.mark.ci
def test_iree_compiles_misaligned_resources_without_externalize(load):
    from iree.compiler.api import Session
    from iree.runtime import Config

    text = """(float[1,512] x) => (float[1,512] y) {
        t = Transpose(w)  a = MatMul(x, t)  b = MatMul(a, vv)  y = MatMul(b, uuu) }"""
    weights = {name: normal(512, 512, seed=len(name)) / 20 for name in ("w", "vv", "uuu")}
    proto, session, x = model(text, **weights), Session(), normal(1, 512)
    session.set_flags(*iree_by_hand.FLAGS)
    module = arena.mlir.from_onnx(load(proto), session.context)
    assert re.search(r'arena_\d+: "0x0[12]000000', str(module))  # Text begins with the alignment.
    program = iree_by_hand.compile_module(session, module)
    output = iree_by_hand.run(Config("local-sync"), program, {}, x)
    assert_allclose(output, run(proto, {"x": x})[0], atol=1e-4)


def test_a_lazy_weight_stays_lazy_and_is_held_once(ctx, load, imported):
    text = "(float[1,512] x) => (float[1,512] y) { t = Transpose(w) y = MatMul(x, t) }"
    proto = model(text, w=normal(512, 512))
    loaded = load(proto)
    arena.onnx.fold(loaded)
    module = imported(loaded)
    [weight] = assert_runs_like(proto, ctx, module, {"x": normal(1, 512)}).values()
    assert weight.operands
    assert ctx.stats().peak_resident_bytes < 2 * weight.nbytes


def test_lazy_weights_past_the_budget_are_refused_whole_and_fit_once_in_a_store(imported, tmp_path):
    steps = " ".join(f"t{i} = Transpose(w{i})  x{i + 1} = MatMul(x{i}, t{i})" for i in range(12))
    weights = {f"w{i}": normal(512, 512, seed=i) for i in range(12)}
    onnx.save(
        model(f"(float[1,512] x0) => (float[1,512] x12) {{ {steps} }}", **weights),
        tmp_path / "m.onnx",
    )
    with arena.Context(budget="8MiB") as ctx:
        loaded = arena.onnx.load(ctx, tmp_path / "m.onnx")
        arena.onnx.fold(loaded)
        with pytest.raises(arena.BudgetExceededError, match=r"12,582,912 bytes.*Store\.keep"):
            imported(loaded)
        assert ctx.stats().pinned_bytes == 0

        keep_weights(loaded, arena.Store(tmp_path / "store"))
        parameters = arena.mlir.externalize(ctx, imported(loaded))
        provider = arena.mlir.parameter_provider(parameters)
        assert ctx.stats().resident_bytes < 1 << 20, provider
        assert_allclose(parameters["constant_0"], weights["w0"].T, rtol=0)


@pytest.mark.ci
def test_weights_in_constants_branches_and_functions_reach_iree(ctx, load, imported):
    proto = weights_everywhere()
    assert len(assert_runs_like(proto, ctx, imported(load(proto)), X)) >= 4


@pytest.mark.ci
@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (11, 6), (21, 10)])
def test_an_old_opset_keeps_its_meaning(ctx, load, imported, opset, ir_version):
    text = """(float[2,4,64] x, float[64,64] w) => (float[2,4,64] y) {
        m = MatMul(x, w)  s = Softmax<axis=1>(m)  y = Mul(s, x) }"""
    proto = model(text, opset=opset, ir_version=ir_version, w=normal(64, 64) / 8)
    module = imported(load(proto))
    assert f"opset_version = {max(opset, 17)} " in str(module)
    assert_runs_like(proto, ctx, module, {"x": normal(2, 4, 64)})


@pytest.mark.parametrize(
    ("opset", "node", "scales"),
    [
        (11, "Hardmax<axis=1>(x)", None),
        (9, 'Upsample<mode="linear">(x, s)', [1, 1, 2, 1.5]),
        (10, 'Resize<mode="linear">(x, s)', [1, 1, 0.6, 1.5]),
        (10, "Resize(x, s)", [1, 1, 2, 1.5]),
    ],
)
def test_a_redefined_operator_keeps_its_meaning(load, opset, node, scales):
    text = f"(float[1,2,4,6] x) => (float[?,?,?,?] y) {{ y = {node} }}"
    proto = model(text, opset=opset, **({"s": np.float32(scales)} if scales else {}))
    loaded, feeds = load(proto), {"x": normal(1, 2, 4, 6)}
    assert_allclose(run(skeleton(loaded)[0], feeds), run(proto, feeds), atol=1e-6)


def test_an_old_resize_that_shrinks_is_refused(load, imported):
    text = "(float[1,1,4,6] x) => (float[1,1,2,3] y) { y = Resize(x, s) }"
    with pytest.raises(arena.FormatError, match=r"from 10 to 17.*Resize"):
        imported(load(model(text, opset=10, s=np.float32([1, 1, 0.6, 0.5]))))


@pytest.mark.ci
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int64", "float16"])
def test_iree_reads_a_weight_of_each_type(ctx, load, imported, dtype):
    text = "(float[2048] x) => (float[2048] y) { f = Cast<to=1>(w)  y = Mul(x, f) }"
    proto = model(text, w=(np.arange(2048) % 251 - 9).astype(dtype))
    assert len(assert_runs_like(proto, ctx, imported(load(proto)), {"x": normal(2048)})) == 1


def test_a_weight_may_be_an_output_or_a_plain_tensor(ctx, load, imported):
    loaded = load(model("() => (float[512] w, float[512] w) {}", w=normal(512)))
    loaded.graph.initializers["w"].const_value = onnx_ir.tensor(-normal(512))
    assert large_blobs(ctx, imported(loaded)) == [ctx.put(-normal(512))]


def test_a_long_list_of_floats_is_a_weight_too(ctx, load, imported):
    proto = model("(float[512] x) => (float[512] y) { w = Constant()  y = Add(x, w) }")
    proto.graph.node[0].attribute.append(
        onnx.helper.make_attribute("value_floats", range(512), attr_type=onnx.AttributeProto.FLOATS)
    )
    assert large_blobs(ctx, imported(load(proto))) == [ctx.put(np.arange(512, dtype="f4"))]


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(("x", "y", "result"), [(2, 7, 7), (2, 9, 7), (2, -1, 7), (-1, -1, "?")])
def test_a_wrongly_declared_shape_is_not_compiled_for(load, imported, opset, x, y, result):
    text = f"(float[{x}] x) => (float[{y}] y) {{ c = Concat<axis=0>(x, w)  y = Neg(c) }}"
    module = imported(load(model(text, opset=opset, w=normal(5))))
    assert set(re.findall(r"\) -> !torch.vtensor<\[(.*?)\]", str(module))) == {"5", str(result)}


@pytest.mark.filterwarnings("error")
def test_an_output_may_be_left_out(load, imported):
    text = "(float[1,512] x) => (float[1,512] y) { y, , d = LayerNormalization(x, w) }"
    assert "!torch.none, " in str(imported(load(model(text, w=normal(512)))))


def test_the_lengths_of_a_long_split_still_give_shapes(load, imported):
    parts = ", ".join(f"p{i}" for i in range(130))
    text = f"(float[260] x) => (float[2] y) {{ {parts} = Split(x, lengths)  y = Neg(p7) }}"
    assert "vtensor<[?]" not in str(imported(load(model(text, lengths=np.full(130, 2)))))


@pytest.mark.ci
def test_the_output_of_irees_own_command_is_externalized_and_reported(ctx, iree, tmp_path):
    from iree.compiler.tools.import_onnx.__main__ import main, parse_arguments

    onnx.save(dense(), tmp_path / "m.onnx")
    main(parse_arguments([str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.mlir")]))
    module = iree.Module.parse((tmp_path / "m.mlir").read_text().replace("@g(", "@main("))
    report = arena.mlir.fold(ctx, module)
    assert report.bytes_before == 2 * 64 * 64 * 4
    assert "2 large constants of 32,768 bytes" in str(report)
    assert len(assert_runs_like(dense(), ctx, module, X)) == 2


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("(float[2] x) => (float[2] y) { y = local.Relu(x) }", {}, r"'local\.Relu', which IREE"),
        ("(float[2] x) => (float[2] y) { y = Rule(x) }", {}, "'Rule', which IREE does not have"),
        (
            "(float[2] x) => (float[2] y) { y = com.microsoft.Unique(x) }",
            {},
            r"'com\.microsoft\.Unique', which IREE",
        ),
        (
            "(float[2] x) => (float[2] y) { g = com.microsoft.FastGelu(x)  y = Neg(g) }",
            {},
            "'g', from FastGelu.*onnxruntime's own",
        ),
        ("(float[2] x, float[3] z) => (float[2] y) { y = Add(x, z) }", {}, "Incompatible dim"),
        ("(float[] x) => (float[] y) { y = Neg(x) }", {}, "type and rank of 'x', an input"),
        (
            "(float[4] x, int64[N] s) => (float y) { r = Reshape(x, s)  y = ReduceSum(r) }",
            {},
            "type and rank of 'r', from Reshape",
        ),
        ('() => (string[1] y) { y = Constant<value = string[1] {"a"}>() }', {}, "tensor type"),
        (
            "(float[2] x) => (float[4] y) { y = Pad<paddings=[1,1]>(x) }",
            {"opset": 1},
            "raise its opset from 1",
        ),
    ],
)
def test_a_model_that_the_importer_cannot_take_is_refused(
    ctx, load, imported, text, options, message
):
    proto = model(text, **options)
    proto.opset_import.add(domain="com.microsoft", version=1)
    loaded = load(proto)
    with pytest.raises(arena.FormatError, match=f"IREE cannot import this model: .*{message}"):
        imported(loaded)


def test_arguments_of_the_wrong_kind_are_named(ctx, load, iree):
    from jaxlib.mlir import ir

    with pytest.raises(TypeError, match=r"arena\.onnx\.load, not ModelProto"):
        arena.mlir.from_onnx(dense(), iree.Context.current)
    with pytest.raises(TypeError, match="expected an MLIR Context"):
        arena.mlir.from_onnx(load(dense()), ctx)
    with pytest.raises(TypeError, match=r"iree\.compiler\.ir\.Context"):
        arena.mlir.from_onnx(load(dense()), ir.Context())
