"""Follows types and shapes through a call. A function's own values know nothing of any caller."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Iterator

from arena._graph.ir import Op, Reference, Value
from arena._graph.shapes import Inference
from arena.onnx._fold.content import content_of
from arena.onnx._fold.control import bound

_MOST_NODES = 1000  # For one call. Calls of calls can spell out exponentially many.
_MOST_DEPTH = 32


def annotate_call(op: Op, inference: Inference) -> None:
    """Record on the results of a call what follows from its arguments."""
    # A call may give an attribute of the wrong type, which is for the runtime to report.
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        _follow(op, inference, itertools.count(), 0)


def _follow(call: Op, inference: Inference, visited: Iterator[int], depth: int) -> None:
    body = call.callee
    if body is None or depth >= _MOST_DEPTH:
        return
    attrs = body.defaults | call.attrs
    # What stands for each of the function's values in this call: None for an absent argument.
    actual: dict[Value | None, Value | None] = dict.fromkeys(body.inputs)
    actual.update(zip(body.inputs, call.inputs, strict=False))

    def find(value: Value | None) -> Value | None:
        value = value and value.current()
        return actual.get(value, value)

    for node in body.ops:
        if next(visited) >= _MOST_NODES:
            return
        op = copy.copy(bound(node, attrs))
        op.inputs = [*map(find, node.inputs)]
        # Inference relies on a valid node, with all its inputs and the values of its attributes.
        is_whole = all(new or not old for old, new in zip(node.inputs, op.inputs, strict=True))
        is_whole &= Reference not in map(type, op.attrs.values())
        op.outputs = [value and Value(body) for value in node.outputs]
        for value in op.results:
            value.producer = op
        if op.callee:
            _follow(op, inference, visited, depth + 1)
        elif op.schema and is_whole and not op.bodies:
            inference.annotate(op)
            if (content := content_of(op)) is not None:
                op.result.content = content
        actual.update(zip(node.results, op.results, strict=True))

    for result, output in zip(call.outputs, map(find, body.outputs), strict=False):
        if result and output and result.producer is call:
            result.dtype, result.shape = output.dtype or result.dtype, output.shape
