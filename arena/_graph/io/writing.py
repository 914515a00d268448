"""Writes a model: the graph through protobuf, the weights streamed around it."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import onnx

from arena import Blob
from arena._graph.io import wire
from arena._graph.io.message import Serialized, Weight, embed, walk
from arena._host.files import Piece, Progress, StrPath, naming_lock, replacing, write_pieces
from arena._host.mapping import files_under
from arena._host.paths import is_among
from arena._host.permissions import File

# Padding stays under 1% of a weight, which is why a smaller one gets less of it.
_CACHE_LINE, _CACHE_LINE_FROM = 64, 8 * 1024
_PAGE, _PAGE_FROM = 4096, 512 * 1024
_INLINE_OVERHEAD = 128  # At most, for each weight: its header, padding and longer lengths.
_DATA_TYPE_TAG = b"\x10"


def write(
    model: Serialized,
    path: StrPath,
    sources: Sequence[Path],
    *,
    external_data: bool | None = None,
    progress: Progress | None = None,
) -> tuple[Path, ...]:
    """Save a model that was read from `sources`: a file and its data files, or none."""
    if os.fspath(path).endswith(os.sep):  # Path would drop the slash, and a file would be made.
        raise IsADirectoryError(errno.EISDIR, "Is a folder: name a file to write", os.fspath(path))
    path = Path(path)
    proto, weights = model
    inline_size = proto.ByteSize() + sum(weight.nbytes + _INLINE_OVERHEAD for weight in weights)
    if external_data is None:
        external_data = inline_size > wire.MAX_SIZE or len(sources) > 1
    if not external_data and inline_size > wire.MAX_SIZE:
        raise ValueError(f"{path}: the model is over 2 GiB, so it needs external data")
    data_path = Path(f"{path}.data")
    targets = (path, data_path) if external_data else (path,)
    # The model that was loaded keeps its files, unless it is the one that is replaced.
    spared = sources if sources and sources[0].exists() and not is_among(path, sources[:1]) else ()
    for target in targets:
        if is_among(target, spared):
            raise ValueError(f"{target} is part of the model {sources[0]}. Choose another name.")
    mapped = files_under(weight.data for weight in weights if isinstance(weight.data, Blob))
    origins = [*sources, *mapped.values()]
    if external_data:
        _save_external(proto, weights, path, data_path, origins, progress)
    else:
        with replacing(path, sources=origins) as (file,):
            write_pieces(file, _inline_pieces(proto, weights), progress)
    _remove_bridges(path, data_path, spared)
    return targets


def _inline_pieces(proto: onnx.ModelProto, weights: list[Weight]) -> list[Piece]:
    """Each large weight is serialised as a placeholder, which the scanner then finds again."""
    secret = os.urandom(16)
    width = wire.LEAST_PAYLOAD - len(secret)
    placed = {secret + index.to_bytes(width): weight for index, weight in enumerate(weights)}
    for placeholder, weight in placed.items():
        weight.message.raw_data = placeholder
    skeleton = proto.SerializeToString()

    def read(start: int, end: int) -> bytes:
        return skeleton[start:end]

    def holds_placeholder(kind: str, field: wire.Field) -> bool:
        return skeleton.find(secret, field.body, field.end) >= 0

    def splice_in(field: wire.Field, offset: int) -> tuple[list[Piece], int]:
        weight = placed[read(field.body, field.end)]
        head = wire.header(wire.RAW_DATA, weight.nbytes)
        if weight.nbytes >= _CACHE_LINE_FROM:
            head = _padding(-(offset + len(head)) % _CACHE_LINE, weight.message) + head
        return [head, weight.data], len(head) + weight.nbytes

    payloads = wire.find_payloads(read, len(skeleton), holds_placeholder)
    assert len(payloads) == len(placed)
    return _joined(wire.splice(read, len(skeleton), payloads, splice_in))


def _padding(size: int, tensor: onnx.TensorProto) -> bytes:
    """Bytes that change nothing for any parser: the tensor's type, said again and again."""
    if size == 1:
        size += _CACHE_LINE
    two, three = (_DATA_TYPE_TAG + wire.varint(tensor.data_type, width) for width in (1, 2))
    return three * (size % 2) + two * (size // 2 - size % 2)


def _joined(pieces: list[Piece]) -> list[Piece]:
    """The same bytes in fewer writes."""
    joined: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, bytes | bytearray) and len(piece) < _CACHE_LINE_FROM:
            if not joined or not isinstance(joined[-1], bytearray):
                joined.append(bytearray())
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined


