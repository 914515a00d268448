"""Exact arithmetic on sizes, in a normal form in which equal ones tend to look the same.

sympy supplies the polynomials. Nothing here assumes: a simplification holds for every value within
the unknowns' ranges.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import sympy

from arena.plan import _work
from arena.plan._spans import (
    Broadcast,
    Float32,
    Float64,
    Floor,
    Max,
    Min,
    Number,
    Round,
    Size,
    Sqrt,
    Unknown,
    is_never_positive,
    span,
)

_MOST_TERMS = 80
_MOST_EXPANDED = 256  # terms
_HIGHEST_POWER = 64
_MOST_TO_CANCEL = 4096  # coefficients of a dense polynomial
_STEPS_PER_PART, _STEPS_PER_TERM = 12, 100


def simplify(size: Size) -> Size:
    """The normal form: expanded, and a Python int if it can have only one whole value.

    A product that would have too many terms stays as it is, and is as exact.
    """
    if isinstance(size, int):
        return size
    if not size.is_Atom:
        size = _expanded(size)
    low, high = span(size)
    if low != high or isinstance(low, float):
        return size
    return int(low) if low.denominator == 1 else exact(low)


@functools.lru_cache(4096)  # layers repeat
def _expanded(size: Size) -> Size:
    if (terms := _expanded_terms(size)) > _MOST_EXPANDED:
        return size
    _work.spend(_STEPS_PER_TERM * terms)
    return sympy.expand(size)


def _expanded_terms(size: Size) -> int:
    """A limit on the terms that `size` expands to, unless that is over `_MOST_EXPANDED`."""
    _work.spend(_STEPS_PER_PART)
    parts = [*map(_expanded_terms, size.args)]
    if size.is_Add:
        terms = sum(parts)
    elif size.is_Mul:
        terms = math.prod(parts)
    elif size.is_Pow:
        terms = math.comb(parts[0] + abs(int(size.exp)) - 1, parts[0] - 1)
    else:  # a function is one term, but its arguments are expanded too
        terms = 1 if max(parts, default=0) <= _MOST_EXPANDED else max(parts)
    return min(terms, _MOST_EXPANDED + 1)


def exact(number: Number) -> Size:
    return sympy.Rational(*number.as_integer_ratio())


def is_unwieldy(size: Size, slack: int = 1) -> bool:
    """Whether to go on with a name for `size`, before a long chain makes it grow exponentially."""
    if isinstance(size, int):
        return False
    parts = list(itertools.islice(sympy.preorder_traversal(size), _MOST_TERMS * slack + 1))
    return len(parts) > _MOST_TERMS * slack or any(map(_is_huge, parts))


def _is_huge(part: Size) -> bool:
    if part.is_Rational:
        return bool(max(abs(part.p), part.q).bit_length() > 2048)  # more than any float64 needs
    return bool(part.is_Pow and abs(part.exp) > _HIGHEST_POWER)


def _is_whole(size: Size) -> bool:
    if isinstance(size, int | Unknown | Floor | Round | Broadcast) or size.is_Integer:
        return True
    if size.is_Pow:
        return bool(size.exp > 0) and _is_whole(size.base)
    closed = size.is_Add or size.is_Mul or isinstance(size, Min | Max)
    return closed and all(map(_is_whole, size.args))


def at_most(a: Size, b: Size) -> bool:
    """True only if `a <= b` throughout the ranges."""
    return (
        (isinstance(a, Min) and any(at_most(part, b) for part in a.args))
        or (isinstance(b, Max) and any(at_most(a, part) for part in b.args))
        or is_never_positive(simplify(a - b))
    )


def _apply(function: Any, *arguments: Size) -> Size:
    return simplify(function(*sympy.ordered(map(sympy.sympify, arguments))))


def minimum(a: Size, b: Size) -> Size:
    return simplify(a if at_most(a, b) else b if at_most(b, a) else _apply(Min, a, b))


def maximum(a: Size, b: Size) -> Size:
    return simplify(b if at_most(a, b) else a if at_most(b, a) else _apply(Max, a, b))


def total(terms: Iterable[Size]) -> Size:
    """Python's `sum` takes quadratic time over expressions."""
    return simplify(sympy.Add(*terms))


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


