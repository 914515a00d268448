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
from arena._host import mapping, recipes

Bytes = NDArray[np.uint8]

_WORTH_A_FILE = 256 << 10

# What some live session borrows, by what it was computed from.
_shared = weakref.WeakValueDictionary[Hashable, Bytes]()
_in_files = weakref.WeakValueDictionary[int, Bytes]()


def borrow(blobs: Iterable[Blob], *, from_files: bool) -> dict[Blob, Bytes]:
    """Each blob's bytes. `from_files` maps those of large blobs, so they can be paged out."""
    keys = {blob: _key(blob) for blob in blobs}
    found = {key: buffer for key in keys.values() if (buffer := _shared.get(key)) is not None}
    missing = {key: blob for blob, key in keys.items() if key not in found}
    if from_files:
        large = {key: blob for key, blob in missing.items() if blob.nbytes >= _WORTH_A_FILE}
        with suppress(OSError):  # With no room for a file, memory has to do.
            found |= (mapped := _mapped(large))
            _in_files.update({id(buffer): buffer for buffer in mapped.values()})
    for key, blob in missing.items():
        if key not in found:
            found[key] = blob.numpy().reshape(-1).view(np.uint8)
        _shared[key] = found[key]
    return {blob: found[key] for blob, key in keys.items()}


def page_out(buffers: Iterable[Bytes]) -> None:
    """Take mapped buffers out of resident memory. A page that is still needed comes back.

    onnxruntime does not tell which weights it has copied, so none can be freed outright.
    """
    for buffer in buffers:
        if id(buffer) in _in_files:
            mapping.page_out(buffer)


def _key(blob: Blob) -> Hashable:
    """Equal also for what two clones of one model folded alike. Raises if the blob was freed."""
    return recipes.key(blob, lambda leaf: leaf.id.to_bytes(8)) or blob.id


def _mapped(blobs: dict[Hashable, Blob]) -> dict[Hashable, Bytes]:
    """Mapped blobs from their own files, and those that must be computed from a nameless one."""
    found, to_compute = {}, {}
    for key, blob in blobs.items():
        if (view := mapping.view_in_file(blob)) is not None:
            found[key] = view
        elif recipes.origin(blob) in ("mapped", "lazy"):
            to_compute[key] = blob
    if to_compute:
        folder = recipes.spill_dir(next(iter(to_compute.values())).context)
        with tempfile.TemporaryFile(dir=folder) as file:
            offsets, end = {}, 0
            for key, blob in to_compute.items():
                offsets[key] = end
                blob.write_to(file, end)
                end += blob.nbytes + -blob.nbytes % mmap.PAGESIZE
            pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
        for key, offset in offsets.items():
            found[key] = np.frombuffer(pages, np.uint8, blobs[key].nbytes, offset)
    return found
