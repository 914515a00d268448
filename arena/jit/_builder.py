"""Builds a variant that the store lacks: transforms, optimises, packs, and writes its graph."""

from __future__ import annotations

import dataclasses
import functools
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto

from arena import Blob, Context, FoldPolicy
from arena._graph.io.message import Weight, embed
from arena._graph.io.reading import opened
from arena._graph.protos import initializers, place_of, set_external
from arena._targets.onnxruntime import packing, segments
from arena._targets.onnxruntime.optimizer import optimize
from arena._targets.onnxruntime.saving import Rejected
from arena.jit._meter import COMPUTING, FOLDING, PACKING, Meter
from arena.jit._request import Request
from arena.jit._weights import SMALLEST, Weights
from arena.onnx.pipeline import transform_file
from arena.store.entries import Draft, Entries, Entry, Hold


def data_files(ctx: Context, path: Path) -> list[str]:
    """The files that the model names, relative to its folder."""
    with ctx.speculate(), opened(ctx, path) as source:
        source.detach_all(source.proto)
    return [os.path.relpath(file, path.parent) for file in source.files[1:]]


class Builder:
    """Transforms the model when it is made. That reads the graph, and leaves the weights lazy."""

    def __init__(
        self, request: Request, ctx: Context, entries: Entries, hold: Hold, progress: Meter
    ) -> None:
        self._request, self._entries, self._hold = request, entries, hold
        self._progress = progress
        self._answers: list[Entry] = []
        transformed = transform_file(
            ctx,
            request.path,
            request.options,
            _policy(request),
            progress=functools.partial(progress.report, FOLDING),
            memo=self._remembered,
        )
        self._model = transformed.proto
        self._external = _separate(self._model, transformed.weights)

    def is_rewritten_heavily(self) -> bool:
        """Whether onnxruntime's optimiser makes more weights than is worth doing for each shape."""
        return not self._request.is_portable and segments.is_heavy(self._model.graph)

    def write(self, draft: Draft) -> None:
        weights = Weights(self._entries, self._hold, draft)
        for weight in self._progress.counting(COMPUTING, self._external):
            weights.stage(weight.message, weight.data)

        model, jobs = self._model, []
        if not self._request.is_portable:
            # What onnxruntime rejects here, a session with a custom operator's library may run.
            with suppress(Rejected), weights.lent():
                model = optimize(model, draft.folder, weights.stage_made)
                jobs = packing.jobs(model)
        packed = [
            pair for job in self._progress.counting(PACKING, jobs) for pair in weights.pack(job)
        ]
        fields = {id(tensor): each for tensor, each in packed}
        for tensor in filter(place_of, initializers(model)):
            set_external(tensor, fields.get(id(tensor)) or weights.store(tensor))
        self._finish(model, draft)

    def write_like(self, base: Entry, draft: Draft) -> None:
        """Give this variant's shapes to the inputs and outputs of one that left them open."""
        model = ModelProto.FromString(base.path.read_bytes())
        graph, fixed = model.graph, self._model.graph
        types = {value.name: value.type for value in (*fixed.input, *fixed.output)}
        for value in (*graph.input, *graph.output):
            value.type.CopyFrom(types.get(value.name, value.type))
        draft.refer(base)
        self._finish(model, draft)

    def _finish(self, model: ModelProto, draft: Draft) -> None:
        draft.refer(*self._answers)
        draft.path.write_bytes(model.SerializeToString())

    def _remembered(self, blob: Blob) -> NDArray[np.generic]:
        """A small answer about a large weight, such as whether it is finite, found only once."""

        def answer(draft: Draft) -> str:
            draft.path.touch()
            return blob.numpy().tobytes().hex()

        key = self._entries.digest("answer", self._entries.blob_key(blob))
        entry = self._entries.obtain(key, answer, self._hold)
        self._answers.append(entry)
        return np.frombuffer(bytes.fromhex(entry.note), blob.dtype).reshape(blob.shape)


def _policy(request: Request) -> FoldPolicy:
    """onnxruntime would transpose a tied table itself, with three copies in memory."""
    policy = request.policy
    if request.options.bits or "Transpose" in policy.skip:  # Quantised, it needs no transpose.
        return policy
    return dataclasses.replace(policy, force={*policy.force, "Transpose"})


def _separate(model: ModelProto, weights: list[Weight]) -> list[Weight]:
    """The weights that get files, marked as external. The others are copied into the model."""
    tensors: list[TensorProto] = initializers(model)
    candidates = set(map(id, tensors))
    external = [w for w in weights if id(w.message) in candidates and w.nbytes >= SMALLEST]
    chosen = {id(weight.message) for weight in external}
    embed(weight for weight in weights if id(weight.message) not in chosen)
    for weight in external:
        set_external(weight.message, {"location": "", "length": weight.nbytes})
    return external
