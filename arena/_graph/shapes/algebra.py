"""What a shape rule knows of lengths, and how it computes with them.

A rule is written once, with `+`, `-` and `*` and the methods of an `Algebra`. The class here is
the constant folder's: a number is exact, and all that is known of any other length is which ones
it equals. The planner's subclass has formulas with bounds in place of those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from arena._graph.data import Type
from arena._graph.ir import Dim, Op, Shape, Value
from arena._graph.shapes.lengths import (
    MAX_RANK,
    Contradiction,
    Unknowable,
    are_numbers,
    axis_in,
    shape_of,
    text,
    with_lengths,
)
from arena._graph.unknowns import UnknownLength, UnknownNumber, unknown

_MOST_UNKNOWNS = 256  # In one length. A chain of broadcasts would take quadratic time without it.
_FOLLOWED = (Type.INT64, Type.INT32, Type.BOOL)


class Algebra:
    """Each answer holds in every run that succeeds. First comes what a subclass replaces."""

    # A folded model may run anywhere, so it rests on nothing that runtimes disagree on.
    follows_onnxruntime = False

    def as_shape(self, numbers: Shape) -> Shape:
        """What a rule computed, as the lengths of axes."""
        for axis, d in enumerate(numbers):
            if type(d) is not UnknownLength and not (type(d) is int and 0 <= d < 2**63):
                numbers = with_lengths(numbers, {axis: unknown()})
        return numbers

    def measured(self, *limit: Dim) -> Dim:
        """A length that only running the node tells, at most the product of `limit` if given."""
        return unknown()

    def limited(self, length: Dim, most: Dim) -> Dim:
        """`length`, of a node that fails if that is over `most`."""
        return length

    def factors(self, value: Value) -> Shape:
        """What multiplies to the number of its elements."""
        return shape_of(value)

    def follows(self, value: Value) -> bool:
        """Whether its elements are worth following from node to node."""
        shape = value.static_shape if value.dtype in _FOLLOWED else None
        return shape is not None and math.prod(shape) <= MAX_RANK

    def elements(self, value: Value, most: int = MAX_RANK) -> list[Dim]:
        """Of a tensor with up to `most` of them, in order. Raises `Unknowable` for any other."""
        shape = value.static_shape
        if shape is None or (count := math.prod(shape)) > most:
            raise Unknowable
        known = value.operand() if value.is_small else value.content
        items = [None] * count if known is None else known.ravel().tolist()
        return [x if type(x) is int else self.exact(x) for x in items]

    def exact(self, number: Any) -> Dim:
        if number is None or isinstance(number, UnknownNumber):
            return UnknownNumber() if number is None else number
        return self.simplify(Fraction(number)) if math.isfinite(number) else UnknownNumber()

    def stored(self, number: Dim, result: Value) -> Dim:
        """As an element of `result`. Only what every followed type holds is kept: none wraps."""
        number = self.truncate(number)
        return UnknownNumber() if type(number) is int and abs(number) >= 2**31 else number

    def simplify(self, number: Dim) -> Dim:
        """An int, if it can have only one value and that is whole."""
        return int(number) if type(number) is Fraction and number.denominator == 1 else number

    def at_most(self, a: Dim, b: Dim) -> bool:
        """True only if `a <= b` is certain."""
        if isinstance(a, UnknownNumber):
            return bool(a == b)
        if isinstance(b, UnknownNumber):
            return type(b) is UnknownLength and bool(a <= 0)
        return bool(a <= b)

    def less(self, a: Dim, b: Dim) -> Dim:
        """1 where `a < b`, else 0."""
        if self.at_most(b, a):
            return 0
        is_sure = _are_known(a, b) or self.at_most(a + 1, b)
        return 1 if is_sure else UnknownNumber()

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return a if self.at_most(a, b) else b if self.at_most(b, a) else UnknownNumber()

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return b if self.at_most(a, b) else a if self.at_most(b, a) else UnknownNumber()

    def total(self, terms: Iterable[Dim]) -> Dim:
        return sum(terms)

    def quotient(self, a: Dim, b: Dim) -> Dim:
        """`a / b`, not rounded."""
        if b == 1:
            return a
        return self.simplify(Fraction(a, b)) if _are_known(a, b) else UnknownNumber()

    def is_whole(self, number: Dim) -> bool:
        return type(number) in (int, UnknownLength)

    def floor(self, number: Dim) -> Dim:
        if self.is_whole(number):
            return number
        return math.floor(number) if _are_known(number) else UnknownNumber()

    def to_float(self, number: Dim, bits: int) -> Dim:
        """Rounded as a float32 or float64 rounds it: 0.7f * 10 is 7, though 0.7f < 0.7."""
        if not _are_known(number):
            return number
        return self.exact(float(np.float32(float(number)) if bits == 32 else number))

    def square_root(self, number: Dim) -> Dim:
        return UnknownNumber()  # Only floats have one, and they are not followed.

    def round_to_even(self, number: Dim) -> Dim:
        return number if self.is_whole(number) else UnknownNumber()

    def join(self, lengths: Sequence[Dim]) -> Dim:
        """What lengths broadcast to, of which none is a number."""
        joined = UnknownLength(itertools.chain(*lengths))
        return joined if len(joined) <= _MOST_UNKNOWNS else unknown()

    # The rest follows from those.

    def disputed(self, length: Dim) -> Dim:
        """A length as onnxruntime computes it, and other runtimes may not."""
        return length if self.follows_onnxruntime else UnknownNumber()

    def disputed_shape(self, shape: Shape) -> Shape | None:
        return shape if self.follows_onnxruntime else None

    def dispute(self) -> None:
        """Say that the rest of a rule is true of onnxruntime alone."""
        if not self.follows_onnxruntime:
            raise Unknowable

    def argument(
        self, op: Op, name: str, value: Value | None, most: int = MAX_RANK
    ) -> list[Dim] | None:
        """The elements of an input that older opsets take as an attribute. None if it is absent."""
        if value is not None:
            if len(shape_of(value)) > 1:
                self.dispute()
            return self.elements(value, most)
        if (given := op.attrs.get(name)) is None:
            return None
        items = given if isinstance(given, Sequence) else [given]
        return [x if type(x) is int else self.exact(x) for x in items]

    def numbers(self, op: Op, name: str, value: Value | None) -> list[int] | None:
        """An `argument` that has to be the same in every run."""
        found = self.argument(op, name, value)
        if not are_numbers(found or ()):
            raise Unknowable
        return found

    def lengths(self, value: Value) -> Shape:
        """The shape that a vector spells out."""
        found = self.elements(value)
        if len(shape_of(value)) > 1 or any(type(d) is int and d < 0 for d in found):
            self.dispute()
        return self.as_shape(tuple(found))

    def flag(self, op: Op, name: str, default: int = 0) -> bool:
        """Some kernels test a flag against 0, and most of onnxruntime's against 1."""
        if (value := op.attrs.get(name, default)) not in (0, 1):
            self.dispute()
        return bool(value == 1)

    def axes(self, rank: int, axes: Iterable[int]) -> list[int]:
        """Counted from the front. Kernels differ in what they make of an axis that comes twice."""
        found = [axis_in(rank, axis) for axis in axes]
        if len(set(found)) < len(found):
            self.dispute()
        return found

    def count(self, value: Value) -> Dim:
        return self.simplify(math.prod(self.factors(value)))

    def clamp(self, number: Dim, low: Dim, high: Dim) -> Dim:
        return self.minimum(self.maximum(number, low), high)

    def ceil(self, number: Dim) -> Dim:
        return self.simplify(number if self.is_whole(number) else -self.floor(-number))

    def truncate(self, number: Dim) -> Dim:
        if self.is_whole(number := self.simplify(number)):
            return number
        above, below = self.maximum(number, 0), self.maximum(-number, 0)
        return self.simplify(self.floor(above) - self.floor(below))

    def floor_divide(self, a: Dim, b: Dim) -> Dim:
        """`a // b` for a divisor that is positive in any run that succeeds."""
        if b == 0:
            return self.disputed(0)
        if type(a) is type(b) is int:
            return a // b
        ratio = self.quotient(a, b)
        return ratio if self.is_whole(ratio) else self.floor(self.quotient(a, self.maximum(b, 1)))

    def ceil_divide(self, a: Dim, b: Dim) -> Dim:
        return self.floor_divide(a + (b - 1), b)

    def equal(self, a: Dim, b: Dim) -> Dim:
        """1 where they are equal, else 0."""
        return self.simplify(1 - self.less(a, b) - self.less(b, a))

    def select(self, condition: Dim, a: Dim, b: Dim) -> Dim:
        """`a` where the condition is 1, and `b` where it is 0."""
        if type(condition) is int:
            return a if condition else b
        return self.simplify(b + condition * (a - b))

    def broadcast(self, shapes: Sequence[Shape | None]) -> Shape | None:
        """None if a shape is not known, or if they do not broadcast."""
        if None in shapes:
            return None
        known: Any = dict.fromkeys(filter(None, shapes))
        if len(known) < 2:
            return next(iter(known), ())
        result: list[Dim] = []
        for column in itertools.zip_longest(*map(reversed, known), fillvalue=1):
            distinct = set(column) - {1}
            if len(distinct) < 2:
                result.append(distinct.pop() if distinct else 1)
            elif numbers := [d for d in distinct if type(d) is int]:
                if len(numbers) > 1:
                    return None
                result.append(numbers[0])
            else:
                result.append(self.join([d for d in column if d != 1]))
        return tuple(result[::-1])

    def broadcast_or_fail(self, *shapes: Shape) -> Shape:
        if (result := self.broadcast(shapes)) is None:
            raise Contradiction(f"shapes {' and '.join(map(text, shapes))} do not broadcast")
        return result


def _are_known(*numbers: Dim) -> bool:
    return not any(isinstance(number, UnknownNumber) for number in numbers)


FOLDING = Algebra()
