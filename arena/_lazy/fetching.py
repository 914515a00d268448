"""Serves the tiles of a program from a box operation, which knows only boxes of its own shape."""

import math
import operator
from collections.abc import Callable
from typing import Protocol

import numpy as np

from arena._heap import native
from arena._heap.native import Array
from arena._heap.sources import DType, Shape, contiguous_strides
from arena._lazy.access import Walk, replaced
from arena._lazy.program import Node

# Copy(corner, to) writes the tile that starts at that turn of the loops.
Copy = Callable[[Shape, int], object]

# Computing this many items for nothing costs about as much as one more box.
_NEGLIGIBLE_ITEMS = 8192


class Buffers(Protocol):
    def capacity(self, dtype: DType) -> int: ...
    def buffer(self, role: object, shape: Shape, dtype: DType) -> Array: ...


def _dot(left: Shape, right: Shape) -> int:
    return sum(map(operator.mul, left, right))


def _compute(workspace: Buffers, node: Node, start: Shape, out: Array) -> None:
    with np.errstate(all="ignore"):
        node.operation.kernel(workspace, node, start, out)


def _is_wasteful(workspace: Buffers, node: Node, volume: int, wanted: int) -> bool:
    room = max(wanted, workspace.capacity(node.dtype))
    return volume > min(room, 8 * wanted + _NEGLIGIBLE_ITEMS)


def copy_in_place(
    workspace: Buffers, node: Node, walk: Walk, size: Shape, steps: Shape
) -> Copy | None:
    """For a tile that is a box with its axes in order. `steps` are the target's, in bytes."""
    _, extent = walk.bounds(size)
    loops = [(move, step) for move, step, n in zip(walk.moves, steps, size, strict=True) if n > 1]
    strides = list(contiguous_strides(extent, node.dtype.itemsize))
    for move, step in loops:
        if sum(map(abs, move)) == 1 and 1 in move:
            strides[move.index(1)] = step
    in_use = [stride for stride, length in zip(strides, extent, strict=True) if length > 1]
    if (
        math.prod(extent) != math.prod(size)
        or any(_dot(move, tuple(strides)) != step for move, step in loops)
        or in_use != sorted(in_use, reverse=True)
    ):
        return None
    span = _dot(tuple(length - 1 for length in extent), tuple(strides)) + node.dtype.itemsize

    def copy(corner: Shape, to: int) -> None:
        memory = native.expose(to, span, None, writable=True)
        out = np.ndarray(extent, node.dtype, memory, 0, strides)
        _compute(workspace, node, walk.at(corner), out)

    return copy


def tile_copy(workspace: Buffers, node: Node, walk: Walk, size: Shape, steps: Shape) -> Copy:
    """For any tile: it is copied out of the box around it, or halved while that is too large."""
    if in_place := copy_in_place(workspace, node, walk, size, steps):
        return in_place
    low, extent = walk.bounds(size)
    if _is_wasteful(workspace, node, math.prod(extent), math.prod(size)):
        return _in_halves(workspace, node, walk, size, steps)
    strides = contiguous_strides(extent, node.dtype.itemsize)
    moves = (_dot(move, strides) for move in walk.moves)
    items = native.select(node.dtype.itemsize, zip(size, moves, steps, strict=True))

    def copy(corner: Shape, to: int) -> None:
        box = workspace.buffer("box", extent, node.dtype)
        _compute(workspace, node, tuple(map(operator.add, walk.at(corner), low)), box)
        native.read_memory(native.address_of(box) - _dot(low, strides), to, items)

    return copy


def _in_halves(workspace: Buffers, node: Node, walk: Walk, size: Shape, steps: Shape) -> Copy:
    def sparseness(loop: int) -> tuple[int, int]:
        return max(map(abs, walk.moves[loop])), size[loop]

    loop = max((loop for loop, count in enumerate(size) if count > 1), key=sparseness)
    # A power of two, so that the halves of halves are of few sizes.
    half = 1 << (size[loop] - 1).bit_length() - 1
    copies = {
        count: tile_copy(workspace, node, walk, replaced(size, loop, count), steps)
        for count in {half, size[loop] - half}
    }

    def copy(corner: Shape, to: int) -> None:
        copies[half](corner, to)
        middle = replaced(corner, loop, corner[loop] + half)
        copies[size[loop] - half](middle, to + half * steps[loop])

    return copy


def pick(workspace: Buffers, node: Node, positions: Array, out: Array) -> None:
    """For items that no strides lead to. Neighbours share a box."""
    order = np.argsort(positions, axis=None)
    shape = node.shape or (1,)
    indices = np.array(np.unravel_index(positions.ravel()[order], shape))
    pending = [(order, indices)]
    while pending:
        order, indices = pending.pop()
        low = indices.min(axis=1)
        extent = tuple((indices.max(axis=1) - low + 1).tolist())
        if _is_wasteful(workspace, node, math.prod(extent), order.size):
            half = order.size // 2
            pending += (order[half:], indices[:, half:]), (order[:half], indices[:, :half])
            continue
        box = workspace.buffer("box", extent[: len(node.shape)], node.dtype)
        _compute(workspace, node, tuple(low.tolist())[: box.ndim], box)
        within = np.array(contiguous_strides(extent)) @ (indices - low[:, None])
        out.reshape(-1)[order] = box.reshape(-1)[within]
