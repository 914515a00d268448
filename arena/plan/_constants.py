"""The constants of a model, in whichever way it stores them."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_ir as ir

# Where `arena.onnx.load` puts a sparse tensor, which onnx_ir has no class for.
_SPARSE = "arena.sparse_tensor"


def constant_of(value: ir.Value) -> ir.TensorProtocol | None:
    """An initializer's tensor, or an input's default. A sparse one is dense once it is read."""
    sparse: onnx.SparseTensorProto | None = value.meta.get(_SPARSE)
    if sparse is None:
        return value.const_value
    dtype, shape = ir.DataType(sparse.values.data_type), ir.Shape(sparse.dims)
    return ir.LazyTensor(lambda: _dense(sparse), dtype, shape)


def result_of(node: ir.Node) -> ir.TensorProtocol:
    """Of a Constant node. onnx_ir's `get_const_tensor` would rename the model's tensor."""
    if _SPARSE in node.outputs[0].meta and (sparse := constant_of(node.outputs[0])) is not None:
        return sparse
    [(kind, attribute)] = node.attributes.items()
    if kind == "value":
        return attribute.as_tensor()
    if not kind.startswith(("value_int", "value_float")):
        raise ValueError(f"a constant given as {kind} is not planned")
    return ir.Tensor(np.array(attribute.value, np.int64 if "int" in kind else np.float32))


def _dense(sparse: onnx.SparseTensorProto) -> ir.TensorProtocol:
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    if indices.ndim == 2:  # a row of coordinates for each value
        indices = np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.put(indices, values)
    return ir.Tensor(dense)
