"""A blob's value piece by piece, in memory that grows with neither the blob nor its recipe."""

import fcntl
import functools
import math
import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress

from arena._heap import native
from arena._heap.errors import BudgetExceededError
from arena._heap.native import Bytes, Heap, Lease
from arena._heap.sources import Handle, Mapped, Shape, contiguous_strides, source_of
from arena._heap.threads import alongside
from arena._lazy.access import runs, tile_shape, tiles
from arena._lazy.evaluator import Evaluator, Workspace, evaluating, scratch
from arena._lazy.program import Fetch, Program, Whole
from arena._lazy.reading import borrow, program_of
from arena._lazy.runs import Read, Run, existing_run, reader, size_of

_CHUNK_BYTES = 4 << 20
_BAND_BYTES = 8 << 20
_CHUNKS_IN_A_BAND = 8
_BAND_ITEMS_FOR_TWO_THREADS = 512 << 10
_FEWEST_COLUMNS = 16  # for a thread: with fewer, both read the same lines
_COPY_BYTES = 256 << 10  # stays in the CPU's cache between a read and a write


def _chunk_items(heap: Heap, blob: Handle, parts: int = 8) -> int:
    return max(1, heap.share_of_room(_CHUNK_BYTES, parts) // blob._dtype.itemsize)


def _in_memory(heap: Heap, blob: Handle, run: Run) -> Bytes | None:
    # A mapping would stay resident, and a view would bring all of a spilled blob back.
    if isinstance(run.source, Mapped) or heap.can_spill:
        return None
    return borrow(heap, blob, run)


class _Chunks:
    """Memory for successive chunks.

    Fresh pages cost more than the copy into them, so a chunk that its reader dropped is reused.
    """

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        # Two, since a `for` loop still names one chunk while the next is made.
        self._recent = deque[tuple[Lease, int, weakref.ref[Lease]]](maxlen=2)

    def take(self, size: int) -> tuple[Bytes, int]:
        """A read-only chunk, and the address at which to fill it."""
        for entry in self._recent:
            draft, capacity, reader = entry
            if size <= capacity and reader() is None:
                self._recent.remove(entry)
                break
        else:
            draft, capacity = self._heap.draft(size), size
        share = draft.share()
        self._recent.append((draft, capacity, weakref.ref(share)))
        return native.expose(address := share.address, size, share), address

    def copy(self, read: Read, offset: int, size: int) -> Bytes:
        chunk, address = self.take(size)
        read(offset, address, native.select_run(size))
        return chunk

    def compute(self, evaluator: Evaluator, corner: Shape, extent: Shape, item: int) -> Bytes:
        chunk, address = self.take(math.prod(extent) * item)
        evaluator.fill(address, corner, extent)
        return chunk

    def close(self) -> None:
        self._recent.clear()


def chunks(heap: Heap, blob: Handle) -> Iterator[Bytes]:
    if not size_of(blob):
        return
    with closing(_Chunks(heap)) as memory:
        if run := existing_run(blob):
            yield from _existing_chunks(heap, blob, run, memory)
        else:
            yield from _computed_chunks(heap, blob, memory)


def _existing_chunks(heap: Heap, blob: Handle, run: Run, memory: _Chunks) -> Iterator[Bytes]:
    size, step = size_of(blob), _chunk_items(heap, blob) * blob._dtype.itemsize
    whole, read = _in_memory(heap, blob, run), reader(heap, run.owner, run.source)
    for start in range(0, size, step):
        source_of(blob)
        if whole is None:
            yield memory.copy(read, run.offset + start, min(step, size - start))
        else:
            yield whole[start : start + step]


def _computed_chunks(heap: Heap, blob: Handle, memory: _Chunks) -> Iterator[Bytes]:
    program = program_of(heap, blob)
    with evaluating(heap, program) as evaluator:
        if program.favoured and (thick := _thick_band(heap, blob)):
            yield from _chunks_of_bands(heap, blob, memory, program, evaluator, *thick)
            return
        # A box operation that fills the chunk itself takes time to set up, so it gets larger ones.
        is_box = len(program.steps) == 1 and isinstance(program.steps[0].action, Fetch)
        for corner, extent in _bands(program.loops, _chunk_items(heap, blob, 5 if is_box else 8)):
            source_of(blob)
            yield memory.compute(evaluator, corner, extent, blob._dtype.itemsize)


def _thick_band(heap: Heap, blob: Handle) -> tuple[Lease, int] | None:
    """Each band of a transpose is a pass over its operand, so a band should be many chunks thick.

    Gives its memory and its items, unless the reader may well want the room to keep the chunks.
    """
    # Under half of the room, so that two threads that ask at once leave some.
    size, item = 2 * heap.share_of_room(_BAND_BYTES // 2, 5), blob._dtype.itemsize
    if item * _CHUNKS_IN_A_BAND <= size <= size_of(blob) // 8:
        with suppress(BudgetExceededError):
            return heap.draft(size), size // item
    return None


def _chunks_of_bands(
    heap: Heap,
    blob: Handle,
    memory: _Chunks,
    program: Program,
    evaluator: Evaluator,
    draft: Lease,
    items: int,
) -> Iterator[Bytes]:
    item, band = blob._dtype.itemsize, Whole()
    step = items // _CHUNKS_IN_A_BAND * item
    # Never closed, but dropped: an interrupt can cut the wait for the second thread short.
    spare = Workspace(heap, is_outermost=True)

    def fill(workspace: Workspace, own: Lease, offset: int, *box: Shape) -> None:
        workspace.evaluator(program).fill(own.address + offset, *box)

    with draft as band.draft:
        for corner, extent in _bands(program.loops, items):
            source_of(blob)
            steps, half = contiguous_strides(extent, item), extent[-1] // 2
            if items < _BAND_ITEMS_FOR_TWO_THREADS or half < _FEWEST_COLUMNS:
                evaluator.fill(draft.address, corner, extent)
            else:
                # Each takes half of the columns, so that its runs of the operand stay as long.
                right = (*corner[:-1], corner[-1] + half), (*extent[:-1], extent[-1] - half), steps
                with alongside(functools.partial(fill, spare, draft.share(), half * item, *right)):
                    evaluator.fill(draft.address, corner, (*extent[:-1], half), steps)
            size = math.prod(extent) * item
            for start in range(0, size, step):
                source_of(blob)
                yield memory.copy(band.read, start, min(step, size - start))


def _bands(loops: Shape, items: int) -> Iterator[tuple[Shape, Shape]]:
    return tiles((0,) * len(loops), loops, tile_shape(loops, items))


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
        count = os.pwrite(descriptor, data[: 1 << 30].data, position)  # macOS refuses 2 GiB.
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
