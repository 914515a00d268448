"""Compiles a recipe into a straight list of steps that can compute any tile of its value."""

from __future__ import annotations

import functools
import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from arena import _heap
from arena._access import Access, Layout, SplitLoop, broadcast_strides, simplified, through
from arena._heap import Array, Heap, Selection
from arena._sources import (
    Adopted,
    DType,
    Elementwise,
    Handle,
    Mapped,
    Shape,
    Stored,
    Strided,
    depth_of,
    source_of,
)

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


class Program(NamedTuple):
    loops: Shape
    steps: list[Step]  # inputs come first, and the result last


def compile_recipe(heap: Heap, blob: Handle, compute_whole: Callable[[Handle], Array]) -> Program:
    """Takes time in proportion to the recipe. The blob must not be empty."""
    loops: Shape = (math.prod(blob._shape),)
    wholes = functools.cache(compute_whole)
    while True:
        try:
            return Program(loops, _in_order(_Compiler(heap, loops, wholes).compile(blob)))
        except SplitLoop as split:
            loops = split.loops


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
    return lambda offset, to, selection: _heap.read_memory(
        _heap.address_of(source.array) + offset, to, selection
    )


# The items of a blob that a step needs: linear in the loops, or listed by another step.
Use = Access | Step


class _Compiler:
    def __init__(self, heap: Heap, loops: Shape, whole: Callable[[Handle], Array]) -> None:
        self._heap, self._loops, self._whole = heap, loops, whole
        self._uses: dict[Handle, dict[Use, Step]] = {}
        self._youngest_first: list[tuple[int, Handle]] = []
        self._listed: dict[tuple[Use, Layout], Step] = {}

    def compile(self, blob: Handle) -> Step:
        result = self._request(blob, Access.in_order(self._loops))
        # Users are younger than their operands, so a blob's uses are all known by its turn.
        while self._youngest_first:
            _, blob = heapq.heappop(self._youngest_first)
            source, uses = source_of(blob), self._uses[blob]
            if isinstance(source, Elementwise) and len(uses) > _MAX_USES:
                source = Adopted(self._whole(blob))
            for use, step in uses.items():
                if isinstance(source, Elementwise):
                    self._compute(step, blob, source, use)
                else:
                    assert not isinstance(source, Strided)
                    self._load(step, blob, source, use)
        return result

    def _request(self, blob: Handle, use: Use) -> Step:
        """The step that gives these items of the blob. Its action is filled in later."""
        while isinstance(source := source_of(blob), Strided):
            use = self._through(simplified(blob._shape, source.offset, source.strides), use)
            blob = source.operand
        if blob not in self._uses:
            self._uses[blob] = {}
            heapq.heappush(self._youngest_first, (-blob._id, blob))
        step = Step(blob._dtype, Positions(Access(0, ())), depth=depth_of(blob))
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

    def _load(self, step: Step, blob: Handle, source: Stored | Mapped | Adopted, use: Use) -> None:
        in_bytes = Layout((math.prod(blob._shape),), 0, (blob._dtype.itemsize,))
        if isinstance(source, Adopted):
            in_bytes = simplified(blob._shape, 0, source.array.strides)
        read = reader(self._heap, blob, source)
        use = self._through(in_bytes, use)
        if isinstance(use, Access):
            step.action = Load(read, use)
        else:
            step.action, step.inputs = Pick(read), [use]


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
