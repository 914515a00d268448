"""What quantisation did, in a form that survives JSON."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

NOTHING_FOUND = "nothing was quantised: no weight of a MatMul, Gemm or Gather could be rounded"


class Outcome(NamedTuple):
    """What became of one weight."""

    name: str
    bits: int | None  # None if it was left.
    error: float | None  # Of its last trial: RMS error over RMS weight. None if there is none.
    detail: str = ""  # Why it was left, or has more bits than were asked for.


@dataclasses.dataclass(kw_only=True)
class QuantizeReport:
    """What `quantize` did.

    Attributes:
        weights: The `name`, `bits` and `error` of each matrix and table. One that was left has
            None as its `bits`, and the reason in `detail`.
        bytes_before, bytes_after: The size of the model's constants.
        error: The largest relative RMS error of a float output on the samples, or None without.
    """

    weights: list[Outcome]
    bytes_before: int
    bytes_after: int
    error: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The same facts in plain types, ready for `json.dumps`."""
        return vars(self) | {"weights": [weight._asdict() for weight in self.weights]}

    @classmethod
    def from_dict(cls, facts: Mapping[str, Any]) -> QuantizeReport:
        """The report that `to_dict` gave these facts for."""
        return cls(**{**facts, "weights": [Outcome(**weight) for weight in facts["weights"]]})

    def __str__(self) -> str:
        lines = [f"constants: {self.bytes_before:,} -> {self.bytes_after:,} bytes"]
        counts = Counter(weight.bits for weight in self.weights if weight.bits)
        rounded = [f"{bits} bits: {counts[bits]:,} weights" for bits in sorted(counts)]
        lines += rounded or [NOTHING_FOUND]
        lines += (f"left: {w.name!r}: {w.detail}" for w in self.weights if not w.bits)
        if self.error is not None:
            lines.append(f"error of the outputs on the samples: {self.error:.3g}")
        return "\n".join(lines)
