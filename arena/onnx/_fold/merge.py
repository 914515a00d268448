"""Merges constants that are equal in type, shape and bytes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from arena._graph.data import Type
from arena._graph.ir import Body, Value
from arena._host.duplicates import originals
from arena.onnx._fold.questions import answer


def small_key(value: Value) -> Hashable:
    """Equal for small constants that can stand in for each other."""
    array = value.operand()
    content = tuple(array.flat) if value.dtype == Type.STRING else array.tobytes()
    return value.dtype, value.shape, content


def merge_constants(body: Body, *, only_small: bool = False) -> None:
    """Let the first of equal constants replace the others.

    A weight is read only as far as it takes to tell it from those of the same type and shape.
    """
    kinds: dict[Hashable, list[Value]] = {}
    for value in body.constants:
        if not (value.is_output or value.successor) and (not only_small or value.is_small):
            kinds.setdefault((value.dtype, value.shape), []).append(value)
    for values in kinds.values():
        if len(values) > 1:
            firsts: dict[Hashable, Value] = {}
            for value, key in zip(values, _keys(values), strict=True):
                first = firsts.setdefault(key, value)
                if first is not value and value.can_yield_to(first):
                    value.yield_to(first)
                    first.copies += value.copies


def _keys(values: list[Value]) -> list[Hashable]:
    """Equal for equal constants, which have one type and shape."""
    if values[0].dtype == Type.STRING:
        return [*map(small_key, values)]
    if values[0].is_small:
        return [value.operand().tobytes() for value in values]
    blobs: list[Any] = [getattr(value.data, "blob", value.data) for value in values]
    stored = (blob for blob in blobs if not blob.operands)  # Recipes are not worth running.
    first = originals(stored, answer)
    return [first.get(blob, blob) for blob in blobs]