def _save_external(
    proto: onnx.ModelProto,
    weights: list[Weight],
    path: Path,
    data_path: Path,
    origins: Sequence[File],
    progress: Progress | None,
) -> None:
    pieces, offsets = _lay_out(proto, weights)

    def graph_over(data: Path) -> bytes:
        for weight, offset in offsets:
            weight.message.ClearField("external_data")
            weight.refer_to(data.name, offset)
        return proto.SerializeToString()

    if not (path.exists() and data_path.exists()):
        # Another writer may put a model there meanwhile.
        with contextlib.suppress(FileExistsError):
            with replacing(data_path, path, sources=origins, unless_all_exist=True) as files:
                write_pieces(files[0], pieces, progress)
                files[1].write(graph_over(data_path))
            return

    # Two files cannot be renamed at once. So the model first moves to a copy of the new weights
    # under a name of their own, and from there to NAME.data once that holds them too. A hard
    # link would be cheaper than the copy, but onnx refuses a data file that has two names.
    bridge = path.with_name(f"{data_path.name}.{os.urandom(4).hex()}.tmp")
    with replacing(bridge, path, data_path, path, sources=origins) as files:
        copy, graph_over_copy, data, graph = files
        write_pieces(data, pieces, progress)
        data.seek(0)
        shutil.copyfileobj(data, copy, 1 << 20)
        graph_over_copy.write(graph_over(bridge))
        graph.write(graph_over(data_path))


def _remove_bridges(path: Path, data_path: Path, spared: Sequence[Path]) -> None:
    """Also those of saves that were killed: the new model refers to none of them."""
    bridges = re.compile(re.escape(data_path.name) + r"\.[0-9a-f]{8}\.tmp")
    with contextlib.suppress(OSError):
        for name in filter(bridges.fullmatch, os.listdir(data_path.parent)):
            if not is_among(bridge := data_path.with_name(name), spared):
                with naming_lock(str(path)):  # Another writer's graph may be passing over it.
                    bridge.unlink(missing_ok=True)


def _lay_out(
    proto: onnx.ModelProto, weights: list[Weight]
) -> tuple[list[Piece], list[tuple[Weight, int]]]:
    """The data file's pieces and each weight's offset. The others are embedded in `proto`."""
    # In a function, onnx looks for external data only in the attributes of nodes.
    inline: set[int] = set()
    for message in (message for function in proto.functions for message in walk(function)):
        if type(message) is onnx.GraphProto:
            inline.update(map(id, message.initializer))
        elif type(message) is onnx.FunctionProto:
            inline.update(id(part) for a in message.attribute_proto for part in walk(a))
    pieces: list[Piece] = []
    embedded, offsets = [], []
    placed: dict[object, int] = {}
    size = 0
    for weight in weights:
        if id(weight.message) in inline:
            embedded.append(weight)
            continue
        if weight.data not in placed:
            gap = -size % (_PAGE if weight.nbytes >= _PAGE_FROM else _CACHE_LINE)
            pieces += (bytes(gap), weight.data)
            placed[weight.data] = size + gap
            size += gap + weight.nbytes
        offsets.append((weight, placed[weight.data]))
    embed(embedded)
    return _joined(pieces), offsets
