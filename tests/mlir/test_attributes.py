import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import arena
from arena._host.mapping import lend_unaligned
from arena.mlir._registry import find_registry
from tests.mlir.modules import assert_same_bits, function, literal, operations, with_resource

WEIGHTS = np.arange(24, dtype=np.float32).reshape(4, 6)
ELEMENTS = {
    "i1": bool,
    **{f"i{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"ui{8 * size}": f"u{size}" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": f"f{size}" for size in (2, 4, 8)},
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}


def through_bytecode(ir, attribute):
    """What MLIR itself holds for an attribute: a foreign copy, by way of a file."""
    module, file = ir.Module.create(), io.BytesIO()
    module.operation.attributes["test.value"] = attribute
    module.operation.write_bytecode(file)
    return ir.Module.parse(file.getvalue()).operation.attributes["test.value"]


@pytest.mark.parametrize("shape", [(4, 6), (), (0, 3)])
def test_mlir_sees_the_type_and_the_bytes_of_a_blob(ctx, ir, shape):
    for element, dtype in {**ELEMENTS, "complex<f64>": "c16"}.items():
        array = np.resize(WEIGHTS, shape).astype(dtype)
        blob = ctx.put(array)
        attribute = arena.mlir.attribute(blob, ir.Context.current)
        assert str(attribute.type.element_type) == element
        assert tuple(attribute.type.shape) == shape
        assert arena.mlir.blob(ctx, attribute) is blob
        copy = through_bytecode(ir, attribute)
        assert copy != attribute
        assert arena.mlir.blob(ctx, copy) is blob


def test_a_foreign_dense_attribute_is_copied_in(ctx, ir):
    for element, dtype in {**ELEMENTS, "index": "i8", "si16": "i2"}.items():
        array = WEIGHTS.astype(dtype)
        dense = ir.Attribute.parse(f"{literal(array)} : tensor<4x6x{element}>")
        assert arena.mlir.blob(ctx, dense) is ctx.put(array)


@pytest.mark.parametrize(("value", "element"), [("2.5", "f32"), ("2.5", "bf16"), ("true", "i1")])
def test_a_splat_costs_no_bytes_however_large(ctx, ir, value, element):
    splat = ir.Attribute.parse(f"dense<{value}> : tensor<100000x100000x{element}>")
    blob = arena.mlir.blob(ctx, splat)
    assert blob.shape == (100000, 100000)
    assert_same_bits(blob[-1, :3].numpy(), np.full(3, 2.5).astype(ELEMENTS[element]))
    assert ctx.stats().live_bytes < 100


def test_an_attribute_is_over_the_blobs_own_bytes(ctx, ir):
    blob = ctx.put(np.arange(1 << 20, dtype=np.float32))
    before = ctx.stats().resident_bytes
    arena.mlir.attribute(blob, ir.Context.current)
    assert ctx.stats().resident_bytes == before


def test_lazy_mapped_and_adopted_blobs_become_attributes(ctx, ir, tmp_path):
    large = np.arange(1 << 19, dtype=np.float32)
    (tmp_path / "data").write_bytes(b"1234" + large.tobytes())
    for blob, array in [
        (ctx.put(WEIGHTS).T * 2, WEIGHTS.T * 2),
        (ctx.map_file(tmp_path / "data", np.float32, large.shape, offset=4), large),
        (ctx.adopt(WEIGHTS), WEIGHTS),
    ]:
        attribute = arena.mlir.attribute(blob, ir.Context.current)
        assert arena.mlir.blob(ctx, attribute) is blob
        assert_same_bits(arena.mlir.blob(ctx, through_bytecode(ir, attribute)).numpy(), array)


def test_a_misaligned_blob_is_lent_in_place_only_on_request(ctx, tmp_path):
    large = np.arange(1 << 18, dtype=np.float32)
    (tmp_path / "data").write_bytes(b"1" + large.tobytes())
    blob = ctx.map_file(tmp_path / "data", np.float32, large.shape, offset=1)
    in_place = lend_unaligned(blob)
    assert ctx.stats().resident_bytes == 0
    aligned = np.frombuffer(blob.lend(), np.float32)
    assert aligned.flags.aligned and blob.numpy().flags.aligned
    assert np.shares_memory(aligned, np.asarray(blob.lend()))
    assert bytes(in_place) == aligned.tobytes() == large.tobytes()
    ctx.gc([])
    assert ctx.stats().resident_bytes == 0


def test_a_view_shares_the_bytes_of_an_attribute_and_outlives_them(ctx, ir):
    lazy = ctx.put(WEIGHTS).T * 2
    arena.mlir.attribute(lazy, ir.Context.current)
    view = lazy.numpy()
    assert np.shares_memory(view, np.asarray(lazy.lend()))
    ctx.gc([])
    assert_same_bits(view, WEIGHTS.T * 2)


def test_the_same_blob_gives_the_same_attribute_on_any_thread(ctx, ir):
    blob, mlir = ctx.put(WEIGHTS), ir.Context.current
    with ThreadPoolExecutor(4) as pool:
        attributes = list(pool.map(lambda _: arena.mlir.attribute(blob, mlir), range(16)))
    assert len(set(attributes)) == 1
    assert isinstance(attributes[-1], ir.DenseResourceElementsAttr)
    assert arena.mlir.attribute(ctx.put(WEIGHTS + 1), mlir) != attributes[0]


def test_a_blob_of_another_arena_context_is_copied_in(ctx, ir):
    with arena.Context() as other:
        attribute = arena.mlir.attribute(other.put(WEIGHTS), ir.Context.current)
        assert arena.mlir.blob(ctx, attribute) is ctx.put(WEIGHTS)


