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
from arena.store.entries import Entries, Entry, Hold

if TYPE_CHECKING:
    from arena.store.entries import Claim

_INPUTS = "dims", "shapes", "values"


@dataclasses.dataclass(frozen=True)
class Compilation:
    """Finds or builds variants in one store. All that it finds or makes goes into `hold`."""

    ctx: Context
    entries: Entries
    hold: Hold
    progress: Meter

    def run(self, request: Request) -> Entry:
        listing = request.list_data_files(self.ctx, self.entries, self.hold)
        key = request.key(self.entries, listing)
        entry = self._find_or_build(request, key, listing)
        # A fold that did not fit in one budget may fit in a larger one, which gets its own variant.
        if (entry.note["too_small_budget"] or math.inf) < (self.ctx.budget or math.inf):
            machine = key.machine | {"the budget": str(self.ctx.budget)}
            return self._find_or_build(request, dataclasses.replace(key, machine=machine), listing)
        return entry

    def _find_or_build(self, request: Request, key: Key, listing: Entry) -> Entry:
        entries, suffix = self.entries, request.target.suffix
        with entries.claim(key.digest("variant"), self.hold, suffix) as claim:
            if claim.found:
                _log.hit(request)
            else:
                _log.miss(request, key, entries)
                note = self._build(request, key, claim)
                request.check_unchanged(entries, listing, key)
                claim.refer(listing)
                claim.publish(note)
        return claim.entry

    def _build(self, request: Request, key: Key, claim: Claim) -> dict[str, Any]:
        from arena.onnx.pipeline import transform_file

        target = request.target
        options, policy = target.adjust(request.options, request.policy)
        variant = transform_file(
            self.ctx,
            request.path,
            options,
            policy,
            progress=functools.partial(self.progress.report, TRANSFORMING),
            memo=functools.partial(self._remembered, claim),
            last_pass=target.lower,
        )
        unshaped = functools.partial(self.run, request.with_open_shapes())
        has_shapes = options.dims or options.shapes
        job = Job(
            variant.model,
            self.ctx,
            self.entries,
            self.hold,
            claim,
            self.progress,
            weights_key=key.digest("weights", without=_INPUTS),
            with_open_shapes=unshaped if has_shapes else None,
        )
        lacked_memory = any(left.reason == "memory" for left in variant.report.left)
        return {
            **target.build(job),
            "target": request.target_name,
            "label": _log.label(request, key),
            "parts": key.parts,
            "too_small_budget": self.ctx.budget if lacked_memory else None,
            "report": variant.report.to_dict(),
        }

    def _remembered(self, variant: Claim, question: Blob) -> NDArray[Any]:
        """A small answer about a large weight, such as whether it is finite, found only once."""
        key = self.entries.digest("answer", self.entries.blob_key(question))
        with self.entries.claim(key, self.hold) as claim:
            if not claim.found:
                claim.publish(question.numpy().tobytes().hex())
        variant.refer(claim.entry)
        answer = np.frombuffer(bytes.fromhex(claim.entry.note), question.dtype)
        return answer.reshape(question.shape)
