"""The path of every compilation: key, look-up, build. A hit imports nothing of onnx."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from arena import Blob, Context
from arena._targets import Job
from arena._targets.progress import TRANSFORMING, Meter
from arena.jit import _log
from arena.jit._request import Key, Request
from arena.store.entries import Claim, Entries, Entry, Hold, RecipeKeys

if TYPE_CHECKING:
    from arena.onnx.quantization.rounding import Calibrator

_INPUTS = "dims", "shapes", "values"


@dataclasses.dataclass(frozen=True)
class Compilation:
    """Finds or builds variants in one store. All that it finds or makes goes into `hold`."""

    ctx: Context
    entries: Entries
    keys: RecipeKeys
    """Its claims publish nothing under the key of a source that has changed meanwhile."""
    hold: Hold
    progress: Meter

    def run(self, request: Request) -> Entry:
        listing = request.list_data_files(self.ctx, self.keys, self.hold)
        key = request.key(self.keys, listing.note)
        entry = self._find_or_build(request, key, listing)
        # A fold that did not fit in one budget may fit in a larger one, which gets its own variant.
        if (entry.note["too_small_budget"] or math.inf) < (self.ctx.budget or math.inf):
            machine = key.machine | {"the budget": str(self.ctx.budget)}
            return self._find_or_build(request, dataclasses.replace(key, machine=machine), listing)
        return entry

    def _find_or_build(self, request: Request, key: Key, listing: Entry) -> Entry:
        with self.keys.claim(key.digest("variant"), self.hold, request.target.suffix) as claim:
            if claim.found:
                _log.hit(request)
            else:
                _log.miss(request, key, self.entries)
                claim.refer(listing)
                claim.publish(self._build(request, key, claim))
        return claim.entry

    def _build(self, request: Request, key: Key, claim: Claim) -> dict[str, Any]:
        from arena.onnx.adapters.table import METADATA_KEY
        from arena.onnx.pipeline import transform_file

        target = request.target
        options, policy = target.adjust(request.options, request.policy)
        variant = transform_file(
            self.ctx,
            request.path,
            options,
            policy,
            progress=functools.partial(self.progress.report, TRANSFORMING),
            memo=self._remembered,
            calibrator=self._calibrator(request, key, claim),
            last_pass=target.lower,
        )
        unshaped = functools.partial(self.run, request.with_open_shapes())
        has_shapes = options.dims or options.shapes
        job = Job(
            variant.model,
            self.ctx,
            self.entries,
            self.keys,
            self.hold,
            claim,
            self.progress,
            weights_key=key.digest("weights", without=_INPUTS),
            with_open_shapes=unshaped if has_shapes else None,
        )
        lacked_memory = any(left.reason == "memory" for left in variant.report.left)
        metadata = {entry.key: entry.value for entry in variant.proto.metadata_props}
        return {
            **target.build(job),
            "adapters": metadata.get(METADATA_KEY),
            "target": request.target_name,
            "label": _log.label(request, key),
            "parts": key.parts,
            "too_small_budget": self.ctx.budget if lacked_memory else None,
            "report": variant.report.to_dict(),
        }

    def _calibrator(self, request: Request, key: Key, claim: Claim) -> Calibrator | None:
        """All shapes and adapter slots share one calibration, that of the model with neither."""
        options, policy = request.target.adjust(request.with_open_shapes().options, request.policy)
        if not (options.quantization and options.quantization.samples):
            return None
        from arena.jit._calibration import StoredCalibration
        from arena.onnx.pipeline import transform_file

        floats = dataclasses.replace(options, quantization=None, slots=[])
        unused = "dims", "shapes", "adapters", *(() if options.adapter else ["adapter_root"])
        arguments = self.ctx, request.path, floats, policy
        return StoredCalibration(
            *(self.ctx, self.entries, self.keys, self.hold, claim),
            key=key.digest("calibration", without=unused),
            settings=options.quantization,
            target=request.target,
            memo=self._remembered,
            read_model=lambda: transform_file(*arguments, memo=self._remembered).model,
        )

    def _remembered(self, question: Blob) -> NDArray[Any]:
        """A small answer about a large weight, such as whether it is finite, found only once."""
        key = self.keys.blob_key(question)
        if (answer := self.keys.recall(key)) is None:
            self.keys.remember(key, answer := question.numpy().tobytes().hex())
        return np.frombuffer(bytes.fromhex(answer), question.dtype).reshape(question.shape)
