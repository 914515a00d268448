"""Runs one ONNX node in onnxruntime, which is imported only when a node is run."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray


def model(
    node: onnx.NodeProto,
    inputs: Sequence[onnx.ValueInfoProto],
    opsets: Iterable[tuple[str, int]],
    constants: Sequence[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    """A model whose outputs are those of `node`."""
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    return onnx.helper.make_model(
        onnx.helper.make_graph([node], "node", inputs, outputs, constants),
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in opsets],
        ir_version=10,
    )


def session(proto: onnx.ModelProto, threads: int = 1) -> Any:
    """A session that runs the node's own kernel, and holds nothing between runs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # Errors are raised; they need not be printed as well.
    options.intra_op_num_threads = threads
    # Each session would otherwise keep its own pool of scratch memory,
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    # and its idle threads would take the cores from the session that runs next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )


@functools.cache
def errors() -> tuple[type[Exception], ...]:
    """What onnxruntime raises. Its errors have no common base."""
    from onnxruntime.capi import onnxruntime_pybind11_state as bindings

    kinds = (x for x in vars(bindings).values() if isinstance(x, type))
    return RuntimeError, *(kind for kind in kinds if issubclass(kind, Exception))


def run(session: Any, feeds: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
    """The results, for numbers of any type. Strings must be constants of the model."""
    values = {name: _to_value(array) for name, array in feeds.items()}
    return [*map(_to_array, session.run_with_ort_values(None, values))]


# onnxruntime converts only NumPy's own types. The others go as the bytes that a file would hold.


def _to_value(array: NDArray[Any]) -> Any:
    from onnxruntime import OrtValue

    if array.dtype.isbuiltin == 1:
        return OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    tensor = onnx.numpy_helper.from_array(array)
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value


def _to_array(value: Any) -> NDArray[Any]:
    kind = value.element_type()
    if onnx.helper.tensor_dtype_to_np_dtype(kind).isbuiltin == 1:
        return np.asarray(value.numpy())
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=kind, dims=value.shape(), raw_data=raw)
    return onnx.numpy_helper.to_array(tensor)
