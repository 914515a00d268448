"""What the elements of a tensor lie between, whatever the data: the sum of a mask has a limit."""

from __future__ import annotations

import onnx_ir as ir

from arena.plan._contents import REARRANGES
from arena.plan._graph import DependsOnData, Step, Tensor
from arena.plan._spans import Number, Span, largest, span

# Each element of the result is one of the first operand's.
_KEEPS = {*REARRANGES, "Cast", "CastLike", "Compress"}
# Of the whole numbers from 0 up, each float type holds this many with no gap.
_EXACT = {ir.DataType.FLOAT: 2**24, ir.DataType.DOUBLE: 2**53}


def propagate(step: Step) -> None:
    """Set `most` on the step's results, where they are counts or indices."""
    if (most := _most(step)) is None:
        return
    for result in step.results:
        capacity = result.dtype.max if result.dtype.is_integer() else _EXACT.get(result.dtype, -1)
        if most <= int(capacity):
            result.most = int(most)


def within(tensor: Tensor) -> Span | None:
    most = 1 if tensor.dtype == ir.DataType.BOOL else tensor.most
    return None if most is None else (0, most)


def _most(step: Step) -> Number | None:
    if step.op in ("ArgMax", "ArgMin"):
        length = step.shape()[step.attribute("axis", 0)] if step.shape() else 1
        return max(largest(length) - 1, 0)
    if step.op == "NonZero":
        return max([1, *map(largest, step.shape())]) - 1
    if not step.operands or not (limits := within(step.operands[0])):
        return None
    shape, most = step.shape(), limits[1]
    if step.op in ("ReduceMax", "ReduceMin"):  # of no elements, these give an end of the type
        return most if all(span(dim)[0] > 0 for dim in shape) else None
    if step.op in ("CumSum", "ReduceSum"):
        try:
            axes = step.fixed_argument(1, "axes")
        except DependsOnData:
            axes = []
        terms = largest(*(shape[axis] for axis in axes or range(len(shape))))
        return most and most * max(terms, 1)
    return most if step.op in _KEEPS else None
