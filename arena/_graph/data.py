"""The forms that a constant takes while it is folded.

A small tensor is a NumPy array, which is quick to compute with; a big one is a blob, which costs
no memory. Strings are always arrays of `bytes`. A big tensor of a type narrower than a byte
stays `Packed`. A sequence is a list, and an absent input or optional is None.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

import arena
from arena._graph.dtypes import Type as Type
from arena._graph.dtypes import bytes_for as bytes_for
from arena._host.recipes import peek

Array: TypeAlias = NDArray[Any]
Data: TypeAlias = Any  # One of the forms above. Arrays and blobs answer to the same calls.
Memo: TypeAlias = Callable[[arena.Blob], Array]  # Reads a tiny lazy blob, or remembers its value.

SMALL = 4096  # The most elements that are computed with as an array.

FLOATS = frozenset({Type.FLOAT, Type.DOUBLE, Type.FLOAT16, Type.BFLOAT16})


_LITERALS = {"float": np.float32, "int": np.int64, "string": object}

type_of = Type.from_numpy


@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """A tensor of a type narrower than a byte. Its blob is the flat bytes of ONNX's format."""

    blob: arena.Blob
    dtype: Type
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@functools.cache
def is_float(dtype: Type | None) -> bool:
    return dtype is not None and dtype.is_floating_point()


def is_tensor(data: Data) -> bool:
    return data is not None and type(data) is not list


def describe(data: Data) -> tuple[Type, tuple[int, ...]]:
    """The element type and shape of a tensor."""
    if type(data) is Packed:
        return data.dtype, data.shape
    return type_of(data.dtype), data.shape


def bytes_of(data: Data) -> int:
    """What `data` takes in a file."""
    if not is_tensor(data):
        return sum(map(bytes_of, data or ()))
    dtype, shape = describe(data)
    if dtype == Type.STRING:
        return sum(len(text) + 2 for text in data.flat)
    return bytes_for(dtype, shape)


def literal(name: str, value: Any) -> Data:
    """The value of a `Constant` with this attribute."""
    if name == "value":
        return value
    dtype = _LITERALS[name.removeprefix("value_").removesuffix("s")]
    return encoded(np.array(value, object)) if dtype is object else np.array(value, dtype)


def pack(ctx: arena.Context, data: Data) -> Packed:
    """A tensor of a type narrower than a byte, in the arena."""
    if type(data) is Packed:
        return data
    raw = onnx.numpy_helper.from_array(read(data)).raw_data
    return Packed(ctx.put(np.frombuffer(raw, np.uint8)), *describe(data))


def encoded(strings: Array) -> Array:
    items = [text.encode() if isinstance(text, str) else bytes(text) for text in strings.flat]
    return np.array(items, object).reshape(strings.shape)


def to_blob(ctx: arena.Context, data: Data) -> arena.Blob:
    """A blob with this value. What an array only repeats by broadcasting is stored once."""
    if isinstance(data, arena.Blob):
        return data
    if data.size <= SMALL or 0 not in data.strides:
        return ctx.put(data)
    once = data[tuple(slice(None if stride else 1) for stride in data.strides)]
    return ctx.put(once).broadcast_to(data.shape)


def pieces(data: Data) -> Iterator[Array]:
    """The elements of an array or a blob, as successive flat arrays."""
    if isinstance(data, arena.Blob):
        return (chunk.view(data.dtype) for chunk in data.chunks())
    return iter([np.ravel(data)])


def read(data: Data) -> Array:
    """A tensor as an array. It is streamed, since a view would keep a file's pages resident."""
    if type(data) is Packed:
        raw = read(data.blob).tobytes()
        tensor = onnx.TensorProto(data_type=data.dtype, dims=data.shape, raw_data=raw)
        return onnx.numpy_helper.to_array(tensor)
    if not isinstance(data, arena.Blob):
        return np.asarray(data)
    if data.size <= SMALL and not data.operands:  # A model has hundreds of these.
        return np.ndarray(data.shape, data.dtype, bytearray(peek(data, 0, data.nbytes)))
    array = np.empty(data.shape, data.dtype)
    flat, done = array.reshape(-1), 0
    for piece in pieces(data):
        flat[done : done + piece.size] = piece
        done += piece.size
    return array
