import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import arena
from tests.mlir.modules import assert_same_bits, function, literal, names, parse, with_resource

EXAMPLE = Path(__file__).parents[2] / "examples" / "iree_jit.py"
WEIGHTS = np.arange(512, dtype=np.float32)
TYPE = "tensor<512xf32>"


@pytest.fixture(scope="module")
def run():
    """Compile the text of a module with IREE, and call its `main`."""
    import iree.runtime
    from iree.compiler import ir
    from iree.compiler.api import Session

    example = runpy.run_path(str(EXAMPLE))

    def run(module, parameters, x, *flags):
        session = Session()
        session.set_flags(*example["FLAGS"], *flags)
        program = example["compile_module"](session, ir.Module.parse(str(module), session.context))
        return example["run"](iree.runtime.Config("local-sync"), program, parameters, x)

    return run


def test_the_example_runs(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert "from 8 to 16 MiB. Rolled back: 0 bytes stay" in output
    assert output.count("matches NumPy") == 5


def test_iree_runs_a_module_whose_constants_of_every_kind_became_parameters(ctx, ir, run):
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
    assert_same_bits(run(module, parameters, WEIGHTS), expected)


def test_globals_give_their_parameters_distinct_plain_names(ctx, iree, run):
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
    assert_same_bits(run(module, parameters, WEIGHTS), expected)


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
    ctx, iree, run, dialect, element, dtype, conversion
):
    module = adding(iree, dialect, element, conversion, (WEIGHTS * 100).astype(dtype))
    parameters = arena.mlir.externalize(ctx, module)
    assert parameters["constant_0"].dtype == dtype
    assert_same_bits(run(module, parameters, WEIGHTS), WEIGHTS * 101)


def test_iree_never_reads_an_f64_parameter_as_f32(ctx, iree, run):
    module = adding(
        iree, "arith", "f64", "%floats = arith.truncf %w : $w to $t", WEIGHTS.astype("f8")
    )
    parameters = arena.mlir.externalize(ctx, module)
    result = run(module, parameters, WEIGHTS, "--iree-input-demote-f64-to-f32=false")
    assert_same_bits(result, WEIGHTS * 2)
    with pytest.raises(RuntimeError, match="could not compile"):
        run(module, parameters, WEIGHTS, "--iree-input-demote-f64-to-f32=true")


@pytest.mark.parametrize("element", ["f64", "index"])
def test_a_global_whose_type_iree_narrows_keeps_its_value(ctx, iree, element):
    text = f"util.global private @w = {literal(np.arange(512))} : tensor<512x{element}>"
    assert arena.mlir.externalize(ctx, iree.Module.parse(text)) == {}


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


def test_a_provider_holds_the_blobs_own_bytes_until_it_goes(ctx):
    blob = ctx.put(np.ones(1 << 20, np.float32))
    provider = arena.mlir.parameter_provider({"w": blob})
    ctx.gc([])
    assert ctx.stats().pinned_bytes >= 4 << 20
    del provider
    assert ctx.stats().pinned_bytes == 0
