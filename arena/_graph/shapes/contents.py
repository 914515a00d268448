"""Follows the elements of small tensors from node to node, since models compute shapes in them.

The content of such a tensor is an array of objects, each a number of the `Algebra`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from arena._graph.data import Array, Type
from arena._graph.ir import Dim, Op, Shape, Value
from arena._graph.shapes.algebra import FOLDING, Algebra
from arena._graph.shapes.lengths import MALFORMED, Unknowable, are_numbers, shape_of
from arena._graph.shapes.movement import cuts_of
from arena._graph.unknowns import UnknownNumber

RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Each element of their results is one of their first operand's.
REARRANGES = RESHAPES | {"Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split"}
REARRANGES |= {"Tile", "Transpose"}
_MOVES = REARRANGES | {"Concat", "ScatterElements", "ScatterND"}


def _divided(alg: Algebra, a: Dim, b: Dim) -> Dim:
    return alg.quotient(a, b) if alg.equal(b, 0) == 0 else UnknownNumber()


# On exact numbers. The result is then rounded to its type, whereby integer division truncates.
_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "Abs": lambda alg, a: alg.maximum(a, -a),
    "Add": lambda alg, a, b: a + b,
    "And": lambda alg, a, b: alg.minimum(a, b),
    "Cast": lambda alg, a: a,
    "CastLike": lambda alg, a: a,
    "Ceil": lambda alg, a: alg.ceil(a),
    "Div": _divided,
    "Equal": lambda alg, a, b: alg.equal(a, b),
    "Floor": lambda alg, a: alg.floor(a),
    "Greater": lambda alg, a, b: alg.less(b, a),
    "GreaterOrEqual": lambda alg, a, b: 1 - alg.less(a, b),
    "Less": lambda alg, a, b: alg.less(a, b),
    "LessOrEqual": lambda alg, a, b: 1 - alg.less(b, a),
    "Max": lambda alg, *operands: reduce(alg.maximum, operands),
    "Min": lambda alg, *operands: reduce(alg.minimum, operands),
    "Mul": lambda alg, a, b: a * b,
    "Neg": lambda alg, a: -a,
    "Not": lambda alg, a: 1 - a,
    "Or": lambda alg, a, b: alg.maximum(a, b),
    "Reciprocal": lambda alg, a: _divided(alg, 1, a),
    "Relu": lambda alg, a: alg.maximum(a, 0),
    "Round": lambda alg, a: alg.round_to_even(a),
    "Sign": lambda alg, a: alg.less(0, a) - alg.less(a, 0),
    "Sqrt": lambda alg, a: alg.square_root(a),
    "Sub": lambda alg, a, b: a - b,
    "Sum": lambda alg, a, b: a + b,  # More operands would be rounded in between.
    "Where": lambda alg, mask, a, b: alg.select(mask, a, b),
    "Xor": lambda alg, a, b: 1 - alg.equal(a, b),
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}


def content_of(op: Op) -> Array | None:
    """For the constant folder: what is known of a node's result, with None where nothing is."""
    if not op.kind or len(op.outputs) != 1 or not FOLDING.follows(op.result):
        return None
    if op.kind not in ("Shape", "Size", "Concat") and all(x.content is None for x in op.reads):
        return None
    if (op.opset < 7 and op.kind not in ("Shape", "Size")) or not (found := contents(FOLDING, op)):
        return None
    items = [None if type(x) is UnknownNumber else x for x in found[0].flat]
    return objects(items, found[0].shape)


def contents(alg: Algebra, op: Op) -> list[Array] | None:
    """For each result of a standard node, whose shapes are known and small."""
    try:
        shapes = [*map(shape_of, op.results)]
        if op.type == "Shape":
            dims = shape_of(op.inputs[0])[op.attrs.get("start") : op.attrs.get("end")]
            return [objects([*dims], shapes[0])]
        if op.type == "Size":
            return [objects([alg.count(op.reads[0])], ())]
        operands = op.reads[:1] if op.type == "CastLike" else op.reads
        if not all(map(alg.follows, operands)):
            return None
        arrays = [objects(alg.elements(value), shape_of(value)) for value in operands]
        if op.type == "Split":
            axis = op.attrs.get("axis", 0)
            ends = [*itertools.accumulate(shape[axis] for shape in shapes[:-1])]
            return np.split(arrays[0], ends, axis)
        if op.type in _MOVES:
            return [np.asarray(_moved(alg, op, shapes[0], *arrays), object).reshape(shapes[0])]
        return [
            objects([_stored(alg, x, op.result) for x in _computed(alg, op, arrays)], shapes[0])
        ]
    except (Unknowable, *MALFORMED):
        return None  # An invalid node is for the runtime to report.


