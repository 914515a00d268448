"""The onnx_ir tensor whose bytes are a blob."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike, NDArray

import arena
from arena._graph.dtypes import Type, storage

_hollow = contextvars.ContextVar("hollow", default=False)


@contextlib.contextmanager
def hollow() -> Iterator[None]:
    """Let onnx_ir serialise a model without its blobs: in this thread, their bytes are empty."""
    token = _hollow.set(True)
    try:
        yield
    finally:
        _hollow.reset(token)


class BlobTensor(ir.TensorProtocol):
    """An `onnx_ir` tensor over a blob. Making one reads nothing.

    Types narrower than a byte are `packed`: their blob is the flat uint8 bytes of ONNX's format,
    and `dtype` and `shape` say what those mean. A blob of such a type itself is packed here.
    """

    __slots__ = ("_blob", "doc_string", "dtype", "meta", "metadata_props", "name", "shape")
    shape: ir.Shape

    def __init__(
        self,
        blob: arena.Blob,
        *,
        name: str | None = None,
        dtype: ir.DataType | None = None,
        shape: Sequence[int] | None = None,
        doc_string: str | None = None,
        metadata_props: dict[str, str] | None = None,
    ) -> None:
        dtype = ir.DataType.from_numpy(blob.dtype) if dtype is None else dtype
        shape = blob.shape if shape is None else tuple(shape)
        if dtype == ir.DataType.STRING:
            raise TypeError("strings cannot be held in a blob: use onnx_ir.StringTensor")
        if dtype.bitwidth < 8 and (blob.dtype, blob.shape) == (dtype.numpy(), shape):
            blob = blob_of(blob.context, ir.Tensor(blob.numpy()))
        if (blob.dtype, blob.shape) != storage(Type(dtype), shape):
            raise ValueError(
                f"a blob of {blob.dtype}{list(blob.shape)} cannot hold {dtype}{list(shape)}"
            )
        self._blob = blob
        self.dtype = dtype
        self.shape = ir.Shape(shape, frozen=True)
        self.metadata_props = {} if metadata_props is None else metadata_props
        self.meta = {}
        self.name = name
        self.doc_string = doc_string

    @property
    def blob(self) -> arena.Blob:
        return self._blob

    @property
    def raw(self) -> arena.Blob:
        return self._blob

    @property
    def packed(self) -> bool:
        return self.dtype.bitwidth < 8

    @property
    def size(self) -> int:
        return math.prod(self.shape.numpy())

    @property
    def nbytes(self) -> int:
        return self._blob.nbytes

    def numpy(self) -> NDArray[Any]:
        """A read-only view of the blob; for a packed type, a copy with one element per byte."""
        array = self._blob.numpy()
        if self.packed:
            return ir.PackedTensor(array, self.dtype, shape=self.shape).numpy()
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._blob.__dlpack_device__()

    def tobytes(self) -> bytes:
        return b"" if _hollow.get() else self._blob.numpy().tobytes()

    def tofile(self, file: Any) -> None:
        """Stream the bytes to a binary file, in constant memory."""
        for chunk in self._blob.chunks():
            file.write(chunk)

    def __repr__(self) -> str:
        return f"BlobTensor<{self.dtype},{self.shape}>(name={self.name!r})"


def blob_of(ctx: arena.Context, tensor: ir.TensorProtocol) -> arena.Blob:
    """The blob of any tensor but one of strings, laid out as `BlobTensor` holds it.

    A plain tensor, or one of another context, is copied into `ctx`.
    """
    if isinstance(tensor, BlobTensor):
        return tensor.blob if tensor.blob.context is ctx else ctx.put(tensor.blob.numpy())
    if tensor.dtype == ir.DataType.STRING:
        raise TypeError(f"tensor {tensor.name!r} holds strings, which cannot be held in a blob")
    if tensor.dtype.bitwidth < 8:
        return ctx.put(np.frombuffer(tensor.tobytes(), np.uint8))
    return ctx.put(tensor.numpy())
