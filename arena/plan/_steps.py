"""What the analysis finds out about a model, for the rest of the planner."""

from __future__ import annotations

from dataclasses import dataclass, field

from arena._graph.data import Type
from arena._graph.ir import Op, Value
from arena.plan._formulas import Formulas
from arena.plan._spans import Unknown


@dataclass
class Steps:
    """A straight list of nodes, in which every value has a type, and lengths that are bounded."""

    inputs: list[Value]
    bounds: dict[str, tuple[int, int]]
    formulas: Formulas
    dimensions: dict[str, list[str | None]]  # For each input that must be fed, its dynamic axes.
    ops: list[Op] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # What a run learns from a value: each element, or the lengths of some axes.
    element_unknowns: dict[Value, list[Unknown]] = field(default_factory=dict)
    axis_unknowns: dict[Value, dict[int, Unknown]] = field(default_factory=dict)

    @property
    def operators(self) -> list[str]:
        return [*map(operator_of, self.ops)]

    def is_measured(self, op: Op) -> bool:
        """Whether the shape of a result is known only after the node ran."""
        return not self.axis_unknowns.keys().isdisjoint(op.results)


def type_of(value: Value) -> Type:
    assert value.dtype
    return value.dtype


def operator_of(op: Op) -> str:
    """Qualified outside the standard domain, so that it is not taken for a namesake."""
    return f"{op.domain}.{op.type}" if op.domain else op.type


def described(op: Op) -> str:
    return f"{operator_of(op)} node {op.name!r}"
