"""Brings a variant's weights into the store, one at a time, each in its final form."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from onnx import ModelProto, TensorProto

from arena import Blob
from arena.jit._request import runtime
from arena.onnx._runtime import packing
from arena.onnx._runtime.graphs import Place, external_fields, place_of, set_external
from arena.onnx._runtime.saving import Rejected
from arena.store.entries import Draft, Entries, Entry, Hold

SMALLEST = 4096  # Bytes. A smaller weight takes less room in the graph than in a file.


class Weights:
    """The weights of the variant that is written to `draft`.

    Which form a weight needs is known only after the optimiser has run, and that reads the weights.
    So a new one waits in the draft's folder, and enters the store with its packed form.
    """

    def __init__(self, entries: Entries, hold: Hold, draft: Draft) -> None:
        self._entries, self._hold, self._draft = entries, hold, draft
        self.root = Path(os.path.commonpath([entries.folder, draft.folder]))
        self._keys: dict[Place, bytes] = {}
        self._places: dict[bytes, Place] = {}
        self._stored: dict[bytes, tuple[Entry, int]] = {}  # With the offset of the plain bytes.

    def stage(self, tensor: TensorProto, data: Blob | bytes) -> None:
        """Point `tensor` at a file that has `data`, which is computed only if the store has not."""
        entries = self._entries
        is_blob = isinstance(data, Blob)
        identity = entries.blob_key(data) if isinstance(data, Blob) else data
        key = entries.digest("weight", "blob" if is_blob else "bytes", identity)
        if key not in self._places:
            if entry := entries.find(key, self._hold):
                self._note_stored(key, entry, entry.note)
            else:
                path = self._draft.folder / key.hex()
                with open(path, "wb") as file:
                    data.write_to(file, 0) if isinstance(data, Blob) else file.write(data)
                self._note_place(key, path, 0)
        length = data.nbytes if isinstance(data, Blob) else len(data)
        set_external(tensor, self._places[key]._asdict() | {"length": length})

    def stage_made(self, tensor: TensorProto) -> None:
        """The same for a weight of the optimiser's. Shape inference may read a list of int64."""
        if tensor.data_type != TensorProto.INT64 and len(data := tensor.raw_data) >= SMALLEST:
            self.stage(tensor, data)

    def pack(self, job: packing.Job) -> list[tuple[TensorProto, dict[str, str]]]:
        """Store the job's weights with their packed forms. Gives the fields for the packed ones."""
        described = ModelProto()
        described.CopyFrom(job.model)
        keys = {t.name: self._key_of(t) for t in job.model.graph.initializer if place_of(t)}
        for tensor, twin in zip(
            described.graph.initializer, job.model.graph.initializer, strict=True
        ):
            if key := keys.get(tensor.name):
                set_external(tensor, {"location": key.hex()})
                set_external(twin, external_fields(twin) | self._places[key]._asdict())
        try:
            entry = self._entries.obtain(
                self._entries.digest("packed", runtime(), described.SerializeToString()),
                lambda draft: packing.pack(job, self.root, draft.path),
                self._hold,
            )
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
        if key not in self._stored:

            def move(draft: Draft) -> int:
                (self._draft.folder / key.hex()).rename(draft.path)
                return 0

            entry = self._entries.obtain(key, move, self._hold)
            self._note_stored(key, entry, entry.note)
        entry, offset = self._stored[key]
        self._draft.refer(entry)
        length = external_fields(tensor)["length"]
        return {"location": entry.path.name, "offset": offset, "length": length}

    def _key_of(self, tensor: TensorProto) -> bytes:
        place = place_of(tensor)
        assert place is not None
        return self._keys[place]

    def _note_stored(self, key: bytes, entry: Entry, offset: int) -> None:
        self._stored[key] = entry, offset
        self._note_place(key, entry.path, offset)
        with suppress(FileNotFoundError):
            (self._draft.folder / key.hex()).unlink()

    def _note_place(self, key: bytes, path: Path, offset: int) -> None:
        place = self._places[key] = Place(str(path.relative_to(self.root)), offset)
        self._keys[place] = key