def floor(size: Size) -> Size:
    size = simplify(size)
    if _is_whole(size):
        return size
    # With the whole terms taken out, equal sizes that were reached differently look the same.
    whole = sum(term for term in sympy.Add.make_args(size) if _is_whole(term))
    whole += math.floor((size - whole).as_coeff_Add()[0])
    return simplify(whole + _apply(Floor, size - whole))


def ceil(size: Size) -> Size:
    return simplify(-floor(-size))


def round_to_even(size: Size) -> Size:
    return size if _is_whole(size) else _apply(Round, size)


def truncate(size: Size) -> Size:
    if _is_whole(size := simplify(size)):
        return size
    return simplify(floor(maximum(size, 0)) - floor(maximum(-size, 0)))


def quotient(a: Size, b: Size) -> Size:
    """`a / b`, not rounded."""
    ratio = sympy.sympify(a) / b
    return simplify(ratio if isinstance(b, int) else _cancelled(ratio))


@functools.lru_cache(4096)
def _cancelled(ratio: Size) -> Size:
    """Common factors take time exponential in the unknowns to find, so large ones are left."""
    if _expanded_terms(ratio) > _MOST_EXPANDED:
        return ratio
    degrees = dict.fromkeys(ratio.atoms(Unknown, sympy.Function), 1)
    for power in ratio.atoms(sympy.Pow):
        degrees[power.base] = max(degrees.get(power.base, 1), abs(int(power.exp)))
    if (coefficients := math.prod(degree + 1 for degree in degrees.values())) > _MOST_TO_CANCEL:
        return ratio
    _work.spend(1000 + coefficients)
    return sympy.cancel(ratio)


def floor_divide(a: Size, b: Size) -> Size:
    """`a // b` for a divisor that is positive in any run that succeeds."""
    ratio = quotient(a, b) if b != 0 else 0
    return ratio if _is_whole(ratio) else floor(quotient(a, maximum(b, 1)))


def ceil_divide(a: Size, b: Size) -> Size:
    return floor_divide(a + b - 1, b)


def less(a: Size, b: Size) -> Size:
    """1 where `a < b`, else 0."""
    return clamp(ceil(b - a), 0, 1)


def equal(a: Size, b: Size) -> Size:
    return simplify(1 - less(a, b) - less(b, a))


def select(condition: Size, a: Size, b: Size) -> Size:
    return simplify(b + condition * (a - b))


def square_root(size: Size) -> Size:
    return _apply(Sqrt, size)


def to_float(size: Size, bits: int) -> Size:
    """`size` rounded as a float32 or float64 rounds it: 0.7f * 10 is 7, though 0.7f < 0.7."""
    size = sympy.sympify(simplify(size))
    function, digits = (Float32, 24) if bits == 32 else (Float64, 53)
    denominator = size.as_content_primitive()[0].q
    scaled = simplify(size * denominator)
    low, high = span(scaled)
    fits = _is_whole(scaled) and max(-low, high) <= 2**digits
    return simplify(size) if fits and denominator.bit_count() == 1 else _apply(function, size)


def broadcast(*sizes: Size) -> Size:
    """The length that these lengths broadcast to, in any run that succeeds."""
    parts = dict.fromkeys(
        part for size in sizes for part in (size.args if isinstance(size, Broadcast) else [size])
    )
    parts.pop(1, None)
    fixed = [part for part in parts if isinstance(part, int)]
    if len(fixed) > 1:
        raise ValueError(f"lengths {fixed[0]} and {fixed[1]} do not broadcast")
    if fixed or len(parts) < 2:
        return next(iter(fixed or parts), 1)
    never_one = [part for part in parts if span(part)[0] > 1]
    if never_one:
        return never_one[0]
    if all(span(part)[0] == 1 for part in parts):
        for part in parts:
            if all(at_most(other, part) for other in parts):
                return part
    return _apply(Broadcast, *parts)
