"""Exact symbolic sizes, and sound limits on them.

A `Size` is a Python int or an expanded sympy expression over `Unknown`s. sympy supplies the
polynomial arithmetic. The other functions are ours, because sympy's cannot use an unknown's range
to simplify. Nothing here assumes: a simplification holds for every value within the ranges.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import sympy

from arena.plan import _work

Size: TypeAlias = Any
Number: TypeAlias = int | Fraction | float  # a float only for the two infinities
Span: TypeAlias = tuple[Number, Number]

_MOST_SPLITS = 2000  # `largest` then settles for a limit that is safe, but perhaps not reached
_MOST_TERMS = 80
_MOST_EXPANDED = 256  # terms
_HIGHEST_POWER = 64
_MOST_TO_CANCEL = 4096  # coefficients of a dense polynomial
_STEPS_PER_SPAN, _STEPS_PER_FRACTION, _STEPS_PER_PART, _STEPS_PER_TERM = 6, 20, 12, 100
_DEEPEST = 4  # a search looks through so many definitions, and then trusts a range


class Unknown(sympy.Dummy):  # type: ignore[misc]
    """An integer within `low..high` that is known only at run time.

    It is an input's dimension, or else `from_data`: an element of a tensor, or an axis that is
    measured after its operator ran. One with a `definition` is a name for that expression.
    """

    label: str
    low: Number
    high: Number
    from_data: bool
    definition: Size | None
    roots: set[Unknown]  # what a search varies in order to vary it; perhaps itself
    depth: int  # of the definitions between it and its roots

    def _sympystr(self, _printer: object) -> str:
        return self.label


def unknown(
    label: str, within: Span, *, from_data: bool = True, definition: Size | None = None
) -> Unknown:
    symbol = Unknown()
    symbol.label = label
    symbol.low, symbol.high = within
    symbol.from_data, symbol.definition = from_data, definition
    symbol.roots, symbol.depth = {symbol}, 0
    if definition is not None:
        depth = 1 + max((inner.depth for inner in unknowns(definition)), default=0)
        if depth <= _DEEPEST:
            symbol.roots, symbol.depth = roots(definition), depth
    return symbol


def named(label: str, size: Size) -> Unknown:
    """A name for a whole `size`, which keeps the expressions built on it short."""
    low, high = span(size)
    if high != math.inf:
        high = math.floor(min(high, largest(size)))
    within = (low if low == -math.inf else math.ceil(low), high)
    return unknown(label, within, from_data=depends_on_data(size), definition=size)


def depends_on_data(size: Size) -> bool:
    return any(symbol.from_data for symbol in unknowns(size))


def roots(size: Size) -> set[Unknown]:
    return {root for symbol in unknowns(size) for root in symbol.roots}


def unknowns(size: Size) -> set[Unknown]:
    return set() if isinstance(size, int) else size.free_symbols


def _function(name: str, compute: Callable[..., Number]) -> Any:
    """A sympy function that never falls as an argument rises."""
    return type(name, (sympy.Function,), {"compute": staticmethod(compute)})


def _finite(compute: Callable[[Any], Any]) -> Callable[[Number], Number]:
    def extended(x: Number) -> Number:
        result: Number = x if isinstance(x, float) else compute(x)
        return result

    return extended


_Floor = _function("floor", _finite(math.floor))
_Round = _function("round", _finite(round))
_Min = _function("min", min)
_Max = _function("max", max)
_Float32 = _function("float32", _finite(lambda x: Fraction(float(np.float32(float(x))))))
_Float64 = _function("float64", _finite(lambda x: Fraction(float(x))))
_Sqrt = _function("sqrt", lambda x: x if x == math.inf else Fraction(math.sqrt(max(x, 0))))
_Broadcast = _function("broadcast", max)  # but 0 against 1 gives 0: see `_span`


def span(size: Size) -> Span:
    """Limits on `size`, by interval arithmetic."""
    if isinstance(size, int):
        return size, size
    visited: dict[Any, Span] = {}
    limits = _span(size, visited)
    _work.spend(_steps_for(visited))
    return limits


def evaluate(size: Size, values: Mapping[Unknown, int]) -> int:
    """A whole `size`, given at least the value of each of its unknowns."""
    if isinstance(size, int):
        return size
    return int(_span(size, {symbol: (values[symbol],) * 2 for symbol in unknowns(size)})[0])


def _steps_for(spans: Mapping[Any, Span]) -> int:
    fractions = sum(isinstance(high, Fraction) for _, high in spans.values())
    return _STEPS_PER_SPAN * len(spans) + _STEPS_PER_FRACTION * fractions


def _span(size: Size, known: dict[Any, Span]) -> Span:
    if size in known:
        return known[size]
    if isinstance(size, Unknown):
        if known.keys().isdisjoint(size.roots):
            return size.low, size.high
        low, high = (min(max(end, size.low), size.high) for end in _span(size.definition, known))
        known[size] = low, high
        return low, high
    if size.is_Rational:
        number = size.p if size.q == 1 else Fraction(size.p, size.q)
        return number, number
    parts = [_span(argument, known) for argument in size.args]
    lows, highs = zip(*parts, strict=True)
    if size.is_Add:
        result = sum(lows), sum(highs)
    elif size.is_Mul:
        result = _product(parts)
    elif size.is_Pow:
        result = _product([parts[0] if size.exp > 0 else _inverse(*parts[0])] * abs(int(size.exp)))
    elif isinstance(size, _Broadcast):
        result = (max(lows) if min(lows) > 0 else 0), (max(highs) if all(highs) else 0)
    else:
        result = size.compute(*lows), size.compute(*highs)
    known[size] = result
    return result


def _product(factors: Iterable[Span]) -> Span:
    result: Span = (1, 1)
    for factor in factors:
        corners = [a * b if a and b else 0 for a in result for b in factor]
        result = min(corners), max(corners)
    return result


def _inverse(low: Number, high: Number) -> Span:
    if low <= 0 <= high:
        return -math.inf, math.inf
    smaller, larger = (0 if isinstance(x, float) else 1 / Fraction(x) for x in (high, low))
    return smaller, larger


def largest(*factors: Size) -> Number:
    """A limit on the product of factors that are never negative, wherever in the ranges it peaks.

    Groups of factors with no unknown in common peak independently, so they are searched apart.
    """
    groups: list[tuple[set[Unknown], list[Size]]] = []
    for factor in factors:
        symbols, members = roots(factor), [factor]
        for group in [group for group in groups if group[0] & symbols]:
            groups.remove(group)
            symbols |= group[0]
            members += group[1]
        groups.append((symbols, members))
    peaks = [_peak(members, symbols) for symbols, members in groups]
    return _product((peak, peak) for peak in peaks)[1]


def _peak(
    factors: list[Size],
    symbols: set[Unknown],
    splits: int = _MOST_SPLITS,
    enough: Number = math.inf,
) -> Number:
    """A limit on the product of `max(factor, 0)`; a rough one, if the product is over `enough`.

    Branch and bound: halve the box with the highest limit, until a corner reaches that limit.
    """
    steps = 0

    def limit(box: Mapping[Unknown, Span]) -> Number:
        nonlocal steps
        known: dict[Any, Span] = dict(box)
        highs = [max(f if isinstance(f, int) else _span(f, known)[1], 0) for f in factors]
        steps += _steps_for(known)
        return _product((high, high) for high in highs)[1]

    ordered = sorted(symbols, key=lambda symbol: symbol.dummy_index)
    box = {s: (s.low, s.high) for s in ordered if s.high - s.low < math.inf}
    tie = itertools.count(0, -1)  # among equals, the newest and so the smallest box goes first
    boxes = [(-limit(box), next(tie), box)]
    reached: Number = 0
    for _ in range(splits):
        if not _work.may_search(steps):
            break
        steps = 0
        negated, _, box = boxes[0]
        for end in (0, 1):
            reached = max(reached, limit({s: (ends[end], ends[end]) for s, ends in box.items()}))
        if reached >= -negated or reached > enough:
            break
        heapq.heappop(boxes)
        widest = max(box, key=lambda s: (box[s][1] - box[s][0]) / (s.high - s.low + 1))
        low, high = box[widest]
        middle = (low + high) // 2
        for half in ({**box, widest: (low, middle)}, {**box, widest: (middle + 1, high)}):
            heapq.heappush(boxes, (-limit(half), next(tie), half))
    return -boxes[0][0]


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
    if isinstance(size, int | Unknown | _Floor | _Round | _Broadcast) or size.is_Integer:
        return True
    if size.is_Pow:
        return bool(size.exp > 0) and _is_whole(size.base)
    closed = size.is_Add or size.is_Mul or isinstance(size, _Min | _Max)
    return closed and all(map(_is_whole, size.args))


def at_most(a: Size, b: Size) -> bool:
    """True only if `a <= b` throughout the ranges."""
    return (
        (isinstance(a, _Min) and any(at_most(part, b) for part in a.args))
        or (isinstance(b, _Max) and any(at_most(a, part) for part in b.args))
        or _is_never_positive(simplify(a - b))
    )


@functools.lru_cache(4096)  # ranges only ever narrow, so a proof stays true
def _is_never_positive(size: Size) -> bool:
    return _peak([size], roots(size), _MOST_SPLITS // 8, enough=0) == 0


def _apply(function: Any, *arguments: Size) -> Size:
    return simplify(function(*sympy.ordered(map(sympy.sympify, arguments))))


def minimum(a: Size, b: Size) -> Size:
    return simplify(a if at_most(a, b) else b if at_most(b, a) else _apply(_Min, a, b))


def maximum(a: Size, b: Size) -> Size:
    return simplify(b if at_most(a, b) else a if at_most(b, a) else _apply(_Max, a, b))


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
    return simplify(whole + _apply(_Floor, size - whole))


def ceil(size: Size) -> Size:
    return simplify(-floor(-size))


def round_to_even(size: Size) -> Size:
    return size if _is_whole(size) else _apply(_Round, size)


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
    return _apply(_Sqrt, size)


def to_float(size: Size, bits: int) -> Size:
    """`size` rounded as a float32 or float64 rounds it: 0.7f * 10 is 7, though 0.7f < 0.7."""
    size = sympy.sympify(simplify(size))
    function, digits = (_Float32, 24) if bits == 32 else (_Float64, 53)
    denominator = size.as_content_primitive()[0].q
    scaled = simplify(size * denominator)
    low, high = span(scaled)
    fits = _is_whole(scaled) and max(-low, high) <= 2**digits
    return simplify(size) if fits and denominator.bit_count() == 1 else _apply(function, size)


def broadcast(*sizes: Size) -> Size:
    """The length that these lengths broadcast to, in any run that succeeds."""
    parts = dict.fromkeys(
        part for size in sizes for part in (size.args if isinstance(size, _Broadcast) else [size])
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
    return _apply(_Broadcast, *parts)
