"""Compiles a recipe into a straight list of steps that can compute any tile of its value."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from arena._heap import native
from arena._heap.native import Array, Heap, Lease, Selection
from arena._heap.sources import (
    Adopted,
    DType,
    Elementwise,
    Handle,
    Mapped,
    Shape,
    Source,
    Stored,
    Strided,
    depth_of,
    source_of,
)
from arena._lazy.access import Access, Layout, SplitLoop, broadcast_strides, simplified, through

# Read(offset, to, selection) copies from a tensor's bytes.
Read = Callable[[int, int, Selection], None]

_POSITION = np.dtype(np.int64)
# Each different use of a step is computed anew, and uses can double at every level of a recipe.
_MAX_USES = 64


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


class Compute(NamedTuple):
    kernel: Callable[..., object]
    arguments: tuple[object, ...]  # steps and scalars


@dataclass(eq=False, slots=True)
class Step:
    dtype: DType
    action: Load | Positions | Pick | Compute
    inputs: list[Step] = field(default_factory=list)
    depth: int = 0


_UNDECIDED = Positions(Access(0, ()))


class Program(NamedTuple):
    loops: Shape
    steps: list[Step]  # inputs come first, and the result last


class Whole:
    """The value of a step with too many uses, which is computed once, ahead of its users."""

    draft: Lease

    def read(self, offset: int, to: int, selection: Selection) -> None:
        native.read_memory(self.draft.address + offset, to, selection)


def compile_recipe(heap: Heap, blob: Handle) -> tuple[Program, list[tuple[Whole, Program]]]:
    """The program of a blob that is not empty, and those that must run before it, last first."""
    wholes: dict[Handle, Whole] = {}
    programs: dict[Handle, Program] = {}
    waiting = [blob]
    while waiting:
        known, target = len(wholes), waiting.pop()
        programs[target] = _compile_one(heap, target, wholes)
        waiting += itertools.islice(reversed(wholes), len(wholes) - known)
    youngest_first = sorted(wholes, key=lambda each: -each._id)
    return programs[blob], [(wholes[each], programs[each]) for each in youngest_first]


def _compile_one(heap: Heap, blob: Handle, wholes: dict[Handle, Whole]) -> Program:
    loops: Shape = (math.prod(blob._shape),)
    while True:
        try:
            return Program(loops, _in_order(_Compiler(heap, loops, wholes).compile(blob)))
        except SplitLoop as split:
            loops = split.loops


def byte_layout(blob: Handle, source: Source) -> Layout:
    """Where each item of a blob lies among its bytes."""
    if isinstance(source, Adopted):
        return simplified(blob._shape, 0, source.array.strides)
    return Layout((math.prod(blob._shape),), 0, (blob._dtype.itemsize,))


def _remap(layout: Layout, positions: Array, *, out: Array) -> None:
    out[...] = layout.offset
    for length, stride in zip(reversed(layout.shape), reversed(layout.strides), strict=True):
        positions, digits = np.divmod(positions, length)
        out += digits * stride


def reader(heap: Heap, blob: Handle, source: Stored | Mapped | Adopted) -> Read:
    if isinstance(source, Stored):
        return functools.partial(heap.read, blob._id)
    if isinstance(source, Mapped):
        return lambda offset, to, selection: source.file.read(source.offset + offset, to, selection)
    return lambda offset, to, selection: native.read_memory(
        native.address_of(source.array) + offset, to, selection
    )


# The items of a blob that a step needs: linear in the loops, or listed by another step.
Use = Access | Step


class _Compiler:
    def __init__(self, heap: Heap, loops: Shape, wholes: dict[Handle, Whole]) -> None:
        self._heap, self._loops, self._wholes = heap, loops, wholes
        self._uses: dict[Handle, dict[Use, Step]] = {}
        self._youngest_first: list[tuple[int, Handle]] = []
        self._listed: dict[tuple[Use, Layout], Step] = {}

    def compile(self, target: Handle) -> Step:
        result = self._request(target, Access.in_order(self._loops))
        # Users are younger than their operands, so a blob's uses are all known by its turn.
        while self._youngest_first:
            _, blob = heapq.heappop(self._youngest_first)
            source, uses = source_of(blob), self._uses[blob]
            assert not isinstance(source, Strided)
            if not isinstance(source, Elementwise):
                self._load(reader(self._heap, blob, source), byte_layout(blob, source), uses)
            elif len(uses) > _MAX_USES or (blob in self._wholes and blob is not target):
                whole = self._wholes.setdefault(blob, Whole())
                self._load(whole.read, byte_layout(blob, source), uses)
            else:
                for use, step in uses.items():
                    self._compute(step, blob, source, use)
        return result

    def _request(self, blob: Handle, use: Use) -> Step:
        """The step that gives these items of the blob. Its action is filled in later."""
        while isinstance(source := source_of(blob), Strided):
            use = self._through(simplified(blob._shape, source.offset, source.strides), use)
            blob = source.operand
        if blob not in self._uses:
            self._uses[blob] = {}
            heapq.heappush(self._youngest_first, (-blob._id, blob))
        step = Step(blob._dtype, _UNDECIDED, depth=depth_of(blob))
        return self._uses[blob].setdefault(use, step)

    def _through(self, layout: Layout, use: Use) -> Use:
        if layout.strides == (1,) and layout.offset == 0:
            return use
        if isinstance(use, Access) and (linear := through(layout, use, self._loops)):
            return linear
        listed = Step(_POSITION, Positions(use)) if isinstance(use, Access) else use
        step = Step(_POSITION, Compute(functools.partial(_remap, layout), (listed,)), [listed])
        return self._listed.setdefault((use, layout), step)

    def _compute(self, step: Step, blob: Handle, source: Elementwise, use: Use) -> None:
        arguments = list(source.arguments)
        for position, operand in enumerate(arguments):
            if isinstance(operand, Handle):
                needed = use
                if operand._shape != blob._shape:
                    strides = broadcast_strides(operand._shape, blob._shape)
                    needed = self._through(simplified(blob._shape, 0, strides), use)
                step.inputs.append(self._request(operand, needed))
                arguments[position] = step.inputs[-1]
        step.action = Compute(source.function, tuple(arguments))

    def _load(self, read: Read, in_bytes: Layout, uses: dict[Use, Step]) -> None:
        for use, step in uses.items():
            if isinstance(offsets := self._through(in_bytes, use), Access):
                step.action = Load(read, offsets)
            else:
                step.action, step.inputs = Pick(read), [offsets]


def _in_order(result: Step) -> list[Step]:
    """Depth first and the deepest input first, which keeps few tiles waiting at any time."""
    done: dict[Step, None] = {}
    stack = [result]
    while stack:
        missing = [step for step in stack[-1].inputs if step not in done]
        if missing:
            stack.append(max(missing, key=lambda step: step.depth))
        else:
            done[stack.pop()] = None
    return list(done)
