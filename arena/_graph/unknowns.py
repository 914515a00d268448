"""Numbers that are known only at run time, as the constant folder sees them."""

from __future__ import annotations

import itertools
from typing import Any

_counter = itertools.count()


class UnknownNumber:
    """Any number. Arithmetic gives another one, unless the other operand settles the result."""

    __slots__ = ()

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else UnknownNumber()

    def __sub__(self, other: Any) -> Any:
        return self if other == 0 else 0 if other == self else UnknownNumber()

    def __mul__(self, other: Any) -> Any:
        return self if other == 1 else 0 if other == 0 else UnknownNumber()

    def __rsub__(self, other: Any) -> Any:
        return UnknownNumber()

    def __neg__(self) -> Any:
        return UnknownNumber()

    __radd__, __rmul__ = __add__, __mul__


class UnknownLength(UnknownNumber, frozenset[int]):
    """Whole and never negative: what a set of unknowns broadcast to.

    Equal sets are equal lengths, however the model came by them.
    """

    __slots__ = ()


def unknown() -> UnknownLength:
    return UnknownLength([next(_counter)])
