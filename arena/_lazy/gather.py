"""`take`: the slices of a table that a blob of indices names."""

import math
from collections.abc import Iterator

import numpy as np

from arena._heap import native
from arena._heap.arguments import as_shape
from arena._heap.errors import BadIndexError
from arena._heap.native import Array
from arena._heap.sources import Handle, Recipe, Shape, contiguous_strides
from arena._lazy.access import Access, replaced, runs, tile_shape, tiles, window
from arena._lazy.evaluator import Workspace
from arena._lazy.operations import Boxed, Lazy, lazy
from arena._lazy.program import Load, Node, Program

_INDEX = np.dtype(np.int64)
# A slice of this size is worth a read of its own, and a gap of that size is not worth reading.
_LONG_SLICE_BYTES = 1 << 10
_WIDEST_GAP_BYTES = 32 << 10
_LONG_SPAN = 1024


def take(table: Handle, indices: Handle, axis: int) -> Lazy:
    """The axis is normalised, and the indices are checked."""
    lengths = (*table._shape[:axis], *indices._shape, *table._shape[axis + 1 :])
    return lazy(as_shape(lengths, table._dtype), table._dtype, TAKE, (axis,), (table, indices))


def check_indices(indices: Array, axis: int, length: int) -> None:
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -length <= index < length:
            raise BadIndexError(
                f"index {index} is out of bounds for axis {axis} of length {length}"
            )


def _gather(workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    (axis,), (table, indices) = node.parameters, node.operands
    after = axis + len(indices.shape)
    slice_items = math.prod(out.shape[after:])
    load = _load_of_slices(table, start[after:], out.shape[after:])
    is_direct = (
        load is not None
        and out.flags.c_contiguous
        and (slice_items * out.itemsize >= _LONG_SLICE_BYTES or math.prod(out.shape[:axis]) == 1)
    )
    # Sorting indices takes several arrays of their size.
    most_indices = -(-workspace.capacity(_INDEX) // 4)
    capacity = most_indices * slice_items
    if not is_direct:
        capacity = min(workspace.capacity(node.dtype), capacity * math.prod(out.shape[:axis]))
    tile = tile_shape(out.shape, capacity)
    if axis in table.favoured_axes:
        # One slice of a transposed table costs as much to read as its neighbours with it. So a
        # tile has many indices, and so little of each slice that a span can be long.
        of_indices = tile_shape(out.shape[axis:after], most_indices)
        length = max(math.prod(of_indices), min(table.shape[axis], _LONG_SPAN))
        rest = tile_shape((*out.shape[:axis], *out.shape[after:]), max(1, capacity // length))
        tile = (*rest[:axis], *of_indices, *rest[axis:])
    for corner, extent in tiles(start, out.shape, tile):
        chosen = workspace.read("indices", indices, corner[axis:after], extent[axis:after], _INDEX)
        # Adopted or mapped indices may have changed since the call, and offsets reach C unchecked.
        check_indices(chosen, axis, table.shape[axis])
        chosen = chosen.reshape(-1) % table.shape[axis]
        first = (*corner[:axis], 0, *corner[after:])
        lengths = (*extent[:axis], 1, *extent[after:])
        place = window(out, start, corner, extent)
        if load and is_direct:
            _read_slices(workspace, table, load, first, lengths, axis, chosen, place)
        else:
            _read_spans(workspace, table, first, lengths, axis, chosen, place)


def _load_of_slices(table: Program, start: Shape, extent: Shape) -> Load | None:
    """The table's bytes, if they exist in order and this box of a slice is one run of them."""
    load = table.steps[-1].action
    steps = tuple(step * table.dtype.itemsize for step in Access.in_order(table.loops).strides)
    if not isinstance(load, Load) or load.access.strides != steps:
        return None
    length, _ = runs(table.shape[len(table.shape) - len(extent) :], start, extent)
    return load if length == math.prod(extent) else None


def _read_slices(
    workspace: Workspace,
    table: Program,
    load: Load,
    first: Shape,
    lengths: Shape,
    axis: int,
    chosen: Array,
    out: Array,
) -> None:
    strides = contiguous_strides(table.shape, out.itemsize)
    offsets = chosen * strides[axis]
    for outer in reversed(range(axis)):
        offsets = np.add.outer(np.arange(lengths[outer]) * strides[outer], offsets).ravel()
    size = math.prod(lengths[axis:]) * out.itemsize
    through = workspace.buffer("span", (_WIDEST_GAP_BYTES // 8,), np.dtype(np.uint8))
    picks = native.select(size, picks=offsets, window=(native.address_of(through), through.size))
    load.read(Access(load.access.offset, strides).at(first), native.address_of(out), picks)


def _read_spans(
    workspace: Workspace,
    table: Program,
    first: Shape,
    lengths: Shape,
    axis: int,
    chosen: Array,
    out: Array,
) -> None:
    """Indices that lie close together share one box of the table."""
    before, behind = math.prod(lengths[:axis]), math.prod(lengths[axis + 1 :])
    taken = workspace.buffer("taken", (before, chosen.size, behind), table.dtype)
    longest = max(1, workspace.capacity(table.dtype) // (before * behind))
    widest_gap = 1 + _WIDEST_GAP_BYTES // (before * behind * out.itemsize)
    if axis in table.favoured_axes:
        widest_gap = max(widest_gap, _LONG_SPAN)
    for low, count, places in _spans(chosen, longest, widest_gap):
        corner, extent = replaced(first, axis, low), replaced(lengths, axis, count)
        span = workspace.read("span", table, corner, extent).reshape(before, count, behind)
        if places is None:
            np.take(span, chosen - low, axis=1, out=taken, mode="clip")
        else:
            taken[:, places] = span[:, chosen[places] - low] if count > 1 else span
    out[...] = taken.reshape(out.shape)


def _spans(chosen: Array, longest: int, widest_gap: int) -> Iterator[tuple[int, int, Array | None]]:
    """The first index of each span, its length, and where its indices stand. None is for all."""
    low, high = int(chosen.min()), int(chosen.max())
    if high - low < min(longest, chosen.size * widest_gap):
        yield low, high - low + 1, None
        return
    order = np.argsort(chosen)
    ascending = chosen[order]
    ends = (np.diff(ascending) > widest_gap) | (np.diff(ascending // longest) > 0)
    for places in np.split(order, np.flatnonzero(ends) + 1):
        low = int(chosen[places[0]])
        yield low, int(chosen[places[-1]]) - low + 1, places


def _demand(blob: Handle, recipe: Recipe, items: float) -> tuple[float, float]:
    return items, items * math.prod(recipe.operands[1]._shape) / math.prod(blob._shape)


def _favoured(node: Node) -> set[int]:
    (axis,), (table, indices) = node.parameters, node.operands
    shift = len(indices.shape) - 1
    return {each + shift * (each >= axis) for each in table.favoured_axes} - {-1}


TAKE = Boxed("take", kernel=_gather, demand=_demand, favoured=_favoured)
