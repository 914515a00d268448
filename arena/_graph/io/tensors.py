"""Checks and decodes the fields of a `TensorProto`. Errors go on from the tensor's name."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from arena import FormatError
from arena._graph.dtypes import Type, bytes_for
from arena._graph.io import wire
from arena._graph.io.message import TYPED_FIELDS

_Tensor = onnx.TensorProto
_MAX_RANK = 64  # NumPy's.
_DECODE_STEP = 256 * 1024


@functools.lru_cache(maxsize=1024)
def describe(data_type: int, shape: tuple[int, ...]) -> tuple[Type, tuple[int, ...], int]:
    try:
        dtype = Type(data_type)
        itemsize = dtype.numpy().itemsize
    except (KeyError, ValueError):
        raise FormatError(
            f"has the unknown element type {data_type}. If it is new, upgrade onnx and arena."
        ) from None
    if len(shape) > _MAX_RANK:
        raise FormatError(f"has {len(shape)} dimensions, and the limit is {_MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) * itemsize >= 2**63:
        raise FormatError(f"has the impossible shape {list(shape)}")
    return dtype, shape, bytes_for(dtype, shape)


def strings(message: onnx.TensorProto) -> list[bytes]:
    found, needed = len(message.string_data), math.prod(message.dims)
    if found != needed or message.data_location == _Tensor.EXTERNAL:
        raise FormatError(f"needs {needed} strings inside the model, and has {found}")
    return list(message.string_data)


def bytes_of(message: onnx.TensorProto) -> bytes:
    if message.HasField("raw_data"):
        return message.raw_data
    data = b""
    for name in TYPED_FIELDS:
        if numbers := getattr(message, name):
            check_field(name, message)
            data = _raw(np.array(numbers, name.removesuffix("_data")), Type(message.data_type))
    return data


def _raw(numbers: NDArray[Any], dtype: Type) -> bytes:
    """The bytes of a typed field. An integer holds the bits of an element, or a byte of them."""
    if numbers.dtype.kind == "f":
        return numbers.astype("f4" if dtype in (Type.FLOAT, Type.COMPLEX64) else "f8").tobytes()
    bits = numbers.astype(f"u{max(1, dtype.bitwidth // 8)}")
    if dtype.bitwidth == 6:  # Alone among the narrow types, these are not packed in the field.
        return onnx.numpy_helper.from_array(bits.view(dtype.numpy())).raw_data
    return bits.tobytes()


def check_field(name: str, message: onnx.TensorProto) -> None:
    if name != onnx.helper.tensor_dtype_to_field(message.data_type):
        raise FormatError(f"is {Type(message.data_type)}, which is not stored in {name}")


def check_size(found: int, needed: int) -> None:
    if found != needed:
        raise FormatError(f"has {found} bytes of data, but its shape and type need {needed}")


def decode_varints(read: wire.Read, field: wire.Field, element: Type) -> Iterator[bytes]:
    """The raw bytes of a packed integer field, which protobuf decodes a stretch at a time."""
    position = field.body
    while position < field.end:
        data = read(position, min(position + _DECODE_STEP, field.end))
        if position + len(data) < field.end:
            # Stop after a multiple of four numbers, which fills whole bytes for any type.
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) < 0x80)
            if len(ends) < 4:
                raise FormatError("has damaged data")
            data = data[: ends[len(ends) // 4 * 4 - 1] + 1]
        position += len(data)
        try:
            part = _Tensor.FromString(wire.header(field.number, len(data)) + data)
        except DecodeError:
            raise FormatError("has damaged data") from None
        part.data_type = element
        yield bytes_of(part)
