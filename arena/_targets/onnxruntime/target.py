"""onnxruntime as a target. A variant is two ONNX graphs over one set of weights.

The *portable* graph runs on any CPU and provider. The variant's own file is what onnxruntime's
optimiser made of that on this machine, so that a session need not do it again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from arena._targets import Configure, Job, Note
from arena._targets.onnxruntime import ops, sessions

if TYPE_CHECKING:
    from arena import FoldPolicy
    from arena._graph.data import Memo
    from arena._graph.program import Program
    from arena.onnx.options import Options


class OnnxRuntime:
    suffix = ".onnx"

    def __init__(self, kernels: str | None) -> None:
        if kernels not in (None, "arena", "onnxruntime"):
            raise ValueError(f"kernels must be 'arena', 'onnxruntime' or None, not {kernels!r}")
        self._kernels = kernels or ("arena" if ops.is_measured_here() else "onnxruntime")

    def key(self) -> dict[str, str]:
        return {"kernels": self._kernels} | sessions.runtime()

    def adjust(self, options: Options, policy: FoldPolicy) -> tuple[Options, FoldPolicy]:
        if self._kernels == "arena" and options.quantization:
            settings = dataclasses.replace(options.quantization, arena_kernels=True)
            return dataclasses.replace(options, quantization=settings), policy
        if self._kernels == "arena" or options.quantization or "Transpose" in policy.skip:
            return options, policy
        # onnxruntime would transpose a tied table itself, with three copies in memory.
        return options, dataclasses.replace(policy, force={*policy.force, "Transpose"})

    def lower(self, program: Program, memo: Memo) -> None:
        """Before the optimiser runs, so that it never reads a matrix."""
        if self._kernels == "arena":
            from arena._targets.onnxruntime.ops.lowering import lower

            lower(program, memo)

    def build(self, job: Job) -> Note:
        from arena._targets.onnxruntime.building import build

        return {**build(job), "kernels": self._kernels}

    def open(
        self, path: Path, note: Note, providers: Sequence[Any] | None, configure: Configure | None
    ) -> Any:
        return sessions.open_variant(path, note, providers, configure)
