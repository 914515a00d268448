"""Hands a model to onnxruntime, which borrows the weights from memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import onnx_ir as ir

from arena.onnx._io.message import Weight, embed, walk
from arena.onnx._model import require_model, serialize

if TYPE_CHECKING:
    import onnxruntime


def session(
    model: ir.Model,
    *,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    configure: Callable[[onnxruntime.SessionOptions], object] | None = None,
) -> onnxruntime.InferenceSession:
    """An inference session that reads the weights where they are, with no file in between.

    The session holds views, so it keeps working after `gc`, rollback and `close`, and the bytes
    go when it does. Lazy weights are computed here. Prepacking is off, since it would copy them.
    `configure(options)` may change that or any other option before the session is made.
    """
    require_model(model)
    return session_of(*serialize(model), providers=providers, configure=configure)


def session_of(
    proto: onnx.ModelProto,
    weights: list[Weight],
    *,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    configure: Callable[[onnxruntime.SessionOptions], object] | None = None,
) -> onnxruntime.InferenceSession:
    """`session`, for what `serialize` gave."""
    import onnxruntime

    # Each distinct weight is presented as an external data file that is already in memory.
    names: dict[object, str] = {}
    buffers = []
    for weight in _borrowable(proto, weights):
        if weight.data not in names:
            names[weight.data] = f"{len(names)}.arena"
            data = weight.data
            array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.numpy()
            buffers.append(array.reshape(-1).view(np.uint8))
        weight.refer_to(names[weight.data], 0)

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if buffers:
        sizes = [buffer.nbytes for buffer in buffers]
        options.add_external_initializers_from_files_in_memory(list(names.values()), buffers, sizes)
    if configure:
        configure(options)
    try:
        options.get_session_config_entry("session.disable_prepacking")
    except RuntimeError:
        options.add_session_config_entry("session.disable_prepacking", "1")
    result = onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=providers)
    result._arena_buffers = buffers  # onnxruntime keeps no reference to what it borrows.
    return result


def _borrowable(proto: onnx.ModelProto, weights: list[Weight]) -> list[Weight]:
    """The large weights, as initializers of the main graph. The others are embedded.

    onnxruntime borrows only there, so a subgraph's weights move out to it, and an Identity takes
    their place. A function cannot see the main graph, and has to keep its own.
    """
    large = {id(weight.message): weight for weight in weights if not weight.small}
    found = [large.pop(id(t)) for t in proto.graph.initializer if id(t) in large]
    prefix = f"arena.{os.urandom(4).hex()}"

    def hoist(tensor: onnx.TensorProto) -> str:
        moved = proto.graph.initializer.add(
            name=f"{prefix}.{len(found)}", data_type=tensor.data_type, dims=tensor.dims
        )
        found.append(large.pop(id(tensor))._replace(message=moved))
        if proto.ir_version < 4:
            info = onnx.helper.make_tensor_value_info(moved.name, moved.data_type, moved.dims)
            proto.graph.input.append(info)
        return moved.name

    for graph in [m for m in walk(proto.graph) if isinstance(m, onnx.GraphProto)] if large else ():
        for node in graph.node:
            is_constant = (node.domain, node.op_type, len(node.attribute)) == ("", "Constant", 1)
            if is_constant and id(node.attribute[0].t) in large:
                node.input.append(hoist(node.attribute[0].t))
                node.op_type = "Identity"
                node.ClearField("attribute")
        inputs = {value.name for value in graph.input}
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if id(tensor) in large and tensor.name not in inputs:
                graph.node.insert(
                    0, onnx.helper.make_node("Identity", [hoist(tensor)], [tensor.name])
                )
                del graph.initializer[index]
    embed(weight for weight in weights if weight.small or id(weight.message) in large)
    return found