def objects(elements: list[Any], shape: Shape) -> Array:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _moved(alg: Algebra, op: Op, shape: Shape, x: Array, *rest: Array) -> Any:
    kind, axis = op.type, op.attrs.get("axis", 0)
    if kind in RESHAPES:
        return x
    if kind == "Concat":
        return np.concatenate([part for part in (x, *rest) if part.size] or [x], axis)
    if kind == "Expand":
        return np.broadcast_to(x, shape)
    if kind == "Transpose":
        return x.transpose(op.attrs.get("perm"))
    if kind == "Slice":
        for axis, start, _, step in cuts_of(alg, op, x.ndim, op.inputs[1:]):
            length = x.shape[axis]  # From before the first element, ONNX goes back from that one.
            x = x.take(range(length)[max(start, -length) :: step][: shape[axis]], axis)
        return x
    if not are_numbers(rest[0].flat) or op.attrs.get("batch_dims"):
        raise Unknowable
    indices = rest[0].astype(np.int64)
    if kind == "Tile":
        return np.tile(x, indices)
    if kind == "Gather":
        return x.take(indices.ravel(), axis)
    if kind.endswith("ND"):
        places = [*np.moveaxis(indices, -1, 0)]
    else:
        places = [*np.indices(indices.shape)]
        places[axis] = indices
    sources = np.arange(x.size).reshape(x.shape)[tuple(places)].ravel()
    if kind.startswith("Gather"):
        return x.take(sources)
    if op.attrs.get("reduction", "none") != "none" or len(set(sources)) < len(sources):
        raise Unknowable
    x.reshape(-1)[sources] = rest[1].ravel()
    return x


def _computed(alg: Algebra, op: Op, arrays: list[Array]) -> list[Dim]:
    kind, items, dtype = op.type, [*arrays[0].flat], op.reads[0].dtype
    is_exact = dtype is not None and dtype.is_integer()  # Floats are rounded after each term.
    if kind in _REDUCTIONS and is_exact and math.prod(shape_of(op.result)) == 1:
        return [reduce(partial(_ELEMENTWISE[_REDUCTIONS[kind]], alg), items)]
    if kind == "CumSum" and is_exact and arrays[0].ndim == 1:
        order = -1 if alg.flag(op, "reverse") else 1
        sums = [*itertools.accumulate(items[::order], operator.add, initial=0)]
        return (sums[:-1] if alg.flag(op, "exclusive") else sums[1:])[::order]
    if kind == "Clip" and not op.attrs:
        for value, limit in zip(op.inputs[1:], (alg.maximum, alg.minimum), strict=False):
            for bound in alg.elements(value) if value else ():
                items = [limit(item, bound) for item in items]
        return items
    function = _ELEMENTWISE.get(kind)
    if kind == "Mod":
        function = partial(_remainder, alg.truncate if alg.flag(op, "fmod") else alg.floor)
    elif kind == "Pow":
        function = _power
    if function is None:
        raise Unknowable
    columns = [array.flat for array in np.broadcast_arrays(*arrays)]
    return [function(alg, *row) for row in zip(*columns, strict=True)]


def _remainder(whole: Callable[[Dim], Dim], alg: Algebra, a: Dim, b: Dim) -> Dim:
    return a - b * whole(alg.quotient(a, b)) if alg.equal(b, 0) == 0 else UnknownNumber()


def _power(alg: Algebra, base: Dim, exponent: Dim) -> Dim:
    if exponent == alg.exact(0.5):
        return alg.square_root(base)
    return math.prod([base] * exponent) if exponent in (0, 1, 2, 3) else UnknownNumber()


def _stored(alg: Algebra, number: Dim, result: Value) -> Dim:
    if result.dtype == Type.BOOL and type(number) is not UnknownNumber:
        is_flag = alg.is_whole(number) and alg.at_most(0, number) and alg.at_most(number, 1)
        number = number if is_flag else 1 - alg.equal(number, 0)
    return alg.stored(number, result)
