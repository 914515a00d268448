"""The ways to get a blob's bytes: as one view, in chunks, into a file, or on loan."""

import functools
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from arena import _heap
from arena._access import Access, SplitLoop, runs, simplified, through, tile_shape, tiles
from arena._evaluator import Evaluator, evaluate, share_of_budget
from arena._heap import LARGE, Array, Bytes, Heap, Lease
from arena._program import Program, compile_recipe
from arena._registry import Registry
from arena._sources import Adopted, Handle, Mapped, Shape, Stored, Strided, source_of

_CHUNK_BYTES = 4 << 20


class _Run(NamedTuple):
    """A blob's bytes, as they already lie in C order inside those of `owner`."""

    owner: Handle
    source: Stored | Mapped | Adopted
    offset: int


def size_of(blob: Handle) -> int:
    return math.prod(blob._shape) * blob._dtype.itemsize


def _existing_run(blob: Handle) -> _Run | None:
    """Sees through layout steps that, taken together, leave the order of the items alone."""
    loops: Shape = (math.prod(blob._shape),)
    while isinstance(source_of(blob), Strided) and loops[0]:
        try:
            return _run_under_layouts(blob, loops)
        except SplitLoop as split:
            loops = split.loops
    return _run_at(blob, 0)


def _run_under_layouts(blob: Handle, loops: Shape) -> _Run | None:
    in_order = Access.in_order(loops)
    access: Access | None = in_order
    while access and isinstance(source := source_of(blob), Strided):
        access = through(simplified(blob._shape, source.offset, source.strides), access, loops)
        blob = source.operand
    if access is None or access.strides != in_order.strides:
        return None
    return _run_at(blob, access.offset * blob._dtype.itemsize)


def _run_at(blob: Handle, offset: int) -> _Run | None:
    source = source_of(blob)
    if isinstance(source, Stored | Mapped):
        return _Run(blob, source, offset)
    if isinstance(source, Adopted) and source.array.flags.c_contiguous:
        return _Run(blob, source, offset)
    return None


def _borrow(heap: Heap, blob: Handle) -> Bytes | None:
    """The blob's bytes without a copy, if they exist in order and aligned for the dtype."""
    size, alignment = size_of(blob), blob._dtype.alignment
    match _existing_run(blob):
        case _Run(owner, Stored(), offset) if _fits(heap, size_of(owner), size):
            lease = heap.view(owner._id, size_of(owner))
            return _heap.expose(lease.address + offset, size, lease)
        case _Run(_, Mapped(file, start), offset) if size and (start + offset) % alignment == 0:
            return file.view(start + offset, size)
        case _Run(_, Adopted(array) as source, offset):
            address = _heap.address_of(array) + offset
            return _heap.expose(address, size, source) if address % alignment == 0 else None
    return None


def _fits(heap: Heap, whole: int, part: int) -> bool:
    """A view pins all of its owner, which a tight budget should not pay for a part of it."""
    return part == whole or whole == share_of_budget(heap, whole, 4)


def _program(heap: Heap, blob: Handle) -> Program:
    return compile_recipe(heap, blob, functools.partial(view, heap))


def copy_into(heap: Heap, blob: Handle, draft: Lease) -> None:
    if size_of(blob):
        evaluate(heap, _program(heap, blob), draft)


def _computed(heap: Heap, blob: Handle) -> Lease:
    draft = heap.draft(size_of(blob))
    try:
        copy_into(heap, blob, draft)
    except BaseException:
        draft.release()
        raise
    return draft


def view(heap: Heap, blob: Handle) -> Array:
    memory = _borrow(heap, blob)
    if memory is None:
        draft = _computed(heap, blob)
        memory = _heap.expose(draft.address, size_of(blob), draft)
    return np.ndarray(blob._shape, blob._dtype, memory)


def _chunk_items(heap: Heap, blob: Handle) -> int:
    return max(1, share_of_budget(heap, _CHUNK_BYTES, 8) // blob._dtype.itemsize)


def chunks(heap: Heap, blob: Handle) -> Iterator[Bytes]:
    if not size_of(blob):
        return
    run = _existing_run(blob)
    # A mapping would stay resident, and under a budget a view would bring all of a blob back.
    in_memory = run and not isinstance(run.source, Mapped) and heap.budget is None
    if in_memory and (memory := _borrow(heap, blob)) is not None:
        for start in range(0, memory.size, _CHUNK_BYTES):
            source_of(blob)
            yield memory[start : start + _CHUNK_BYTES]
        return
    with Evaluator(heap, _program(heap, blob)) as evaluator:
        loops = evaluator.loops
        band = tile_shape(loops, _chunk_items(heap, blob))
        for corner, extent in tiles((0,) * len(loops), loops, band):
            source_of(blob)
            yield _chunk(heap, evaluator, corner, extent, blob._dtype.itemsize)


def _chunk(heap: Heap, evaluator: Evaluator, corner: Shape, extent: Shape, item: int) -> Bytes:
    size = math.prod(extent) * item
    draft = heap.draft(size)
    evaluator.fill(draft.address, corner, extent)
    return _heap.expose(draft.address, size, draft)


def _write_all(descriptor: int, data: Bytes, position: int) -> None:
    while data.size:
        count = os.pwrite(descriptor, data.data, position)
        data, position = data[count:], position + count


def write_to(heap: Heap, blob: Handle, descriptor: int, position: int) -> None:
    size, item = size_of(blob), blob._dtype.itemsize
    match _existing_run(blob):
        case _Run(_, Mapped(file, start), offset):
            if file.copy_to(descriptor, position, start + offset, size):
                return
        case _Run():
            for chunk in chunks(heap, blob):
                _write_all(descriptor, chunk, position)
                position += chunk.size
            return
    if not size:
        return
    # A file can be written in any order. So a transpose goes in blocks, and reads its operand
    # once, where the thin bands of C order would pass over it again and again.
    with Evaluator(heap, _program(heap, blob)) as evaluator:
        loops = evaluator.loops
        block = tile_shape(loops, _chunk_items(heap, blob), evaluator.favoured)
        with heap.draft(math.prod(block) * item) as draft:
            memory = _heap.expose(draft.address, math.prod(block) * item, draft)
            for corner, extent in tiles((0,) * len(loops), loops, block):
                evaluator.fill(draft.address, corner, extent)
                length, starts = runs(loops, corner, extent)
                rows = memory[: math.prod(extent) * item].reshape(-1, length * item)
                for row, start in zip(rows, starts, strict=True):
                    _write_all(descriptor, row, position + start * item)


def lend(heap: Heap, registry: Registry[Any], blob: Handle) -> memoryview:
    size = size_of(blob)
    stand_in = registry.locked(registry.stand_in, blob)
    loan = None
    if stand_in is None and isinstance(source_of(blob), Stored):
        loan = heap.lend(blob._id, size)
    if loan is None:
        stand_in = stand_in or registry.locked(registry.stand_in, blob, _stand_in(heap, blob))
        assert stand_in is not None
        loan = heap.lend_draft(stand_in, size)
    # The handle comes along for eager mode, and so that the context outlives the buffer.
    return _heap.expose(loan.address, size, (loan, blob)).data


def _stand_in(heap: Heap, blob: Handle) -> Lease:
    """Bytes for a blob whose own cannot be lent, on pages that can be taken away."""
    size = size_of(blob)
    match _existing_run(blob):
        case _Run(_, Mapped(file, start), offset):
            if size >= LARGE and (start + offset) % blob._dtype.alignment == 0:
                return file.map_alone(start + offset, size)
    return _computed(heap, blob)
