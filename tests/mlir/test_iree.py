import re

import ml_dtypes
import numpy as np
import pytest

import arena
from tests.mlir.modules import assert_same_bits, function, literal, names, parse, with_resource
from tests.mlir.running import in_iree

WEIGHTS = np.arange(512, dtype=np.float32)
TYPE = "tensor<512xf32>"


def test_iree_runs_a_module_whose_constants_of_every_kind_became_parameters(ctx, ir):
    text = f"""
    func.func @main(%x: $t) -> $t {{
      %ours = arith.constant dense_resource<ours> : $t
      %again = arith.constant dense_resource<ours> : $t
      %foreign = arith.constant dense_resource<w> : $t
      %dense = arith.constant {literal(WEIGHTS * 3)} : $t
      %splat = arith.constant dense<1.0> : $t
      %half = arith.constant dense_resource<half> : tensor<512xbf16>
      %wide = arith.extf %half : tensor<512xbf16> to $t
      %0 = arith.mulf %x, %ours : $t
      %1 = arith.addf %0, %again : $t
      %2 = arith.addf %1, %foreign : $t
      %3 = arith.addf %2, %dense : $t
      %4 = arith.addf %3, %splat : $t
      %5 = arith.addf %4, %wide : $t
      return %5 : $t
    }}""".replace("$t", TYPE)
    ours, half = ctx.put(WEIGHTS), WEIGHTS.astype(ml_dtypes.bfloat16)
    module = parse(ir, with_resource(text, WEIGHTS * 2), ours=ours, half=ctx.put(half))
    parameters = arena.mlir.externalize(ctx, module)
    assert len(parameters) == 4
    assert parameters["constant_0"] is ours
    assert names(module).count("arith.constant") == 1
    assert "dense_resource" not in str(module)
    ctx.gc([module, parameters])
    expected = WEIGHTS * WEIGHTS + 6 * WEIGHTS + 1 + half.astype("f4")
    assert_same_bits(in_iree(module, parameters, WEIGHTS), expected)


@pytest.mark.ci
def test_globals_give_their_parameters_distinct_plain_names(ctx, iree):
    text = """
    util.global private @"a b" = dense_resource<a> : $t
    util.global private @"a\\22b" = dense_resource<b> : $t
    ml_program.global private @constant_0(dense_resource<c> : $t) : $t
    func.func @main(%x: $t) -> $t {
      %a = util.global.load @"a b" : $t
      %b = util.global.load @"a\\22b" : $t
      %c = ml_program.global_load_const @constant_0 : $t
      %mask = arith.constant dense_resource<mask> : tensor<2048xi1>
      %some = tensor.extract_slice %mask[0] [512] [1] : tensor<2048xi1> to tensor<512xi1>
      %0 = arith.select %some, %a, %b : tensor<512xi1>, $t
      %1 = arith.mulf %x, %c : $t
      %2 = arith.addf %0, %1 : $t
      return %2 : $t
    }""".replace("$t", TYPE)
    mask = np.arange(2048) % 3 == 0
    arrays = {"a": WEIGHTS, "b": -WEIGHTS, "c": WEIGHTS + 1, "mask": mask}
    module = parse(iree, text, **{name: ctx.put(array) for name, array in arrays.items()})
    parameters = arena.mlir.externalize(ctx, module)
    assert list(parameters) == ["a_b", "a_b_0", "constant_0", "constant_1"]
    expected = np.where(mask[:512], WEIGHTS, -WEIGHTS) + WEIGHTS * (WEIGHTS + 1)
    assert_same_bits(in_iree(module, parameters, WEIGHTS), expected)


def adding(ir, dialect, element, conversion, values):
    """main(x) = x + values, which `conversion` takes from the constant %w to the floats %floats."""
    text = f"""
    func.func @main(%x: $t) -> $t {{
      %w = {dialect}.constant dense_resource<w> : $w
      {conversion}
      %r = arith.addf %x, %floats : $t
      return %r : $t
    }}""".replace("$t", TYPE).replace("$w", f"tensor<512x{element}>")
    return ir.Module.parse(with_resource(text, values, alignment=8))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("dialect", "element", "dtype", "conversion"),
    [
        ("stablehlo", "ui16", "u2", "%floats = stablehlo.convert %w : ($w) -> $t"),
        (
            "arith",
            "index",
            "i8",
            "%i = arith.index_cast %w : $w to tensor<512xi32>\n"
            "%floats = arith.uitofp %i : tensor<512xi32> to $t",
        ),
    ],
    ids=["unsigned", "index_tensor"],
)
def test_iree_runs_parameters_of_types_that_it_converts(
    ctx, iree, dialect, element, dtype, conversion
):
    module = adding(iree, dialect, element, conversion, (WEIGHTS * 100).astype(dtype))
    parameters = arena.mlir.externalize(ctx, module)
    assert parameters["constant_0"].dtype == dtype
    assert_same_bits(in_iree(module, parameters, WEIGHTS), WEIGHTS * 101)


