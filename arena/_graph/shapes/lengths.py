"""What shape rules give, what they raise, and small helpers that need no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from arena._graph.data import Type
from arena._graph.ir import Dim, Shape, Value

MAX_RANK = 64

Shapes: TypeAlias = list[Shape | None]
# Takes an `Algebra`, a node and its inputs. Gives the shape of all its outputs, or a list with one
# for each. For a node of the wrong form it may raise any of `MALFORMED`.
Rule: TypeAlias = Callable[..., Shape | Shapes]
MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)


class Unknowable(Exception):
    """A rule cannot tell even the rank of a result."""


class Contradiction(ValueError):
    """The lengths of a node's operands are such that it fails whenever it runs."""


def shape_of(value: Value | None) -> Shape:
    if value is None or value.shape is None:
        raise Unknowable
    return value.shape


def text(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(str(d) if type(d) is int else '?' for d in shape)}]"


def entries(value: Value | None) -> list[Dim | None] | None:
    """The elements of a short vector of integers, each None if nothing is known of it."""
    if value is None or value.dtype not in (Type.INT64, Type.INT32):
        return None
    shape = value.static_shape
    if shape is None or len(shape) > 1 or math.prod(shape) > MAX_RANK:
        return None
    known = value.operand() if value.is_small else value.content
    return [None] * math.prod(shape) if known is None else known.reshape(-1).tolist()


def padded(inputs: Sequence[Value | None], count: int) -> Sequence[Any]:
    """The first `count` inputs, with None for each that the node leaves out."""
    return (*inputs, *[None] * count)[:count]


def are_numbers(items: Iterable[Any]) -> bool:
    return {int}.issuperset(map(type, items))


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"a value of {rank} axes has no axis {axis}")
    return axis % rank


def with_lengths(shape: Sequence[Dim], lengths: dict[int, Dim]) -> Shape:
    changed = list(shape)
    for axis, length in lengths.items():
        changed[axis] = length
    return tuple(changed)


def differ(a: Dim, b: Dim) -> bool:
    """Whether two lengths are certainly not equal."""
    return type(a) is type(b) is int and a != b
