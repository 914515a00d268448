"""Hands a model to onnxruntime, which borrows the weights from memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from arena import Blob
from arena._graph.io.message import Weight
from arena._graph.packing_ops import KERNELS
from arena._graph.protos import graphs
from arena._graph.weightless import require_weights
from arena._host import c_heap
from arena.onnx._runtime import buffers
from arena.onnx._runtime.hoisting import hoist

if TYPE_CHECKING:
    import onnx_ir as ir
    import onnxruntime

_NO_PACKING = "session.disable_prepacking"
_FITS_IN_CACHE = 128 << 10  # Bytes of weights, which a kernel then packs at each run in no time.


def session(
    model: ir.Model,
    *,
    providers: Sequence[Any] | None = None,
    configure: Callable[[onnxruntime.SessionOptions], object] | None = None,
) -> onnxruntime.InferenceSession:
    """An inference session that borrows the weights, and copies only those that it packs.

    The session keeps working after `gc`, rollback and `close`, and the bytes go when it does.
    Lazy weights are computed here, once for all live sessions. `configure(options)` may set any
    option before the session is made. Without `providers`, it runs on those that `configure` adds,
    or else on the CPU. To share packed weights too, use `arena.jit.Loader`.
    """
    from arena._graph.model import require_model, serialize

    require_model(model)
    return session_of(*serialize(model), providers=providers, configure=configure, is_kept=True)


def session_of(
    proto: onnx.ModelProto,
    weights: list[Weight],
    *,
    providers: Sequence[Any] | None = None,
    configure: Callable[[onnxruntime.SessionOptions], object] | None = None,
    is_kept: bool = False,
) -> onnxruntime.InferenceSession:
    """`session`, for what `serialize` gave. One that is not kept for many runs packs nothing."""
    import onnxruntime

    require_weights({entry.key: entry.value for entry in proto.metadata_props})
    # Each distinct weight is presented as an external data file that is already in memory.
    names: dict[Blob | bytes, str] = {}
    for weight in hoist(proto, weights):
        weight.refer_to(names.setdefault(weight.data, f"{len(names)}.arena"), 0)

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if configure:
        configure(options)
    try:
        packs = options.get_session_config_entry(_NO_PACKING) != "1"
    except RuntimeError:
        packs = is_kept and _packing_pays(proto, weights)
        options.add_session_config_entry(_NO_PACKING, "0" if packs else "1")

    blobs = (data for data in names if isinstance(data, Blob))
    borrowed = buffers.borrow(blobs, from_files=packs or not is_kept)
    arrays = [borrowed[x] if isinstance(x, Blob) else np.frombuffer(x, np.uint8) for x in names]
    if arrays:
        sizes = [array.nbytes for array in arrays]
        options.add_external_initializers_from_files_in_memory([*names.values()], arrays, sizes)
    if providers is None and not options.has_providers():
        providers = ["CPUExecutionProvider"]
    result = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=providers)
    result._arena_buffers = arrays  # onnxruntime keeps no reference to what it borrows.
    buffers.page_out(arrays)
    c_heap.trim()
    return result


def _packing_pays(proto: onnx.ModelProto, weights: list[Weight]) -> bool:
    """It does unless the weights are tiny, or each float matrix only ever meets a single row."""
    nodes = [node for graph in graphs(proto.graph) for node in graph.node]
    nodes += (node for function in proto.functions for node in function.node)
    kinds = {node.op_type for node in nodes} & {*KERNELS, "DequantizeLinear"}
    size = sum(weight.nbytes for weight in weights)
    if kinds <= {"MatMul", "Gemm"} and size < _FITS_IN_CACHE:
        return False
    if kinds != {"MatMul"} or not all(map(_lengths, proto.graph.input)):
        return True

    # Only speed is at stake, so onnx's inference will do.
    graph = onnx.shape_inference.infer_shapes(proto).graph
    shapes = {value.name: _lengths(value) for value in (*graph.input, *graph.value_info)}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    for node in nodes:
        if node.op_type == "MatMul":
            rows, matrix = (shapes.get(name, ()) for name in node.input)
            if len(matrix) <= 2 and not (rows and math.prod(rows[:-1]) == 1):
                return True
    return False


def _lengths(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    """Empty unless all are known."""
    dims = value.type.tensor_type.shape.dim
    return tuple(dim.dim_value for dim in dims) if all(dim.dim_value > 0 for dim in dims) else ()
