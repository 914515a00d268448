"""Walks and renames the nested graphs of a protobuf model."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto


class Place(NamedTuple):
    """Where an external tensor's bytes start."""

    location: str
    offset: int


def place_of(tensor: TensorProto) -> Place | None:
    """None for a tensor whose bytes are in its message."""
    if tensor.data_location != TensorProto.EXTERNAL:
        return None
    fields = external_fields(tensor)
    return Place(fields["location"], int(fields.get("offset", 0)))


def external_fields(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def set_external(tensor: TensorProto, fields: Mapping[str, object]) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))


def subgraphs(node: NodeProto) -> list[GraphProto]:
    found: list[GraphProto] = []
    for attribute in node.attribute:
        found += [attribute.g] if attribute.HasField("g") else attribute.graphs
    return found


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph`, and then all that are nested in it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from graphs(inner)


def initializers(model: ModelProto) -> list[TensorProto]:
    return [tensor for graph in graphs(model.graph) for tensor in graph.initializer]


def reads(node: NodeProto) -> list[str]:
    """The node's operands, and every name that its subgraphs use, their own included."""
    names = [*node.input]
    for inner in subgraphs(node):
        names += (output.name for output in inner.output)
        names += (name for each in inner.node for name in reads(each))
    return [name for name in names if name]


def nodes_with_constants(
    model: ModelProto,
) -> Iterator[tuple[NodeProto, list[TensorProto | None]]]:
    """Each node at any depth, and for each operand the initializer that no caller can override."""

    def visit(
        graph: GraphProto, outer: ChainMap[str, TensorProto | None]
    ) -> Iterator[tuple[NodeProto, list[TensorProto | None]]]:
        inputs = dict.fromkeys(value.name for value in graph.input)
        constants = {tensor.name: tensor for tensor in graph.initializer}
        # Before IR version 4, every initializer had to be listed as an input.
        own = inputs | constants if model.ir_version < 4 else constants | inputs
        scope = outer.new_child(own)
        for node in graph.node:
            yield node, [scope.get(name) for name in node.input]
            for inner in subgraphs(node):
                yield from visit(inner, scope)
            own.update(dict.fromkeys(node.output))

    return visit(model.graph, ChainMap())


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Replace these names wherever they stand, at any depth."""
    for each in graphs(graph):
        for value in (*each.input, *each.output, *each.value_info):
            value.name = names.get(value.name, value.name)
        for tensor in each.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for node in each.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
