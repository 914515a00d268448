import mmap

import numpy as np
import pytest

import arena
from arena.mlir import _tracing
from tests.mlir.modules import function, operations, parse

WEIGHTS = np.arange(64, dtype=np.float32)
TWO_FUNCTIONS = """
func.func @first(%x: tensor<64xf32>) -> tensor<64xf32> {
  %a = arith.constant dense_resource<a> : tensor<64xf32>
  %sum = arith.addf %x, %a : tensor<64xf32>
  return %sum : tensor<64xf32>
}
func.func @second() -> tensor<64xf32> {
  %b = arith.constant dense_resource<b> : tensor<64xf32>
  return %b : tensor<64xf32>
}
"""


def encoded(ir, attribute):
    return ir.RankedTensorType.get([2], ir.F32Type.get(), encoding=attribute)


def located(ir, attribute):
    return ir.Location.fused([ir.Location.name("a"), ir.Location.name("b")], attribute)


def with_block_argument(ir, mlir_type, location):
    operation = ir.Operation.create("test.op", regions=1)
    operation.regions[0].blocks.append(mlir_type, arg_locs=[location])


def bearing(ir, attribute):
    ir.Operation.create("test.op", attributes={"value": attribute})


PLACES = {
    "attribute": bearing,
    "nested": lambda ir, a: bearing(ir, ir.ArrayAttr.get([ir.DictAttr.get({"k": a})])),
    "property": lambda ir, a: ir.Operation.create(
        "arith.constant", results=[a.type], attributes={"value": a}
    ),
    "global": lambda ir, a: ir.Operation.create("memref.global", attributes={"initial_value": a}),
    "type attribute": lambda ir, a: bearing(ir, ir.TypeAttr.get(encoded(ir, a))),
    "type of an elided constant": lambda ir, a: bearing(
        ir, ir.DenseElementsAttr.get(WEIGHTS[:2], type=encoded(ir, a))
    ),
    "result": lambda ir, a: ir.Operation.create("test.op", results=[encoded(ir, a)]),
    "argument": lambda ir, a: with_block_argument(ir, encoded(ir, a), ir.Location.unknown()),
    "location": lambda ir, a: ir.Operation.create("test.op", loc=located(ir, a)),
    "argument's location": lambda ir, a: with_block_argument(ir, ir.F32Type.get(), located(ir, a)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_module_keeps_a_resource_wherever_it_stands(ctx, ir, place):
    for dialect in "arith", "memref":
        ir.Context.current.get_dialect_descriptor(dialect)
    kept, dropped = ctx.put(WEIGHTS), ctx.put(-WEIGHTS)
    arena.mlir.attribute(dropped, ir.Context.current)
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        PLACES[place](ir, arena.mlir.attribute(kept, module.context))
    for root in module, module.body.operations[0]:
        ctx.gc([root])
        assert (kept.alive, dropped.alive) == (True, False)
    ctx.gc([])
    with pytest.raises(arena.StaleBlobError):
        arena.mlir.check(ctx, module)


def test_a_module_keeps_a_resource_inside_a_dialects_attribute(ctx, iree):
    from iree.compiler.dialects import iree_gpu

    iree.Context.current.get_dialect_descriptor("iree_gpu")
    blob, module = ctx.put(WEIGHTS), iree.Module.create()
    inner = iree.DictAttr.get({"k": arena.mlir.attribute(blob, module.context)})
    module.operation.attributes["test.config"] = iree_gpu.LoweringConfigAttr.get(inner)
    ctx.gc([module])
    assert blob.alive


def test_every_part_of_a_function_keeps_what_it_needs_and_no_other_function(ctx, ir):
    a = ctx.put(WEIGHTS)
    for index in range(18):
        b = ctx.put(-WEIGHTS)
        module = parse(ir, TWO_FUNCTIONS, a=a, b=b)
        first = module.body.operations[0]
        block = first.regions[0].blocks[0]
        constant, add, _ = block.operations
        attribute = constant.attributes["value"]
        roots = [
            *(first, first.operation, first.regions, first.regions[0], block, block.operations),
            *(constant, add, add.result, add.operands, block.arguments[0], ir.InsertionPoint(add)),
            *(attribute, constant.attributes, constant.attributes[0]),
            *(ir.ArrayAttr.get([attribute]), encoded(ir, attribute), located(ir, attribute)),
        ]
        assert len(roots) == 18
        ctx.gc({"nested": (roots[index],)})
        assert (a.alive, b.alive) == (True, False), roots[index]


def test_a_function_keeps_the_symbols_that_it_uses(ctx, ir):
    caller = "func.func @third() { %0 = call @second() : () -> tensor<64xf32>\n return }"
    b = ctx.put(-WEIGHTS)
    module = parse(ir, TWO_FUNCTIONS + caller, a=ctx.put(WEIGHTS), b=b)
    ctx.gc([module.body.operations[2]])
    assert b.alive


def test_a_clone_is_a_root_like_any_other(ctx, ir):
    blob = ctx.put(WEIGHTS)
    clone = function(ir, "return %w : $w", w=blob).operation.clone()
    ctx.gc([clone])
    assert WEIGHTS.tobytes().hex().upper() in str(clone)
    clone.erase()
    ctx.gc([clone])
    assert not blob.alive


def test_a_module_keeps_only_what_is_still_in_it(ctx, ir):
    a, b = ctx.put(WEIGHTS), ctx.put(-WEIGHTS)
    module = parse(ir, TWO_FUNCTIONS, a=a, b=b)
    module.body.operations[1].erase()
    ctx.gc([module, module.context])
    assert (a.alive, b.alive) == (True, False)
    assert ctx.why_alive(a, [module])
    assert module.operation.verify()


def test_the_context_of_an_iree_session_works_although_it_has_no_weak_references(ctx):
    from iree.compiler import ir
    from iree.compiler.api import Session

    session, blob = Session(), ctx.put(WEIGHTS)
    with session.context:
        module = function(ir, "return %w : $w", w=blob)
    ctx.gc([module])
    assert blob.alive


def test_one_gc_traces_modules_of_both_builds(ctx):
    from iree.compiler import ir as first
    from jaxlib.mlir import ir as second

    blobs, modules = [ctx.put(WEIGHTS), ctx.put(-WEIGHTS)], []
    for ir, blob in zip((first, second), blobs, strict=True):
        with ir.Context(load_on_create_dialects=[]) as mlir:
            modules.append(ir.Module.create(ir.Location.unknown()))
            modules[-1].operation.attributes["test.w"] = arena.mlir.attribute(blob, mlir)
    del mlir
    assert ctx.gc(modules).freed_blobs == 0
    assert ctx.gc(modules[1:]).freed_blobs == 1
    assert blobs[1].alive


def test_tracing_reads_no_resource(ctx, ir):
    unreadable = mmap.mmap(-1, 4096, prot=0)
    blob = ctx.put(WEIGHTS)
    module = function(ir, "return %w : $w", w=blob)
    module.operation.attributes["test.foreign"] = ir.DenseResourceElementsAttr.get_from_buffer(
        unreadable, "foreign", ir.Type.parse("tensor<1024xf32>")
    )
    ctx.gc([module])
    assert blob.alive


def test_a_function_is_printed_once_however_many_of_its_values_are_roots(ctx, ir, monkeypatch):
    body = "".join(f"%v{i} = arith.negf %w : $w\n" for i in range(50))
    module = function(ir, body + "return %w : $w", w=ctx.put(WEIGHTS))
    printed, generic_text = [], _tracing.generic_text
    monkeypatch.setattr(_tracing, "generic_text", lambda op: printed.append(0) or generic_text(op))
    assert ctx.gc([op.result for op in operations(module)[2:-1]]).freed_blobs == 0
    assert len(printed) == 1


@pytest.mark.parametrize("freed_by", ["gc", "rollback", "close"])
def test_every_function_refuses_a_freed_resource_before_mlir_can_read_it(ctx, ir, freed_by):
    with arena.Context() as owner:
        checkpoint = owner.checkpoint()
        blob = owner.put(WEIGHTS)
        module = function(ir, "%r = arith.negf %w : $w\n return %r : $w", w=blob)
        attribute = arena.mlir.attribute(blob, module.context)
        arena.mlir.check(owner, module)
        getattr(owner, freed_by)(*{"gc": [[]], "rollback": [checkpoint], "close": []}[freed_by])
        around = ir.DenseResourceElementsAttr.get_from_buffer(
            WEIGHTS[:2], "foreign", encoded(ir, attribute)
        )
        for call in arena.mlir.check, arena.mlir.fold, arena.mlir.externalize:
            with pytest.raises(arena.StaleBlobError, match=freed_by):
                call(ctx, module)
        for stale in attribute, around:
            with pytest.raises(arena.StaleBlobError, match=freed_by):
                arena.mlir.blob(ctx, stale)
        with pytest.raises(arena.StaleBlobError):
            arena.mlir.attribute(blob, module.context)
    assert ctx.gc([module]).freed_blobs == 0


def test_equal_bytes_after_a_gc_get_a_new_resource(ctx, ir):
    old = arena.mlir.attribute(ctx.put(WEIGHTS), ir.Context.current)
    ctx.gc([])
    module = function(ir, "return %w : $w", w=ctx.put(WEIGHTS))
    assert operations(module)[1].attributes["value"] != old
    assert WEIGHTS.tobytes().hex().upper() in str(module)
