"""Index arithmetic: how a nest of loops walks a tensor, and what a change of layout does to that.

A read walks its result in C order with a nest of loops. An `Access` says which item of some
tensor each turn of those loops needs. Pushing it through the layout steps of a recipe gives one
for each stored operand, so the steps themselves copy nothing.
"""

import itertools
import math
import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from arena._heap.native import Array
from arena._heap.sources import Shape, contiguous_strides


class Access(NamedTuple):
    """Turn `i` of the loops needs item `offset + i . strides`."""

    offset: int
    strides: Shape

    @staticmethod
    def in_order(loops: Shape) -> "Access":
        """The access of a read to its own result."""
        return Access(0, (0,) if loops == (1,) else contiguous_strides(loops))

    def at(self, turn: Shape) -> int:
        return self.offset + sum(map(operator.mul, turn, self.strides))


class Layout(NamedTuple):
    """Item `i` of a tensor of `shape` is item `offset + i . strides` of another."""

    shape: Shape
    offset: int
    strides: Shape


class Walk(NamedTuple):
    """Turn `i` of the loops needs the item whose index is `first + i . moves`."""

    first: Shape
    moves: tuple[Shape, ...]  # for each loop, along each axis

    def at(self, turn: Shape) -> Shape:
        along = zip(self.first, zip(*self.moves, strict=True), strict=True)
        return tuple([first + sum(map(operator.mul, turn, moves)) for first, moves in along])

    def bounds(self, size: Shape) -> tuple[Shape, Shape]:
        """The box around a tile: its start, counted from the tile's first item, and its extent."""
        reaches = [
            [(count - 1) * move for count, move in zip(size, moves, strict=True)]
            for moves in zip(*self.moves, strict=True)
        ]
        low = tuple(sum(reach for reach in each if reach < 0) for each in reaches)
        return low, tuple(1 + sum(map(abs, each)) for each in reaches)


class SplitLoop(Exception):
    """The access would stay linear if the loops were these."""

    def __init__(self, loops: Shape) -> None:
        self.loops = loops


def broadcast_strides(shape: Shape, to: Shape) -> Shape:
    strides = contiguous_strides(shape)
    kept = (0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True))
    return (0,) * (len(to) - len(shape)) + tuple(kept)


def simplified(shape: Shape, offset: int, strides: Shape) -> Layout:
    """The same layout with the fewest axes, at least one."""
    lengths, steps = [1], [1]
    for length, stride in zip(shape, strides, strict=True):
        if length == 1:
            continue
        if lengths[-1] == 1 or steps[-1] == length * stride:
            lengths[-1] *= length
            steps[-1] = stride
        else:
            lengths.append(length)
            steps.append(stride)
    return Layout(tuple(lengths), offset, tuple(steps))


def _unravel(position: int, shape: Shape) -> list[int]:
    index = []
    for length in reversed(shape):
        position, digit = divmod(position, length)
        index.append(digit)
    return index[::-1]


def through(layout: Layout, access: Access, loops: Shape) -> Access | None:
    """The access to the tensor under `layout`, or None if it is not linear in the loops."""
    shape, offset, strides = layout
    if len(shape) == 1:
        scaled = tuple(step * strides[0] for step in access.strides)
        return Access(offset + access.offset * strides[0], scaled)
    walk = walk_through(shape, access, loops)
    if walk is None:
        return None
    steps = tuple([sum(map(operator.mul, moves, strides)) for moves in walk.moves])
    return Access(offset + sum(map(operator.mul, walk.first, strides)), steps)


def walk_through(shape: Shape, access: Access, loops: Shape) -> Walk | None:
    """An access by axes, or None if a loop carries from one axis of `shape` into the next.

    Raises SplitLoop if a loop carries at regular turns.
    """
    first = _unravel(access.offset, shape)
    lowest, highest, all_moves = list(first), list(first), []
    for loop, (count, step) in enumerate(zip(loops, access.strides, strict=True)):
        moves = tuple(map(operator.sub, _unravel(access.offset + step, shape), first))
        turns = count
        for axis, move in enumerate(moves):
            if move:
                room = shape[axis] - 1 - first[axis] if move > 0 else first[axis]
                turns = min(turns, room // abs(move) + 1)
                (highest if move > 0 else lowest)[axis] += (count - 1) * move
        if turns < count and count % turns == 0:
            raise SplitLoop((*loops[:loop], count // turns, turns, *loops[loop + 1 :]))
        all_moves.append(moves)
    if min(lowest, default=0) < 0 or any(map(operator.ge, highest, shape)):
        return None
    return Walk(tuple(first), tuple(all_moves))


def tile_shape(loops: Shape, capacity: int, favoured: Collection[int] = ()) -> Shape:
    """A box of at most `capacity` turns. With no loop favoured, it is contiguous in C order.

    A favoured loop is one along which some operand is contiguous. Giving each a fair length
    keeps the runs long on every side of a transpose.
    """
    tile = [1] * len(loops)
    if favoured:
        sides = {*favoured, len(loops) - 1}
        length = 256
        while length > 1 and math.prod(min(length, loops[side]) for side in sides) > capacity:
            length //= 2
        for side in sides:
            tile[side] = min(length, loops[side])
        # A side that just misses is taken whole at the cost of the last, which saves a pass.
        for side in sides - {len(loops) - 1}:
            if loops[side] <= min(2 * length, 256) and 64 * math.prod(tile[:-1]) <= capacity:
                tile[side] = loops[side]
    for loop in reversed(range(len(loops))):
        room = max(1, capacity // (math.prod(tile) // tile[loop]))
        tile[loop] = min(loops[loop], room)
        if room < loops[loop]:
            tile[loop] -= room % 16 if room > 16 else 0  # whole tiles for the vector kernels
            break
    return tuple(tile)


def tiles(start: Shape, extent: Shape, tile: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The start and extent of each tile of a box, in C order."""
    if extent == tile:
        yield start, extent
        return
    counts = tuple(-(-length // step) for length, step in zip(extent, tile, strict=True))
    for number in range(math.prod(counts)):
        corner = tuple(map(operator.mul, _unravel(number, counts), tile))
        rest = map(operator.sub, extent, corner)
        yield tuple(map(operator.add, start, corner)), tuple(map(min, tile, rest))


def runs(loops: Shape, start: Shape, extent: Shape) -> tuple[int, Iterator[int]]:
    """The length of a box's contiguous runs in C order, and the position of each."""
    split = max((loop for loop in range(len(loops)) if extent[loop] < loops[loop]), default=0)
    whole = Access(0, contiguous_strides(loops))
    corner = Access(whole.at(start), whole.strides)
    return math.prod(extent[split:]), map(corner.at, itertools.product(*map(range, extent[:split])))


def boxes_of_range(loops: Shape, first: int, count: int) -> Iterator[tuple[Shape, Shape]]:
    """The start and extent of the boxes that hold a range of turns in C order, in that order."""
    sizes = contiguous_strides(loops)
    while count:
        start = _unravel(first, loops)
        loop = next(i for i, size in enumerate(sizes) if size <= count and first % size == 0)
        turns = min(count // sizes[loop], loops[loop] - start[loop])
        yield tuple(start), (1,) * loop + (turns, *loops[loop + 1 :])
        first, count = first + turns * sizes[loop], count - turns * sizes[loop]


def replaced(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])


def window(out: Array, start: Shape, corner: Shape, extent: Shape) -> Array:
    """The part of `out`, which holds a box that begins at `start`, for a smaller box."""
    places = zip(start, corner, extent, strict=True)
    key: list[Any] = [slice(at - first, at - first + length) for first, at, length in places]
    return out[(*key, ...)]
