"""Operators that only move elements. They work on arrays of any type, and keep blobs lazy.

A kernel takes a node's inputs by position and its attributes by name. So one signature serves the
opsets on both sides of an attribute's becoming an input. It returns NotImplemented for a case
that it leaves to the libraries, and raises ValueError or IndexError for an invalid node.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

import arena
from arena._graph.data import Array, Data, read, to_blob

_MOST_INTEGERS = 1 << 16


def ints(given: Any) -> list[int]:
    """An attribute or an input as a flat list."""
    if getattr(given, "size", 0) > _MOST_INTEGERS:
        raise ValueError(f"{given.size:,} integers are no shape, axes or lengths")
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


def _space_to_depth(x: Data, *, blocksize: int, mode: str = "DCR") -> Data:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    x = x.reshape((n, c, h // b, b, w // b, b)).transpose(*order)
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
    if indices.dtype.kind != "i":
        raise ValueError("its indices are not integers")
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim:
        return x.take(indices, axis)
    return x[_along(axis, read(indices).item())]  # `take` would give a scalar, not an array.


def _concat(*parts: Data, axis: int = 1) -> Data:
    first = parts[0]
    if any(part.dtype != first.dtype for part in parts):
        raise ValueError("its parts have different types")
    if isinstance(first, arena.Blob):
        return arena.concatenate([to_blob(first.context, part) for part in parts], axis)
    return np.concatenate(parts, axis)


def _pad(
    x: Data, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Data:
    pads = ints(pads)
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else ints(axes), x.ndim)
    if x.dtype == object or not (x.size and x.ndim) or len(pads) != 2 * len(axes):
        return NotImplemented
    given = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode != "constant":
        return _pad_with_own_elements(x, widths, mode)
    if min(pads, default=0) < 0:
        cuts = [(max(0, -a), d + min(0, b)) for (a, b), d in zip(widths, x.shape, strict=True)]
        if any(start >= end for start, end in cuts):
            return NotImplemented
        x = x[tuple(slice(*cut) for cut in cuts)]
        widths = [(max(0, before), max(0, after)) for before, after in widths]
    fill = np.zeros((), x.dtype) if value is None else read(value).astype(x.dtype).reshape(())
    if isinstance(x, arena.Blob):
        return x.pad(widths, fill[()])
    return np.pad(x, widths, constant_values=fill)


def _pad_with_own_elements(x: Data, widths: list[tuple[int, int]], mode: Any) -> Data:
    # Runtimes differ on a cut, and on a reflection or a wrap that is as long as its axis.
    is_plain = (0 <= n < length for pair, length in zip(widths, x.shape, strict=True) for n in pair)
    if mode not in ("edge", "reflect", "wrap") or not all(is_plain):
        return NotImplemented
    for axis, pair in enumerate(widths):
        if any(pair):
            x = x.take(np.pad(np.arange(x.shape[axis]), pair, mode), axis)
    return x


def _range(start: Data, limit: Data, delta: Data) -> Data:
    if start.dtype.kind != "i":
        return NotImplemented
    return np.arange(*(read(x).item() for x in (start, limit, delta)), dtype=start.dtype)


def index_bytes(kind: str, operands: Sequence[Data], results: Sequence[tuple[int, ...]]) -> int:
    """What a kernel holds or scans at once, even though its result is lazy."""
    if kind == "Gather":
        return int(operands[1].nbytes)
    if kind == "Pad" and results:
        return 8 * sum(d for d, old in zip(results[0], operands[0].shape, strict=True) if d != old)
    if kind == "Range" and results:
        return 8 * sum(results[0])
    return 16 * sum(operands[0].shape[-2:]) if kind == "Trilu" else 0


KERNELS: dict[str, Callable[..., Data]] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Pad": _pad,
    "Range": _range,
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
