"""Matrix products. The C kernel adds each item's terms in one fixed order, whatever the tile."""

import math

import numpy as np

from arena._heap import native
from arena._heap.arguments import as_shape
from arena._heap.errors import ArgumentError
from arena._heap.native import Array
from arena._heap.sources import DType, Handle, Recipe, Shape
from arena._lazy.access import tile_shape, tiles, window
from arena._lazy.elementwise import cast
from arena._lazy.evaluator import Workspace
from arena._lazy.layouts import broadcast_shapes
from arena._lazy.operations import Bits, Boxed, Lazy, lazy
from arena._lazy.program import Node

_TILE_SIDE = 256
# Up to this inner length, reading the operands again for each thin tile costs next to nothing.
_LOW_RANK = 64


def check(left: Shape, right: Shape) -> Shape:
    """The axes of the batch."""
    if not left or not right:
        raise ArgumentError("@ needs operands with at least one axis: multiply by a scalar with *")
    if left[-1] != right[-min(2, len(right))]:
        raise ArgumentError(f"shapes {left} and {right} cannot be multiplied: inner lengths differ")
    return broadcast_shapes([left[:-2], right[:-2]])


def result_dtype(left: DType, right: DType) -> DType:
    dtype: DType = np.matmul(np.empty(0, left), np.empty(0, right)).dtype
    if dtype not in (np.float16, np.float32, np.float64):
        raise TypeError(f"@ on blobs takes floats of up to 64 bits, not {left} and {right}")
    return dtype


def product(left: Handle, right: Handle, dtype: DType) -> Lazy:
    """The operands are matrices, or batches of the same shape."""
    shape = as_shape((*left._shape[:-1], right._shape[-1]), dtype)
    return lazy(shape, dtype, PRODUCT, (), (left, right))


def _multiply(workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    wide = np.promote_types(node.dtype, np.float32)
    has_rows = out.flags.c_contiguous or (out.ndim == 2 and out.strides[1] == out.itemsize)
    if not node.operands[0].shape[-1]:
        out[...] = 0
    elif wide == node.dtype and has_rows:
        _accumulate(workspace, node, start, out)
    else:
        tile = tile_shape(out.shape, workspace.capacity(wide), node.favoured)
        for corner, extent in tiles(start, out.shape, tile):
            sums = workspace.buffer("sums", extent, wide)
            _accumulate(workspace, node, corner, sums)
            cast(sums, window(out, start, corner, extent))


def _accumulate(workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    """Each part of the left operand is read once, and those of the right once for each band."""
    left, right = node.operands
    *batch, height, width = out.shape
    inner, capacity = left.shape[-1], workspace.capacity(out.dtype)
    depth = capacity // min(width, 2 * _TILE_SIDE) // native.RUN * native.RUN
    depth = min(inner, max(depth, native.RUN))
    columns = min(width, max(1, capacity // depth))
    rows = max(1, min(capacity // depth, height * max(1, capacity // (depth * width))))

    def scratch(size: int) -> Array:
        return workspace.buffer("scratch", (size,), np.dtype(np.uint8))

    bands = (*batch, height)
    for corner, band in tiles(start[:-1], bands, tile_shape(bands, rows)):
        for k in range(0, inner, depth):
            terms = min(depth, inner - k)
            a = workspace.read("left", left, (*corner, k), (*band, terms), out.dtype)
            for column in range(start[-1], start[-1] + width, columns):
                count = min(columns, start[-1] + width - column)
                box = (*corner[:-1], k, column), (*band[:-1], terms, count)
                b = workspace.read("right", right, *box, out.dtype)
                sums = window(out, start, (*corner, column), (*band, count))
                native.multiply(a, b, sums, scratch, adds=k > 0)


def _demand(blob: Handle, recipe: Recipe, items: float) -> tuple[float, float]:
    terms, side = items * recipe.operands[0]._shape[-1], min(_TILE_SIDE, math.sqrt(items))
    return terms / min(side, blob._shape[-1]), terms / min(side, blob._shape[-2])


def _favoured(node: Node) -> set[int]:
    return {len(node.shape) - 2} if node.operands[0].shape[-1] > _LOW_RANK else set()


PRODUCT = Boxed("product", bits=Bits.IEEE, kernel=_multiply, demand=_demand, favoured=_favoured)
