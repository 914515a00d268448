"""Opens an ONNX file: the graph is parsed, and the weights are mapped where they lie."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import onnx
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import DecodeError, EncodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from numpy.typing import NDArray

import arena
from arena import FormatError
from arena._graph.dtypes import Type, storage
from arena._graph.io import sparse, tensors, wire
from arena._graph.io.external import DataFiles, Fetch
from arena._graph.io.message import (
    DATA_FIELDS,
    SMALL,
    Serialized,
    Weight,
    serialized,
    walk,
)
from arena._host import safetensors
from arena._host.file_kinds import HEAD_BYTES, wrong_kind
from arena._host.files import StrPath
from arena._host.hub import Located, locate_model

InMemory: TypeAlias = bytes | bytearray | memoryview | onnx.ModelProto
Content: TypeAlias = Any  # A blob, the bytes that a message held, or a list of strings.

_Tensor = onnx.TensorProto
# A payload that is cut out leaves its index behind, under a key that no file can know.
_KEY = os.urandom(8).hex()
_FEW_FILES, _WORTH_A_DESCRIPTOR = 128, 64 * 1024


@contextlib.contextmanager
def opened(ctx: arena.Context, path: StrPath | Located) -> Iterator[Source]:
    """The model at `path`, for a block that takes its tensors. Errors name the file."""
    located = path if isinstance(path, Located) else locate_model(path)
    path = located.path
    # Without O_NONBLOCK, opening a pipe would wait for a writer.
    with open(path, "rb", 0, opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        try:
            if not stat.S_ISREG(status.st_mode):
                raise FormatError(
                    "is a pipe or a device, which cannot be mapped. Save it to a file."
                )
            source = Source(ctx, path, located.fetch_beside)
            yield source.parse(functools.partial(_read, file.fileno()), status.st_size)
            # The weights were mapped by name, so a writer may have put others under that name.
            now = path.stat()
            if not os.path.samestat(now, status) or now.st_mtime_ns != status.st_mtime_ns:
                raise FormatError("was replaced while it was being loaded. Load it again.")
        except FormatError as error:
            raise FormatError(f"{path}: {error}") from error.__cause__


@contextlib.contextmanager
def parsed(ctx: arena.Context, model: InMemory) -> Iterator[Source]:
    """As `opened`, for a message or the bytes of one. Its weights are copied into the arena."""
    source = Source(ctx, None)
    try:
        is_message = isinstance(model, onnx.ModelProto)
        yield source.parse_message(model) if is_message else source.parse_bytes(model)  # type: ignore[arg-type]
    except FormatError as error:
        raise FormatError(f"the model in memory: {error}") from error.__cause__


def read_serialized(ctx: arena.Context, path: StrPath) -> Serialized:
    """The model at `path` as it is, with its weights as blobs."""
    with opened(ctx, path) as source:
        source.detach_all(source.proto)
    return source.serialized()


def _read(descriptor: int, start: int, end: int) -> bytes:
    data = os.pread(descriptor, end - start, start)
    # A network file system may give less than it has.
    while len(data) < end - start:
        if not (more := os.pread(descriptor, end - start - len(data), start + len(data))):
            break
        data += more
    return data


class Source:
    """A parsed model whose large tensors have no bytes in `proto`. `tensor` finds them."""

    def __init__(self, ctx: arena.Context, path: Path | None, fetch: Fetch | None = None) -> None:
        self.ctx, self._path = ctx, path
        self.proto = onnx.ModelProto()
        self._read: wire.Read = lambda start, end: b""
        self._data_files = DataFiles(path, fetch)
        self._cut: list[wire.Field | onnx.TensorProto] = []
        self._small: dict[object, arena.Blob] = {}  # A graph repeats the same few numbers.
        # By the identity of a message, which holds for as long as its `Weight` refers to it.
        self._weights: dict[int, Weight] = {}
        self.has_sparse_initializers = False

    @property
    def files(self) -> tuple[Path, ...]:
        """The model's file, and the data files of the tensors that were taken."""
        return (self._path.absolute(), *self._data_files.paths) if self._path else ()

    def parse_message(self, model: onnx.ModelProto) -> Self:
        """Take a model that stays the caller's. Its initializers are copied once, one by one."""
        skeleton = _copy_without(model, "graph")
        skeleton.graph.CopyFrom(_copy_without(model.graph, "initializer"))
        for tensor in model.graph.initializer:
            is_raw = tensor.HasField("raw_data") and tensor.data_type != _Tensor.STRING
            skeleton.graph.initializer.append(
                _copy_without(tensor, "raw_data") if is_raw else tensor
            )
            if is_raw:
                skeleton.graph.initializer[-1].external_data.add(
                    key=_KEY, value=str(len(self._cut))
                )
                self._cut.append(tensor)
        if not model.HasField("graph"):
            skeleton.ClearField("graph")
        try:
            return self.parse_bytes(skeleton.SerializeToString())
        except EncodeError:
            raise FormatError("has over 2 GiB besides its initializers") from None

    def parse_bytes(self, data: bytes | bytearray | memoryview) -> Self:
        view = memoryview(data).cast("B")
        return self.parse(lambda start, end: bytes(view[start:end]), len(view))

    def parse(self, read: wire.Read, size: int) -> Self:
        self._read = read
        try:
            payloads = wire.find_payloads(self._read, size)
            if size - sum(field.end - field.body for field, _ in payloads) > wire.MAX_SIZE:
                raise FormatError("it has over 2 GiB besides its weights")
            skeleton = b"".join(wire.splice(self._read, size, payloads, self._cut_out))
            proto = onnx.ModelProto.FromString(skeleton)
            _check_text(skeleton)
            if not proto.HasField("graph") or proto.ir_version <= 0:
                raise FormatError("it has no graph, or no IR version")
            if proto.ir_version >= 3 and not proto.opset_import:
                raise FormatError("it names no opset")
        except (FormatError, DecodeError) as error:
            raise FormatError(
                _not_onnx(read(0, HEAD_BYTES))
                or f"is not an ONNX model, or is truncated or damaged: {error}. "
                "Download or export it again."
            ) from None
        self.proto = proto
        return self

    def _cut_out(self, field: wire.Field, offset: int) -> tuple[list[bytes], int]:
        note = _Tensor(external_data=[{"key": _KEY, "value": str(len(self._cut))}])
        self._cut.append(field)
        return [note.SerializeToString()], note.ByteSize()

    def tensor(
        self, message: onnx.TensorProto, *, copy_small: bool = False
    ) -> tuple[Type, tuple[int, ...], Content]:
        """The type, shape and content of a tensor, all checked. No large one is read."""
        try:
            dtype, shape, nbytes = tensors.describe(message.data_type, tuple(message.dims))
            if dtype == Type.STRING:
                return dtype, shape, tensors.strings(message)
            return dtype, shape, self._content(message, dtype, shape, nbytes, copy_small)
        except FormatError as error:
            raise FormatError(f"tensor {message.name!r} {error}") from None

    def blob(self, element: Type, shape: tuple[int, ...], data: Content) -> arena.Blob:
        """What `tensor` gave, in the arena."""
        if isinstance(data, arena.Blob):
            return data
        if (blob := self._small.get((element, shape, data))) is None:
            dtype, stored_shape = storage(element, shape)
            blob = self.ctx.put(np.frombuffer(data, dtype).reshape(stored_shape))
            if len(data) < SMALL:
                self._small[element, shape, data] = blob
        return blob

    def detach(self, message: onnx.TensorProto) -> tuple[Type, tuple[int, ...], Content]:
        """As `tensor`, and leave a small tensor's bytes in its message and a large one's not."""
        if weight := self._weights.get(id(message)):
            return *tensors.describe(message.data_type, tuple(message.dims))[:2], weight.data
        dtype, shape, data = self.tensor(message, copy_small=True)
        if dtype == Type.STRING:
            return dtype, shape, data
        is_small = (len(data) if type(data) is bytes else data.nbytes) < SMALL
        if is_small and not message.external_data:
            return dtype, shape, data
        for field in DATA_FIELDS:
            message.ClearField(field)
        if is_small:
            data = message.raw_data = data if type(data) is bytes else data.numpy().tobytes()
        else:
            data = self.blob(dtype, shape, data)
            self._weights[id(message)] = Weight(message, data, data.nbytes)
        return dtype, shape, data

    def detach_all(self, root: Any) -> None:
        for message in walk(root):
            if type(message) is _Tensor:
                self.detach(message)

    def weights_in(self, part: Any, copy: Any) -> list[Weight]:
        """The detached weights in a part of the model, as those of a copy of that part."""
        pairs = (
            [(part, copy)] if type(part) is _Tensor else zip(walk(part), walk(copy), strict=True)
        )
        weights = self._weights
        return [Weight(new, *weights[id(old)][1:]) for old, new in pairs if id(old) in weights]

    def serialized(self) -> Serialized:
        """A copy of the whole model, once its tensors are detached."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        weights = self.weights_in(self.proto, proto)
        for message in walk(proto) if self.has_sparse_initializers else ():
            if type(message) is onnx.GraphProto:
                sparse.nodes_to_initializers(message)
        return serialized(proto, weights)

    def _content(
        self,
        message: onnx.TensorProto,
        element: Type,
        shape: tuple[int, ...],
        nbytes: int,
        copy_small: bool,
    ) -> bytes | arena.Blob:
        if message.data_location == _Tensor.EXTERNAL:
            path, offset = self._data_files.locate(message, nbytes)
            return self._external(path, *storage(element, shape), offset)
        cut = [self._cut[int(e.value)] for e in message.external_data if e.key == _KEY]
        if not cut:
            data = tensors.bytes_of(message)
            tensors.check_size(len(data), nbytes)
            return data
        dtype, shape = storage(element, shape)
        if len(cut) > 1 or message.HasField("raw_data") or tensors.bytes_of(message):
            raise FormatError("has its data twice")
        field = cut[0]
        if not isinstance(field, wire.Field):
            tensors.check_size(len(data := field.raw_data), nbytes)
            return data
        if field.number != wire.RAW_DATA:
            tensors.check_field(_Tensor.DESCRIPTOR.fields_by_number[field.number].name, message)
        if field.number in (wire.RAW_DATA, wire.FLOAT_DATA, wire.DOUBLE_DATA):
            tensors.check_size(field.end - field.body, nbytes)
            if self._path is None or (copy_small and nbytes < SMALL):
                return self._read(field.body, field.end)
            return self.ctx.map_file(self._path, dtype, shape, field.body)
        if nbytes > (field.end - field.body) * dtype.itemsize:
            raise FormatError(f"has too little data for the {nbytes} bytes of its shape")

        def fill(out: NDArray[Any]) -> None:
            flat, size = out.reshape(-1).view(np.uint8), 0
            for data in tensors.decode_varints(self._read, field, element):
                if size + len(data) <= nbytes:
                    flat[size : size + len(data)] = np.frombuffer(data, np.uint8)
                size += len(data)
            tensors.check_size(size, nbytes)

        return self.ctx.build(shape, dtype, fill)

    def _external(
        self, path: Path, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int
    ) -> arena.Blob:
        """A mapped file takes a descriptor, and some exporters give each tensor a file."""
        count = math.prod(shape)
        try:
            if len(self._data_files) > _FEW_FILES and count * dtype.itemsize < _WORTH_A_DESCRIPTOR:
                return self.ctx.put(np.fromfile(path, dtype, count, offset=offset).reshape(shape))
            return self.ctx.map_file(path, dtype, shape, offset)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            advice = "Too many open files: each data file stays open. Raise `ulimit -n`."
            raise OSError(error.errno, advice, str(self._path)) from None


def _not_onnx(head: bytes) -> str | None:
    if re.match(safetensors.START, head, re.DOTALL):
        return (
            "is a safetensors file, which has weights but no graph. Export the graph with "
            "arena.torch.export, and pass this file as weights= (--weights on the command line)."
        )
    return wrong_kind(head)


def _copy_without(message: Any, name: str) -> Any:
    if not len(UnknownFieldSet(message)):
        return type(message)(
            **{f.name: value for f, value in message.ListFields() if f.name != name}
        )
    copy = type(message)()  # Only a whole copy keeps the fields of a newer ONNX.
    copy.CopyFrom(message)
    copy.ClearField(name)
    return copy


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
