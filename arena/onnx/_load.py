"""Opens an ONNX file: the graph is parsed, and the weights are mapped where they lie."""

from __future__ import annotations

import errno
import functools
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

import arena
from arena import FormatError
from arena._host.arguments import require_context
from arena._host.files import StrPath
from arena._host.impostors import impostor
from arena.onnx import _cycles, _wire
from arena.onnx._external import DataFiles
from arena.onnx._model import Origin, set_origin
from arena.onnx._serde import SMALL, TYPED_FIELDS, deserialize
from arena.onnx._tensor import BlobTensor, storage

_Tensor = onnx.TensorProto
_MAX_RANK = 64  # NumPy's.
_DECODE_STEP = 256 * 1024
_FEW_FILES, _WORTH_A_DESCRIPTOR = 128, 64 * 1024


def load(ctx: arena.Context, path: StrPath) -> ir.Model:
    """Open the model at `path`, with its tensors as blobs of `ctx`.

    Weights, inline or external, are mapped and not read, so time and memory go with the size of
    the graph. Only tiny tensors, and those that the file encodes as varints, are copied in.
    A damaged model raises `FormatError`, and leaves `ctx` as it was.
    """
    require_context(ctx)
    path = Path(path)
    # Without O_NONBLOCK, opening a pipe would wait for a writer.
    with (
        open(path, "rb", 0, opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file,
        ctx.speculate() as checkpoint,
    ):
        try:
            model = _Loader(ctx, path, file.fileno()).load()
        except FormatError as error:
            raise FormatError(f"{path}: {error}") from error.__cause__
        _cycles.count_graph(len(model.graph) + len(model.graph.initializers))
        ctx.commit(checkpoint)
    return model


class _Loader:
    def __init__(self, ctx: arena.Context, path: Path, descriptor: int) -> None:
        self._ctx = ctx
        self._path = path
        self._descriptor = descriptor
        self._status = os.fstat(descriptor)
        self._data_files = DataFiles(path)
        # A payload that is cut out leaves its index behind, under a key that no file can know.
        self._key = os.urandom(8).hex()
        self._cut: list[_wire.Field] = []
        self._small: dict[object, arena.Blob] = {}  # A graph repeats the same few numbers.

    @_cycles.paused()
    def load(self) -> ir.Model:
        if not stat.S_ISREG(self._status.st_mode):
            raise FormatError("is a pipe or a device, which cannot be mapped. Save it to a file.")
        model = deserialize(self._parse(), self._tensor)
        # The weights were mapped by name, so a writer may have put others under that name.
        now = self._path.stat()
        if not os.path.samestat(now, self._status) or now.st_mtime_ns != self._status.st_mtime_ns:
            raise FormatError("was replaced while it was being loaded. Load it again.")
        set_origin(model, Origin(self._ctx, self._path.absolute(), self._data_files.paths))
        return model

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, end - start, start)

    def _parse(self) -> onnx.ModelProto:
        size = self._status.st_size
        try:
            payloads = _wire.find_payloads(self._read, size)
            if size - sum(field.end - field.body for field, _ in payloads) > _wire.MAX_SIZE:
                raise FormatError("it has over 2 GiB besides its weights")
            skeleton = b"".join(_wire.splice(self._read, size, payloads, self._cut_out))
            proto = onnx.ModelProto.FromString(skeleton)
            _check_text(skeleton)
            if not proto.HasField("graph") or proto.ir_version <= 0:
                raise FormatError("it has no graph, or no IR version")
            if proto.ir_version >= 3 and not proto.opset_import:
                raise FormatError("it names no opset")
        except (FormatError, DecodeError) as error:
            raise FormatError(
                impostor(self._read(0, 256))
                or f"is not an ONNX model, or is truncated or damaged: {error}. "
                "Download or export it again."
            ) from None
        return proto

    def _cut_out(self, field: _wire.Field, offset: int) -> tuple[list[bytes], int]:
        note = _Tensor(external_data=[{"key": self._key, "value": str(len(self._cut))}])
        self._cut.append(field)
        return [note.SerializeToString()], note.ByteSize()

    def _tensor(self, message: onnx.TensorProto) -> ir.TensorProtocol:
        try:
            dtype, shape = _describe(message)
            if dtype == ir.DataType.STRING:
                return _strings(message)
            blob = self._blob(message, dtype, *storage(dtype, shape))
        except FormatError as error:
            raise FormatError(f"tensor {message.name!r} {error}") from None
        return BlobTensor(
            blob,
            name=message.name or None,
            dtype=dtype,
            shape=shape,
            doc_string=message.doc_string or None,
            metadata_props=ir.serde.deserialize_metadata_props(message.metadata_props),
        )

    def _blob(
        self,
        message: onnx.TensorProto,
        element: ir.DataType,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
    ) -> arena.Blob:
        nbytes = math.prod(shape) * dtype.itemsize
        if message.data_location == _Tensor.EXTERNAL:
            path, offset = self._data_files.locate(message, nbytes)
            return self._external(path, dtype, shape, offset)
        cut = [self._cut[int(e.value)] for e in message.external_data if e.key == self._key]
        if not cut:
            data = _bytes_of(message)
            _check_size(len(data), nbytes)
            if (blob := self._small.get((element, shape, data))) is None:
                blob = self._ctx.put(np.frombuffer(data, dtype).reshape(shape))
                if nbytes < SMALL:
                    self._small[element, shape, data] = blob
            return blob
        if len(cut) > 1 or message.HasField("raw_data") or _bytes_of(message):
            raise FormatError("has its data twice")
        field = cut[0]
        if field.number != _wire.RAW_DATA:
            _check_field(_Tensor.DESCRIPTOR.fields_by_number[field.number].name, message)
        if field.number in (_wire.RAW_DATA, _wire.FLOAT_DATA, _wire.DOUBLE_DATA):
            _check_size(field.end - field.body, nbytes)
            return self._ctx.map_file(self._path, dtype, shape, field.body)
        if nbytes > (field.end - field.body) * dtype.itemsize:
            raise FormatError(f"has too little data for the {nbytes} bytes of its shape")

        def fill(out: NDArray[Any]) -> None:
            flat, size = out.reshape(-1).view(np.uint8), 0
            for data in self._decode_varints(field, element):
                if size + len(data) <= nbytes:
                    flat[size : size + len(data)] = np.frombuffer(data, np.uint8)
                size += len(data)
            _check_size(size, nbytes)

        return self._ctx.build(shape, dtype, fill)

    def _external(
        self, path: Path, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int
    ) -> arena.Blob:
        """A mapped file takes a descriptor, and some exporters give each tensor a file."""
        count = math.prod(shape)
        try:
            if len(self._data_files) > _FEW_FILES and count * dtype.itemsize < _WORTH_A_DESCRIPTOR:
                return self._ctx.put(np.fromfile(path, dtype, count, offset=offset).reshape(shape))
            return self._ctx.map_file(path, dtype, shape, offset)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            advice = "Too many open files: each data file stays open. Raise `ulimit -n`."
            raise OSError(error.errno, advice, str(self._path)) from None

    def _decode_varints(self, field: _wire.Field, element: ir.DataType) -> Iterator[bytes]:
        """The raw bytes of a packed integer field, which protobuf decodes a stretch at a time."""
        position = field.body
        while position < field.end:
            data = self._read(position, min(position + _DECODE_STEP, field.end))
            if position + len(data) < field.end:
                # Stop after a multiple of four numbers, which fills whole bytes for any type.
                ends = np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80)
                if len(ends) < 4:
                    raise FormatError("has damaged data")
                data = data[: ends[len(ends) // 4 * 4 - 1] + 1]
            position += len(data)
            try:
                part = _Tensor.FromString(_wire.header(field.number, len(data)) + data)
            except DecodeError:
                raise FormatError("has damaged data") from None
            part.data_type = element
            yield _bytes_of(part)


@functools.cache
def _strict_model() -> Any:
    """ModelProto under proto3's rules, where parsing checks that text is UTF-8."""
    schema = FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"
    return message_factory.GetMessages([schema])["onnx.ModelProto"]


def _check_text(skeleton: bytes) -> None:
    """Otherwise such a name would reach every pass as bytes, and could not be written again."""
    try:
        _strict_model().FromString(skeleton)
    except DecodeError:
        raise FormatError("a name or a description in it is not UTF-8") from None


def _describe(message: onnx.TensorProto) -> tuple[ir.DataType, tuple[int, ...]]:
    shape = tuple(message.dims)
    try:
        dtype = ir.DataType(message.data_type)
        itemsize = dtype.numpy().itemsize
    except (TypeError, ValueError):
        raise FormatError(
            f"has the unknown element type {message.data_type}. If it is new, upgrade onnx-ir."
        ) from None
    if len(shape) > _MAX_RANK:
        raise FormatError(f"has {len(shape)} dimensions, and the limit is {_MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise FormatError(f"has the impossible shape {list(shape)}")
    return dtype, shape


def _strings(message: onnx.TensorProto) -> ir.TensorProtocol:
    found, needed = len(message.string_data), math.prod(message.dims)
    if found != needed or message.data_location == _Tensor.EXTERNAL:
        raise FormatError(f"needs {needed} strings inside the model, and has {found}")
    return ir.serde.deserialize_tensor(message)


def _bytes_of(message: onnx.TensorProto) -> bytes:
    if message.HasField("raw_data"):
        return message.raw_data
    for name in TYPED_FIELDS:
        if getattr(message, name):
            _check_field(name, message)
    try:
        return ir.TensorProtoTensor(message).tobytes()
    except ValueError as error:
        raise FormatError(f"has damaged data: {error}") from None


def _check_field(name: str, message: onnx.TensorProto) -> None:
    if name != onnx.helper.tensor_dtype_to_field(message.data_type):
        raise FormatError(f"is {ir.DataType(message.data_type)}, which is not stored in {name}")


def _check_size(found: int, needed: int) -> None:
    if found != needed:
        raise FormatError(f"has {found} bytes of data, but its shape and type need {needed}")
