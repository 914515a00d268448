"""The bytes that sessions borrow: computed once for all of them, and resident only while needed."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from collections.abc import Hashable, Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from arena import Blob
from arena._host import recipes

Bytes = NDArray[np.uint8]

_WORTH_A_FILE = 256 << 10

# What some live session borrows, by what it was computed from.
_shared = weakref.WeakValueDictionary[Hashable, Bytes]()


def borrow(blobs: Iterable[Blob], *, from_files: bool) -> dict[Blob, Bytes]:
    """Each blob's bytes. `from_files` maps those of large blobs, so that `rest` can drop them."""
    keys = {blob: _key(blob) for blob in blobs}
    found = {key: buffer for key in keys.values() if (buffer := _shared.get(key)) is not None}
    missing = {key: blob for blob, key in keys.items() if key not in found}
    if from_files:
        large = {key: blob for key, blob in missing.items() if blob.nbytes >= _WORTH_A_FILE}
        with suppress(OSError):  # With no room for a file, memory has to do.
            found |= _mapped(large)
    for key, blob in missing.items():
        if key not in found:
            found[key] = blob.numpy().reshape(-1).view(np.uint8)
        _shared[key] = found[key]
    return {blob: found[key] for blob, key in keys.items()}


def rest(buffers: Iterable[Bytes]) -> None:
    """Take mapped buffers out of resident memory. A page that is still needed comes back.

    onnxruntime does not tell which weights it has copied, so none can be freed outright.
    """
    bases: list[object] = [buffer.base for buffer in buffers]
    owners = (base.obj for base in bases if isinstance(base, memoryview))
    for mapping in {owner for owner in owners if isinstance(owner, mmap.mmap)}:
        mapping.madvise(mmap.MADV_DONTNEED)


def _key(blob: Blob) -> Hashable:
    """Equal also for what two clones of one model folded alike. Raises if the blob was freed."""
    return recipes.key(blob, lambda leaf: leaf.id.to_bytes(8)) or blob.id


def _mapped(blobs: dict[Hashable, Blob]) -> dict[Hashable, Bytes]:
    """Mapped blobs from their own files, and those that must be computed from a nameless one."""
    places: dict[Hashable, tuple[mmap.mmap, int]] = {}
    mappings: dict[Hashable, mmap.mmap] = {}
    to_compute = {}
    for key, blob in blobs.items():
        extent = recipes.file_range(blob)
        if extent and extent.offset % blob.dtype.alignment == 0:
            if extent.identity not in mappings:
                mappings[extent.identity] = _map(extent.descriptor)
            places[key] = mappings[extent.identity], extent.offset
        elif extent or blob.operands:
            to_compute[key] = blob
    if to_compute:
        folder = recipes.spill_dir(next(iter(to_compute.values())).context)
        with tempfile.TemporaryFile(dir=folder) as file:
            offsets, end = {}, 0
            for key, blob in to_compute.items():
                offsets[key] = end
                blob.write_to(file, end)
                end += blob.nbytes + -blob.nbytes % mmap.PAGESIZE
            mapping = _map(file.fileno())
        places |= {key: (mapping, offset) for key, offset in offsets.items()}
    return {
        key: np.frombuffer(mapping, np.uint8, blobs[key].nbytes, offset)
        for key, (mapping, offset) in places.items()
    }


def _map(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
