"""The user's bounds, checked against the names that the model has."""

from __future__ import annotations

import difflib
import math
import operator
import re
from collections.abc import Iterable, Mapping

from arena._graph.data import Type
from arena._graph.ir import DeclaredShape, Value
from arena.plan._errors import PlanError


def _declared(value: Value) -> DeclaredShape:
    return (value.declared and value.declared.shape) or ()


def declared_name(value: Value, axis: int) -> str | None:
    return next((dim for dim in _declared(value)[axis : axis + 1] if isinstance(dim, str)), None)


def dynamic_axes(value: Value) -> list[str | None]:
    """For each axis of an input, what to call it if it is dynamic. Some exporters write -1."""
    if value.dtype in (None, Type.STRING):
        raise PlanError(f"{value.name!r} is not a tensor of numbers, so it cannot be planned")
    if value.shape is None:
        raise PlanError(f"input {value.name!r} has no shape. Declare its axes in the model")
    return [
        None
        if type(dim) is int
        else (declared_name(value, axis) or "").strip("?") or f"{value.name}[{axis}]"
        for axis, dim in enumerate(value.shape)
    ]


class Bounds:
    """A name is a dimension's, a value's, or `value[axis]`."""

    def __init__(
        self,
        given: Mapping[str, tuple[int, int]],
        dimensions: Iterable[str],
        values: Iterable[Value],
    ) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f'bounds must be like {{"batch": (1, 8)}}, not {given!r}')
        self.ranges = {name: _checked(name, pair) for name, pair in given.items()}
        self.dimensions = dict.fromkeys(dimensions)
        value_names, declared = set(), set(self.dimensions)
        for value in values:
            value_names.add(value.name)
            declared.update(dim for dim in _declared(value) if isinstance(dim, str))
        # Exporters name many axes that follow from the inputs. A bound on one is just not needed.
        self._unused = {name: None for name in self.ranges if name not in declared}
        for name in self._unused:
            # A name that comes again in a call or a branch gets a suffix.
            stems = (re.sub(end, "", name) for end in (r"\[\d+\]$", r"(_\d+)?(\[\d+\])?$"))
            if value_names.isdisjoint((name, *stems)):
                close = difflib.get_close_matches(name, declared, 1)
                hint = f" Did you mean {close[0]!r}?" if close else ""
                raise PlanError(f"the model has no dimension {name!r}.{hint} {self._listing()}")
        if missing := [name for name in self.dimensions if name not in self.ranges]:
            raise PlanError(f"no bound for dimension {_quoted(missing)}. {advice(missing[0])}")

    def for_data(self, *names: str | None) -> tuple[str, tuple[int, int]] | None:
        """The first of `names` that has a bound, with it. Those of the inputs do not count."""
        for name in names:
            if name is not None and name in self.ranges and name not in self.dimensions:
                self._unused.pop(name, None)
                return name, self.ranges[name]
        return None

    def check_all_used(self) -> None:
        if self._unused:
            raise PlanError(
                f"{next(iter(self._unused))!r} takes no bound: it is no dimension, and no size "
                f"is read from it at run time. {self._listing()}"
            )

    def _listing(self) -> str:
        if not self.dimensions:
            return "The model's inputs have no dynamic dimensions"
        return f"The dynamic dimensions are {_quoted(self.dimensions)}"


def advice(name: str) -> str:
    return f"Give it one, as in {{{name!r}: (1, 512)}} or --dim {name + '=1..512'!r}"


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _checked(name: str, pair: tuple[int, int]) -> tuple[int, int]:
    try:
        low, high = pair
        if high is None or high == math.inf:
            raise PlanError(f"dimension {name!r} has no upper bound. {advice(name)}")
        low, high = operator.index(low), operator.index(high)
    except PlanError:
        raise
    except (TypeError, ValueError):
        raise TypeError(f"the bound of {name!r} must be two integers, not {pair!r}") from None
    if not 0 <= low <= high < 2**62:
        raise PlanError(
            f"the bound of {name!r} is {low}..{high}; it needs 0 <= low <= high < 2**62"
        )
    return low, high
