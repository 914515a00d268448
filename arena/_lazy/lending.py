"""Lends a blob's bytes to a host that never gives a pointer back."""

from typing import Any

from arena._heap import native
from arena._heap.native import LARGE, Heap, Lease
from arena._heap.registry import Registry
from arena._heap.sources import Handle, Mapped, Stored, source_of
from arena._lazy.reading import computed
from arena._lazy.runs import Run, existing_run, size_of


def lend(heap: Heap, registry: Registry[Any], blob: Handle) -> memoryview:
    size = size_of(blob)
    lent_copy = registry.locked(registry.lent_copy, blob)
    loan = None
    if lent_copy is None and isinstance(source_of(blob), Stored):
        loan = heap.lend(blob._id, size)
    if loan is None:
        lent_copy = lent_copy or registry.locked(registry.lent_copy, blob, _lent_copy(heap, blob))
        assert lent_copy is not None
        loan = heap.lend_draft(lent_copy, size)
    # The handle comes along for eager mode, and so that the context outlives the buffer.
    return native.expose(loan.address, size, (loan, blob)).data


def _lent_copy(heap: Heap, blob: Handle) -> Lease:
    """Bytes for a blob whose own cannot be lent, on pages that can be taken away."""
    size = size_of(blob)
    match existing_run(blob):
        case Run(_, Mapped(file, start), offset):
            if size >= LARGE and (start + offset) % blob._dtype.alignment == 0:
                return file.map_alone(start + offset, size) or computed(heap, blob)
    return computed(heap, blob)
