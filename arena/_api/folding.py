"""What a fold may do, and what it did. The same for every host."""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from arena._heap.arguments import as_size

Reason = Literal[
    "skipped",  # the policy names the operator
    "growth",  # the model would grow by more than the allowance
    "quantised",  # a weight would lose the small type that was chosen for it
    "work",  # it would take too long
    "memory",  # it does not fit in the context's budget
    "non-finite",  # finite operands would give an infinity or a NaN
    "undefined",  # the result is an error, or differs between runtimes
    "random",  # the result differs between runs
    "shared",  # a fusion would change a value that something else reads
    "overridable",  # an operand is only the default of an input
    "unsupported",  # the result cannot be computed or stored
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldPolicy:
    """What a fold may do. Operators are named as their host does: `Transpose`, `arith.addf`.

    Attributes:
        allowance: The bytes by which all folds together may grow the model's constants,
            or text such as "1MiB". None stands for 0.5% of those constants, and at least 64 KiB.
        work: The most arithmetic steps, roughly, that one fold may take.
        skip: Operators that are never folded or fused.
        force: Operators that are folded whatever it costs in size and work, because the
            runtime lacks them. The context's budget still holds.
    """

    allowance: int | str | None = None
    work: int = 1 << 31
    skip: Collection[str] = frozenset()
    force: Collection[str] = frozenset()

    def __post_init__(self) -> None:
        if isinstance(self.allowance, str):
            object.__setattr__(self, "allowance", as_size(self.allowance))
        for field, limit in ("allowance", self.allowance or 0), ("work", self.work):
            if not hasattr(limit, "__index__"):
                raise TypeError(f"{field} must be an integer, not {limit!r}")
            if operator.index(limit) < 0:
                raise ValueError(f"{field} must not be negative, but is {limit}")
        for field, given in ("skip", self.skip), ("force", self.force):
            names = frozenset([given] if isinstance(given, str) else given)
            if not all(isinstance(name, str) for name in names):
                raise TypeError(f"{field} must hold the names of operators, not {given!r}")
            object.__setattr__(self, field, names)
        if both := sorted(set(self.skip) & set(self.force)):
            raise ValueError(f"{', '.join(both)} cannot be both skipped and forced: choose one")


class Left(NamedTuple):
    """A fold that was not made: a `reason` for programs, and a `detail` for people."""

    op: str
    name: str
    reason: Reason
    detail: str


@dataclasses.dataclass(kw_only=True)
class FoldReport:
    """What a fold did. Nodes and bytes count the whole model, nested graphs included.

    Attributes:
        folded: How many nodes of each operator were computed, fused, merged or dropped.
        left: The folds that were considered and not made, each with its reason.
        bytes_before, bytes_after: The size of the model's constants.
    """

    folded: Counter[str] = dataclasses.field(default_factory=Counter)
    left: list[Left] = dataclasses.field(default_factory=list)
    nodes_before: int = 0
    nodes_after: int = 0
    bytes_before: int = 0
    bytes_after: int = 0

    def to_dict(self) -> dict[str, Any]:
        """The same facts in plain types, ready for `json.dumps`."""
        return vars(self) | {
            "folded": dict(self.folded.most_common()),
            "left": [left._asdict() for left in self.left],
        }

    @classmethod
    def from_dict(cls, facts: dict[str, Any]) -> FoldReport:
        """The report that `to_dict` gave these facts."""
        left = [Left(**each) for each in facts["left"]]
        fields: dict[str, Any] = facts | {"folded": Counter(facts["folded"]), "left": left}
        return cls(**fields)

    def __str__(self) -> str:
        lines = [
            f"nodes: {self.nodes_before:,} -> {self.nodes_after:,}",
            f"constants: {self.bytes_before:,} -> {self.bytes_after:,} bytes",
        ]
        if self.folded:
            counts = (f"{count:,} {op}" for op, count in self.folded.most_common())
            lines.append(f"folded: {', '.join(counts)}")
        lines += (f"left: {left.op} {left.name!r}: {left.detail}" for left in self.left)
        return "\n".join(lines)
