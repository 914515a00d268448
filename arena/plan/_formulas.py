"""The planner's algebra: exact formulas, in a normal form in which equal ones tend to look alike.

sympy supplies the polynomials. Nothing here assumes: a simplification holds for every value within
the unknowns' ranges.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import sympy

from arena._graph.data import SMALL, Type, read
from arena._graph.ir import Op, Shape, Value
from arena._graph.shapes.algebra import Algebra
from arena._graph.shapes.lengths import MAX_RANK, Unknowable, are_numbers, shape_of
from arena._graph.unknowns import UnknownNumber
from arena.plan import _spans, _work
from arena.plan._spans import Size, Span, Unknown, span

_MOST_TERMS = 80
_MOST_EXPANDED = 256  # Terms.
_HIGHEST_POWER = 64
_MOST_TO_CANCEL = 4096  # Coefficients of a dense polynomial.
_STEPS_PER_PART, _STEPS_PER_TERM = 12, 100
_FLOAT_BITS = {Type.FLOAT: 32, Type.DOUBLE: 64}


class Formulas(Algebra):
    """For one model. `Algebra` says what each method does.

    Attributes:
        defaults: The inputs that need not be fed, each with its constant. An input takes that as
            its own `data` once it is read, and from then on the plan rests on it.
        unmeasured: The unknowns that `measured` made for the node at hand.
        known_factors: Of the values whose count is better known than their axes.
    """

    follows_onnxruntime = True

    def __init__(self, defaults: dict[Value, Value]) -> None:
        self.defaults = defaults
        self.unmeasured: set[Unknown] = set()
        self.known_factors: dict[Value, Shape] = {}

    def as_shape(self, numbers: Shape) -> Shape:
        return tuple(self.maximum(number, 0) for number in numbers)

    def measured(self, *limit: Size) -> Size:
        symbol = _spans.unknown("", (0, _spans.largest(*limit) if limit else math.inf))
        self.unmeasured.add(symbol)
        return symbol

    def limited(self, length: Size, most: Size) -> Size:
        return self.minimum(length, most)

    def factors(self, value: Value) -> Shape:
        return self.known_factors.get(value, shape_of(value))

    def is_short(self, value: Value, most: int = MAX_RANK) -> bool:
        """Whether its shape is fixed, with at most so many elements, or as many beside a zero."""
        return are_numbers(shape := shape_of(value)) and math.prod(d or 1 for d in shape) <= most

    def follows(self, value: Value) -> bool:
        # To read a default is to fix it, and one of floats is a weight rather than a shape.
        is_weight = value in self.defaults and not integer_range(value.dtype)
        return self.is_short(value) and not is_weight

    def read_defaults(self, op: Op) -> None:
        for value in op.reads:
            if value in self.defaults and self.follows(value):
                self.elements(value)

    def elements(self, value: Value, most: int = MAX_RANK) -> list[Size]:
        if self.count(value) == 0:
            return []
        if not self.is_short(value, max(most, SMALL)):
            raise Unknowable
        if value.content is not None:
            return [*value.content.flat]
        if (data := self.defaults.get(value, value).data) is None:
            raise Unknowable
        value.data = read(data)
        if not np.isfinite(value.data).all():
            raise Unknowable
        convert = int if integer_range(value.dtype) else lambda x: self.exact(float(x))
        return [*map(convert, value.data.flat)]

    def exact(self, number: Any) -> Size:
        return self.simplify(sympy.Rational(*number.as_integer_ratio()))

    def stored(self, number: Size, result: Value) -> Size:
        """One that may overflow counts as unknown."""
        if type(number) is UnknownNumber:
            raise Unknowable
        number, dtype = self.simplify(number), result.dtype
        if is_unwieldy(number) and _spans.depends_on_data(number):
            raise Unknowable  # As a rule this is arithmetic on data, and no shape.
        if dtype == Type.BOOL:
            return number
        if not dtype or not (dtype.is_integer() or dtype in _FLOAT_BITS):
            raise Unknowable
        limits = integer_range(dtype) or (-math.inf, math.inf)
        for end, unbounded in zip(span(number), limits, strict=True):
            if end != unbounded and not float(dtype.min) <= end <= float(dtype.max):
                raise Unknowable
        # More slack than a length gets, so that differences of lengths can still cancel.
        if dtype.is_integer():
            number = self.truncate(number)
            return _spans.named(result.name, number) if is_unwieldy(number, 4) else number
        if is_unwieldy(number, 4):
            raise Unknowable
        return self.to_float(number, _FLOAT_BITS[dtype])

    def simplify(self, number: Size) -> Size:
        """Expanded, unless it would have too many terms. It is as exact either way."""
        if isinstance(number, int):
            return number
        if not number.is_Atom:
            number = _expanded(number)
        low, high = span(number)
        if low != high or isinstance(low, float):
            return number
        return int(low) if low.denominator == 1 else sympy.Rational(*low.as_integer_ratio())

    def at_most(self, a: Size, b: Size) -> bool:
        return (
            span(a)[1] <= span(b)[0]
            or (isinstance(a, _spans.Min) and any(self.at_most(part, b) for part in a.args))
            or (isinstance(b, _spans.Max) and any(self.at_most(a, part) for part in b.args))
            or _spans.is_never_positive(self.simplify(a - b))
        )

    def less(self, a: Size, b: Size) -> Size:
        return self.clamp(self.ceil(b - a), 0, 1)

    def minimum(self, a: Size, b: Size) -> Size:
        if self.at_most(a, b):
            return self.simplify(a)
        return self.simplify(b) if self.at_most(b, a) else self._apply(_spans.Min, a, b)

    def maximum(self, a: Size, b: Size) -> Size:
        if self.at_most(b, a):
            return self.simplify(a)
        return self.simplify(b) if self.at_most(a, b) else self._apply(_spans.Max, a, b)

    def total(self, terms: Iterable[Size]) -> Size:
        return self.simplify(sympy.Add(*terms))  # Python's `sum` would take quadratic time.

    def quotient(self, a: Size, b: Size) -> Size:
        ratio = sympy.sympify(a) / b
        return self.simplify(ratio if isinstance(b, int) else _cancelled(ratio))

    def is_whole(self, number: Size) -> bool:
        whole = int | Unknown | _spans.Floor | _spans.Round | _spans.Broadcast
        if isinstance(number, whole) or number.is_Integer:
            return True
        if number.is_Pow:
            return bool(number.exp > 0) and self.is_whole(number.base)
        is_closed = number.is_Add or number.is_Mul or isinstance(number, _spans.Min | _spans.Max)
        return is_closed and all(map(self.is_whole, number.args))

    def floor(self, number: Size) -> Size:
        if self.is_whole(number := self.simplify(number)):
            return number
        # With the whole terms taken out, equal sizes that were reached differently look the same.
        whole = sum(term for term in sympy.Add.make_args(number) if self.is_whole(term))
        whole += math.floor((number - whole).as_coeff_Add()[0])
        return self.simplify(whole + self._apply(_spans.Floor, number - whole))

    def to_float(self, number: Size, bits: int) -> Size:
        number = sympy.sympify(self.simplify(number))
        function, digits = (_spans.Float32, 24) if bits == 32 else (_spans.Float64, 53)
        denominator = number.as_content_primitive()[0].q
        low, high = span(scaled := self.simplify(number * denominator))
        fits = self.is_whole(scaled) and max(-low, high) <= 2**digits
        is_exact = fits and denominator.bit_count() == 1
        return self.simplify(number) if is_exact else self._apply(function, number)

    def square_root(self, number: Size) -> Size:
        return self._apply(_spans.Sqrt, number)

    def round_to_even(self, number: Size) -> Size:
        return number if self.is_whole(number) else self._apply(_spans.Round, number)

    def join(self, lengths: Sequence[Size]) -> Size:
        nested = (d.args if isinstance(d, _spans.Broadcast) else [d] for d in lengths)
        parts = [*dict.fromkeys(itertools.chain(*nested))]
        for part in parts:
            if span(part)[0] > 1:
                return part
        if all(span(part)[0] == 1 for part in parts):
            for part in parts:
                if all(self.at_most(other, part) for other in parts):
                    return part
        return self._apply(_spans.Broadcast, *parts)

    def _apply(self, function: Any, *arguments: Size) -> Size:
        return self.simplify(function(*sympy.ordered(map(sympy.sympify, arguments))))


def integer_range(dtype: Type | None) -> Span | None:
    """What a type can hold, or None for a float. 32 bits are too many to count as a bound."""
    if dtype == Type.BOOL:
        return 0, 1
    if not dtype or not dtype.is_integer():
        return None
    if dtype.bitwidth >= 32:
        return (-math.inf if dtype.min else 0), math.inf
    return int(dtype.min), int(dtype.max)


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
