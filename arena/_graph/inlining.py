"""Spells out the calls of a model's functions, and leaves the functions as they are."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from arena._graph.ir import Body, Op, Reference, Value

_DEEPEST = 100
_ANY_TYPE = 25  # An opset at which Identity takes a tensor of any type.

# What stands for each value of a body in one run of it: None for an argument that was left out.
Copies: TypeAlias = dict[Value, Value | None]


def bound(op: Op, given: Mapping[str, Any]) -> Op:
    """A node of a function, with the attributes that one call gives it."""
    if op.schema:
        return op
    op = copy.copy(op)
    attrs = (
        (name, given.get(value.name) if type(value) is Reference else value)
        for name, value in op.attrs.items()
    )
    op.attrs = {name: value for name, value in attrs if value is not None}
    if not (op.callee or op.is_unknown):
        op.look_up()
    return op


def copy_of(value: Value | None, copies: Copies) -> Value | None:
    """Constants, and values from outside, stand for themselves."""
    return value and copies.get(value := value.current(), value)


def spell_out(
    nodes: Iterable[Op], copies: Copies, given: Mapping[str, Any], depth: int = 0
) -> Iterator[tuple[Op, Body | None]]:
    """A copy of each node, with new results, and after each call the nodes that it stands for.

    A call is given too, so that the caller can count all the work: calls of calls may spell out
    exponentially many nodes. The nodes of a subgraph come before the node that has it, each with
    the copy of the subgraph that it belongs in. Raises ValueError for what cannot be spelt out.
    """
    if depth > _DEEPEST:
        raise ValueError(f"calls and subgraphs nest over {_DEEPEST} deep")
    for node in nodes:
        op = copy.copy(bound(node, given))
        op.inputs = [copy_of(value, copies) for value in node.inputs]
        op.outputs = [value and (copies.get(value) or _fresh(value)) for value in node.outputs]
        copies.update(zip(node.results, op.results, strict=True))
        for value in op.results:
            value.producer = op
        if any(old and not new for old, new in zip(node.inputs, op.inputs, strict=True)):
            op.is_unknown = True  # It may lack an input that it needs.
        if node.bodies and not op.callee:
            yield from _copy_subgraphs(op, copies, given, depth + 1)
        yield op, None
        if op.callee:
            yield from _spell_out_call(op, op.callee, depth + 1)


def _fresh(value: Value) -> Value:
    new = Value(value.body, value.name)
    new.declared, new.source = value.declared, value.source
    return new


def _copy_subgraphs(
    op: Op, copies: Copies, given: Mapping[str, Any], depth: int
) -> Iterator[tuple[Op, Body | None]]:
    bodies = {old: Body(old.graph, has_initializers=old.has_initializers) for old in op.bodies}
    for old, new in bodies.items():
        for inner, owner in spell_out(old.ops, copies, given, depth):
            yield inner, owner or new
        new.outputs = [copy_of(value, copies) or value for value in old.outputs]
    op.attrs = {name: bodies[x] if type(x) is Body else x for name, x in op.attrs.items()}
    op.bodies = [*bodies.values()]
    op.captures = [*filter(None, (copy_of(value, copies) for value in op.captures))]


def _spell_out_call(call: Op, body: Body, depth: int) -> Iterator[tuple[Op, Body | None]]:
    if len(call.inputs) > len(body.inputs) or len(call.outputs) > len(body.outputs):
        raise ValueError(f"a call gives {call.type!r} more inputs or outputs than it has")
    if call.bodies:
        raise ValueError(f"a call gives {call.type!r} a graph as an attribute")
    copies: Copies = dict.fromkeys(body.inputs)
    copies.update(zip(body.inputs, call.inputs, strict=False))
    passed_on = []  # An input, a constant, or a result that is given back twice.
    for output, result in zip(body.outputs, call.outputs, strict=False):
        if result and ((inner := output.current()) in copies or not inner.producer):
            passed_on.append((inner, result))
        elif result:
            copies[inner] = result
    yield from spell_out(body.ops, copies, body.defaults | call.attrs, depth)
    for inner, result in passed_on:
        yield Op("Identity", [copy_of(inner, copies)], [result], _ANY_TYPE), None
