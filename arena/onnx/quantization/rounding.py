"""The pass, and the public call that applies it to an onnx_ir model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeAlias

import arena
from arena._graph.data import Memo, read
from arena._graph.editing import editing
from arena._graph.io.message import Serialized
from arena._graph.program import Program
from arena._graph.to_proto import to_proto
from arena._host.files import Progress
from arena._host.transaction import transaction
from arena.onnx.quantization._blocks import Rounded
from arena.onnx.quantization._nodes import replace_uses
from arena.onnx.quantization._report import NOTHING_FOUND, Outcome, QuantizeReport
from arena.onnx.quantization._samples import SamplesLike
from arena.onnx.quantization._selection import Weight, feeds_for, nearest, weights_of
from arena.onnx.quantization._settings import Settings

if TYPE_CHECKING:
    import onnx_ir as ir

    from arena.onnx.quantization.calibration import Calibration, Choice

__all__ = ["Calibrator", "feeds_for", "quantize", "quantize_program"]

Calibrator: TypeAlias = "Callable[[Progress], Calibration]"
"""Finds or makes the calibration of the model that is being quantised, or of one like it."""

_STEPS = 1000  # Of progress.
_NOT_MEASURED = "it was not measured: the model with open shapes and no slots has no such weight"
_log = logging.getLogger("arena")


def quantize(
    model: ir.Model,
    bits: int,
    *,
    block: int = 32,
    max_error: float | None = None,
    skip: Iterable[str] = (),
    samples: SamplesLike | None = None,
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Round the learned matrices and tables of `model` to 4 or 8 bits, in place, for onnxruntime.

    Each `block` weights of a row share a scale. A weight whose relative RMS error passes
    `max_error` is rolled back, tried at 8 bits, and then left. `skip` holds names or patterns
    (`"*lm_head*"`) of weights or nodes to leave. If this raises, the model is as it was.

    `samples` are real inputs: feeds, or an .npz file. Rounding then makes up for its errors on
    them, and the report has the `error` of the outputs. With a `tolerance` for that error, weights
    go back to 8 bits, and then to floats, until it holds.

    Without samples, this reads each weight once, in constant memory, and the codes stay lazy.
    """
    from arena._graph.model import serialize

    settings = Settings.of(
        bits, block=block, max_error=max_error, skip=skip, samples=samples, tolerance=tolerance
    )
    with editing(model) as program:
        calibrator = _calibrating(program.ctx, lambda: serialize(model), settings)
        return quantize_program(program, settings, progress, read, calibrator)


def quantize_program(
    program: Program,
    settings: Settings,
    progress: Progress | None = None,
    memo: Memo = read,
    calibrator: Calibrator | None = None,
) -> QuantizeReport:
    """The pass. Apart from calibration, it reads weights only through `memo`."""
    if program.is_for_training:
        raise ValueError("the model is made for training, which needs its weights as floats")
    ctx, before = program.ctx, program.stored_bytes()
    report = QuantizeReport(weights=[], bytes_before=before, bytes_after=before)
    with transaction(ctx, progress) as change:
        calibration, first = None, 0
        if settings.samples:
            calibrator = calibrator or _calibrating(ctx, lambda: to_proto(program), settings)
            first = _STEPS * 9 // 10
            calibration = calibrator(lambda done, n: change.progress(first * done // n, _STEPS))
            report.error = calibration.error
        weights, plan = weights_of(program, settings, memo), {}
        choices = calibration.choices_for(weights) if calibration else [None] * len(weights)
        for done, (weight, choice) in enumerate(zip(weights, choices, strict=True)):
            change.progress(first + (_STEPS - first) * done // len(weights), _STEPS)
            outcome, rounded = _round(weight, choice, settings, memo, report.error is not None)
            report.weights.append(outcome)
            if rounded:
                plan[weight] = rounded
        change.progress(_STEPS, _STEPS)
        if plan:
            change.commit(lambda: replace_uses(program, plan, settings))
    if not plan:
        _log.warning("bits=%d: %s", settings.bits, NOTHING_FOUND)
    report.bytes_after = program.stored_bytes()
    return report


def _calibrating(
    ctx: arena.Context, model: Callable[[], Serialized], settings: Settings
) -> Calibrator:
    def calibrator(progress: Progress) -> Calibration:
        from arena.onnx.quantization.calibration import calibrate

        return calibrate(ctx, model(), settings, progress)

    return calibrator


def _round(
    weight: Weight, choice: Choice | None, settings: Settings, memo: Memo, is_measured: bool
) -> tuple[Outcome, Rounded | None]:
    if choice is None or weight.reason_to_leave:
        outcome, rounded = nearest(weight, settings, memo)
        if rounded and is_measured:  # Rounding it would make the report's error false.
            return Outcome(weight.name, None, None, _NOT_MEASURED), None
        return outcome, rounded
    bits, detail, rounded = choice
    if bits and not rounded:
        rounded = weight.rounded(bits, settings, memo)
    return Outcome(weight.name, bits, rounded.error if rounded else None, detail), rounded
