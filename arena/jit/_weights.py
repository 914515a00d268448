"""Brings a variant's weights into the store, one at a time, each in its final form."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnx import ModelProto, TensorProto

from arena import Blob, FormatError
from arena._graph.protos import Place, external_fields, place_of, set_external
from arena._host import recipes
from arena._targets.onnxruntime import packing
from arena._targets.onnxruntime.saving import Rejected, location_of
from arena.jit._request import runtime
from arena.store.entries import Draft, Entries, Entry, Hold

SMALLEST = 4096  # Bytes. A smaller weight takes less room in the graph than in a file.


class Weights:
    """The weights of the variant that is written to `draft`.

    Which form a weight needs is known only after the optimiser has run, and that reads the weights.
    So a new one waits in the model's own file, or else in the draft's folder, and enters the store
    with its packed form.
    """

    def __init__(self, entries: Entries, hold: Hold, draft: Draft) -> None:
        self._entries, self._hold, self._draft = entries, hold, draft
        self._keys: dict[Place, bytes] = {}
        self._places: dict[bytes, Place] = {}
        self._in_source: dict[bytes, Blob] = {}
        self._stored: dict[bytes, tuple[Entry, int]] = {}  # With the offset of the plain bytes.

    def stage(self, tensor: TensorProto, data: Blob | bytes) -> None:
        """Point `tensor` at a file that has `data`, which is computed only if the store has not."""
        entries = self._entries
        if isinstance(data, Blob):
            key, length = entries.digest("weight", "blob", entries.blob_key(data)), data.nbytes
        else:
            key, length = entries.digest("weight", "bytes", data), len(data)
        if key not in self._places:
            if entry := entries.find(key, self._hold):
                self._note_stored(key, entry, entry.note)
            elif isinstance(data, Blob) and (place := self._unclaimed_place(data)):
                self._in_source[key] = data
                self._note_place(key, place)
            else:
                _write(data, path := self._draft.folder / key.hex())
                self._note_place(key, Place(location_of(path), 0))
        set_external(tensor, self._places[key]._asdict() | {"length": length})

    def stage_made(self, tensor: TensorProto) -> None:
        """The same for a weight of the optimiser's. Shape inference may read a list of int64."""
        if tensor.data_type != TensorProto.INT64 and len(data := tensor.raw_data) >= SMALLEST:
            self.stage(tensor, data)

    @contextmanager
    def lent(self, keys: Iterable[bytes] | None = None) -> Iterator[None]:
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

        def write(draft: Draft) -> object:
            with self.lent(keys.values()):
                return packing.pack(job, draft.path)

        job_key = self._entries.digest("packed", runtime(), described.SerializeToString())
        try:
            entry = self._entries.obtain(job_key, write, self._hold)
        except Rejected:
            return []
        self._draft.refer(entry)
        for name, key in keys.items():
            if key not in self._stored:
                offset = int(entry.note[name]["offset"])
                self._note_stored(key, self._entries.alias(key, entry, offset), offset)
        location = {"location": entry.path.name}
        return [
            (job.tensors[name], location | entry.note[name])
            for name in keys
            if any(job.tensors[name] is tensor for tensor in job.packed)
        ]

    def store(self, tensor: TensorProto) -> dict[str, object]:
        """Store a weight as it is, unless it came along with a packed one. Gives its fields."""
        key = self._key_of(tensor)

        def write(draft: Draft) -> int:
            if key in self._in_source:
                _write(self._in_source[key], draft.path)
            else:
                (self._draft.folder / key.hex()).rename(draft.path)
            return 0

        if key not in self._stored:
            entry = self._entries.obtain(key, write, self._hold)
            self._note_stored(key, entry, entry.note)
        entry, offset = self._stored[key]
        self._draft.refer(entry)
        length = external_fields(tensor)["length"]
        return {"location": entry.path.name, "offset": offset, "length": length}

    def _unclaimed_place(self, blob: Blob) -> Place | None:
        """A weight and its first rows start at one place, which can stand for only one of them."""
        place = _place_in_source(blob)
        return None if place in self._keys else place

    def _key_of(self, tensor: TensorProto) -> bytes:
        place = place_of(tensor)
        assert place is not None
        return self._keys[place]

    def _note_stored(self, key: bytes, entry: Entry, offset: int) -> None:
        self._stored[key] = entry, offset
        self._note_place(key, Place(location_of(entry.path), offset))
        self._in_source.pop(key, None)
        with suppress(FileNotFoundError):
            (self._draft.folder / key.hex()).unlink()

    def _note_place(self, key: bytes, place: Place) -> None:
        self._places[key], self._keys[place] = place, key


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