@pytest.mark.ci
def test_iree_never_reads_an_f64_parameter_as_f32(ctx, iree):
    module = adding(
        iree, "arith", "f64", "%floats = arith.truncf %w : $w to $t", WEIGHTS.astype("f8")
    )
    parameters = arena.mlir.externalize(ctx, module)
    result = in_iree(module, parameters, WEIGHTS, flags=["--iree-input-demote-f64-to-f32=false"])
    assert_same_bits(result, WEIGHTS * 2)
    with pytest.raises(RuntimeError, match="could not compile"):
        in_iree(module, parameters, WEIGHTS, flags=["--iree-input-demote-f64-to-f32=true"])


@pytest.mark.parametrize("element", ["f64", "index"])
def test_a_global_whose_type_iree_narrows_keeps_its_value(ctx, iree, element):
    text = f"util.global private @w = {literal(np.arange(512))} : tensor<512x{element}>"
    with pytest.warns(UserWarning, match="1 large constant of 4,096 bytes in util.global"):
        assert arena.mlir.externalize(ctx, iree.Module.parse(text)) == {}


@pytest.mark.filterwarnings("ignore:externalize leaves 1 large constant")
def test_a_name_that_the_module_already_uses_is_not_given_again(ctx, iree):
    text = f"""
    util.global private @old = #stream.parameter.named<"mine"::"w"> : {TYPE}
    util.global private @w = dense_resource<w> : {TYPE}
    module @device {{ util.global private @w = dense_resource<w> : {TYPE} }}"""
    module = parse(iree, text, w=ctx.put(WEIGHTS))
    assert list(arena.mlir.externalize(ctx, module, scope="mine")) == ["w_0"]
    assert re.findall(r'named<"mine"::"(\w+)">', str(module)) == ["w", "w_0"]
    assert arena.mlir.externalize(ctx, module, scope="mine") == {}


def test_a_refusal_leaves_the_module_and_the_arena_as_they_were(ctx, ir):
    body = f"""
        %dense = arith.constant {literal(-WEIGHTS)} : $w
        %missing = arith.constant dense_resource<missing> : $w
        return %w : $w"""
    module = function(ir, body, w=ctx.put(WEIGHTS))
    before = str(module)
    with pytest.raises(arena.FormatError, match="'missing' has no data"):
        arena.mlir.externalize(ctx, module)
    with pytest.raises(ValueError, match="scope"):
        arena.mlir.externalize(ctx, module, scope='a"b')
    with pytest.raises(TypeError, match=r"not a func\.func"):
        arena.mlir.externalize(ctx, module.body.operations[0])
    assert (str(module), ctx.stats().live_blobs) == (before, 1)


def test_a_build_without_irees_dialects_says_what_to_do(ctx):
    from jaxlib.mlir import ir

    with pytest.raises(arena.ArenaError, match="allow_unregistered_dialects"):
        arena.mlir.externalize(ctx, ir.Module.parse("module {}", ir.Context()))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("element", "dtype", "use"),
    [
        ("i1", bool, "%r = stablehlo.select %s, %x, %zeros : tensor<64xi1>, $f"),
        ("ui8", "u1", "%r = stablehlo.convert %s : ($s) -> $f"),
    ],
)
@pytest.mark.parametrize("way", ["fold", "externalize"])
def test_iree_compiles_small_constants_of_types_that_it_takes_only_as_dense(
    ctx, iree, element, dtype, use, way
):
    text = f"""func.func @main(%x: $f) -> $f {{
      %w = stablehlo.constant dense_resource<w> : $w
      %zeros = stablehlo.constant dense<0.0> : $f
      %s = stablehlo.slice %w [0:64] : ($w) -> $s
      {use}
      return %r : $f }}""".replace("$f", "tensor<64xf32>").replace("$s", f"tensor<64x{element}>")
    values = (np.arange(512) % 3).astype(dtype)
    module = parse(iree, text.replace("$w", f"tensor<512x{element}>"), w=ctx.put(values))
    getattr(arena.mlir, way)(ctx, module)
    assert "dense_resource" not in str(module)
    assert_same_bits(in_iree(module, {}, np.ones(64, "f4")), values[:64].astype("f4"))


