"""Lays variants out over one file of weights, with nothing in them that depends on a CPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from onnx import ModelProto, TensorProto, helper, numpy_helper

from arena import Blob, Context
from arena._graph.protos import external_fields, initializers, place_of, set_external
from arena._host import mapping
from arena._host.files import Piece
from arena._targets import Note
from arena._targets.onnxruntime import machine, restoring
from arena._targets.onnxruntime.ops.operators import OLDEST_OPSET
from arena._targets.onnxruntime.weights import lift

ALIGNMENT = 64

_STAMP_BYTES = 32
_CHECK = "arena.bundle"
_REFUSAL = "the file of weights is incomplete, or from another bundle: copy the whole bundle again"


class _Weight(NamedTuple):
    """Bytes of a file whose name stands for its content, and how they were rearranged."""

    file: str
    offset: int
    length: int
    arrangement: str


@dataclasses.dataclass
class Layout:
    file: str
    """Named after the stamp, so that a graph never finds another bundle's weights."""
    stamp: bytes
    """Stands for all the weights. The file begins and ends with it."""
    size: int
    pieces: list[Piece]
    graphs: dict[str, bytes]
    notes: dict[str, dict[str, Any]]


def lay_out(ctx: Context, variants: Mapping[str, tuple[Path, Note]]) -> Layout:
    """Reads the graphs, and streams the weights once. The pieces are lazy."""
    models: dict[str, ModelProto] = {}
    notes, digests = {}, dict[_Weight, bytes]()
    blobs, users = dict[bytes, Blob](), list[tuple[TensorProto, bytes]]()
    for name, (path, note) in variants.items():
        own = _graphs(name, path, note)
        for model in own.values():
            lift(model)
            for tensor in filter(place_of, initializers(model)):
                weight = _weight_of(tensor)
                blob = restoring.restore(model, tensor, _mapped(ctx, path.parent, weight))
                # By content, since a store and a bundle know one weight by different names.
                digest = digests[weight] = digests.get(weight) or _digest(blob)
                blobs[digest] = blob
                users.append((tensor, digest))
        models |= own
        notes[name] = {field: note[field] for field in ("target", "kernels", "adapters", "report")}
        notes[name] |= {"portable": [*own][-1] if len(own) > 1 else None, "bound_to": None}

    stamp = blake3(b"".join(blobs)).digest(_STAMP_BYTES)
    file = f"weights-{stamp[:8].hex()}.bin"
    pieces: list[Piece] = [stamp]
    offsets, end = {}, len(stamp)
    for digest, blob in blobs.items():
        pieces += bytes(padding := -end % ALIGNMENT), blob
        offsets[digest], end = end + padding, end + padding + blob.nbytes
    pieces += bytes(padding := -end % ALIGNMENT), stamp
    for tensor, digest in users:
        place = {"location": file, "offset": offsets[digest], "length": blobs[digest].nbytes}
        set_external(tensor, place)
    for model in models.values():
        _guard(model, file, stamp, end + padding)
    graphs = {name: model.SerializeToString() for name, model in models.items()}
    return Layout(file, stamp, end + padding + len(stamp), pieces, graphs, notes)


def _graphs(name: str, path: Path, note: Note) -> dict[str, ModelProto]:
    """The optimised graph comes along if it runs on any CPU, and needs no weights of its own."""
    portable = _read(path.with_name(note["portable"] or path.name))
    if machine.is_bound(portable):
        raise ValueError(
            f"{name!r} was compiled by an older arena, for one kind of CPU: compile it again"
        )
    if note["portable"] and not note["bound_to"]:
        optimised = _read(path)
        if _weights_of(optimised) <= _weights_of(portable):
            return {f"{name}.onnx": optimised, f"{name}.portable": portable}
    return {f"{name}.onnx": portable}


def _read(path: Path) -> ModelProto:
    """Without the check of a bundle that it may come from."""
    model = ModelProto.FromString(path.read_bytes())
    for parts in model.graph.initializer, model.graph.input:
        while parts and parts[-1].name.startswith(_CHECK):
            del parts[-1]
    while (nodes := model.graph.node) and nodes[-1].output[0].startswith(_CHECK):
        del nodes[-1]
    return model


def _weights_of(model: ModelProto) -> set[_Weight]:
    return {_weight_of(tensor) for tensor in initializers(model) if place_of(tensor)}


def _weight_of(tensor: TensorProto) -> _Weight:
    fields = external_fields(tensor)
    offset, length = int(fields.get("offset", 0)), int(fields["length"])
    return _Weight(fields["location"], offset, length, restoring.arrangement_of(tensor))


def _mapped(ctx: Context, folder: Path, weight: _Weight) -> Blob:
    whole = mapping.map_unchanging(ctx, folder / weight.file)
    return whole[weight.offset : weight.offset + weight.length]


def _digest(blob: Blob) -> bytes:
    hasher = blake3()
    for chunk in blob.chunks():
        hasher.update(chunk.data)
    return hasher.digest()


def _guard(model: ModelProto, file: str, stamp: bytes, offset: int) -> None:
    """Add nodes that fail unless the file ends with the stamp, for programs that open no manifest.

    The last four bytes, less what they should be, index a list of one.
    """
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not opsets:
        model.opset_import.add(domain="", version=OLDEST_OPSET)
    elif max(opsets) < OLDEST_OPSET:
        return  # onnxruntime runs a few such models, but no Sub in them.
    graph = model.graph
    found = TensorProto(name=f"{_CHECK}.found", data_type=TensorProto.INT32, dims=[1])
    set_external(found, {"location": file, "offset": offset + len(stamp) - 4, "length": 4})
    expected = numpy_helper.from_array(np.frombuffer(stamp[-4:], "<i4"), f"{_CHECK}.expected")
    graph.initializer.extend([found, expected])
    if model.ir_version < 4:
        for tensor in found, expected:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, [1]))
    index = f"{_CHECK}.difference"
    graph.node.append(helper.make_node("Sub", [found.name, expected.name], [index]))
    graph.node.append(helper.make_node("Gather", [expected.name, index], [_CHECK], _REFUSAL))
