"""Brings a variant's weights into the store, one at a time, each in its final form."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnx import ModelProto, TensorProto

from arena import Blob, FormatError
from arena._graph.io.message import Serialized, Weight, embed
from arena._graph.protos import (
    Place,
    external_fields,
    initializers,
    place_of,
    rename,
    set_external,
    subgraphs,
)
from arena._host import recipes
from arena._targets import Job
from arena._targets.onnxruntime import packing
from arena._targets.onnxruntime.loading import Rejected, location_of
from arena._targets.onnxruntime.sessions import runtime
from arena.store.entries import Entries, Entry

SMALLEST = 4096  # Bytes. A smaller weight takes less room in the graph than in a file.


def separate(model: Serialized) -> list[Weight]:
    """The weights that get files, marked as external. The others are copied into the model."""
    tensors = initializers(model.proto)
    candidates = set(map(id, tensors))
    external = [w for w in model.weights if id(w.message) in candidates and w.nbytes >= SMALLEST]
    chosen = {id(weight.message) for weight in external}
    embed(weight for weight in model.weights if id(weight.message) not in chosen)
    for weight in external:
        set_external(weight.message, {"location": "", "length": weight.nbytes})
    return external


def lift(model: ModelProto) -> None:
    """Move the subgraphs' external weights to the main graph.

    onnxruntime refuses one in a subgraph once its file has a second name, as after `cp -al`.
    """
    main = model.graph
    taken = {tensor.name for tensor in initializers(model)}
    names = (name for n in itertools.count() if (name := f"arena.lifted.{n}") not in taken)
    waiting = [main] if model.ir_version >= 4 else []
    while waiting:
        # Operators such as BeamSearch fail when their subgraphs read different outer values.
        standard = (node for node in waiting.pop().node if not node.domain)
        for graph in [inner for node in standard for inner in subgraphs(node)]:
            waiting.append(graph)
            # So does the fusion of a DequantizeLinear whose operands are outer ones.
            fused = (node.input for node in graph.node if node.op_type == "DequantizeLinear")
            staying = {value.name for value in (*graph.input, *graph.output)}.union(*fused)
            for index, tensor in reversed([*enumerate(graph.initializer)]):
                if place_of(tensor) and tensor.name not in staying:
                    rename(graph, {tensor.name: next(names)})
                    main.initializer.append(tensor)
                    del graph.initializer[index]


class Weights:
    """The weights of the variant that a job builds.

    Which form a weight needs is known only after the optimiser has run, and that reads the weights.
    So a new one waits in the model's own file, or else in the claim's folder, and enters the store
    with its packed form.
    """

    def __init__(self, job: Job) -> None:
        self._keys, self._hold, self._claim = job.keys, job.hold, job.claim
        self._key_at: dict[Place, bytes] = {}
        self._places: dict[bytes, Place] = {}
        self._in_source: dict[bytes, Blob] = {}
        self._stored: dict[bytes, tuple[Entry, int]] = {}  # With the offset of the plain bytes.

    def stage(self, tensor: TensorProto, data: Blob | bytes) -> None:
        """Point `tensor` at a file that has `data`, which is computed only if the store has not."""
        if isinstance(data, Blob):
            key, length = Entries.digest("weight", "blob", self._keys.blob_key(data)), data.nbytes
        else:
            key, length = Entries.digest("weight", "bytes", data), len(data)
        if key not in self._places:
            if entry := self._keys.find(key, self._hold):
                self._note_stored(key, entry, entry.note)
            elif isinstance(data, Blob) and (place := self._unclaimed_place(data)):
                self._in_source[key] = data
                self._note_place(key, place)
            else:
                _write(data, path := self._claim.folder / key.hex())
                self._note_place(key, Place(location_of(path), 0))
        set_external(tensor, self._places[key]._asdict() | {"length": length})

    def stage_made(self, tensor: TensorProto) -> None:
        """The same for a weight of the optimiser's. Shape inference may read a list of int64."""
        if tensor.data_type != TensorProto.INT64 and len(data := tensor.raw_data) >= SMALLEST:
            self.stage(tensor, data)

    @contextmanager
    def in_sources(self, keys: Iterable[bytes] | None = None) -> Iterator[None]:
        """For onnxruntime to read weights, or all of them. It finds the model's files by name."""
        chosen = [*self._in_source] if keys is None else self._in_source.keys() & keys

        def check() -> None:
            for key in chosen:
                if _place_in_source(self._in_source[key]) != (place := self._places[key]):
                    raise FormatError(f"/{place.location} changed after the compilation began")

        check()
        try:
            yield
        finally:
            check()

    def pack(self, job: packing.Job) -> list[tuple[TensorProto, dict[str, str]]]:
        """Store the job's weights with their packed forms. Gives the fields for the packed ones."""
        described = ModelProto()
        described.CopyFrom(job.model)
        tensors = job.model.graph.initializer
        keys = {tensor.name: self._key_of(tensor) for tensor in tensors if place_of(tensor)}
        for tensor, twin in zip(tensors, described.graph.initializer, strict=True):
            if key := keys.get(tensor.name):
                set_external(tensor, external_fields(tensor) | self._places[key]._asdict())
                set_external(twin, {"location": key.hex()})

        job_key = Entries.digest("packed", *runtime().values(), described.SerializeToString())
        with self._keys.claim(job_key, self._hold) as claim:
            if not claim.found:
                try:
                    with self.in_sources(keys.values()):
                        fields = packing.pack(job, claim.path)
                except Rejected:
                    return []
                claim.publish(fields)
        entry = claim.entry
        self._claim.refer(entry)
        for name, key in keys.items():
            if key not in self._stored:
                offset = int(entry.note[name]["offset"])
                self._note_stored(key, self._keys.alias(key, entry, offset), offset)
        location = {"location": entry.path.name}
        return [
            (job.tensors[name], location | entry.note[name])
            for name in keys
            if any(job.tensors[name] is tensor for tensor in job.packed)
        ]

    def store(self, tensor: TensorProto) -> dict[str, object]:
        """Store a weight as it is, unless it came along with a packed one. Gives its fields."""
        key = self._key_of(tensor)
        if key not in self._stored:
            with self._keys.claim(key, self._hold) as claim:
                if not claim.found:
                    if key in self._in_source:
                        claim.write(self._in_source[key])
                    else:
                        (self._claim.folder / key.hex()).rename(claim.path)
                    claim.publish(0)
            self._note_stored(key, claim.entry, claim.entry.note)
        entry, offset = self._stored[key]
        self._claim.refer(entry)
        length = external_fields(tensor)["length"]
        return {"location": entry.path.name, "offset": offset, "length": length}

    def is_stored(self, tensor: TensorProto) -> bool:
        return self._key_of(tensor) in self._stored

    def _unclaimed_place(self, blob: Blob) -> Place | None:
        """A weight and its first rows start at one place, which can stand for only one of them."""
        place = _place_in_source(blob)
        return None if place in self._key_at else place

    def _key_of(self, tensor: TensorProto) -> bytes:
        place = place_of(tensor)
        assert place is not None
        return self._key_at[place]

    def _note_stored(self, key: bytes, entry: Entry, offset: int) -> None:
        self._stored[key] = entry, offset
        self._note_place(key, Place(location_of(entry.path), offset))
        self._in_source.pop(key, None)
        with suppress(FileNotFoundError):
            (self._claim.folder / key.hex()).unlink()

    def _note_place(self, key: bytes, place: Place) -> None:
        self._places[key], self._key_at[place] = place, key


def _place_in_source(blob: Blob) -> Place | None:
    """Where the blob's bytes lie, if they are in a file that still has its name."""
    if extent := recipes.file_range(blob):
        location = location_of(extent.path)
        with suppress(OSError):
            is_same = os.path.samestat(os.stat(extent.path), os.fstat(extent.descriptor))
            if is_same and location.isprintable():  # A message takes no other text.
                return Place(location, extent.offset)
    return None


def _write(data: Blob | bytes, path: Path) -> None:
    with open(path, "wb") as file:
        if isinstance(data, Blob):
            data.write_to(file, 0)
        else:
            file.write(data)
