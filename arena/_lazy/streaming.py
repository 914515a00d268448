"""A blob's value piece by piece, in memory that grows with neither the blob nor its recipe."""

import fcntl
import math
import os
from collections.abc import Iterator

from arena._heap import native
from arena._heap.native import Bytes, Heap
from arena._heap.sources import Handle, Mapped, Shape, source_of
from arena._lazy.access import runs, tile_shape, tiles
from arena._lazy.evaluator import Evaluator, evaluating, scratch
from arena._lazy.reading import borrow, program_of
from arena._lazy.runs import Run, existing_run, reader, size_of

_CHUNK_BYTES = 4 << 20
_COPY_BYTES = 256 << 10  # stays in the CPU's cache between a read and a write


def _chunk_items(heap: Heap, blob: Handle) -> int:
    return max(1, heap.share_of_room(_CHUNK_BYTES, 8) // blob._dtype.itemsize)


def _in_memory(heap: Heap, blob: Handle, run: Run) -> Bytes | None:
    # A mapping would stay resident, and a view would bring all of a spilled blob back.
    if isinstance(run.source, Mapped) or heap.can_spill:
        return None
    return borrow(heap, blob, run)


def chunks(heap: Heap, blob: Handle) -> Iterator[Bytes]:
    if not size_of(blob):
        return
    if run := existing_run(blob):
        yield from _existing_chunks(heap, blob, run)
        return
    with evaluating(heap, program_of(heap, blob)) as evaluator:
        loops = evaluator.loops
        band = tile_shape(loops, _chunk_items(heap, blob))
        for corner, extent in tiles((0,) * len(loops), loops, band):
            source_of(blob)
            yield _computed_chunk(heap, evaluator, corner, extent, blob._dtype.itemsize)


def _existing_chunks(heap: Heap, blob: Handle, run: Run) -> Iterator[Bytes]:
    size, step = size_of(blob), _chunk_items(heap, blob) * blob._dtype.itemsize
    memory, read = _in_memory(heap, blob, run), reader(heap, run.owner, run.source)

    def copied(start: int, count: int) -> Bytes:
        draft = heap.draft(count)
        read(run.offset + start, draft.address, native.select_run(count))
        return native.expose(draft.address, count, draft)

    for start in range(0, size, step):
        source_of(blob)
        count = min(step, size - start)
        yield copied(start, count) if memory is None else memory[start : start + count]


def _computed_chunk(
    heap: Heap, evaluator: Evaluator, corner: Shape, extent: Shape, item: int
) -> Bytes:
    size = math.prod(extent) * item
    draft = heap.draft(size)
    evaluator.fill(draft.address, corner, extent)
    return native.expose(draft.address, size, draft)


def write_to(heap: Heap, blob: Handle, descriptor: int, position: int) -> None:
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND:
        raise ValueError("the file is in append mode, where Linux ignores offsets: open it 'r+b'")
    run = existing_run(blob)
    if not size_of(blob):
        return
    if run is None:
        _write_computed(heap, blob, descriptor, position)
    elif (memory := _in_memory(heap, blob, run)) is not None:
        _write_all(descriptor, memory, position)
    else:
        _write_copied(heap, size_of(blob), run, descriptor, position)


def _write_all(descriptor: int, data: Bytes, position: int) -> None:
    while data.size:
        count = os.pwrite(descriptor, data.data, position)
        data, position = data[count:], position + count


def _write_copied(heap: Heap, size: int, run: Run, descriptor: int, position: int) -> None:
    # Not copy_file_range: unless both offsets are aligned it fills the page cache in small
    # pieces, at half this speed. Here every write but the first is aligned.
    step, done = heap.share_of_room(_COPY_BYTES, 8), 0
    read = reader(heap, run.owner, run.source)
    with heap.draft(min(size, step)) as draft:
        address = draft.address
        buffer = native.expose(address, min(size, step), draft)
        while done < size:
            count = min(size - done, step - (position + done) % step)
            read(run.offset + done, address, native.select_run(count))
            _write_all(descriptor, buffer[:count], position + done)
            done += count


def _write_computed(heap: Heap, blob: Handle, descriptor: int, position: int) -> None:
    # A file can be written in any order. So a transpose goes in blocks, and reads its operand
    # once, where the thin bands of C order would pass over it again and again.
    item = blob._dtype.itemsize
    with evaluating(heap, program_of(heap, blob)) as evaluator:
        loops = evaluator.loops
        items = -(-_chunk_items(heap, blob) // (1 if evaluator.favoured else 2))
        block = tile_shape(loops, items, evaluator.favoured)
        with scratch(heap, math.prod(block) * item) as draft:
            buffer = native.expose(draft.address, math.prod(block) * item, draft)
            for corner, extent in tiles((0,) * len(loops), loops, block):
                evaluator.fill(draft.address, corner, extent)
                length, starts = runs(loops, corner, extent)
                rows = buffer[: math.prod(extent) * item].reshape(-1, length * item)
                for row, start in zip(rows, starts, strict=True):
                    _write_all(descriptor, row, position + start * item)
