"""Constants as IREE's named parameters, which its compiler never sees and so cannot keep."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from arena import ArenaError, Blob, Context
from arena._host.arguments import require_named_blobs
from arena.mlir._bindings import (
    Attribute,
    MlirContext,
    Module,
    Operation,
    Type,
    bindings,
    nested_operations,
    operation_of,
)
from arena.mlir._constants import CONSTANT_OPERATIONS, LARGE_BYTES, VALUE_NAMES, Constant
from arena.mlir._tracing import check, generic_text

_PARAMETER_NAME = re.compile(rb'parameter\.named<(?:"[^"]*"::)?"([\w.$-]+)"')
_NOT_IN_NAMES = re.compile(r"[^\w.$-]", re.ASCII)  # IREE prints names without escaping them.

# IREE changes these element types, but not the bytes of a parameter: f64 would be read as f32. So
# a parameter has the signless integers of that size, and a cast follows its load.
_STORED_AS = {"f64": "i64", "index": "i64", **{f"ui{n}": f"i{n}" for n in (8, 16, 32, 64)}}
# A global has no place for that cast, and no cast gives a complex number.
_NARROWED = ("f64", "index", "complex<f64>")


def externalize(ctx: Context, module: Module, *, scope: str = "model") -> dict[str, Blob]:
    """Turn a module's tensor constants of 1 KiB or more into named parameters of `scope`.

    Returns their blobs by name. The module no longer mentions them, so the result is what must
    be among the roots of gc. Foreign constants are copied in. On an error, nothing has changed.
    """
    check(ctx, module)
    root = operation_of(module)
    if root.name != "builtin.module":
        raise TypeError(f"parameters are globals of a module: pass that, not a {root.name}")
    if _NOT_IN_NAMES.search(scope):
        raise ValueError(f"the scope {scope!r} may have only ASCII letters, digits and _ . $ -")
    _load_dialects(root.context)

    with ctx.speculate() as checkpoint:
        sites = [(op, constant, constant.read(ctx)) for op, constant in _large_constants(root)]
        ctx.commit(checkpoint)

    parameters = _Parameters(root, scope)
    for operation, constant, blob in sites:
        if operation.name in CONSTANT_OPERATIONS:
            parameters.replace_with_load(operation, blob)
        else:
            parameters.initialize(operation, constant, blob)
    return parameters.blobs


def parameter_provider(blobs: Mapping[str, Blob], *, scope: str = "model") -> Any:
    """An `iree.runtime.ParameterProvider` that serves blobs by name, without a copy.

    It holds views, so the bytes stay until IREE lets go of them, whatever gc frees meanwhile.
    """
    require_named_blobs(blobs)
    from iree.runtime import ParameterIndex

    index = ParameterIndex()
    for name, blob in blobs.items():
        index.add_buffer(name, blob.numpy().reshape(-1).view(np.uint8))
    return index.create_provider(scope=scope)


def _load_dialects(mlir_context: MlirContext) -> None:
    try:
        for dialect in "util", "stream":
            mlir_context.get_dialect_descriptor(dialect)
    except ValueError:
        if not mlir_context.allow_unregistered_dialects:
            raise ArenaError(
                "named parameters need IREE's dialects, which this MLIR context lacks: "
                "use iree.compiler.ir, or set allow_unregistered_dialects"
            ) from None


def _large_constants(root: Operation) -> Iterator[tuple[Operation, Constant]]:
    for operation in nested_operations(root):
        constant = Constant.in_operation(operation)
        if constant and constant.stored_bytes >= LARGE_BYTES and _module_of(operation) == root:
            element = str(constant.attribute.type.element_type)
            is_cast = operation.name in CONSTANT_OPERATIONS and element in _STORED_AS
            if is_cast or element not in _NARROWED:
                yield operation, constant


def _module_of(operation: Operation) -> Operation:
    """The nearest module. One inside the root is device code, which sees none of its globals."""
    while operation.name != "builtin.module":
        operation = operation.parent
    return operation


class _Parameters:
    """The parameters of one module, named after their globals and unlike any that it has."""

    def __init__(self, root: Operation, scope: str) -> None:
        self.blobs: dict[str, Blob] = {}
        self._ir = bindings(root)
        self._body = root.regions[0].blocks[0]
        self._scope = scope
        self._symbols = {_symbol(op) for op in self._body if "sym_name" in op.attributes}
        self._names = {name.decode() for name in _PARAMETER_NAME.findall(generic_text(root))}
        self._globals: dict[tuple[Blob, Type], str] = {}
        self._serial = 0

    def initialize(self, global_op: Operation, constant: Constant, blob: Blob) -> None:
        """Make a parameter the initial value of an existing global."""
        name = _NOT_IN_NAMES.sub("_", _symbol(global_op))
        if not name or name in self._names:
            name = self._fresh_name(name)
        parameter = self._add(name, blob, constant.attribute.type)
        global_op.attributes[VALUE_NAMES[global_op.name]] = parameter

    def replace_with_load(self, constant_op: Operation, blob: Blob) -> None:
        """Replace a constant with the load of a global, which equal constants share."""
        ir, wanted = self._ir, constant_op.result.type
        with constant_op.context, constant_op.location:
            mlir_type, element = wanted, str(wanted.element_type)
            if element in _STORED_AS:
                stored = ir.Type.parse(_STORED_AS[element])
                mlir_type = ir.RankedTensorType.get(wanted.shape, stored, wanted.encoding)
            if (blob, mlir_type) not in self._globals:
                name = self._globals[blob, mlir_type] = self._fresh_name("constant")
                definition = {
                    "sym_name": ir.StringAttr.get(name),
                    "sym_visibility": ir.StringAttr.get("private"),
                    "type": ir.TypeAttr.get(mlir_type),
                    "initial_value": self._add(name, blob, mlir_type),
                }
                start = ir.InsertionPoint.at_block_begin(self._body)
                ir.Operation.create("util.global", attributes=definition, ip=start)
            reference = {
                "global": ir.FlatSymbolRefAttr.get(self._globals[blob, mlir_type]),
                "is_immutable": ir.UnitAttr.get(),
            }
            here = ir.InsertionPoint(constant_op)
            value = ir.Operation.create(
                "util.global.load", results=[mlir_type], attributes=reference, ip=here
            ).result
            if mlir_type != wanted:
                cast = _cast_name(constant_op.name, element)
                value = ir.Operation.create(cast, [wanted], [value], ip=here).result
        constant_op.result.replace_all_uses_with(value)
        constant_op.erase()

    def _fresh_name(self, stem: str) -> str:
        while (name := f"{stem}_{self._serial}") in self._names or name in self._symbols:
            self._serial += 1
        return name

    def _add(self, name: str, blob: Blob, mlir_type: Type) -> Attribute:
        self.blobs[name] = blob
        self._names.add(name)
        scope = f'"{self._scope}"::' if self._scope else ""
        text = f'#stream.parameter.named<{scope}"{name}"> : {mlir_type}'
        return self._ir.Attribute.parse(text, mlir_type.context)


def _cast_name(constant_name: str, element: str) -> str:
    if constant_name == "stablehlo.constant":
        return "stablehlo.bitcast_convert"
    return "arith.index_cast" if element == "index" else "arith.bitcast"


def _symbol(operation: Operation) -> str:
    return str(operation.attributes["sym_name"].value_bytes, "utf-8", "replace")
