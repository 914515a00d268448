"""What a blob's value comes from: bytes that exist somewhere, or a recipe over other blobs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from arena._heap.errors import StaleBlobError
from arena._heap.mapped_file import MappedFile
from arena._heap.native import Array

Shape = tuple[int, ...]
DType = np.dtype[Any]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Stored:
    """In the C heap. Blobs with the same layout number and bytes are the same blob."""

    layout: int


@dataclass(eq=False, slots=True)
class Mapped:
    file: MappedFile
    offset: int


@dataclass(eq=False, slots=True, weakref_slot=True)
class Adopted:
    """The caller's memory. Views refer to this object, so it goes with the last of them."""

    array: Array


@dataclass(eq=False, slots=True)
class Strided:
    """Any change of layout: item `i` is item `offset + i . strides` of the operand in C order."""

    operand: Handle
    offset: int
    strides: Shape
    depth: int


@dataclass(eq=False, slots=True)
class Elementwise:
    """`function(*arguments, out=...)`, where an argument is a blob or a scalar."""

    function: Callable[..., object]
    arguments: tuple[object, ...]
    depth: int


@dataclass(eq=False, slots=True)
class Freed:
    cause: str


Source = Stored | Mapped | Adopted | Strided | Elementwise


class Handle:
    """A blob as the layers under `Blob` see it. Freeing it replaces its source."""

    __slots__ = ("__weakref__", "_dtype", "_factory", "_id", "_shape", "_source")

    _factory: Any
    _id: int
    _shape: Shape
    _dtype: DType
    _source: Source | Freed


def source_of(blob: Handle) -> Source:
    """Raises StaleBlobError if the blob was freed."""
    source = blob._source
    if isinstance(source, Freed):
        raise StaleBlobError(
            f"blob {blob._id} ({blob._dtype}, shape {blob._shape}) was freed by {source.cause}"
        )
    return source


def operands_of(source: Source | Freed) -> tuple[Any, ...]:
    if isinstance(source, Strided):
        return (source.operand,)
    if isinstance(source, Elementwise):
        return tuple(argument for argument in source.arguments if isinstance(argument, Handle))
    return ()


def depth_of(blob: Handle) -> int:
    """The number of elementwise steps on the longest way from stored bytes to this blob."""
    source = blob._source
    return source.depth if isinstance(source, Strided | Elementwise) else 0


def contiguous_strides(shape: Shape, item: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(item)
        item *= length
    return tuple(reversed(strides))