@pytest.mark.ci
@pytest.mark.parametrize(("element", "dtype"), [("f32", "f4"), ("ui8", "u1")])
def test_iree_runs_the_parameters_of_a_tosa_module(ctx, iree, element, dtype):
    use = "tosa.add %w, %x : ($t, $t) -> $t" if dtype == "f4" else "tensor.cast %w : $t to $t"
    text = f"""func.func @main(%x: $t) -> $t {{
      %w = "tosa.const"() <{{values = dense_resource<w> : $t}}> : () -> $t
      %r = {use}
      return %r : $t }}""".replace("$t", f"tensor<1024x{element}>")
    values = np.arange(1024).astype(dtype)
    module = iree.Module.parse(with_resource(text, values))
    parameters = arena.mlir.externalize(ctx, module)
    assert "tosa.const" not in names(module)
    assert in_iree(module, parameters, np.zeros_like(values)).tobytes() == values.tobytes()


@pytest.mark.ci
@pytest.mark.parametrize(("element", "dtype"), [("f32", "f4"), ("si64", "i8"), ("ui8", "u1")])
def test_iree_runs_the_parameters_of_a_torch_module(ctx, iree, element, dtype):
    values = (np.arange(1024) % 100).astype(dtype)
    text = f"""func.func @main(%x: $f) -> $f {{
      %w = torch.vtensor.literal({literal(values)} : tensor<1024x{element}>) : $w
      %r = torch.aten.mul.Tensor %x, %w : $f, $w -> $f
      return %r : $f }}""".replace("$f", "!torch.vtensor<[1024],f32>")
    module = iree.Module.parse(text.replace("$w", f"!torch.vtensor<[1024],{element}>"))
    [left] = arena.mlir.fold(ctx, module).left
    assert (left.op, left.reason) == ("torch.vtensor.literal", "unsupported")
    parameters = arena.mlir.externalize(ctx, module)
    assert list(parameters.values()) == [ctx.put(values)]
    assert_same_bits(in_iree(module, parameters, np.ones(1024, "f4")), values.astype("f4"))


def test_a_mutable_torch_literal_becomes_a_copy_of_its_parameter(ctx, iree):
    text = f"""func.func @main() -> $w {{
      %w = torch.tensor.literal({literal(WEIGHTS)} : {TYPE}) : $w
      return %w : $w }}""".replace("$w", "!torch.tensor<[512],f32>")
    module = iree.Module.parse(text)
    assert list(arena.mlir.externalize(ctx, module).values()) == [ctx.put(WEIGHTS)]
    assert names(module)[-1] == "torch.copy.to_tensor"
    assert module.operation.verify()


@pytest.mark.parametrize(
    "holder",
    [
        '"test.weight"() {data = $w : tensor<512xf32>} : () -> ()',
        '"test.outer"() ({ ^bb0: }) {data = [$w : tensor<512xf32>]} : () -> ()',
        "%0 = arith.constant $w : tensor<256xcomplex<f32>>",
        "%0 = arith.constant sparse<[[0], [1]], [1.0, 2.0]> : tensor<512xf32>",
    ],
)
def test_a_large_constant_that_cannot_be_handled_is_told_of(ctx, ir, holder):
    module = ir.Module.parse(holder.replace("$w", literal(WEIGHTS)))
    [left] = arena.mlir.fold(ctx, module).left
    assert "1 large constant of 2,048 bytes" in left.detail
    with pytest.warns(UserWarning, match="1 large constant of 2,048 bytes") as caught:
        assert arena.mlir.externalize(ctx, module) == {}
    assert caught[0].filename == __file__


def externalized(ctx, ir, blob, name="w"):
    text = f"util.global private @{name} = dense_resource<w> : tensor<{blob.size}xf32>"
    return arena.mlir.externalize(ctx, parse(ir, text, w=blob))


