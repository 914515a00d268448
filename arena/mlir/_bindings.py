"""What every build of MLIR's Python bindings has in common.

Each project ships the bindings under its own package (`iree.compiler.ir`, `jaxlib.mlir.ir`, ...),
and objects of one build mean nothing to another. So none is imported: each object names its own.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from arena._host.arguments import open_capsule

# No build's classes can stand for another's, so these names only document.
Bindings: TypeAlias = Any
MlirContext: TypeAlias = Any
Module: TypeAlias = Any  # A module, or any operation.
Operation: TypeAlias = Any
Value: TypeAlias = Any
Attribute: TypeAlias = Any
Type: TypeAlias = Any

_resource_kinds: dict[Bindings, object] = {}


def bindings(obj: object, *kinds: str) -> Bindings:
    """The `ir` module of the build that made `obj`, which must be of one of the classes `kinds`."""
    for base in type(obj).__mro__:
        if base.__module__.endswith("_mlir.ir") and (not kinds or base.__name__ in kinds):
            return sys.modules[base.__module__]
    raise TypeError(f"expected an MLIR {' or '.join(kinds)}, not {type(obj).__name__}")


def operation_of(module: Module) -> Operation:
    """The plain `Operation` of a module, an op view or an operation."""
    bindings(module, "Module", "Operation", "OpView")
    return module.operation


def module_operation(module: Module, purpose: str) -> Operation:
    """As `operation_of`, but it must be a whole module."""
    root = operation_of(module)
    if root.name != "builtin.module":
        raise TypeError(f"{purpose} of a module: pass that, not a {root.name}")
    return root


def parent_of(operation: Operation) -> Operation | None:
    """The operation around this one, or None. The bindings raise for a detached one."""
    try:
        return operation.parent
    except ValueError:
        return None


def nested_operations(root: Operation) -> list[Operation]:
    """Every operation inside `root`, in the order of the text, each after those inside it."""
    advance = bindings(root).WalkResult.ADVANCE
    found: list[Operation] = []

    def visit(operation: Operation) -> Any:
        found.append(operation)
        return advance

    root.walk(visit)
    return found[:-1]


def load_dialects(mlir_context: MlirContext, *names: str) -> bool:
    """Whether the context has them all. An operation made before its dialect loads is opaque."""
    missing = []
    for name in names:
        try:
            mlir_context.get_dialect_descriptor(name)
        except ValueError:
            missing.append(name)
    return not missing


def is_resource(attribute: Attribute) -> bool:
    """`isinstance` misses the resources that come from operations."""
    ir = bindings(attribute)
    if ir not in _resource_kinds:
        sample = ir.Attribute.parse(
            "dense_resource<arena.sample> : tensor<0xi8>", attribute.context
        )
        _resource_kinds[ir] = sample.typeid
    return bool(attribute.typeid == _resource_kinds[ir])


def owner_of(value: Value) -> Operation | None:
    """The operation that gives a value. None for the argument of a block."""
    return getattr(value.owner, "operation", None)


def get_attribute(operation: Operation, name: str, default: Any = None) -> Any:
    attributes = operation.attributes
    return attributes[name] if name in attributes else default  # noqa: SIM401


def symbol_of(operation: Operation) -> str:
    return str(operation.attributes["sym_name"].value_bytes, "utf-8", "replace")


def address_of(obj: Any) -> int:
    """The C pointer that a wrapper stands for, through the capsule that MLIR offers other code."""
    return open_capsule(obj._CAPIPtr)[1]


@contextmanager
def carrier(attribute: Attribute) -> Iterator[Operation]:
    """An empty module that bears `attribute`: only operations print with options, or serialize."""
    ir = bindings(attribute)
    module = ir.Module.create(ir.Location.unknown(attribute.context))
    module.operation.attributes["arena.carried"] = attribute
    yield module.operation
