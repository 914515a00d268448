"""Finds equal blobs among those that the arena has not uniqued: mapped, adopted and lazy ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from blake3 import blake3

from arena import Blob
from arena._host.recipes import content_digest, peek

_SAMPLE_BYTES = 4096
_WORTH_SAMPLING = 16 * 1024  # Bytes. A smaller blob is read in the time that a sample takes.


def originals(
    blobs: Iterable[Blob], answer: Callable[[Blob], Any] = Blob.numpy
) -> dict[Blob, Blob]:
    """Map each duplicate to the first blob with the same dtype, shape and bytes.

    Each test is dearer than the one before, and is made only of the blobs that the earlier ones
    could not tell apart. So a weight is rarely read in full, unless it has a duplicate. `answer`
    computes the lazy scalar that says whether two of them differ.
    """
    groups = [list(dict.fromkeys(blobs))]
    for key in (_dtype_and_shape, _sample):
        groups = [part for group in groups for part in _split(group, key) if len(part) > 1]
    found: dict[Blob, Blob] = {}
    for first, *rest in groups:
        found |= {blob: first for blob in rest if not _differ(first, blob, answer)}
        others = [blob for blob in rest if blob not in found]
        if len(others) > 1:  # Comparing each with each would take quadratic time.
            for original, *copies in _split(others, content_digest):
                found |= dict.fromkeys(copies, original)
    return found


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
        return blake3(peek(blob, 0, blob.nbytes)).digest()
    return blake3(peek(blob, blob.nbytes // 2, _SAMPLE_BYTES)).digest()


def _differ(first: Blob, second: Blob, answer: Callable[[Blob], Any]) -> bool:
    if first.nbytes < _WORTH_SAMPLING:
        return False  # Their samples were all of them.
    word = f"u{math.gcd(first.dtype.itemsize, 8)}"  # Bits, for the sake of NaNs and of -0.0.
    with first.context.speculate():
        words: list[Any] = [blob.reshape((-1,)).view(word) for blob in (first, second)]
        return bool(answer(np.not_equal(*words).max()))
