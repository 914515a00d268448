"""A blob's whole value at once: borrowed where the bytes exist in order, else computed."""

import math

import numpy as np

from arena._heap import native
from arena._heap.native import Array, Bytes, Heap, Lease
from arena._heap.sources import Adopted, Handle, Mapped, Stored
from arena._lazy.compiler import compile_recipe
from arena._lazy.evaluator import evaluate
from arena._lazy.program import Program
from arena._lazy.runs import Run, existing_run, size_of


def borrow(heap: Heap, blob: Handle, run: Run | None) -> Bytes | None:
    """The blob's bytes without a copy, if they exist in order and aligned for the dtype."""
    size, alignment = size_of(blob), blob._dtype.alignment
    match run:
        case Run(owner, Stored(), offset) if offset % alignment == 0 and _fits(heap, owner, size):
            lease = heap.view(owner._id, size_of(owner))
            return native.expose(lease.address + offset, size, lease)
        case Run(_, Mapped(file, start), offset) if size and (start + offset) % alignment == 0:
            return file.view(start + offset, size)
        case Run(_, Adopted(array) as source, offset):
            address = native.address_of(array) + offset
            return native.expose(address, size, source) if address % alignment == 0 else None
    return None


def _fits(heap: Heap, owner: Handle, part: int) -> bool:
    """A view brings back and pins all of its owner, which a part of it is not always worth."""
    whole = size_of(owner)
    return part == whole or not heap.can_spill or whole <= heap.share_of_room(whole, 4)


def program_of(heap: Heap, blob: Handle, spare_bytes: int = 0) -> Program:
    """The blob's program, ready to run: the steps that it needs whole are computed here."""
    program, stages = compile_recipe(heap, blob, spare_bytes)
    while stages:
        # Only the programs that are still to run keep a stage's result.
        whole, stage = stages.pop()
        whole.draft = heap.draft(math.prod(stage.loops) * stage.dtype.itemsize)
        evaluate(heap, stage, whole.draft)
    return program


def copy_into(heap: Heap, blob: Handle, draft: Lease) -> None:
    if size_of(blob):
        # Who asks for the whole value can afford steps of about its size.
        evaluate(heap, program_of(heap, blob, 2 * size_of(blob)), draft)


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
