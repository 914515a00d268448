"""Lends a blob's bytes to a host that never gives a pointer back."""

import weakref
from typing import Any

import numpy as np

from arena._heap import native
from arena._heap.native import LARGE, Array, Heap, Lease
from arena._heap.registry import Registry
from arena._heap.sources import Handle, Mapped, Stored, source_of
from arena._lazy import reading
from arena._lazy.reading import computed
from arena._lazy.runs import Run, existing_run, size_of

# For a blob that was first lent where it lies, misaligned: the copy that a later host asked for.
_realigned = weakref.WeakKeyDictionary[Lease, Lease]()


def lend(heap: Heap, registry: Registry[Any], blob: Handle, *, aligned: bool) -> memoryview:
    size = size_of(blob)
    copy = registry.locked(registry.lent_copy, blob)
    loan = None
    if copy is None and isinstance(source_of(blob), Stored):
        loan = heap.lend(blob._id, size)
    if loan is None:
        copy = copy or registry.locked(registry.lent_copy, blob, _lent_copy(heap, blob, aligned))
        assert copy is not None
        if aligned and copy.address % blob._dtype.alignment:
            copy = _realigned.get(copy) or _realigned.setdefault(copy, computed(heap, blob))
        loan = heap.lend_draft(copy, size)
    # The handle comes along for eager mode, and so that the context outlives the buffer.
    return native.expose(loan.address, size, (loan, blob)).data


def view(heap: Heap, registry: Registry[Any], blob: Handle) -> Array:
    """As `reading.view`, but bytes that were computed for a loan are not computed again."""
    copy = registry.lent_copy(blob)
    if copy is None or copy.address % blob._dtype.alignment:
        return reading.view(heap, blob)
    memory = reading.borrow(heap, blob, existing_run(blob))
    if memory is None:
        memory = native.expose(copy.address, size_of(blob), copy.share())
    return np.ndarray(blob._shape, blob._dtype, memory)


def _lent_copy(heap: Heap, blob: Handle, aligned: bool) -> Lease:
    """Bytes for a blob whose own cannot be lent, on pages that can be taken away."""
    size = size_of(blob)
    match existing_run(blob):
        case Run(_, Mapped(file, start), offset):
            if size >= LARGE and not (aligned and (start + offset) % blob._dtype.alignment):
                return file.map_alone(start + offset, size) or computed(heap, blob)
    return computed(heap, blob)
