"""Sums, means, maxima and minima, whose bits do not depend on the tiles.

A sum adds its terms one after another in C order, in 64 bits at least. If it runs along the last
axis, that is first cut at every 256th item, and the terms are NumPy's sums of those segments.
A maximum or minimum is the same in any order, once -0 counts as less than +0.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from arena._heap.arguments import as_dtype, as_shape
from arena._heap.errors import ArgumentError
from arena._heap.native import Array
from arena._heap.sources import DType, Handle, Shape
from arena._lazy.access import replaced, tile_shape, tiles, window
from arena._lazy.evaluator import Workspace
from arena._lazy.operations import Bits, Boxed, Lazy, lazy
from arena._lazy.program import Node

_SEGMENT = 256
# NumPy is slow along short rows, so so few terms are turned to run across the results.
_FEW_TERMS = 64


def reduce(name: str, blob: Handle, axis: Any, keepdims: bool) -> Lazy:
    """`name` is that of NumPy's method, which also gives the dtype."""
    rank = len(blob._shape)
    axes = tuple(range(rank) if axis is None else sorted(normalize_axis_tuple(axis, rank)))
    dtype = as_dtype(getattr(np.zeros((1, 1), blob._dtype), name)(axis=0).dtype)
    if name in ("max", "min") and any(blob._shape[axis] == 0 for axis in axes):
        raise ArgumentError(f"shape {blob._shape} has no {name} along an axis of length 0")
    lengths = [
        1 if axis in axes else length
        for axis, length in enumerate(blob._shape)
        if keepdims or axis not in axes
    ]
    return lazy(as_shape(lengths, dtype), dtype, _OPERATIONS[name], (axes,), (blob,))


def _kept_axes(node: Node) -> dict[int, int]:
    """The axis of the result for each axis of the operand that is not reduced."""
    (axes,), rank = node.parameters, len(node.operands[0].shape)
    kept = [axis for axis in range(rank) if axis not in axes]
    return dict(zip(kept, kept if len(node.shape) == rank else range(rank), strict=False))


def _wide_dtype(node: Node) -> DType:
    dtype = node.dtype
    if dtype.kind not in "fcV":
        return dtype
    least = np.float32 if node.operation.name in ("max", "min") else np.float64
    return np.dtype(least) if dtype.kind == "V" else np.promote_types(dtype, least)


def _reduce(workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    (axes,), (operand,) = node.parameters, node.operands
    name, kept, wide = node.operation.name, _kept_axes(node), _wide_dtype(node)
    shape = operand.shape
    count = math.prod(shape[axis] for axis in axes)
    if not count:
        out[...] = np.zeros((), wide) / 0 if name == "mean" else 0
        return
    last = max((axis for axis, length in enumerate(shape) if length > 1), default=0)
    along_rows = last in axes and count > _FEW_TERMS
    first = tuple(start[kept[axis]] if axis in kept else 0 for axis in range(len(shape)))
    extent = tuple(out.shape[kept[a]] if a in kept else shape[a] for a in range(len(shape)))
    out = out.reshape([out.shape[axis] for axis in kept.values()])

    fold = _add if name in ("sum", "mean") else _maximum if name == "max" else _minimum
    favoured = operand.favoured_axes
    if fold is _add and wide.kind in "fc":
        favoured &= kept.keys()  # the tiles must meet the reduced axes in C order
    tile = tile_shape(extent, workspace.capacity(wide), favoured)
    if along_rows and tile[last] < extent[last]:
        tile = replaced(tile, last, max(1, tile[last] // _SEGMENT) * _SEGMENT)
    group = tuple(tile[axis] if axis in kept else extent[axis] for axis in range(len(shape)))
    order = (*kept, *axes) if along_rows else (*axes, *kept)

    def of_result(values: Shape) -> Shape:
        return tuple(values[axis] for axis in kept)

    for corner, size in tiles(first, extent, group):
        results, total = math.prod(of_result(size)), None
        for at, lengths in tiles(corner, size, tuple(map(min, tile, size))):
            terms = workspace.read("terms", operand, at, lengths, wide, order)
            if not along_rows:
                terms = terms.reshape(-1, results)
            elif fold is _add:
                rows = terms.reshape(-1, lengths[last])
                cuts = np.arange(0, lengths[last], _SEGMENT)
                terms = np.add.reduceat(rows, cuts, axis=1).reshape(results, -1).T.copy()
            else:
                terms = terms.reshape(results, -1).T
            total = fold(terms, total)
        assert total is not None
        if name == "mean":
            total = total / count
        if wide.kind == "f":
            total[np.isnan(total)] = np.nan  # which NaN came through depends on the tiles
        place = window(out, of_result(first), of_result(corner), of_result(size))
        place[...] = total.reshape(place.shape)


def _add(terms: Array, total: Array | None) -> Array:
    """The sums of the columns, from the top down. It may change `terms`, which is contiguous."""
    if total is not None:
        terms[0] += total
    if terms.shape[1] == 1:
        # With one column, `reduce` would add pairwise.
        sums: Array = np.add.accumulate(terms, axis=0, out=terms)[-1].copy()
    else:
        sums = np.add.reduce(terms, axis=0)
    if sums.dtype.kind in "fc":
        sums += 0  # `reduce` starts from +0, and `accumulate` from the first term
    return sums


def _maximum(terms: Array, total: Array | None) -> Array:
    return _extreme(np.maximum, np.all, terms, total)


def _minimum(terms: Array, total: Array | None) -> Array:
    return _extreme(np.minimum, np.any, terms, total)


def _extreme(choose: np.ufunc, is_negative: Any, terms: Array, total: Array | None) -> Array:
    best: Array = choose.reduce(terms, axis=0)
    if best.dtype.kind == "f" and not best.all():
        zeros = best == 0
        best[zeros] = np.where(is_negative(np.signbit(terms[:, zeros]), axis=0), -0.0, 0.0)
    return best if total is None else _extreme(choose, is_negative, np.stack([total, best]), None)


def _favoured(node: Node) -> set[int]:
    kept = _kept_axes(node)
    return {kept[axis] for axis in node.operands[0].favoured_axes if axis in kept}


_OPERATIONS = {
    name: Boxed(name, bits=bits, kernel=_reduce, favoured=_favoured)
    for names, bits in ((("sum", "mean"), Bits.LIBRARY), (("max", "min"), Bits.IEEE))
    for name in names
}