@pytest.mark.parametrize("key", ["w", '"a \\22quoted\\22 > k\\C3\\A9y"'])
def test_a_resource_from_a_text_file_is_copied_in(ctx, ir, key):
    text = f"%0 = arith.constant dense_resource<{key}> : tensor<4x6xf32>"
    for _ in range(2):  # The second time, MLIR renames it.
        module = ir.Module.parse(with_resource(text, WEIGHTS, key))
        assert arena.mlir.blob(ctx, operations(module)[0].attributes["value"]) is ctx.put(WEIGHTS)


def test_a_saved_module_does_not_pass_for_ours_when_it_comes_back(ctx, ir):
    text = str(function(ir, "return %w : $w", w=ctx.put(WEIGHTS)))
    ctx.gc([])
    module = ir.Module.parse(text)
    arena.mlir.check(ctx, module)
    assert_same_bits(
        arena.mlir.blob(ctx, operations(module)[1].attributes["value"]).numpy(), WEIGHTS
    )


def test_a_foreign_resource_may_have_taken_our_key(ctx, ir):
    blob, mlir = ctx.put(WEIGHTS), ir.Context.current
    mlir_type = ir.Type.parse("tensor<4x6xf32>")
    foreign = ir.DenseResourceElementsAttr.get_from_buffer(-WEIGHTS, f"arena_{blob.id}", mlir_type)
    ours = arena.mlir.attribute(blob, mlir)
    assert_same_bits(arena.mlir.blob(ctx, foreign).numpy(), -WEIGHTS)
    ctx.gc([ours])
    assert arena.mlir.blob(ctx, ours) is blob
    ctx.gc([foreign])
    assert not blob.alive


@pytest.mark.parametrize("dtype", ["S4", "M8[s]", ">f4", "i4,i4", np.longdouble, ml_dtypes.int4])
def test_a_dtype_that_mlir_cannot_hold_is_refused(ctx, ir, dtype):
    with pytest.raises(TypeError, match="cannot hold"):
        arena.mlir.attribute(ctx.put(np.zeros(4, dtype)), ir.Context.current)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("dense_resource<w> : tensor<4xf32>", arena.FormatError, "'w' has no data"),
        ("dense_resource<__elided__> : tensor<4xf32>", arena.FormatError, "has no data"),
        ("dense_resource<w> : tensor<?xf32>", arena.FormatError, "dynamic shape"),
        ("dense<1> : tensor<4xi4>", TypeError, "cannot hold"),
        ("42 : i32", TypeError, "dense or dense_resource"),
    ],
)
def test_an_attribute_that_is_no_tensor_of_bytes_is_refused(ctx, ir, text, error, message):
    with pytest.raises(error, match=message):
        arena.mlir.blob(ctx, ir.Attribute.parse(text))
    assert ctx.stats().live_blobs == 0


def test_a_resource_of_the_wrong_size_is_refused(ctx, ir):
    mlir_type = ir.Type.parse("tensor<25xf32>")
    short = ir.DenseResourceElementsAttr.get_from_buffer(WEIGHTS, "w", mlir_type)
    with pytest.raises(arena.FormatError, match=r"96 bytes.*needs 100"):
        arena.mlir.blob(ctx, short)


def test_arguments_in_the_wrong_place_are_named(ctx, ir):
    mlir, module = ir.Context.current, ir.Module.create()
    with pytest.raises(TypeError, match="expected a Blob"):
        arena.mlir.attribute(WEIGHTS, mlir)
    with pytest.raises(TypeError, match="expected an MLIR Context"):
        arena.mlir.attribute(ctx.put(WEIGHTS), ctx)
    for call in arena.mlir.check, arena.mlir.fold, arena.mlir.externalize:
        with pytest.raises(TypeError, match=r"expected an arena\.Context"):
            call(mlir, module)
        with pytest.raises(TypeError, match="expected an MLIR Module"):
            call(ctx, "module {}")
    for blobs in [ctx.put(WEIGHTS)], {"w": WEIGHTS}, {1: ctx.put(WEIGHTS)}:
        with pytest.raises(TypeError, match=r"mapping|ctx\.put|must be a str"):
            arena.mlir.parameter_provider(blobs)


def test_the_registry_goes_with_the_mlir_context(ctx, ir):
    mlir, blob = ir.Context(load_on_create_dialects=[]), ctx.put(WEIGHTS)
    arena.mlir.attribute(blob, mlir)
    registry, wrapper = weakref.ref(find_registry(mlir)), weakref.ref(mlir)
    del mlir
    gc.collect()
    assert wrapper() is None
    assert registry() is None
    assert_same_bits(blob.numpy(), WEIGHTS)


def test_an_eager_context_keeps_a_blob_for_as_long_as_the_mlir_context(ir):
    with arena.Context(eager=True) as ctx:
        mlir = ir.Context(load_on_create_dialects=[])
        attribute = arena.mlir.attribute(ctx.put(WEIGHTS), mlir)
        assert_same_bits(arena.mlir.blob(ctx, attribute).numpy(), WEIGHTS)
        del mlir, attribute
        gc.collect()
        assert ctx.stats().live_blobs == 0


def test_an_attribute_made_in_a_transient_scope_is_not_given_out_after_it(ctx, iree):
    blob, mlir = ctx.put(WEIGHTS), iree.Context.current
    with mlir.transient_scope():
        inside = str(arena.mlir.attribute(blob, mlir))
    after = arena.mlir.attribute(blob, mlir)
    assert str(after) != inside
    assert arena.mlir.blob(ctx, after) is blob
