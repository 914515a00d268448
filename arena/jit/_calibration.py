"""Keeps what samples said about a model in the store, for all of its shapes and adapter slots.

One entry has the decision as its note, and refers to the codes and scales of each weight. For
arena's kernels these lie in the kernels' layout, and so are the very files that the variants run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from arena import Blob, Context
from arena._graph.data import SMALL, Memo, read
from arena._graph.io.message import Serialized
from arena._host import matrices
from arena._host.files import Progress
from arena._host.recipes import content_digest
from arena._targets import Target
from arena._targets.onnxruntime.ops import library_path
from arena.onnx.quantization import Settings
from arena.onnx.quantization.calibration import (
    Calibration,
    Choice,
    Kernels,
    Rounded,
    Weight,
    calibrate,
)
from arena.store.entries import Claim, Entries, Hold, RecipeKeys


@dataclasses.dataclass(frozen=True)
class StoredCalibration:
    """A calibrator for the variant that `variant` claims."""

    ctx: Context
    entries: Entries
    keys: RecipeKeys
    hold: Hold
    variant: Claim
    key: bytes
    settings: Settings
    target: Target
    read_model: Callable[[], Serialized]
    """Gives the folded float model, with open shapes and no slots."""
    memo: Memo = read

    def __call__(self, progress: Progress) -> Calibration:
        with self.keys.claim(self.key, self.hold) as claim:
            if not claim.found:
                with self.ctx.speculate():
                    claim.publish(self._calibrate(claim, progress))
        self.variant.refer(claim.entry)
        note = claim.entry.note
        choices = {
            label: Choice(bits, detail, stored and self._rounded(bits, **stored))
            for label, (bits, detail, stored) in note["choices"].items()
        }
        return Calibration(choices, note["error"], self._identify)

    def _identify(self, weight: Weight) -> str:
        """A small weight may be an array in one copy of the model, and mapped in another."""
        rows = weight.rows
        if rows.size <= SMALL:
            return f"{rows.dtype} {rows.shape} {content_digest(rows).hex()}"
        return self.keys.blob_key(rows).hex()

    def _calibrate(self, claim: Claim, progress: Progress) -> dict[str, Any]:
        kernels = Kernels(self.target.lower, _register) if self.settings.arena_kernels else None
        arguments = self.ctx, self.read_model(), self.settings, progress
        found = calibrate(*arguments, identify=self._identify, kernels=kernels, memo=self.memo)
        choices = {
            label: [bits, detail, rounded and self._store(claim, rounded)]
            for label, (bits, detail, rounded) in found.choices.items()
        }
        return {"choices": choices, "error": found.error}

    def _store(self, claim: Claim, rounded: Rounded) -> dict[str, Any]:
        codes, scales, _, error = rounded
        height = scales.shape[0]
        if self.settings.arena_kernels:
            blocks = codes.reshape(*scales.shape, -1)
            codes, scales, _ = matrices.quantized_panels(blocks, scales, None)
        parts = []
        for blob in codes, scales:
            key = self.entries.digest("calibrated", content_digest(blob))
            with self.keys.claim(key, self.hold) as part:
                if not part.found:
                    part.write(blob)
                    part.publish()
            claim.refer(part.entry)
            parts.append([part.entry.file, blob.dtype.name, blob.shape])
        return {"parts": parts, "height": height, "error": error}

    def _rounded(self, bits: int, parts: list[Any], height: int, error: float) -> Rounded:
        codes, scales = (self._mapped(*part) for part in parts)
        if self.settings.arena_kernels:
            words = codes.view(np.uint32).reshape(codes.shape[:3])
            codes, scales = _rows(words, height).view(np.uint8), _rows(scales, height)
        return Rounded(codes, scales, bits, error)

    def _mapped(self, file: str, dtype: str, shape: list[int]) -> Blob:
        entry = self.entries.open_file(file, [], None, self.hold)
        return self.entries.map(entry, self.ctx, np.dtype(dtype), tuple(shape), self.hold)


def _rows(panels: Blob, height: int) -> Blob:
    """The matrix that `matrices.panels` was given."""
    return panels.transpose(0, 2, 1).reshape(-1, panels.shape[1])[:height]


def _register(options: Any) -> None:
    options.register_custom_ops_library(str(library_path()))
