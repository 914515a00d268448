"""What the passes did to a model. This loads without onnx."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from arena import FoldReport
from arena._host.folding import Left
from arena.onnx.quantization import Outcome, QuantizeReport


@dataclasses.dataclass(kw_only=True)
class VariantReport(FoldReport):
    """What was folded, as in a `FoldReport`, and what was quantised.

    Attributes:
        weights: As in a `QuantizeReport`. Empty without `bits`.
        error: The largest relative RMS error of a float output on the samples, or None without any.
    """

    weights: list[Outcome] = dataclasses.field(default_factory=list)
    error: float | None = None

    @classmethod
    def from_dict(cls, facts: Mapping[str, Any]) -> Self:
        typed = {
            "folded": Counter(facts["folded"]),
            "left": [Left(**left) for left in facts["left"]],
            "weights": [Outcome(**weight) for weight in facts["weights"]],
        }
        return cls(**{**facts, **typed})

    def to_dict(self) -> dict[str, Any]:
        """The same facts in plain types, ready for `json.dumps`."""
        return super().to_dict() | {"weights": [weight._asdict() for weight in self.weights]}

    def __str__(self) -> str:
        sizes = {"bytes_before": self.bytes_before, "bytes_after": self.bytes_after}
        quantized = QuantizeReport(weights=self.weights, error=self.error, **sizes)
        lines = str(quantized).splitlines()[1:] if self.weights else []
        return "\n".join([super().__str__(), *lines])
