"""Builds a variant for onnxruntime: stores the weights, optimises, packs, and tries the result."""

from __future__ import annotations

from contextlib import suppress

from onnx import ModelProto

from arena import FormatError
from arena._graph.protos import initializers, place_of, set_external
from arena._targets import Job, Note
from arena._targets.onnxruntime import machine, packing, segments
from arena._targets.onnxruntime.loading import Rejected, load
from arena._targets.onnxruntime.optimizer import optimize
from arena._targets.onnxruntime.restoring import Restorer
from arena._targets.onnxruntime.sessions import check_encoding, runtime
from arena._targets.onnxruntime.weights import Weights, lift, separate
from arena._targets.progress import COMPUTING, PREPARING
from arena.store.entries import Entry


def build(job: Job) -> Note:
    check_encoding(job.entries.folder)
    portable = job.model.proto
    external = separate(job.model)
    if job.with_open_shapes and segments.is_heavy(portable.graph):
        # The optimiser would make all those weights again for each shape.
        with suppress(Rejected):
            return _build_like(job.with_open_shapes(), job)

    # Weights wait outside the store until they are packed, so other shapes wait for the first.
    with job.keys.claim(job.weights_key, job.hold) as first:
        weights = Weights(job)
        for weight in job.progress.counting(COMPUTING, external):
            weights.stage(weight.message, weight.data)
        restorer = Restorer(portable)
        optimised = _optimised(job, portable, weights, restorer)
        restorer.rewrite(weights.is_stored)
        for tensor in filter(place_of, initializers(portable)):
            set_external(tensor, weights.store(tensor))
        if not first.found:
            first.publish(None)
    job.claim.refer(first.entry)
    try:
        if optimised is not None:
            load(optimised, optimize=False, folder=job.entries.folder)
    except Rejected:  # onnxruntime saves some graphs that it cannot load again.
        optimised = None
    return _write(job, portable, optimised)


def _optimised(
    job: Job, portable: ModelProto, weights: Weights, restorer: Restorer
) -> ModelProto | None:
    """The graph as onnxruntime would run it here, with its weights in the store.

    None where only a session can optimise it: one with a library of custom operators, say.
    """
    with weights.in_sources():
        try:
            model = optimize(portable, job.claim.folder, restorer.watching(weights.stage_made))
        except Rejected as rejected:
            if rejected.is_for_lack_of_a_kernel:
                return None
            raise FormatError(f"onnxruntime cannot open the variant: {rejected}") from None
    machine.guard(model)
    jobs = job.progress.counting(PREPARING, packing.jobs(model))
    packed = [pair for each in jobs for pair in weights.pack(each)]
    fields = {id(tensor): each for tensor, each in packed}  # An id lasts while `packed` does.
    for tensor in filter(place_of, initializers(model)):
        set_external(tensor, fields.get(id(tensor)) or weights.store(tensor))
    lift(model)
    return model


def _build_like(base: Entry, job: Job) -> Note:
    """Give this variant's shapes to the inputs and outputs of one that left them open."""
    if not base.note["portable"]:
        raise Rejected("there is no optimised graph to share")
    fixed = job.model.proto.graph
    types = {value.name: value.type for value in (*fixed.input, *fixed.output)}
    paths = base.path.with_name(base.note["portable"]), base.path
    portable, optimised = (ModelProto.FromString(path.read_bytes()) for path in paths)
    for graph in portable.graph, optimised.graph:
        for value in (*graph.input, *graph.output):
            value.type.CopyFrom(types.get(value.name, value.type))
    load(optimised, optimize=False, folder=job.entries.folder)  # A branch may not take them.
    job.claim.refer(base)
    return _write(job, portable, optimised)


def _write(job: Job, portable: ModelProto, optimised: ModelProto | None) -> Note:
    message = portable.SerializeToString()
    if optimised is None:
        job.claim.path.write_bytes(message)
        return {"portable": None, "bound_to": None}
    with job.entries.claim(job.entries.digest("graph", message), job.hold, suffix=".onnx") as twin:
        if not twin.found:
            twin.write(message)
            twin.publish(None)
    job.claim.refer(twin.entry)
    job.claim.path.write_bytes(optimised.SerializeToString())
    bound_to = runtime() if machine.is_bound(optimised) else None
    return {"portable": twin.entry.path.name, "bound_to": bound_to}
