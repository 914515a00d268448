"""The three kinds of operation that a recipe can name.

A layout moves no bytes. An elementwise operation runs on the registers of the program that uses
it. A box operation computes any box of its result, from boxes of its operands that it reads itself.
"""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from arena._heap.sources import DType, Handle, Recipe, Shape

Kernel = Callable[..., object]


class Bits(enum.Enum):
    """What the bits of a result depend on, besides the recipe and its sources."""

    NOTHING = enum.auto()
    IEEE = enum.auto()  # nothing for the types whose arithmetic is standard, else the machine
    LIBRARY = enum.auto()  # the version of NumPy
    MACHINE = enum.auto()  # that, the C library and the CPU


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    name: str | None  # None for a callable that other processes cannot be sure to know
    version: int = 1
    bits: Bits = Bits.NOTHING
    keeps_bytes: bool = False  # the result has the bytes of the one operand, in the same order


# Item `i` is item `offset + i . strides` of the operand in C order. Parameters: (offset, strides).
LAYOUT = Operation("layout")


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Elementwise(Operation):
    """`kernel(*arguments, out=..., **options)`. Parameters: (arguments, options).

    The arguments are scalars, with `...` in the place of each operand. Options are pairs.
    """

    kernel: Kernel


def _in_proportion(blob: Handle, recipe: Recipe, items: float) -> Sequence[float]:
    share = items / math.prod(blob._shape)
    return [share * math.prod(operand._shape) for operand in recipe.operands]


def _those_of_the_operands(node: Any) -> set[int]:
    return {axis for operand in node.operands for axis in operand.favoured_axes}


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Boxed(Operation):
    """`kernel(workspace, node, start, out)` fills `out`, the box of the result at `start`.

    The bits of an item must not depend on the box.
    """

    kernel: Kernel
    # About how many items of each operand it reads, to give so many of its own.
    demand: Callable[[Handle, Recipe, float], Sequence[float]] = _in_proportion
    # The axes of a node, besides the last, along which a box had better be long.
    favoured: Callable[[Any], set[int]] = _those_of_the_operands
    # It only places its operands in the result, so a chain of such nodes needs no nesting.
    is_join: bool = False


class Lazy(NamedTuple):
    """All that it takes to declare a lazy blob."""

    shape: Shape
    dtype: DType
    recipe: Recipe


def lazy(
    shape: Shape,
    dtype: DType,
    operation: Operation,
    parameters: tuple[Any, ...],
    operands: tuple[Handle, ...],
) -> Lazy:
    depth, has_boxes = 0, isinstance(operation, Boxed)
    for operand in operands:
        if isinstance(source := operand._source, Recipe):
            depth, has_boxes = max(depth, source.depth), has_boxes or source.has_boxes
    depth += operation is not LAYOUT
    return Lazy(shape, dtype, Recipe(operation, parameters, operands, depth, has_boxes))
