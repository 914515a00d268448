"""What the elements of a tensor lie between, whatever the data: the sum of a mask has a limit."""

from __future__ import annotations

from contextlib import suppress

from arena._graph.data import Type
from arena._graph.ir import Op, Value
from arena._graph.shapes.contents import REARRANGES
from arena._graph.shapes.lengths import Unknowable, shape_of
from arena.plan._formulas import Formulas
from arena.plan._spans import Number, Span, largest, span
from arena.plan._steps import type_of

# Each element of the result is one of the first operand's.
_KEEPS = REARRANGES | {"Cast", "CastLike", "Compress"}
# Of the whole numbers from 0 up, each float type holds this many with no gap.
_EXACT = {Type.FLOAT: 2**24, Type.DOUBLE: 2**53}


class Counts:
    """The values whose elements are counts or indices, each with the largest that it can hold."""

    def __init__(self, alg: Formulas) -> None:
        self._alg = alg
        self._most: dict[Value, int] = {}

    def span(self, value: Value) -> Span | None:
        most = 1 if value.dtype == Type.BOOL else self._most.get(value)
        return None if most is None else (0, most)

    def follow(self, op: Op) -> None:
        if op.domain or not op.reads or (most := self._most_after(op)) is None:
            return
        for result in op.results:
            dtype = type_of(result)
            if most <= int(dtype.max if dtype.is_integer() else _EXACT.get(dtype, -1)):
                self._most[result] = int(most)

    def _most_after(self, op: Op) -> Number | None:
        shape = shape_of(op.reads[0])
        if op.type in ("ArgMax", "ArgMin"):
            return max(largest(shape[op.attrs.get("axis", 0)] if shape else 1) - 1, 0)
        if op.type == "NonZero":
            return max([1, *map(largest, shape)]) - 1
        if not (limits := self.span(op.reads[0])):
            return None
        most = limits[1]
        if op.type in ("ReduceMax", "ReduceMin"):  # Of no elements, these give an end of the type.
            return most if all(span(dim)[0] > 0 for dim in shape) else None
        if op.type in ("CumSum", "ReduceSum"):
            axes = None
            with suppress(Unknowable):
                axes = self._alg.numbers(op, "axes", op.input(1))
            terms = largest(*(shape[axis] for axis in axes or range(len(shape))))
            return most and most * max(terms, 1)
        return most if op.type in _KEEPS else None
