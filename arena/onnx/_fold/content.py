"""Follows the elements of shape tensors, of which some are known and some are not.

The content of such a tensor is an array of objects: an int, an unknown `Dim`, or None for an
element of which nothing is known. The layout kernels move these like any other elements.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from arena._graph.data import Array, Type
from arena._graph.ir import Op, Value
from arena._graph.shapes import MAX_RANK
from arena.onnx._fold import layout

_TYPES = (Type.INT64, Type.INT32, Type.BOOL)
_MOVES = frozenset({"Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"})


def content_of(op: Op) -> Array | None:
    """What is known of the elements of the result of `op`."""
    kind, operands = op.kind, op.reads
    if len(op.outputs) != 1 or not operands or not _is_short(op.outputs[0]):
        return None
    shape = operands[0].shape
    if kind == "Shape" and shape is not None:
        return np.array(shape[op.attrs.get("start") : op.attrs.get("end")], object)
    if kind == "Size" and (static := operands[0].static_shape) is not None:
        return np.array(math.prod(static), object)
    if op.opset < 7 or not all(map(_is_short, operands)):
        return None
    if all(value.content is None for value in operands) and kind != "Concat":
        return None

    contents = [_content(value) for value in operands]
    result: Any = None
    try:
        if kind in _MOVES and all(value.data is not None for value in operands[1:]):
            rest = (value and value.operand() for value in op.inputs[1:])
            result = layout.KERNELS[kind](contents[0], *rest, **op.attrs)
        elif kind == "Concat":
            result = layout.KERNELS[kind](*contents, **op.attrs)
        elif kind == "Cast" and Type.BOOL not in (operands[0].dtype, op.result.dtype):
            result = _each(_narrowed, *contents)
        elif kind in _ELEMENTWISE:
            result = _each(_ELEMENTWISE[kind], *contents)
    except (IndexError, TypeError, ValueError):
        return None  # The node is invalid, which is for the runtime to report.
    return result if result is not None and result.shape == op.result.shape else None


def _is_short(value: Value | None) -> bool:
    if value is None or value.dtype not in _TYPES:
        return False
    shape = value.static_shape
    return shape is not None and math.prod(shape) <= MAX_RANK


def _content(value: Value) -> Array:
    if value.data is not None:
        return np.asarray(value.operand()).astype(object)
    return np.full(value.static_shape or (), None) if value.content is None else value.content


def _each(function: Callable[..., Any], *contents: Array) -> Array:
    return np.array(np.frompyfunc(function, len(contents), 1)(*contents), object)


def _narrowed(x: Any) -> Any:
    """Only what every integer type holds is followed, so that nothing wraps unseen."""
    return None if type(x) is int and abs(x) >= 2**31 else x


def _arithmetic(function: Callable[[int, int], int | None], neutral: int) -> Callable[..., Any]:
    def apply(a: Any, b: Any) -> Any:
        if type(a) is type(b) is int:
            return _narrowed(function(a, b))
        return a if b == neutral else None

    return apply


def _equal(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    if a == b or not (isinstance(a, frozenset) or isinstance(b, frozenset)):
        return bool(a == b)
    return False if any(type(x) is int and x < 0 for x in (a, b)) else None  # No length is.


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": _arithmetic(operator.add, 0),
    "Sub": _arithmetic(operator.sub, 0),
    "Mul": _arithmetic(operator.mul, 1),
    "Div": _arithmetic(lambda a, b: a // b if a >= 0 < b else None, 1),
    "Equal": _equal,
    "Where": lambda mask, a, b: None if mask is None else a if mask else b,
}