def test_providers_share_one_aligned_copy_of_a_misplaced_weight(ctx, iree, tmp_path):
    (tmp_path / "data").write_bytes(bytes(4 + (1 << 20)))
    blob = ctx.map_file(tmp_path / "data", np.float32, 1 << 18, offset=4)
    parameters = externalized(ctx, iree, blob)
    providers = [arena.mlir.parameter_provider(parameters) for _ in range(3)]
    assert 1 << 20 <= ctx.stats().pinned_bytes < 2 << 20
    assert ctx.stats().live_blobs == 1
    providers.clear()
    assert ctx.stats().pinned_bytes == 0


def test_a_provider_holds_the_blobs_own_bytes_until_it_goes(ctx, iree):
    blob = ctx.put(np.ones(1 << 20, np.float32))
    provider = arena.mlir.parameter_provider(externalized(ctx, iree, blob))
    ctx.gc([])
    assert ctx.stats().pinned_bytes >= 4 << 20
    del provider
    assert ctx.stats().pinned_bytes == 0


MUTABLE_GLOBALS = {
    "util": (
        "util.global private mutable @state = dense_resource<w> : $t",
        "util.global.load @state",
        "util.global.store %next, @state",
    ),
    "ml_program": (
        "ml_program.global private mutable @state(dense_resource<w> : $t) : $t",
        "ml_program.global_load @state",
        "ml_program.global_store @state = %next",
    ),
    "named by hand": (
        'util.global private mutable @state = #stream.parameter.named<"model"::"state"> : $t',
        "util.global.load @state",
        "util.global.store %next, @state",
    ),
}


def updating(kind, tensor_type):
    definition, load, store = MUTABLE_GLOBALS[kind]
    return f"""
    {definition}
    func.func @main(%x: tensor<4xf32>) -> $t {{
      %old = {load} : $t
      %next = tensor.insert_slice %x into %old[0] [4] [1] : tensor<4xf32> into $t
      {store} : $t
      %doubled = arith.addf %next, %next : $t
      return %doubled : $t
    }}""".replace("$t", tensor_type)


@pytest.mark.ci
@pytest.mark.parametrize("kind", MUTABLE_GLOBALS)
def test_a_mutable_global_is_updated_in_a_copy_of_its_blob(ctx, iree, kind):
    text = updating(kind, TYPE)
    blob, x = ctx.put(WEIGHTS), np.full(4, 7, "f4")
    module = parse(iree, text, **({"w": blob} if "<w>" in text else {}))
    parameters = {"state": blob} | arena.mlir.externalize(ctx, module)
    assert list(parameters) == ["state"]
    assert_same_bits(in_iree(module, parameters, x), 2 * np.concatenate([x, WEIGHTS[4:]]))
    assert_same_bits(blob.numpy(), WEIGHTS)


@pytest.mark.ci
@pytest.mark.parametrize("is_mapped", [False, True], ids=["stored", "mapped"])
def test_a_parameter_that_was_never_externalized_is_written_in_a_copy(
    ctx, iree, tmp_path, is_mapped
):
    values, x = np.arange(1 << 16, dtype="f4"), np.full(4, 7, "f4")
    values.tofile(path := tmp_path / "state")
    blob = ctx.map_file(path, "f4", values.shape) if is_mapped else ctx.put(values)
    module = iree.Module.parse(updating("named by hand", f"tensor<{values.size}xf32>"))
    assert_same_bits(in_iree(module, {"state": blob}, x), 2 * np.concatenate([x, values[4:]]))
    assert_same_bits(blob.numpy(), values)
    assert path.read_bytes() == values.tobytes()


def test_modules_of_one_scope_share_a_name_only_for_the_same_blob(ctx, iree):
    def parameters_of(values):
        module = function(iree, "return %w : $w", w=ctx.put(values))
        return arena.mlir.externalize(ctx, module) | externalized(ctx, iree, ctx.put(values))

    first, second, again = map(parameters_of, (WEIGHTS, -WEIGHTS, WEIGHTS))
    assert list(first) == ["constant_0", "w"] and again == first
    assert len(first | second) == 4
    ctx.gc([second])
    assert list(parameters_of(WEIGHTS + 1)) == ["constant_0", "w"]
