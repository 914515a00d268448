"""What every build of MLIR's Python bindings has in common.

Each project ships the bindings under its own package (`iree.compiler.ir`, `jaxlib.mlir.ir`, ...),
and objects of one build mean nothing to another. So none is imported: each object names its own.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

# No build's classes can stand for another's, so these names only document.
Bindings: TypeAlias = Any
MlirContext: TypeAlias = Any
Module: TypeAlias = Any  # A module, or any operation.
Operation: TypeAlias = Any
Value: TypeAlias = Any
Attribute: TypeAlias = Any
Type: TypeAlias = Any

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def bindings(obj: object, *kinds: str) -> Bindings:
    """The `ir` module of the build that made `obj`, which must be of one of the classes `kinds`."""
    for base in type(obj).__mro__:
        name = base.__name__.removeprefix("_Base")  # Older builds have a _BaseContext.
        if base.__module__.endswith("_mlir.ir") and (not kinds or name in kinds):
            return sys.modules[base.__module__]
    raise TypeError(f"expected an MLIR {' or '.join(kinds)}, not {type(obj).__name__}")


def operation_of(module: Module) -> Operation:
    """The plain `Operation` of a module, an op view or an operation."""
    bindings(module, "Module", "Operation", "OpView")
    return module.operation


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


def capsule_address(capsule: object) -> int:
    """The C pointer in a capsule. That of `obj._CAPIPtr` outlives the wrapper `obj`."""
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


@contextmanager
def carrier(attribute: Attribute) -> Iterator[Operation]:
    """An empty module that bears `attribute`: only operations print with options, or serialize."""
    ir = bindings(attribute)
    module = ir.Module.create(ir.Location.unknown(attribute.context))
    module.operation.attributes["arena.carried"] = attribute
    yield module.operation
