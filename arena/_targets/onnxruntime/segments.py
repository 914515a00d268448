"""Cuts a graph into segments, each with a bounded share of the weights that onnxruntime rewrites.

Its optimiser holds every weight that it makes until it is done, and twice more while it saves. Each
segment is a model of its own, so a cut can at most change which of onnxruntime's fusions apply.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import GraphProto, NodeProto, TensorProto

from arena._graph.protos import external_fields, graphs, reads, subgraphs
from arena._graph.schemas import MAY_BE_RANDOM
from arena._targets.onnxruntime.ops import DOMAIN

SEGMENT_BYTES = 16 << 20

_WIDENED = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def is_heavy(graph: GraphProto) -> bool:
    """Whether the optimiser rewrites more than a segment's worth of weights."""
    return sum(size for _, _, size in _demands(graph)) > SEGMENT_BYTES


def split(graph: GraphProto) -> list[list[NodeProto]]:
    """The nodes of each segment, in running order. A model that needs no cut has one."""
    nodes = list(graph.node)
    if not _can_be_cut(graph):
        return [nodes]
    weights = {tensor.name for tensor in graph.initializer}
    segments: list[set[int]] = [set()]
    segment_of: dict[str, int] = {}
    load = 0
    for node, indices, size in _demands(graph):
        if size and load and load + size > SEGMENT_BYTES:
            segments.append(set())
            load = 0
        load += size
        number = len(segments) - 1
        if node.op_type == "QuantizeLinear" and weights.issuperset(node.input[1:]):
            number = segment_of.get(node.input[0], number)  # It is fused into its producer.
        segments[number] |= indices
        segment_of.update(dict.fromkeys(node.output, number))
    return [[nodes[index] for index in sorted(segment)] for segment in segments]


def _demands(graph: GraphProto) -> Iterator[tuple[NodeProto, set[int], int]]:
    """Each node that does not float, the indices of it and its feeders, and the bytes rewritten."""
    nodes = list(graph.node)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    floating = _floating(nodes, weights, {value.name for value in graph.output})
    for index, node in enumerate(nodes):
        if floating.get(next(iter(node.output), "")) != index:
            feeders = _feeders(reads(node), nodes, floating)
            names = [name for each in feeders for name in nodes[each].input]
            names += _rewritten_operands(node, weights)
            yield node, {index, *feeders}, sum(_size(weights.get(name)) for name in names)


def _can_be_cut(graph: GraphProto) -> bool:
    weights = {tensor.name for tensor in graph.initializer}
    return (
        not graph.sparse_initializer
        and weights.isdisjoint(value.name for value in graph.output)
        # BeamSearch and its kin find their subgraphs' values by name.
        and not any(node.domain and subgraphs(node) for each in graphs(graph) for node in each.node)
    )


def _floating(
    nodes: list[NodeProto], weights: dict[str, TensorProto], outputs: set[str]
) -> dict[str, int]:
    """The results of nodes that go with their readers, into each segment that has one.

    Those are the nodes that onnxruntime folds, and the DequantizeLinear that it fuses.
    """
    floating: dict[str, int] = {}
    constants = {"", *weights}
    for index, node in enumerate(nodes):
        if node.domain or subgraphs(node) or node.op_type in MAY_BE_RANDOM:
            continue
        if is_constant := constants.issuperset(node.input):
            constants.update(node.output)
        if (is_constant or node.op_type == "DequantizeLinear") and outputs.isdisjoint(node.output):
            floating.update(dict.fromkeys(node.output, index))
    return floating


def _feeders(names: Iterable[str], nodes: list[NodeProto], floating: dict[str, int]) -> set[int]:
    found: set[int] = set()
    pending = list(names)
    while pending:
        index = floating.get(pending.pop() or "\0")
        if index is not None and index not in found:
            found.add(index)
            pending += nodes[index].input
    return found


def _rewritten_operands(node: NodeProto, weights: dict[str, TensorProto]) -> list[str]:
    """Filters are reordered for the CPU's vectors, and narrow floats are widened.

    arena's own kernels take theirs as they are.
    """
    return [
        name
        for name in (() if node.domain == DOMAIN else node.input)
        if (tensor := weights.get(name))
        and (tensor.data_type in _WIDENED or (node.op_type == "Conv" and len(tensor.dims) == 4))
    ]


def _size(tensor: TensorProto | None) -> int:
    return int(external_fields(tensor).get("length", 0)) if tensor else 0
