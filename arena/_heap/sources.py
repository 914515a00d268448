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
class Recipe:
    """A lazy blob: an operation of `_lazy.operations`, its parameters and its operands."""

    operation: Any
    parameters: tuple[Any, ...]
    operands: tuple[Handle, ...]
    # These follow from the rest, and save a walk of the whole recipe.
    depth: int  # the steps, other than layouts, on the longest way from stored bytes
    has_boxes: bool  # it is a box operation, or there is one under it


@dataclass(eq=False, slots=True)
class Freed:
    cause: str


Source = Stored | Mapped | Adopted | Recipe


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
    return source.operands if isinstance(source, Recipe) else ()


def in_order_of_birth(
    blob: Handle, follows: Callable[[Handle], bool] = lambda blob: True
) -> list[Handle]:
    """The blobs of a recipe, each once and after its operands. `follows` says whose count."""
    seen, stack = {blob}, [blob]
    while stack:
        if follows(user := stack.pop()):
            fresh = set(operands_of(user._source)) - seen
            seen |= fresh
            stack += fresh
    return sorted(seen, key=lambda each: each._id)


def contiguous_strides(shape: Shape, item: int = 1) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(item)
        item *= length
    return tuple(reversed(strides))
