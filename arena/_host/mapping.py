"""The files under mapped blobs, for hosts that write, keep or borrow from them."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from arena import Blob, Context
from arena._heap import native
from arena._heap.arguments import as_dtype, as_shape
from arena._heap.mapped_file import WORTH_A_MAPPING
from arena._heap.reopened_file import ReopenedFile
from arena._heap.sources import Mapped, source_of
from arena._lazy import lending
from arena._lazy.runs import Run, existing_run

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


def files_under(blobs: Iterable[Blob]) -> dict[str, str | int]:
    """The paths that these blobs and their operands were mapped from.

    Each gives its descriptor if it has one, which outlasts a renaming, or else itself.
    """
    files: dict[str, str | int] = {}
    seen, pending = set(), list(blobs)
    while pending:
        if (blob := pending.pop()) not in seen:
            seen.add(blob)
            pending += blob.operands
            if isinstance(source := source_of(blob), Mapped):
                file = source.file
                files[file.path] = file.path if file.keeper else file.descriptor
    return files


def view_in_file(blob: Blob) -> native.Bytes | None:
    """The blob's bytes, if they lie in a file in order and aligned, and so can be paged out."""
    match existing_run(blob):
        case Run(_, Mapped(file, start), offset) if blob.nbytes >= WORTH_A_MAPPING:
            if (start + offset) % blob.dtype.alignment == 0:
                return file.view(start + offset, blob.nbytes)
    return None


def copy_on_write(blob: Blob) -> native.Bytes | None:
    """The blob's bytes, if they lie in a file in order, as pages that a host may write to."""
    match existing_run(blob):
        case Run(_, Mapped(file, start), offset) if blob.nbytes >= WORTH_A_MAPPING:
            if pages := file.map_alone(start + offset, blob.nbytes, writable=True):
                return native.expose(pages.address, blob.nbytes, (pages, file.keeper))
    return None


def page_out(view: native.Bytes) -> None:
    """Take a read-only mapping of a file out of resident memory, until it is read again."""
    native.drop_file_pages(native.address_of(view), view.nbytes)


def lend_unaligned(blob: Blob) -> memoryview:
    """As `Blob.lend`, but a large mapped blob is lent where it lies, at whatever offset."""
    return lending.lend(blob._factory.heap, blob._factory.registry, blob, aligned=False)


def map_unchanging(ctx: Context, path: os.PathLike[str]) -> Blob:
    """The bytes of a file that is replaced but never written to, such as a variant's."""
    shape = (os.stat(path).st_size,)
    return map_reopened(ctx, os.fspath(path), np.dtype(np.uint8), shape, lambda _: None)
