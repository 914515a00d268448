"""Operations that turn each block of items along the last axis into a block of the result."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from arena._heap.arguments import as_dtype, as_shape
from arena._heap.errors import ArgumentError
from arena._heap.native import Array
from arena._heap.sources import DType, Handle, Recipe, Shape, source_of
from arena._lazy.access import tile_shape, tiles, window
from arena._lazy.evaluator import Workspace
from arena._lazy.operations import Bits, Boxed, Elementwise, Kernel, Lazy, lazy
from arena._lazy.program import Node

_BYTE = np.dtype(np.uint8)
_LONG_BLOCK = 16


def define(
    name: str, version: int, bits: Bits, kernel: Kernel, *, keeps_bytes: bool = False
) -> Boxed:
    """`kernel(*inputs, out=out, **options)` gets contiguous arrays with one row for each block."""
    return Boxed(name, version, bits, keeps_bytes, kernel=functools.partial(_by_blocks, kernel))


def apply(
    operation: Boxed,
    operands: Sequence[Handle],
    blocks: Shape,
    width: int,
    dtype: DType,
    options: Mapping[str, object],
) -> Lazy:
    """Each operand gives a block of its own length, and together they give `width` items."""
    if len(blocks) != len(operands) or min(*blocks, width) < 1:
        raise ArgumentError(f"{operation.name} needs a positive width, and block for each operand")
    grids = set()
    for operand, block in zip(operands, blocks, strict=True):
        if not operand._shape or operand._shape[-1] % block:
            raise ArgumentError(f"the last axis of {operand._shape} is not in blocks of {block}")
        grids.add((*operand._shape[:-1], operand._shape[-1] // block))
    if len(grids) > 1:
        raise ArgumentError(f"the operands have different numbers of blocks: {sorted(grids)}")
    *outer, count = grids.pop()
    parameters = blocks, width, tuple(sorted(options.items()))
    shape = as_shape((*outer, count * width), dtype)
    return lazy(shape, dtype, operation, parameters, tuple(operands))


def _tile(grid: Shape, count: int, block: int, favoured: Collection[int]) -> Shape:
    """A box of at most `count` blocks."""
    if block < _LONG_BLOCK:
        # The items of a block count as one more axis, so that a transposed operand gets fair tiles.
        return tile_shape((*grid, block), count * block, favoured)[:-1]
    # A block is a long enough run by itself. So all the room goes to the operand's own rows.
    order = sorted(range(len(grid)), key=lambda axis: axis in favoured)
    tile = tile_shape(tuple(grid[axis] for axis in order), count)
    return tuple(tile[order.index(axis)] for axis in range(len(grid)))


def _by_blocks(kernel: Kernel, workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    blocks, width, options = node.parameters
    operands = list(zip(node.operands, blocks, strict=True))
    low, high = start[-1], start[-1] + out.shape[-1]
    first = (*start[:-1], low // width)
    grid = (*out.shape[:-1], -(-high // width) - low // width)
    size = max(width * out.itemsize, *(block * each.dtype.itemsize for each, block in operands))
    count = max(1, workspace.capacity(_BYTE) // size)
    tile = _tile(grid, count, blocks[0], node.favoured)
    for (*corner, block_at), (*extent, length) in tiles(first, grid, tile):
        inputs = [
            workspace.read(role, each, (*corner, block_at * n), (*extent, length * n)).reshape(
                -1, n
            )
            for role, (each, n) in enumerate(operands)
        ]
        results = workspace.buffer("results", (*extent, length * width), node.dtype)
        kernel(*inputs, out=results.reshape(-1, width), **dict(options))
        at = block_at * width
        wanted = results[..., max(0, low - at) : high - at]
        window(out, start, (*corner, max(low, at)), wanted.shape)[...] = wanted


def _copy_bytes(source: Array, *, out: Array) -> None:
    out.reshape(-1).view(_BYTE)[...] = source.reshape(-1).view(_BYTE)


_VIEW_ITEMS = Elementwise("view", keeps_bytes=True, kernel=_copy_bytes)
_VIEW_BLOCKS = define("view", 1, Bits.NOTHING, _copy_bytes, keeps_bytes=True)


def view(blob: Handle, like: DTypeLike) -> Lazy:
    dtype = as_dtype(like)
    old, new = blob._dtype.itemsize, dtype.itemsize
    if old != new and (not blob._shape or blob._shape[-1] * old % new):
        raise ArgumentError(
            f"{blob._dtype}{list(blob._shape)} cannot be viewed as {dtype}: "
            f"it needs a last axis whose bytes are a multiple of {new}"
        )
    if isinstance(recipe := source_of(blob), Recipe) and recipe.operation.keeps_bytes:
        return view(recipe.operands[0], dtype)
    if old == new:
        return lazy(blob._shape, dtype, _VIEW_ITEMS, ((...,), ()), (blob,))
    size = math.lcm(old, new)
    return apply(_VIEW_BLOCKS, [blob], (size // old,), size // new, dtype, {})
