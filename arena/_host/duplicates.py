"""Finds equal blobs among those that the arena has not uniqued: mapped, adopted and lazy ones."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from arena import Blob

_SAMPLE_ELEMENTS = 1024
_WORTH_SAMPLING = 64 * 1024  # Bytes. A smaller blob is read in the time that a sample takes.


def originals(blobs: Iterable[Blob]) -> dict[Blob, Blob]:
    """Map each duplicate to the first blob with the same dtype, shape and bytes.

    Each test is dearer than the one before, and is made only of the blobs that the earlier ones
    could not tell apart. So a weight is rarely read in full, unless it has a duplicate.
    """
    groups = [list(dict.fromkeys(blobs))]
    for key in (_dtype_and_shape, _sample, _digest):
        groups = [part for group in groups for part in _split(group, key) if len(part) > 1]
    return {duplicate: first for first, *rest in groups for duplicate in rest}


def _split(blobs: list[Blob], key: Callable[[Blob], Hashable]) -> Iterable[list[Blob]]:
    parts = defaultdict(list)
    for blob in blobs:
        parts[key(blob)].append(blob)
    return parts.values()


def _dtype_and_shape(blob: Blob) -> Hashable:
    return blob.dtype, blob.shape


def _sample(blob: Blob) -> bytes:
    """A digest of a few neighbours in the middle, since the first rows are often padding."""
    if blob.nbytes < _WORTH_SAMPLING:
        return b""
    window: list[slice] = []
    wanted = _SAMPLE_ELEMENTS
    for length in reversed(blob.shape):
        taken = min(length, wanted)
        wanted //= taken
        window.insert(0, slice((length - taken) // 2, (length + taken) // 2))
    with blob.context.speculate():
        return _digest(blob[tuple(window)])


def _digest(blob: Blob) -> bytes:
    """SHA-256, so that equal digests can stand for equal bytes."""
    digest = hashlib.sha256()
    for chunk in blob.chunks():
        digest.update(chunk.data)
    return digest.digest()
