"""Operators that only move elements. They work on arrays of any type, and keep blobs lazy.

A kernel takes a node's inputs by position and its attributes by name. So one signature serves the
opsets on both sides of an attribute's becoming an input. It returns NotImplemented for a case
that it leaves to the libraries, and raises ValueError or IndexError for an invalid node.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import arena
from arena.onnx._graph.data import SMALL, Array, Data, read, row_blocks, to_blob


def ints(given: Any) -> list[int]:
    """An attribute or an input as a flat list."""
    flat: list[int] = read(given).reshape(-1).tolist()
    return flat


def broadcast_to(x: Data, shape: tuple[int, ...]) -> Data:
    return x.broadcast_to(shape) if isinstance(x, arena.Blob) else np.broadcast_to(x, shape)


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index, ...)


def _reshape(x: Data, shape: Any, *, allowzero: int = 0) -> Data:
    dims = [x.shape[i] if d == 0 and not allowzero else d for i, d in enumerate(ints(shape))]
    if min(dims, default=0) < -1:
        raise ValueError(f"{dims} is no shape")
    return x.reshape(tuple(dims))


def _flatten(x: Data, *, axis: int = 1) -> Data:
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(x: Data, axes: Any = None) -> Data:
    if axes is None:
        return x.reshape(tuple(d for d in x.shape if d != 1))
    gone = normalize_axis_tuple(ints(axes), x.ndim)
    if not gone and 1 in x.shape:
        raise ValueError("runtimes differ on an empty list of axes")
    if any(x.shape[axis] != 1 for axis in gone):
        raise ValueError(f"axes {gone} of {x.shape} cannot be squeezed")
    return x.reshape(tuple(d for axis, d in enumerate(x.shape) if axis not in gone))


def _unsqueeze(x: Data, axes: Any) -> Data:
    axes, shape = ints(axes), list(x.shape)
    for axis in sorted(normalize_axis_tuple(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(tuple(shape))


def _transpose(x: Data, *, perm: Any = None) -> Data:
    return x.transpose(*perm) if perm else x.T


def _slice(x: Data, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Data:
    starts, ends = ints(starts), ints(ends)
    axes = normalize_axis_tuple(tuple(range(len(starts))) if axes is None else ints(axes), x.ndim)
    steps = [1] * len(starts) if steps is None else ints(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and end in (2**31 - 1, 2**63 - 1):
            raise ValueError("runtimes differ on a backward slice that ends at the largest integer")
        # Going backwards from before the first element, ONNX takes that one and Python none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[(*index, ...)]


def split(x: Data, split: Any = None, *, axis: int = 0, num_outputs: int) -> tuple[Data, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    length = x.shape[axis]
    most = -(-length // num_outputs)
    sizes = [most] * (num_outputs - 1) + [length - most * (num_outputs - 1)]
    sizes = sizes if split is None else ints(split)
    if sum(sizes) != length or min(sizes) < 0:
        raise ValueError(f"a length of {length} cannot be split into {sizes}")
    ends = np.cumsum(sizes).tolist()
    return tuple(x[_along(axis, slice(end - n, end))] for n, end in zip(sizes, ends, strict=True))


def _expand(x: Data, shape: Any) -> Data:
    return broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape))))


def _constant_of_shape(shape: Any, *, value: Array | None = None) -> Data:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), ints(shape))


def _tile(x: Data, repeats: Any) -> Data:
    pairs = list(zip(ints(repeats), x.shape, strict=True))
    x = x.reshape(tuple(d for _, length in pairs for d in (1, length)))
    x = broadcast_to(x, tuple(d for pair in pairs for d in pair))
    return x.reshape(tuple(count * length for count, length in pairs))


def _depth_to_space(x: Data, *, blocksize: int, mode: str = "DCR") -> Data:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        x = x.reshape((n, b, b, c // b**2, h, w)).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape((n, c // b**2, b, b, h, w)).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape((n, c // b**2, h * b, w * b))


def _space_to_depth(x: Data, *, blocksize: int) -> Data:
    (n, c, h, w), b = x.shape, blocksize
    x = x.reshape((n, c, h // b, b, w // b, b)).transpose(0, 3, 5, 1, 2, 4)
    return x.reshape((n, c * b * b, h // b, w // b))


def _trilu(x: Data, k: Any = 0, *, upper: int = 1) -> Data:
    if x.dtype == object:
        return NotImplemented
    rows, columns = x.shape[-2:]
    first: Data = np.arange(rows)[:, None] + max(-rows, min(columns, ints(k)[0]))
    if isinstance(x, arena.Blob):
        first = x.context.put(first)
    kept = first <= np.arange(columns) if upper else first >= np.arange(columns)
    return np.where(kept, x, np.zeros((), x.dtype))


def _gather(x: Data, indices: Data, *, axis: int = 0) -> Data:
    axis = normalize_axis_index(axis, x.ndim)
    length, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.size > SMALL * 64 and isinstance(indices, arena.Blob):
        return NotImplemented
    wanted = read(indices).reshape(-1).astype(np.int64)
    if wanted.size and not -length <= wanted.min() <= wanted.max() < length:
        raise IndexError(f"an index is outside a length of {length}")
    if not isinstance(x, arena.Blob):
        return x.take(wanted, axis).reshape(shape)

    wanted[wanted < 0] += length
    steps = np.unique(np.diff(wanted)).tolist() or [1]
    if wanted.size and len(steps) == 1 and steps[0]:
        run = x[_along(axis, slice(int(wanted[0]), None, steps[0]))]
        return run[_along(axis, slice(wanted.size))].reshape(shape)

    def fill(out: Array) -> None:
        out = out.reshape(*x.shape[:axis], wanted.size, *x.shape[axis + 1 :])
        for rows in row_blocks(x.shape[0], x.nbytes):
            if axis:
                out[rows] = read(x[rows]).take(wanted, axis)
            elif (here := (rows.start <= wanted) & (wanted < rows.stop)).any():
                out[here] = read(x[rows])[wanted[here] - rows.start]

    return x.context.build(shape, x.dtype, fill)


def _concat(*parts: Data, axis: int = 1) -> Data:
    first = parts[0]
    if not isinstance(first, arena.Blob):
        return np.concatenate(parts, axis)
    axis = normalize_axis_index(axis, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    shape = (*before, sum(part.shape[axis] for part in parts), *after)
    ctx = first.context
    if len(parts) <= 4 and all(part.shape == first.shape for part in parts):
        # A few equal parts, such as queries, keys and values, are a choice along a new axis.
        which = np.arange(len(parts)).reshape(-1, *[1] * (len(after) + 1))
        layers: list[Data] = [to_blob(ctx, part)[_along(axis, None)] for part in parts]
        joined = layers[0]
        for index, part in enumerate(layers[1:], 1):
            joined = np.where(which == index, part, joined)
        return joined.reshape(shape)

    def fill(out: Array) -> None:
        done = 0
        for part in parts:
            place = out[_along(axis, slice(done, done + part.shape[axis]))]
            for rows in row_blocks(part.shape[0], part.nbytes):
                place[rows] = read(part[rows])
            done += part.shape[axis]

    return ctx.build(shape, first.dtype, fill)


KERNELS: dict[str, Callable[..., Data]] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}
