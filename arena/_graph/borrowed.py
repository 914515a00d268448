"""The constants of a model that is only looked at, which are neither copied nor read ahead."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from arena._graph.data import Array, Data, Packed, Type
from arena._graph.model.tensor import BlobTensor

# Where `arena.onnx.load` puts a sparse tensor, which onnx_ir has no class for.
_SPARSE = "arena.sparse_tensor"


class Borrowed:
    """A tensor outside the arena. `data.read` gives its array."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self.dtype, self.shape = tensor.dtype.numpy(), tuple(tensor.shape.numpy())
        self.size, self._tensor = math.prod(self.shape), tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        # onnx_ir maps a data file, and a later write to that would show in a view.
        return np.array(self._tensor.numpy(), copy=type(self._tensor) is ir.ExternalTensor or None)


def borrow(tensor: ir.TensorProtocol) -> Data:
    if not isinstance(tensor, BlobTensor):
        return Borrowed(tensor)
    shape = tuple(tensor.shape.numpy())
    return Packed(tensor.blob, Type(tensor.dtype), shape) if tensor.packed else tensor.blob


def borrow_sparse(value: ir.Value) -> Data:
    """The sparse tensor that a value stands for, which is dense once it is read; or None."""
    if (sparse := value.meta.get(_SPARSE)) is None:
        return None
    dtype, shape = ir.DataType(sparse.values.data_type), ir.Shape(sparse.dims)
    return Borrowed(ir.LazyTensor(lambda: _dense(sparse), dtype, shape))


def _dense(sparse: onnx.SparseTensorProto) -> ir.TensorProtocol:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 2:  # A row of coordinates for each value.
        indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.put(indices, values)
    return ir.Tensor(dense)
