"""Limits the symbolic arithmetic of one plan, so that its time follows the size of its model.

A step is about a microsecond. Counting steps, and not time, keeps a plan repeatable.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from arena.plan._errors import PlanError

_STEPS_AT_FIRST = 500_000
_STEPS_PER_WRITTEN_NODE = 10_000
_STEPS_PER_INLINED_NODE = 50  # far fewer, since a tiny file can spell out thousands


class _TooMuchWork(Exception):
    """No `PlanError`, which is a ValueError and so would be taken for an invalid node."""


@dataclass
class _Allowance:
    for_arithmetic: int
    for_attempts: int
    for_searches: int


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def limited(written: int, inlined: int) -> Iterator[None]:
    """For a model with so many nodes as it is written, and so many with its calls spelt out."""
    steps = _STEPS_AT_FIRST + _STEPS_PER_WRITTEN_NODE * written + _STEPS_PER_INLINED_NODE * inlined
    token = _allowance.set(_Allowance(steps, steps, steps))
    try:
        yield
    except _TooMuchWork:
        raise PlanError(
            "the model's arithmetic on lengths is too much to follow. "
            "Fix some dimensions, as in seq=512..512"
        ) from None
    finally:
        _allowance.reset(token)


def spend(steps: int) -> None:
    """Call before arithmetic. Ends the plan, or the attempt, if too few steps are left."""
    if allowance := _allowance.get(None):
        allowance.for_arithmetic -= steps
        if allowance.for_arithmetic < 0:
            raise _TooMuchWork


@contextmanager
def attempt() -> Iterator[None]:
    """For arithmetic that a plan can do without. It gets a quarter of what attempts have left."""
    allowance = _allowance.get()
    needed, share = allowance.for_arithmetic, allowance.for_attempts // 4
    allowance.for_arithmetic = share
    try:
        with suppress(_TooMuchWork):
            yield
    finally:
        allowance.for_attempts -= share - max(allowance.for_arithmetic, 0)
        allowance.for_arithmetic = needed


def may_search(steps: int) -> bool:
    """Whether a search, which has a safe answer at any time, may go on after so many more steps."""
    if allowance := _allowance.get(None):
        allowance.for_searches -= steps
        return allowance.for_searches > 0
    return True
