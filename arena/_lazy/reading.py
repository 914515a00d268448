"""A blob's whole value at once: borrowed where the bytes exist in order, else computed."""

import math
from typing import NamedTuple

import numpy as np

from arena._heap import native
from arena._heap.native import Array, Bytes, Heap, Lease
from arena._heap.sources import (
    Adopted,
    Elementwise,
    Handle,
    Mapped,
    Shape,
    Stored,
    Strided,
    source_of,
)
from arena._lazy.access import Access, SplitLoop, simplified, through
from arena._lazy.evaluator import evaluate
from arena._lazy.program import Program, byte_layout, compile_recipe


class Run(NamedTuple):
    """A blob's bytes, as they already lie in C order inside those of `owner`."""

    owner: Handle
    source: Stored | Mapped | Adopted
    offset: int


def size_of(blob: Handle) -> int:
    return math.prod(blob._shape) * blob._dtype.itemsize


def existing_run(blob: Handle) -> Run | None:
    """Sees through layout steps that, taken together, leave the order of the items alone."""
    source, size = source_of(blob), math.prod(blob._shape)
    if isinstance(source, Stored | Mapped):
        return Run(blob, source, 0)
    loops: Shape = (size,)
    while size:
        try:
            return _run_under_layouts(blob, loops)
        except SplitLoop as split:
            loops = split.loops
    return None


def _run_under_layouts(blob: Handle, loops: Shape) -> Run | None:
    in_order = Access.in_order(loops)
    access: Access | None = in_order
    while isinstance(source := source_of(blob), Strided):
        layout = simplified(blob._shape, source.offset, source.strides)
        access, blob = access and through(layout, access, loops), source.operand
    if access is None or isinstance(source, Elementwise):
        return None
    access = through(byte_layout(blob, source), access, loops)
    steps = tuple(stride * blob._dtype.itemsize for stride in in_order.strides)
    return Run(blob, source, access.offset) if access and access.strides == steps else None


def borrow(heap: Heap, blob: Handle, run: Run | None) -> Bytes | None:
    """The blob's bytes without a copy, if they exist in order and aligned for the dtype."""
    size, alignment = size_of(blob), blob._dtype.alignment
    match run:
        case Run(owner, Stored(), offset) if _fits(heap, size_of(owner), size):
            lease = heap.view(owner._id, size_of(owner))
            return native.expose(lease.address + offset, size, lease)
        case Run(_, Mapped(file, start), offset) if size and (start + offset) % alignment == 0:
            return file.view(start + offset, size)
        case Run(_, Adopted(array) as source, offset):
            address = native.address_of(array) + offset
            return native.expose(address, size, source) if address % alignment == 0 else None
    return None


def _fits(heap: Heap, whole: int, part: int) -> bool:
    """A view brings back and pins all of its owner, which a part of it is not always worth."""
    return part == whole or not heap.can_spill or whole <= heap.share_of_room(whole, 4)


def program_of(heap: Heap, blob: Handle) -> Program:
    """The blob's program, ready to run: the steps that it needs whole are computed here."""
    program, stages = compile_recipe(heap, blob)
    while stages:
        # Only the programs that are still to run keep a stage's result.
        whole, stage = stages.pop()
        whole.draft = heap.draft(math.prod(stage.loops) * stage.steps[-1].dtype.itemsize)
        evaluate(heap, stage, whole.draft)
    return program


def copy_into(heap: Heap, blob: Handle, draft: Lease) -> None:
    if size_of(blob):
        evaluate(heap, program_of(heap, blob), draft)


def computed(heap: Heap, blob: Handle) -> Lease:
    draft = heap.draft(size_of(blob))
    try:
        copy_into(heap, blob, draft)
    except BaseException:
        draft.release()
        raise
    return draft


def view(heap: Heap, blob: Handle) -> Array:
    memory = borrow(heap, blob, existing_run(blob))
    if memory is None:
        draft = computed(heap, blob)
        memory = native.expose(draft.address, size_of(blob), draft)
    return np.ndarray(blob._shape, blob._dtype, memory)
