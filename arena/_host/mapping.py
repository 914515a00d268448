"""The files under mapped blobs, for hosts that write or keep files."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from arena import Blob, Context
from arena._heap.arguments import as_dtype, as_shape
from arena._heap.reopened_file import ReopenedFile
from arena._heap.sources import Mapped, source_of

Vouch = Callable[[os.stat_result | None], object]


def map_reopened(
    ctx: Context, path: str, dtype: np.dtype[Any], shape: tuple[int, ...], vouch: Vouch
) -> Blob:
    """A blob over all of a file, which is opened for each read and so takes no descriptor.

    `vouch` gets the status of what was opened, or None, and raises if that is not the file.
    It stays alive until the blob is freed.
    """
    shape = as_shape(shape, as_dtype(dtype))
    file = ReopenedFile(ctx._heap, path, math.prod(shape) * dtype.itemsize, vouch)
    return ctx._factory.declare(shape, dtype, Mapped(file, 0))


def voucher_of(blob: Blob) -> Vouch | None:
    """What `map_reopened` was given for this blob, once it has vouched for the file again."""
    source = source_of(blob)
    if not isinstance(source, Mapped) or not isinstance(source.file, ReopenedFile):
        return None
    source.file.check()
    return source.file.vouch


def files_under(blobs: Iterable[Blob]) -> set[str]:
    """The paths that these blobs and their operands were mapped from."""
    paths, seen, pending = set(), set(), list(blobs)
    while pending:
        if (blob := pending.pop()) not in seen:
            seen.add(blob)
            pending += blob.operands
            if isinstance(source := source_of(blob), Mapped):
                paths.add(source.file.path)
    return paths
