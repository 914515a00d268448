"""Modules for tests, from text."""

import re

import ml_dtypes
import numpy as np

import arena

DTYPES = {
    "i1": bool,
    **{f"i{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
    **{f"ui{8 * size}": f"u{size}" for size in (1, 4)},
    **{f"f{8 * size}": f"f{size}" for size in (2, 4, 8)},
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
}


def new_context(ir):
    context = ir.Context(load_on_create_dialects=[])
    if ir.__name__.startswith("jaxlib"):
        from jaxlib.mlir._mlir_libs import _jax_mlir_ext
        from jaxlib.mlir.dialects import stablehlo

        registry = ir.DialectRegistry()
        _jax_mlir_ext.register_dialects(registry)
        context.append_dialect_registry(registry)
        stablehlo.register_dialect(context)
    context.allow_unregistered_dialects = True
    return context


def operations(module):
    found = []
    for region in module.operation.regions:
        for block in region:
            for operation in block:
                found += [operation.operation, *operations(operation)]
    return found


def names(module):
    """The names of the operations, but for functions and their returns."""
    return [op.name for op in operations(module) if not op.name.startswith("func.")]


def parse(ir, text, **blobs):
    """Parse `text`, and put each blob where an operation's attribute is `dense_resource<NAME>`."""
    module = ir.Module.parse(text)
    for operation in operations(module):
        for named in [operation.attributes[i] for i in range(len(operation.attributes))]:
            key = re.match(r"dense_resource<([a-z]+)", str(named.attr))
            if key and key[1] in blobs:
                ours = arena.mlir.attribute(blobs[key[1]], module.context)
                operation.attributes[named.name] = ours
    return module


def function(ir, body, *, dialect="arith", **blobs):
    """A module of one function, in which each blob is the constant %NAME.

    The last line of `body` is its `return`, with types. $NAME is the type of a blob.
    """
    types = {name: arena.mlir.attribute(b, ir.Context.current).type for name, b in blobs.items()}
    constants = [f"%{n} = {dialect}.constant dense_resource<{n}> : {t}" for n, t in types.items()]
    body = re.sub(r"\$(\w+)", lambda name: str(types[name[1]]), body).strip()
    results = body.rpartition("return")[2].partition(":")[2]
    lines = "\n".join([*constants, body])
    return parse(ir, f"func.func @main() -> ({results}) {{\n{lines}\n}}", **blobs)


def returned(ctx, module):
    """The values of the constants that the last function returns."""
    owners = [value.owner for value in operations(module)[-1].operands]
    assert all(".const" in owner.name for owner in owners), "it was not folded"
    values = [op.attributes["values" if op.name == "tosa.const" else "value"] for op in owners]
    return [arena.mlir.blob(ctx, value).numpy() for value in values]


def folded_both_ways(ctx, ir, text, result, operands, dialect):
    """Our values for `text` on resources %a, %b and %c, and the same module on dense operands."""
    blobs = {name: ctx.put(array) for name, array in zip("abc", operands, strict=False)}
    ours = function(ir, f"%r = {text}\n return %r : {result}", dialect=dialect, **blobs)
    dense = ours.operation.get_asm(use_local_scope=True)
    for blob in blobs.values():
        key = str(arena.mlir.attribute(blob, ir.Context.current)).partition(" ")[0]
        dense = dense.replace(key, literal(blob.numpy()))
    assert arena.mlir.fold(ctx, ours).left == []
    assert ours.operation.verify()
    return returned(ctx, ours)[0], ir.Module.parse(dense)


def literal(array):
    return (
        f'dense<"0x{array.tobytes().hex()}">'
        if array.dtype != np.bool_
        else (f"dense<{str(array.tolist()).lower()}>")
    )


def with_resource(text, array, key="w", alignment=4):
    """The text of a file that holds `array` as a resource."""
    data = (np.uint32(alignment).tobytes() + array.tobytes()).hex()
    return f'{text}\n{{-# dialect_resources: {{ builtin: {{ {key}: "0x{data}" }} }} #-}}'


def assert_same_bits(actual, expected):
    """Equal in dtype, shape and bits, but for the payloads of NaNs."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    is_nan = expected != expected
    np.testing.assert_array_equal(actual != actual, is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes(), (actual, expected)
