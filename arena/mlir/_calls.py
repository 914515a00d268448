"""The functions of a module, and who names them."""

import re
from collections import Counter

from arena.mlir._bindings import Operation, bindings, get_attribute, parent_of, symbol_of
from arena.mlir._tracing import generic_text

_STRING = rb'"(?:[^"\\]|\\.)*"'
_STRING_OR_SYMBOL = re.compile(rb"%b|(@(?:%b|[\w$.]+))" % (_STRING, _STRING))


def functions_of(module: Operation) -> dict[str, Operation]:
    """The module's own `func.func` operations that have a body, by name."""
    operations = (view.operation for view in module.regions[0].blocks[0])
    return {
        symbol_of(op): op for op in operations if op.name == "func.func" and op.regions[0].blocks
    }


def module_of(operation: Operation) -> Operation | None:
    """The nearest module. One inside another is device code, with symbols of its own."""
    while operation is not None and operation.name != "builtin.module":
        operation = parent_of(operation)
    return operation


def callee_name(call: Operation) -> str:
    return str(call.attributes["callee"].value)


def is_private(function: Operation) -> bool:
    return str(get_attribute(function, "sym_visibility")) == '"private"'


class Mentions:
    """How often a module names each function: in calls, and in any dialect's attributes."""

    def __init__(self, module: Operation) -> None:
        self._counts = Counter(_STRING_OR_SYMBOL.findall(generic_text(module)))

    def of(self, function: Operation) -> int:
        reference = bindings(function).FlatSymbolRefAttr.get(symbol_of(function), function.context)
        return self._counts[str(reference).encode()]
