"""Expressions over unknown lengths, and sound limits on their values.

A `Size` is a Python int or a sympy expression over `Unknown`s. The functions in it are ours,
because sympy's cannot use an unknown's range.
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
_DEEPEST = 4  # a search looks through so many definitions, and then trusts a range
_STEPS_PER_SPAN, _STEPS_PER_FRACTION = 6, 20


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
        return self.label  # sympy's documented hook for printing.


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


Floor = _function("floor", _finite(math.floor))
Round = _function("round", _finite(round))
Min = _function("min", min)
Max = _function("max", max)
Float32 = _function("float32", _finite(lambda x: Fraction(float(np.float32(float(x))))))
Float64 = _function("float64", _finite(lambda x: Fraction(float(x))))
Sqrt = _function("sqrt", lambda x: x if x == math.inf else Fraction(math.sqrt(max(x, 0))))
Broadcast = _function("broadcast", max)  # but 0 against 1 gives 0: see `_span`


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
    elif isinstance(size, Broadcast):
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


@functools.lru_cache(4096)  # ranges only ever narrow, so a proof stays true
def is_never_positive(size: Size) -> bool:
    return _peak([size], roots(size), _MOST_SPLITS // 8, enough=0) == 0
