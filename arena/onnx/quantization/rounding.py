"""The pass, and the public call that applies it to an onnx_ir model."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

from arena._graph.data import Memo, read
from arena._graph.editing import editing
from arena._graph.ir import Op
from arena._graph.program import Program
from arena._host.files import Progress
from arena._host.transaction import transaction
from arena.onnx.quantization._blocks import Rounded, round_to_nearest
from arena.onnx.quantization._nodes import DOMAIN, QuantizedWeight
from arena.onnx.quantization._report import NOTHING_FOUND, Outcome, QuantizeReport
from arena.onnx.quantization._selection import Weight, weights_of
from arena.onnx.quantization._settings import Settings

if TYPE_CHECKING:
    import onnx_ir as ir

_log = logging.getLogger("arena")


def quantize(
    model: ir.Model,
    bits: int,
    *,
    block: int = 32,
    max_error: float | None = None,
    skip: Iterable[str] = (),
) -> QuantizeReport:
    """Round the learned matrices and tables of `model` to 4 or 8 bits, in place, for onnxruntime.

    Each `block` weights of a row share a scale. A weight whose relative RMS error passes
    `max_error` is rolled back, tried at 8 bits, and then left. `skip` holds names or patterns
    (`"*lm_head*"`) of weights or nodes to leave. If this raises, the model is as it was.

    Reads each weight once for each trial, in constant memory. The codes stay lazy.
    """
    settings = Settings.of(bits, block=block, max_error=max_error, skip=skip)
    with editing(model) as program:
        return quantize_program(program, settings)


def quantize_program(
    program: Program, settings: Settings, progress: Progress | None = None, memo: Memo = read
) -> QuantizeReport:
    """The pass. It reads weights only through `memo`, and `progress` counts their bytes."""
    if program.is_for_training:
        raise ValueError("the model is made for training, which needs its weights as floats")
    before, outcomes, replacements = program.stored_bytes(), [], dict[Op, list[Op]]()
    with transaction(program.ctx, progress) as change:
        weights = weights_of(program, settings, memo)
        done, total = 0, sum(weight.rows.nbytes for weight in weights)
        for weight in weights:
            change.progress(done, total)
            outcome, rounded = _round(weight, settings, memo)
            outcomes.append(outcome)
            if rounded:
                new = QuantizedWeight(weight, rounded, settings, weight.uses[0].weight.body)
                replacements |= {use.op: new.ops_for(use) for use in weight.uses}
            done += weight.rows.nbytes
        change.progress(total, total)
        if replacements:
            change.commit(lambda: None)
    if replacements:
        program.import_opset(DOMAIN, 1)
        for body in program.bodies():
            body.ops = [new for op in body.ops for new in replacements.get(op, [op])]
        program.prune()
    else:
        _log.warning("bits=%d: %s", settings.bits, NOTHING_FOUND)
    return QuantizeReport(weights=outcomes, bytes_before=before, bytes_after=program.stored_bytes())


def _round(weight: Weight, settings: Settings, memo: Memo) -> tuple[Outcome, Rounded | None]:
    """Try ever more bits. Each trial is a speculation, so one that fails leaves no blob."""
    ctx, name, limit = weight.rows.context, weight.name, settings.max_error
    if weight.reason_to_leave:
        return Outcome(name, None, None, weight.reason_to_leave), None
    is_kept = weight.is_output_layer and settings.bits < 8
    detail = "it is the output layer" if is_kept else ""
    for bits in [8] if is_kept else sorted({settings.bits, 8}):
        with ctx.speculate() as trial:
            rounded = round_to_nearest(
                weight.rows, bits, settings.block, memo, half_scales=settings.arena_kernels
            )
            if rounded is None:
                return Outcome(name, None, None, "it holds NaN or infinity"), None
            if limit is None or rounded.error <= limit:
                ctx.commit(trial)
                return Outcome(name, bits, rounded.error, detail), rounded
        detail = f"its error is {rounded.error:.3g} at {bits} bits, over {limit:g}"
    return Outcome(name, None, rounded.error if rounded else None, detail), None
