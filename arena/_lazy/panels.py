"""Puts the rows of a matrix into the panels of docs/layouts.md.

A pad, a reshape and a transpose give the same bytes, but their tiles are only 16 items wide.
"""

from arena._heap import native
from arena._heap.arguments import as_shape
from arena._heap.native import LAYOUT_VERSION, PANEL, Array
from arena._heap.sources import DType, Handle, Shape
from arena._lazy.access import tile_shape, tiles, window
from arena._lazy.evaluator import Workspace
from arena._lazy.operations import Boxed, Lazy, lazy
from arena._lazy.program import Node

_LONG_PANEL = 2048


def panels(matrix: Handle, dtype: DType) -> Lazy:
    """`dtype` is the matrix's, or a float type into which every CPU rounds it alike."""
    outputs, length = matrix._shape
    width = min(outputs, PANEL) or 1
    shape = as_shape((-(-outputs // width), length, width), dtype)
    return lazy(shape, dtype, _PANELS, (), (matrix,))


def _fill(workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    (matrix,), width = node.operands, node.shape[2]
    count, length, lanes = out.shape
    capacity = max(1, workspace.capacity(matrix.dtype) // width)
    # Tiles are long, and are read, in the direction in which the source lies.
    is_transposed = 0 in matrix.favoured_axes
    if is_transposed:
        tile = tile_shape((length, count), capacity)[::-1]
    else:
        tile = tile_shape((count, length), capacity)
    for corner, extent in tiles(start, out.shape, (*tile, lanes)):
        first = corner[0] * width
        size = min(extent[0] * width, matrix.shape[0] - first), extent[1]
        order = (1, 0) if is_transposed else None
        rows = workspace.read("rows", matrix, (first, corner[1]), size, node.dtype, order)
        rows = rows.T if is_transposed else rows
        place, whole = window(out, start, corner, extent), len(rows) // width
        kept = slice(start[2], start[2] + lanes)
        _copy(rows[: whole * width].reshape(whole, width, size[1])[:, kept].mT, place[:whole])
        if whole < len(place):
            rest = rows[whole * width :][kept].T
            place[whole] = 0
            place[whole, :, : rest.shape[1]] = rest


def _copy(source: Array, target: Array) -> None:
    """As `target[...] = source`, which has no vector code for a transpose."""
    loops = zip(target.shape, source.strides, target.strides, strict=True)
    selection = native.select(target.itemsize, loops)
    native.read_memory(native.address_of(source), native.address_of(target), selection)


def _favoured(node: Node) -> set[int]:
    """A few whole panels take only a short run from each row of a transposed source."""
    return node.operands[0].favoured_axes & {0} if node.shape[1] > _LONG_PANEL else set()


_PANELS = Boxed("panels", LAYOUT_VERSION, kernel=_fill, favoured=_favoured)
