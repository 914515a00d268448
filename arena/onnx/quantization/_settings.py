"""What a caller may ask of quantisation, checked and in one spelling."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from arena.onnx.quantization._samples import Samples, SamplesLike

_BITS = 4, 8
_BLOCKS = 16, 32, 64, 128, 256  # The sizes that onnxruntime has kernels for.


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `quantize`. Make one with `of`."""

    bits: int
    block: int
    max_error: float | None
    skip: tuple[str, ...]
    samples: Samples | None
    tolerance: float | None
    arena_kernels: bool  # They will run the result, and not onnxruntime's own.

    @classmethod
    def of(
        cls,
        bits: int,
        *,
        block: int = 32,
        max_error: float | None = None,
        skip: Iterable[str] = (),
        samples: SamplesLike | None = None,
        tolerance: float | None = None,
        arena_kernels: bool = False,
    ) -> Settings:
        """Raises TypeError or ValueError for what no model could accept. Samples are copied."""
        if tolerance is not None and samples is None:
            raise ValueError("tolerance needs samples, on which the error is measured")
        return cls(
            _one_of("bits", bits, _BITS),
            _one_of("block", block, _BLOCKS),
            _limit("max_error", max_error),
            _names(skip),
            None if samples is None else Samples.of(samples),
            _limit("tolerance", tolerance),
            arena_kernels,
        )

    def without_inputs(self, names: Collection[str]) -> Settings:
        """For the model in which these inputs have become constants."""
        return dataclasses.replace(self, samples=self.samples and self.samples.without(names))

    def key(self) -> dict[str, Any]:
        """Named parts in JSON's types, which are equal for equal settings."""
        return vars(self) | {
            "skip": list(self.skip),
            "samples": self.samples and self.samples.digest,
        }


def _one_of(option: str, given: Any, choices: tuple[int, ...]) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral):
        raise TypeError(f"{option} must be a whole number, not {given!r}")
    if int(given) not in choices:
        listed = f"{', '.join(map(str, choices[:-1]))} or {choices[-1]}"
        raise ValueError(f"{option} must be {listed}, not {given}")
    return int(given)


def _limit(option: str, given: Any) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(f"{option} must be a number or None, not {given!r}")
    if not float(given) >= 0:
        raise ValueError(f"{option} must be 0 or more, not {given}")
    return float(given)


def _names(skip: Any) -> tuple[str, ...]:
    names = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (skip,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"skip must hold the names of weights or nodes, not {skip!r}")
    return tuple(sorted(set(names)))
