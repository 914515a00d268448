"""Moves weights to the main graph's initializers, the only ones that onnxruntime borrows."""

from __future__ import annotations

import os

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from arena._graph.io.message import Weight, embed
from arena._graph.protos import subgraphs


def hoist(model: ModelProto, weights: list[Weight]) -> list[Weight]:
    """The weights as initializers of the main graph. Those that cannot be, are embedded.

    A function cannot see the main graph, and a subgraph must define its own outputs. Operators such
    as BeamSearch fail when their subgraphs read different outer values, and so does the fusion of a
    DequantizeLinear whose operands are outer ones.
    """
    main = model.graph
    waiting = {id(weight.message): weight for weight in weights}
    found = [waiting.pop(id(t)) for t in main.initializer if id(t) in waiting]
    prefix = f"arena.{os.urandom(4).hex()}"

    def move(tensor: TensorProto, name: str) -> None:
        moved = main.initializer.add(name=name, data_type=tensor.data_type, dims=tensor.dims)
        found.append(waiting.pop(id(tensor))._replace(message=moved))
        if model.ir_version < 4:
            info = helper.make_tensor_value_info(name, moved.data_type, moved.dims)
            main.input.append(info)

    def visit(graph: GraphProto, outer: dict[str, str], *, may_move: bool) -> None:
        is_main = graph is main
        own = {value.name for value in graph.input} | {each.name for each in graph.initializer}
        names = {old: new for old, new in outer.items() if old not in own}
        fixed = set() if is_main else _needed_inside(graph)

        def leaves(tensor: TensorProto | None, name: str) -> bool:
            if tensor is None or id(tensor) not in waiting or name in fixed or not may_move:
                return False
            names[name] = name if is_main else f"{prefix}.{len(found)}"
            move(tensor, names[name])
            return True

        # From the end, so that a deletion moves nothing that is still to be seen.
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if leaves(tensor, tensor.name):
                del graph.initializer[index]
        for index, node in reversed(list(enumerate(graph.node))):
            if leaves(_constant_of(node), next(iter(node.output), "")):
                del graph.node[index]
        for node in graph.node:
            if not names.keys().isdisjoint(node.input):
                node.input[:] = [names.get(name, name) for name in node.input]
            for inner in subgraphs(node):
                visit(inner, names, may_move=may_move and node.domain in ("", "ai.onnx"))

    if waiting:
        visit(main, {}, may_move=True)
    embed(waiting.values())
    return found


def _needed_inside(graph: GraphProto) -> set[str]:
    fused = (node.input for node in graph.node if node.op_type == "DequantizeLinear")
    return {value.name for value in (*graph.input, *graph.output)}.union(*fused)


def _constant_of(node: NodeProto) -> TensorProto | None:
    is_constant = (node.domain, node.op_type, len(node.attribute)) == ("", "Constant", 1)
    return node.attribute[0].t if is_constant else None
