"""What shape rules read their operands with, and arithmetic on lengths that may be unknown."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from arena._graph.data import Type
from arena._graph.ir import Dim, Op, Shape, Value, unknown

MAX_RANK = 64
_MOST_UNKNOWNS = 256  # In one length. A chain of broadcasts would take quadratic time without it.

# Takes a node and its inputs. Gives the shape of all its outputs, or a list with one for each.
Rule: TypeAlias = Callable[..., Shape | list[Shape] | list[Shape | None]]


class Unknowable(Exception):
    """Not even the rank of a result is certain."""


class Contradiction(Exception):
    """The lengths of a node's operands are such that it fails whenever it runs."""


def shape_of(value: Value | None) -> Shape:
    if value is None or value.shape is None:
        raise Unknowable
    return value.shape


def text(shape: Iterable[Dim | None]) -> str:
    return f"[{', '.join(str(d) if type(d) is int else '?' for d in shape)}]"


def entries(value: Value | None, most: int = MAX_RANK) -> list[Dim | None] | None:
    """The elements of a short vector of integers, each None if nothing is known of it."""
    if value is None or value.dtype not in (Type.INT64, Type.INT32):
        return None
    shape = value.static_shape
    if shape is None or len(shape) > 1 or math.prod(shape) > most:
        return None
    known = value.operand() if value.is_small else value.content
    return [None] * math.prod(shape) if known is None else known.reshape(-1).tolist()


def argument(op: Op, name: str, value: Value | None, most: int = MAX_RANK) -> list[Any] | None:
    """The `entries` of an input that older opsets take as an attribute. None if it is absent."""
    if value is None:
        return list(op.attrs[name]) if name in op.attrs else None
    if (found := entries(value, most)) is None:
        raise Unknowable
    return found


def lengths_in(value: Value) -> Shape:
    """The shape that a vector spells out."""
    found = entries(value)
    if found is None or any(type(d) is int and d < 0 for d in found):
        raise Unknowable
    return tuple(unknown() if d is None else d for d in found)


def are_numbers(items: Iterable[Any]) -> bool:
    return all(type(item) is int for item in items)


def unknowns(count: int) -> Shape:
    return tuple(unknown() for _ in range(count))


def axis_in(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise Unknowable
    return axis % rank


def axes_in(rank: int, axes: Iterable[int]) -> list[int]:
    """Counted from the front. Kernels differ in what they make of an axis that comes twice."""
    found = [axis_in(rank, axis) for axis in axes]
    if len(set(found)) < len(found):
        raise Unknowable
    return found


def with_length(shape: Shape, axis: int, length: Dim) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def differ(a: Dim, b: Dim) -> bool:
    """Whether two lengths are certainly not equal."""
    return type(a) is type(b) is int and a != b


def product(factors: Iterable[Any]) -> Dim:
    return _combined(math.prod, [d for d in factors if d != 1])


def total(terms: Iterable[Any]) -> Dim:
    return _combined(sum, [d for d in terms if d != 0])


def _combined(combine: Callable[[list[int]], int], parts: list[Any]) -> Dim:
    if are_numbers(parts):
        length = combine(parts)
        return length if 0 <= length < 2**63 else unknown()
    return parts[0] if len(parts) == 1 and parts[0] is not None else unknown()


def broadcast(shapes: Sequence[Shape | None]) -> Shape | None:
    """None if a shape is not known, or if they do not broadcast."""
    if None in shapes:
        return None
    known: Any = set(shapes) - {()}
    if len(known) < 2:
        return known.pop() if known else ()
    result: list[Dim] = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in known), fillvalue=1):
        distinct: set[Any] = set(column) - {1}
        if len(distinct) < 2:
            result.append(distinct.pop() if distinct else 1)
        elif numbers := [d for d in distinct if type(d) is int]:
            if len(numbers) > 1:
                return None
            result.append(numbers[0])
        else:
            joined = frozenset().union(*distinct)
            result.append(joined if len(joined) <= _MOST_UNKNOWNS else unknown())
    return tuple(result[::-1])


def broadcast_or_fail(*shapes: Shape) -> Shape:
    if (result := broadcast(shapes)) is None:
        raise Contradiction(f"shapes {' and '.join(map(text, shapes))} do not broadcast")
    return result
