"""Lends a blob's bytes to a host that never gives a pointer back."""

from typing import Any

from arena import _heap
from arena._heap import LARGE, Heap, Lease
from arena._reading import Run, computed, existing_run, size_of
from arena._registry import Registry
from arena._sources import Handle, Mapped, Stored, source_of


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
    match existing_run(blob):
        case Run(_, Mapped(file, start), offset):
            if size >= LARGE and (start + offset) % blob._dtype.alignment == 0:
                return file.map_alone(start + offset, size)
    return computed(heap, blob)
