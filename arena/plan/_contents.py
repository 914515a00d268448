"""Follows the elements of small tensors through the graph, since models compute shapes in them."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from arena.plan import _sizes as sizes
from arena.plan import _work
from arena.plan._graph import SMALL, DependsOnData, Step, Tensor, objects
from arena.plan._kernels import Kernels
from arena.plan._spans import Size, Span, depends_on_data, named, span, unknowns

_FLOAT_BITS = {ir.DataType.FLOAT: 32, ir.DataType.DOUBLE: 64}
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# An attribute or an operand sets the work of these, however small their operands and results are.
# The dot is in the name of any operator outside the standard, of whose work nothing is known.
_COSTLY = re.compile(r"Attention|Col2Im|Conv|DFT|Einsum|LRN|Mel|Pool|Resize|Roi|STFT|TfIdf|\.")


def _divide(a: Size, b: Size) -> Size:
    if sizes.equal(b, 0) != 0:
        raise DependsOnData
    return sizes.quotient(a, b)


def _negate(a: Size) -> Size:
    return 1 - a


# On exact numbers; the result is then rounded to its type. Integer division thereby truncates.
_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Abs": lambda a: sizes.maximum(a, -a),
    "Add": operator.add,
    "And": sizes.minimum,
    "Cast": lambda a: a,
    "CastLike": lambda a: a,
    "Ceil": sizes.ceil,
    "Div": _divide,
    "Equal": sizes.equal,
    "Floor": sizes.floor,
    "Greater": lambda a, b: sizes.less(b, a),
    "GreaterOrEqual": lambda a, b: _negate(sizes.less(a, b)),
    "Less": sizes.less,
    "LessOrEqual": lambda a, b: _negate(sizes.less(b, a)),
    "Max": lambda *operands: reduce(sizes.maximum, operands),
    "Min": lambda *operands: reduce(sizes.minimum, operands),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": _negate,
    "Or": sizes.maximum,
    "Reciprocal": lambda a: _divide(1, a),
    "Relu": lambda a: sizes.maximum(a, 0),
    "Round": sizes.round_to_even,
    "Sign": lambda a: sizes.less(0, a) - sizes.less(a, 0),
    "Sqrt": sizes.square_root,
    "Sub": operator.sub,
    "Where": sizes.select,
    "Xor": lambda a, b: _negate(sizes.equal(a, b)),
}
_REDUCTIONS: dict[str, Callable[[Size, Size], Size]] = {
    "ReduceMax": sizes.maximum,
    "ReduceMin": sizes.minimum,
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
}
# Each element of their results is one of their first operand's.
REARRANGES = (
    *("Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape"),
    *("Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
# Operators that only move elements, and which of their inputs hold those elements.
_MOVES = {
    **dict.fromkeys(REARRANGES, slice(1)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), slice(0, 3, 2)),
    "Concat": slice(None),
}


def integer_range(dtype: ir.DataType) -> Span | None:
    """What a type can hold, or None for a float. 32 bits are too many to count as a bound."""
    if dtype == ir.DataType.BOOL:
        return 0, 1
    if not dtype.is_integer():
        return None
    if dtype.bitwidth >= 32:
        return (-math.inf if dtype.is_signed() else 0), math.inf
    return int(dtype.min), int(dtype.max)


def propagate(step: Step, kernels: Kernels) -> None:
    """Set the contents of the step's results, where they are small and can be known.

    Raises onnxruntime's error if it has no kernel for the step, or refuses its operands.
    """
    if not all(result.is_within(SMALL) for result in step.results):
        return
    try:
        arrays = _compute(step, kernels)
    except DependsOnData:
        return
    for result, array in zip(step.results, arrays, strict=True):
        if array.dtype == object and not _is_symbolic(array):
            array = array.astype(result.dtype.numpy())
        if array.dtype in (object, result.dtype.numpy()):  # onnxruntime gives float8 as uint8
            result.contents = array.reshape(result.shape)


def _is_symbolic(array: NDArray[Any]) -> bool:
    return array.dtype == object and any(map(unknowns, array.flat))


def _compute(step: Step, kernels: Kernels) -> list[NDArray[Any]]:
    if step.op == "Shape":
        shape = step.shape()[step.attribute("start", 0) : step.attribute("end")]
        return [objects(shape, (len(shape),))]
    if step.op == "Size":
        return [objects([step.operands[0].count], ())]

    operands = step.operands[:1] if step.op == "CastLike" else step.operands
    if step.op.startswith(_RANDOM) or _COSTLY.search(step.op):
        raise DependsOnData
    if not all(tensor.is_within(SMALL) for tensor in operands):
        raise DependsOnData
    for tensor in operands:
        # To read a default is to fix it, and one of floats is a weight rather than a shape.
        is_weight = tensor.is_default and tensor.dtype.is_floating_point()
        if is_weight or (tensor.contents is None and tensor.constant is None):
            raise DependsOnData
    arrays: list[Any] = [tensor.read() for tensor in operands]
    # Integer division stays out of the kernels, where a zero would end the process.
    if not any(map(_is_symbolic, arrays)) and step.op not in ("CastLike", "Div", "Mod"):
        return kernels.evaluate(step, arrays)
    if step.op in _MOVES and step.attribute("reduction", "none") == "none":
        return _move(step, arrays, kernels)

    if not any(depends_on_data(x) for a in arrays if a.dtype == object for x in a.flat):
        return [_result(step, operands)]
    try:
        with _work.attempt():  # arithmetic on data seldom leads to a shape
            return [_result(step, operands)]
    except _work.TooMuchWork:
        raise DependsOnData from None


def _result(step: Step, operands: list[Tensor]) -> NDArray[Any]:
    result = step.results[0]
    return objects([_convert(x, result) for x in _calculate(step, operands)], result.shape)


def _move(step: Step, arrays: list[NDArray[Any]], kernels: Kernels) -> list[NDArray[Any]]:
    """Number the elements, and let the real kernel move the numbers."""
    elements: list[Size] = []
    for index in range(len(arrays))[_MOVES[step.op]]:
        first = len(elements)
        elements += step.operands[index].sizes().flat
        arrays[index] = np.arange(first, len(elements)).reshape(arrays[index].shape)
    # Beside an empty operand of the wrong shape, onnxruntime leaves some of a Concat unwritten.
    has_gaps = step.op == "Concat" and len(elements) != step.results[0].count
    if has_gaps or any(map(_is_symbolic, arrays)):
        raise DependsOnData
    return [objects([elements[i] for i in a.flat], a.shape) for a in kernels.evaluate(step, arrays)]


def _calculate(step: Step, operands: list[Tensor]) -> list[Size]:
    first = operands[0]
    if step.op in _REDUCTIONS and step.results[0].count == 1 and first.dtype.is_integer():
        if first.count == 0:
            raise DependsOnData
        return [reduce(_REDUCTIONS[step.op], first.sizes().flat)]
    if step.op == "CumSum" and len(first.shape) == 1 and first.dtype.is_integer():
        order = slice(None, None, -1 if step.attribute("reverse", 0) else 1)
        sums = list(itertools.accumulate(first.sizes()[order], initial=0))
        return (sums[:-1] if step.attribute("exclusive", 0) else sums[1:])[order]
    if step.op == "Clip" and not step.node.attribute:
        elements = list(first.sizes().flat)
        for index, limit in ((1, sizes.maximum), (2, sizes.minimum)):
            for bound in step.argument(index):
                elements = [limit(element, bound) for element in elements]
        return elements

    function = _ARITHMETIC.get(step.op)
    if step.op == "Mod":
        whole = sizes.truncate if step.attribute("fmod", 0) else sizes.floor
        function = lambda a, b: a - b * whole(_divide(a, b))  # noqa: E731
    elif step.op == "Sum" and len(operands) == 2:
        function = operator.add
    elif step.op == "Pow" and set(step.argument(1)) == {sizes.exact(0.5)}:
        function = lambda a, _: sizes.square_root(a)  # noqa: E731
    elif step.op == "Pow" and set(step.fixed_argument(1)) <= {0, 1, 2, 3}:
        function = operator.pow
    if function is None:
        raise DependsOnData
    columns = np.broadcast_arrays(*(tensor.sizes() for tensor in operands))
    return list(itertools.starmap(function, zip(*(c.flat for c in columns), strict=True)))


def _convert(element: Size, result: Tensor) -> Size:
    """The element as the result's type holds it. One that may overflow counts as unknown."""
    element, dtype = sizes.simplify(element), result.dtype
    if sizes.is_unwieldy(element) and depends_on_data(element):
        raise DependsOnData  # as a rule this is arithmetic on data, and no shape
    if dtype == ir.DataType.BOOL:
        is_flag = sizes.floor(element) == element and set(span(element)) <= {0, 1}
        return element if is_flag else _negate(sizes.equal(element, 0))
    if not dtype.is_integer() and dtype not in _FLOAT_BITS:
        raise DependsOnData
    limits = integer_range(dtype) or (-math.inf, math.inf)
    for end, unbounded in zip(span(element), limits, strict=True):
        if end != unbounded and not float(dtype.min) <= end <= float(dtype.max):
            raise DependsOnData
    if dtype.is_integer():
        element = sizes.truncate(element)
        # More slack than a length gets, so that differences of lengths can still cancel.
        return named(result.name, element) if sizes.is_unwieldy(element, 4) else element
    if sizes.is_unwieldy(element, 4):
        raise DependsOnData
    return sizes.to_float(element, _FLOAT_BITS[dtype])
