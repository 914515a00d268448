"""Which blobs a piece of IR mentions: the tracer of `ctx.gc`, and `check`.

The bindings cannot look inside a dialect's attributes, nor at every property, but the printer
sees everything. So IR is printed in generic form, without its data, and searched for our keys.
"""

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from arena import Context, StaleBlobError, register_tracer
from arena._host.arguments import require_context
from arena.mlir._bindings import (
    Attribute,
    Bindings,
    Module,
    Operation,
    address_of,
    carrier,
    operation_of,
    parent_of,
)
from arena.mlir._registry import KEY_PREFIX, find_registry

_MENTION = re.compile(rf"dense_resource<({KEY_PREFIX}\w+)>".encode())

_printed: weakref.WeakValueDictionary[int, "_Printed"] = weakref.WeakValueDictionary()


def check(ctx: Context, module: Module) -> None:
    """Raise StaleBlobError if a module or operation mentions a freed blob, of any context.

    MLIR crashes when it reads such a resource, so call this before printing, saving or compiling
    IR that a gc or a rollback may have missed. Takes time linear in the IR, and reads no weight.
    """
    require_context(ctx)
    operation = operation_of(module)
    registry = find_registry(operation.context)
    if registry is not None:
        for key in _keys(generic_text(operation)):
            if key in registry.owners:
                registry.blob(key)


def generic_text(operation: Operation) -> bytes:
    """Everything in an operation but the data of its constants, which is not read."""
    text: bytes = operation.get_asm(
        binary=True,
        print_generic_op_form=True,
        enable_debug_info=True,
        assume_verified=True,
        large_elements_limit=0,
        large_resource_limit=0,  # At 0, and only then, MLIR does not even look at the data.
        # Only the outermost operation is printed with aliases, which spell out a shared location
        # once. For any other, a local scope saves numbering the values of the whole module.
        use_local_scope=parent_of(operation) is not None,
    )
    return text


def _keys(text: bytes) -> list[str]:
    return [key.decode() for key in dict.fromkeys(_MENTION.findall(text))]


class _Printed:
    """An operation, as one Python object however many wrappers it has.

    Marking visits an object once, so a function is printed once even if each of its values is
    a root. Only marking holds these.
    """

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    @classmethod
    def of(cls, operation: Operation) -> "_Printed":
        printed = _printed.setdefault(address_of(operation), cls(operation))
        printed.operation = operation  # An earlier one may have been erased from this address.
        return printed

    def references(self) -> Iterator[object]:
        """The blobs that it mentions, and the IR around it if it may use a symbol there."""
        registry = find_registry(self.operation.context)
        if registry is None:
            return
        text = generic_text(self.operation)
        for key in _keys(text):
            if key in registry.owners:
                with suppress(StaleBlobError):
                    yield registry.blob(key)
        if b"@" in text and (parent := parent_of(self.operation)) is not None:
            yield parent


def _trace_operation(view: Operation) -> Iterator[object]:
    try:
        operation = view.operation
        parent = parent_of(operation)
    except RuntimeError:
        return  # It was erased, and reaches as little as a stale handle.
    is_closed = not operation.operands and (
        not operation.regions or "sym_name" in operation.attributes
    )
    # What may use the values around it keeps the IR that defines them.
    yield _Printed.of(operation) if parent is None or is_closed else parent


def _trace_attribute(attribute: Attribute) -> Iterator[object]:
    if find_registry(attribute.context) is not None:
        with carrier(attribute) as module:
            yield from _Printed(module).references()


@functools.cache
def register_tracers(ir: Bindings) -> None:
    """Make a root of every object of this build that leads to IR."""
    tracers: dict[str, Callable[[Any], Any]] = {
        "Operation OpView": _trace_operation,
        "Attribute": _trace_attribute,
        "Module": lambda module: [module.operation],
        "Block Region Value OpOperand": lambda part: [part.owner],
        "InsertionPoint": lambda point: [point.block],
        "Location NamedAttribute": lambda holder: [holder.attr],
        "Type": lambda mlir_type: [ir.TypeAttr.get(mlir_type, mlir_type.context)],
        "OpAttributeMap": lambda attributes: [attributes[i] for i in range(len(attributes))],
        "OperationList BlockList RegionSequence": list,
        "OpResultList OpOperandList OpOperands BlockArgumentList": list,
    }
    for names, tracer in tracers.items():
        for name in names.split():
            register_tracer(getattr(ir, name), functools.partial(_with_fields, tracer))


def _with_fields(tracer: Callable[[Any], Any], obj: object) -> Iterator[object]:
    """A tracer replaces the usual walk, which a subclass with fields of its own still needs."""
    yield from tracer(obj)
    yield from getattr(obj, "__dict__", {}).values()


register_tracer(_Printed, _Printed.references)
