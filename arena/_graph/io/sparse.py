"""Sparse tensors, which are carried through and never computed with.

While a model is in memory, a sparse initializer is a Constant node, so that its users have a
producer. One that is the default of an input stays where it is.
"""

from __future__ import annotations

from typing import Any

import onnx

from arena import FormatError

_WAS_INITIALIZER = "arena.sparse_initializer"


def initializers_to_nodes(graph: onnx.GraphProto) -> None:
    inputs = {value.name for value in graph.input}
    defaults = [sparse for sparse in graph.sparse_initializer if sparse.values.name in inputs]
    for sparse in graph.sparse_initializer:
        if sparse.values.name not in inputs:
            node = onnx.helper.make_node("Constant", [], [sparse.values.name], sparse_value=sparse)
            node.doc_string = _WAS_INITIALIZER
            graph.node.append(node)
    graph.node.sort(key=lambda node: node.doc_string != _WAS_INITIALIZER)
    graph.ClearField("sparse_initializer")
    graph.sparse_initializer.extend(defaults)


def nodes_to_initializers(graph: onnx.GraphProto) -> None:
    """Also drops the default of an input that is gone."""
    inputs = {value.name for value in graph.input}
    tensors = [sparse for sparse in graph.sparse_initializer if sparse.values.name in inputs]
    nodes = [node for node in graph.node if node.doc_string == _WAS_INITIALIZER]
    for node in nodes:
        tensors.append(node.attribute[0].sparse_tensor)
        tensors[-1].values.name = node.output[0]
    graph.ClearField("sparse_initializer")
    graph.sparse_initializer.extend(tensors)
    graph.node.sort(key=lambda node: node.doc_string == _WAS_INITIALIZER)
    del graph.node[len(graph.node) - len(nodes) :]


def require_self_contained(message: Any) -> None:
    """Refuse external data in a message that will be written elsewhere unchanged."""
    pending = [message]
    while pending:
        part = pending.pop()
        if isinstance(part, onnx.TensorProto) and part.external_data:
            raise FormatError(
                f"tensor {part.name!r} is sparse or for training, and has external data, "
                "which is not supported there. Store it inside the model."
            )
        for field, value in part.ListFields():
            if field.message_type is not None:
                pending += [value] if hasattr(value, "ListFields") else value
