"""Index arithmetic: how a nest of loops walks a tensor, and what a change of layout does to that.

A read walks its result in C order with a nest of loops. An `Access` says which item of some
tensor each turn of those loops needs. Pushing it through the layout steps of a recipe gives one
for each stored operand, so the steps themselves copy nothing.
"""

import itertools
import math
import operator
from collections.abc import Collection, Iterator
from typing import NamedTuple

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
    """The access to the tensor under `layout`, or None if it is not linear in the loops.

    It is linear if no loop ever carries from one axis of the layout into the next.
    Raises SplitLoop if a loop carries at regular turns.
    """
    shape, offset, strides = layout
    if len(shape) == 1:
        scaled = tuple(step * strides[0] for step in access.strides)
        return Access(offset + access.offset * strides[0], scaled)

    first = _unravel(access.offset, shape)
    lowest, highest, steps = list(first), list(first), []
    for loop, (count, step) in enumerate(zip(loops, access.strides, strict=True)):
        moves = list(map(operator.sub, _unravel(access.offset + step, shape), first))
        turns = count
        for axis, move in enumerate(moves):
            if move:
                room = shape[axis] - 1 - first[axis] if move > 0 else first[axis]
                turns = min(turns, room // abs(move) + 1)
                (highest if move > 0 else lowest)[axis] += (count - 1) * move
        if turns < count and count % turns == 0:
            raise SplitLoop((*loops[:loop], count // turns, turns, *loops[loop + 1 :]))
        steps.append(sum(map(operator.mul, moves, strides)))
    if min(lowest) < 0 or any(map(operator.ge, highest, shape)):
        return None
    return Access(offset + sum(map(operator.mul, first, strides)), tuple(steps))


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
