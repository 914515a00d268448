"""Finds the bytes of a blob where they already lie in C order, and reads bytes that exist."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from arena._heap import native
from arena._heap.native import Heap, Selection
from arena._heap.sources import Adopted, Handle, Mapped, Recipe, Shape, Source, Stored, source_of
from arena._lazy.access import Access, Layout, SplitLoop, simplified, through
from arena._lazy.operations import LAYOUT

# Read(offset, to, selection) copies from a tensor's bytes.
Read = Callable[[int, int, Selection], None]


class Run(NamedTuple):
    """A blob's bytes, as they already lie in C order inside those of `owner`."""

    owner: Handle
    source: Stored | Mapped | Adopted
    offset: int


def size_of(blob: Handle) -> int:
    return math.prod(blob._shape) * blob._dtype.itemsize


def byte_layout(blob: Handle, source: Source) -> Layout:
    """Where each item of a blob lies among its bytes."""
    if isinstance(source, Adopted):
        return simplified(blob._shape, 0, source.array.strides)
    return Layout((math.prod(blob._shape),), 0, (blob._dtype.itemsize,))


def reader(heap: Heap, blob: Handle, source: Stored | Mapped | Adopted) -> Read:
    if isinstance(source, Stored):
        return functools.partial(heap.read, blob._id)
    if isinstance(source, Mapped):
        return lambda offset, to, selection: source.file.read(source.offset + offset, to, selection)
    return lambda offset, to, selection: native.read_memory(
        native.address_of(source.array) + offset, to, selection
    )


def existing_run(blob: Handle) -> Run | None:
    """Sees through the steps that, taken together, leave the order of the bytes alone."""
    source = source_of(blob)
    if isinstance(source, Stored | Mapped):
        return Run(blob, source, 0)
    offset, loops = 0, (math.prod(blob._shape),)
    while 0 not in loops:
        try:
            found = _under_layouts(blob, loops)
        except SplitLoop as split:
            loops = split.loops  # type: ignore[assignment]
            continue
        if found is None:
            break
        blob, source, start = found
        offset += start
        if not isinstance(source, Recipe):
            return Run(blob, source, offset)
        (blob,) = source.operands
        loops = (math.prod(blob._shape),)
    return None


def _under_layouts(blob: Handle, loops: Shape) -> tuple[Handle, Source, int] | None:
    """The first blob that is no layout, and the offset of these bytes if it has them in order."""
    in_order = Access.in_order(loops)
    access: Access | None = in_order
    while isinstance(source := source_of(blob), Recipe) and source.operation is LAYOUT:
        layout = simplified(blob._shape, *source.parameters)
        access, blob = access and through(layout, access, loops), source.operands[0]
    if access is None or (isinstance(source, Recipe) and not source.operation.keeps_bytes):
        return None
    access = through(byte_layout(blob, source), access, loops)
    steps = tuple(stride * blob._dtype.itemsize for stride in in_order.strides)
    return (blob, source, access.offset) if access and access.strides == steps else None
