"""Finds constants that are equal in type, shape and bytes."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from arena.onnx._graph.data import Type, pieces, read
from arena.onnx._graph.ir import Body, Value

_SAMPLE = 16  # Elements. Weights that differ at all nearly always differ in the first few.


def small_key(value: Value) -> Hashable:
    """Equal for small constants that can stand in for each other."""
    array = value.operand()
    content = tuple(array.flat) if value.dtype == Type.STRING else array.tobytes()
    return value.dtype, value.shape, content


def merge_constants(body: Body, *, only_small: bool = False) -> None:
    """Let the first of equal constants replace the others.

    A weight is read only as far as it takes to tell it from those of the same type and shape.
    """
    distinct: dict[int, Value] = {}
    for value in body.constants:
        if not (value.is_output or value.successor) and (not only_small or value.is_small):
            _merge(value, distinct.setdefault(id(value.data), value))
    groups = [list(distinct.values())]
    for key in _kind, _sample, _digest:
        groups = [part for group in groups for part in _alike(group, key)]
    for first, *others in groups:
        for value in others:
            _merge(value, first)


def _merge(value: Value, first: Value) -> None:
    if value is not first:
        value.yield_to(first)
        first.copies += value.copies


def _alike(values: Iterable[Value], key: Callable[[Value], Hashable]) -> list[list[Value]]:
    parts: dict[Hashable, list[Value]] = {}
    for value in values:
        parts.setdefault(key(value), []).append(value)
    return [part for part in parts.values() if len(part) > 1]


def _bytes(value: Value) -> Any:
    return getattr(value.data, "blob", value.data)


def _kind(value: Value) -> Hashable:
    is_recipe = getattr(_bytes(value), "operands", None) and not value.is_small
    return value if is_recipe else (value.dtype, value.shape)  # Recipes are not worth running.


def _sample(value: Value) -> Hashable:
    if value.is_small or value.dtype == Type.STRING:
        return small_key(value)
    return read(_bytes(value).reshape((-1,))[:_SAMPLE]).tobytes()


def _digest(value: Value) -> Hashable:
    digest = hashlib.sha256()
    if not (value.is_small or value.dtype == Type.STRING):
        for piece in pieces(_bytes(value)):
            digest.update(piece.view("u1").data)
    return digest.digest()
