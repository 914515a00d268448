"""A compiled recipe: a straight list of steps that can compute any tile of its value."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from arena._heap import native
from arena._heap.native import Lease, Selection
from arena._heap.sources import DType, Shape
from arena._lazy.access import Access, Walk
from arena._lazy.operations import Boxed, Kernel
from arena._lazy.runs import Read


class Load(NamedTuple):
    """Copy a tile from bytes. The access counts in bytes."""

    read: Read
    access: Access


class Positions(NamedTuple):
    """List the items that an access needs, for a layout through which it is not linear."""

    access: Access


class Pick(NamedTuple):
    """Copy the items at the byte offsets that the input lists."""

    read: Read


class Fetch(NamedTuple):
    """Have a box operation compute a tile. With no walk, the input lists the positions."""

    node: Node
    walk: Walk | None


class Compute(NamedTuple):
    kernel: Kernel
    arguments: tuple[object, ...]  # steps and scalars


@dataclass(eq=False, slots=True)
class Step:
    dtype: DType
    action: Load | Positions | Pick | Fetch | Compute
    inputs: list[Step] = field(default_factory=list)
    depth: int = 0


@dataclass(eq=False, slots=True)
class Program:
    shape: Shape
    dtype: DType
    loops: Shape  # they walk the result in C order
    steps: list[Step]  # inputs come first, and the result last; none if the result is empty
    node: Node | None = None  # the box operation, if the program is no more than that
    favoured: set[int] = field(default_factory=set)  # the loops along which tiles should be long
    # For an operand of a box operation: the loops into which each axis was split.
    axes: list[range] = field(default_factory=list)

    @property
    def favoured_axes(self) -> set[int]:
        return {axis for axis, loops in enumerate(self.axes) if self.favoured.intersection(loops)}


@dataclass(eq=False, slots=True)
class Node:
    """A box operation, with a program for each operand."""

    shape: Shape
    dtype: DType
    operation: Boxed
    parameters: tuple[Any, ...]
    operands: list[Program] = field(default_factory=list)
    favoured: set[int] = field(default_factory=set)  # axes
    work: int = 0  # the items of the largest tensor under it


class Whole:
    """The value of a step that is computed once, ahead of its users."""

    draft: Lease

    def read(self, offset: int, to: int, selection: Selection) -> None:
        native.read_memory(self.draft.address + offset, to, selection)
