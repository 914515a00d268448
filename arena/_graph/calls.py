"""Replaces a call by its function's nodes, so that a pass sees which arguments are constants."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from arena._graph.inlining import spell_out
from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program
from arena._graph.schemas import schema_of
from arena._graph.shapes import Inference

_MOST_NODES = 1 << 17  # In all. Calls of calls can spell out exponentially many.


def inline_calls(program: Program, wanted: Callable[[Op], bool]) -> None:
    """Inline the wanted calls of the main graph and its subgraphs, with all the calls within them.

    A call stays if it comes to a subgraph, or to a node that is not standard or that means
    something else in the model's opset. Needs a pruned program that was read from a file.
    """
    room, inference = _MOST_NODES, Inference()
    for body in [*program.main.tree()]:
        ops: list[Op] = []
        for op in body.ops:
            nodes = _spelt_out(op, room) if op.callee and not op.is_unknown and wanted(op) else []
            room -= len(nodes)
            if nodes and room and all(node.callee or _can_move(node, body) for node in nodes):
                for node in _moved(op, nodes, body):
                    inference.annotate(node)
                    ops.append(node)
            else:
                ops.append(op)
        body.ops = ops
    program.prune()


def _spelt_out(call: Op, most: int) -> list[Op]:
    try:
        return [op for op, _ in itertools.islice(spell_out([call], {}, {}), most)]
    except ValueError:
        return []


def _can_move(op: Op, body: Body) -> bool:
    schema = schema_of(op.type, "", body.opset)
    if op.is_unknown or op.is_sharded or not (op.kind and op.schema and schema):
        return False
    is_plain = all(type(x) in (int, float, str, tuple, np.ndarray) for x in op.attrs.values())
    return is_plain and (op.kind == "Identity" or schema.since_version == op.schema.since_version)


def _moved(call: Op, nodes: list[Op], body: Body) -> Iterator[Op]:
    """`nodes` begin with a copy of the call, and have values that belong to the function."""
    here = {value: value for value in call.reads}
    here.update(zip(nodes[0].results, call.results, strict=True))

    def moved(value: Value | None) -> Value | None:
        if value and value not in here:
            new = here[value] = Value(body, value.name)
            if value.data is not None:
                new.become(value.data)
        return value and here[value]

    for node in nodes:
        if not node.callee:
            inputs, outputs = [*map(moved, node.inputs)], [*map(moved, node.outputs)]
            op = Op(node.type, inputs, outputs, body.opset, name=f"{call.name}/{node.name}")
            op.attrs = dict(node.attrs)
            yield op
