"""Finds the values whose last bits matter, because a step function such as floor comes after them.

Compilers add in different orders and approximate a logarithm in different ways, and floor makes a
whole number of the difference. Which one will compile the module is not known, so such a value is
left to it.
"""

import re
from collections.abc import Iterator

from arena.mlir._bindings import Operation, Value, bindings, owner_of, symbol_of
from arena.mlir._calls import callee_name

# By the part of the name after the dialect. Whatever makes an integer of a float is a step too.
_STEPS = {"ceil", "copysign", "floor", "remainder", "remf", "sign", "trunc"}
_STEPS |= {"round", "round_nearest_afz", "round_nearest_even", "roundeven"}
# No rounding of their operands shows in their results.
_BLIND = {"dim", "get_dimension_size", "rank", "shape_of"}
_FLOAT = re.compile(r"(?:^|[x<,])[bt]?f\d")


def stepped_values(operations: list[Operation]) -> set[Value]:
    """All that may reach a step, through regions, calls and memory too. Takes linear time."""
    flow = _Flow(operations)
    found: set[Value] = set()
    pending = [value for each in operations if _is_step(each) for value in each.operands]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += flow.sources(value)
    return found


def is_float(value: Value) -> bool:
    return bool(_FLOAT.search(str(value.type)))


def _kind(operation: Operation) -> str:
    return str(operation.name).rpartition(".")[2]


def _is_step(operation: Operation) -> bool:
    kind = _kind(operation)
    if kind in _BLIND or operation.regions or operation.name == "func.call":
        return False  # What a body does with its arguments is judged there.
    is_discrete = kind in _STEPS or not all(map(is_float, operation.results))
    return is_discrete and any(map(is_float, operation.operands))


class _Flow:
    """Where a value may come from. Only calls are followed operand by operand."""

    def __init__(self, operations: list[Operation]) -> None:
        self._functions: dict[str, list[Operation]] = {}
        self._calls: dict[str, list[Operation]] = {}
        self._stored: list[Value] = []
        self._followed: set[Operation] = set()
        for operation in operations:
            if operation.name == "func.func":
                self._functions.setdefault(symbol_of(operation), []).append(operation)
            elif operation.name == "func.call":
                self._calls.setdefault(callee_name(operation), []).append(operation)
            elif "store" in _kind(operation):
                self._stored += operation.operands

    def sources(self, value: Value) -> Iterator[Value]:
        operation, ir = owner_of(value), bindings(value)
        if operation is None:
            operation = value.owner.owner.operation
            if operation.name == "func.func":
                for call in self._calls.get(symbol_of(operation), ()):
                    yield from [*call.operands][ir.BlockArgument(value).arg_number :][:1]
                yield from (v for end in _ends(operation) if end.successors for v in end.operands)
                return
        elif operation.name == "func.call" and callee_name(operation) in self._functions:
            for function in self._functions[callee_name(operation)]:
                yield from () if function.regions[0].blocks else operation.operands
                for end in _ends(function):
                    yield from [*end.operands][ir.OpResult(value).result_number :][:1]
            return
        if operation not in self._followed and _kind(operation) not in _BLIND:
            self._followed.add(operation)
            yield from operation.operands
            yield from (operand for end in _ends(operation) for operand in end.operands)
            if "load" in _kind(operation):
                yield from self._stored
                self._stored = []


def _ends(operation: Operation) -> Iterator[Operation]:
    """The returns, yields and branches of its blocks."""
    for block in (block for region in operation.regions for block in region):
        if count := len(block.operations):
            yield block.operations[count - 1].operation
