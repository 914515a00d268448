"""Reductions of big float tensors, over any axes, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import arena
from arena.onnx._fold.layout import ints
from arena.onnx._graph.data import BLOCK, Array, Data, read, row_blocks
from arena.onnx._graph.ir import Op

_Term = Callable[[Array], Array]

# How two partial results are joined, and what each element brings to them.
_KINDS: dict[str, tuple[np.ufunc, _Term]] = {
    "ReduceL1": (np.add, np.abs),
    "ReduceL2": (np.add, np.square),
    "ReduceMax": (np.maximum, np.asarray),
    "ReduceMean": (np.add, np.asarray),
    "ReduceMin": (np.minimum, np.asarray),
    "ReduceSum": (np.add, np.asarray),
    "ReduceSumSquare": (np.add, np.square),
}
_MOST_RESULTS = BLOCK // 8  # They are held as doubles, outside the budget.


def streamed(op: Op, operands: Sequence[Data], shape: tuple[int, ...]) -> Array | None:
    """The result of `op`, which has this shape, or None if it is for the libraries."""
    if op.kind not in _KINDS or math.prod(shape) > _MOST_RESULTS:
        return None
    x, given = (*operands, op.attrs.get("axes"))[:2]
    if not isinstance(x, arena.Blob) or x.dtype.kind != "f" or x.size <= _MOST_RESULTS:
        return None
    axes = normalize_axis_tuple(([] if given is None else ints(given)) or [*range(x.ndim)], x.ndim)
    result = _reduce(x, axes, *_KINDS[op.kind]).reshape(shape)
    if op.kind == "ReduceMean":
        result = result / (x.size // result.size)
    result = np.asarray(np.sqrt(result) if op.kind == "ReduceL2" else result).astype(x.dtype)
    return result if np.isfinite(result).all() else None  # Runtimes differ on a NaN's rank.


def _reduce(x: arena.Blob, axes: tuple[int, ...], join: np.ufunc, term: _Term) -> Array:
    """In doubles, with the reduced axes kept."""
    if x.nbytes <= BLOCK:
        return np.asarray(join.reduce(term(read(x).astype(np.float64)), axes, keepdims=True))
    axis = next(axis for axis, length in enumerate(x.shape) if length > 1)
    blocks = (x[(*[slice(None)] * axis, rows)] for rows in row_blocks(x.shape[axis], x.nbytes))
    parts = (_reduce(block, axes, join, term) for block in blocks)
    if axis not in axes:
        return np.concatenate([*parts], axis)
    total = next(parts)
    for part in parts:
        join(total, part, out=total)
    return total
