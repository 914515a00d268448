"""Puts nodes in an order in which they can run, for the exporters that do not."""

from __future__ import annotations

import graphlib
from typing import Any

import onnx

from arena import FormatError
from arena._graph.io.message import held

CYCLE = "the model's nodes read from each other in a cycle, or from a node that it has not"


def undefined(name: str) -> FormatError:
    return FormatError(f"its graph is not valid: nothing defines {name!r}")


def sort_nodes(model: onnx.ModelProto) -> None:
    """In every graph and function."""
    for root in (model.graph, *model.functions):
        if missing := _sort(root):
            raise undefined(min(missing))


def _sort(graph: Any) -> set[str]:
    """Returns the names that `graph` reads from outside."""
    nodes = list(graph.node)
    producers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    sorter, outer = graphlib.TopologicalSorter[int](), set()
    for index, node in enumerate(nodes):
        parts = (part for attribute in node.attribute for part in held(attribute))
        names = set(node.input).union(*(_sort(p) for p in parts if type(p) is onnx.GraphProto))
        outer |= {name for name in names if name not in producers}
        sorter.add(index, *sorted(producers[name] for name in names if name in producers))
    try:
        places = {id(nodes[index]): place for place, index in enumerate(sorter.static_order())}
    except graphlib.CycleError:
        raise FormatError(CYCLE) from None
    graph.node.sort(key=lambda node: places[id(node)])
    if type(graph) is onnx.FunctionProto:
        return outer - {"", *graph.input}
    return outer - {"", *(value.name for value in (*graph.input, *graph.initializer))}
