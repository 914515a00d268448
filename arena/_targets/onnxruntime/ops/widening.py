"""Keeps the range that a float16 model has in onnxruntime, which runs most of it in float32.

onnxruntime drops the casts between two nodes that it widens, so a result beyond float16's range
passes from one to the next. It widens even a node that has a float16 kernel, if it widens all the
neighbours. A node of ours does not count as such a neighbour, so that is done here.
"""

from __future__ import annotations

from collections.abc import Iterable

from arena._graph.data import Type
from arena._graph.ir import Body, Op, Value

# onnxruntime drops a cast to float16 that is followed by one back only if its name begins so.
NEEDLESS_CAST = "InsertedPrecisionFreeCast_"

# These have a float16 kernel or stand for one that has, and mean the same in float32.
_WIDENED = {
    *("Clip", "Concat", "Expand", "Flatten", "Gather", "LayerNormalization", "Max", "Min", "Relu"),
    *("RMSNormalization", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def widen_around(body: Body, casts: Iterable[Op]) -> None:
    """Compute in float32 what leads to these casts or follows them, through such nodes alone."""
    ends = [value for cast in casts for value in _halves(cast)]
    chosen, ops = _reached(body, ends), []
    for op in body.ops:
        if op not in chosen:
            ops.append(op)
            continue
        for index, value in enumerate(op.inputs):
            if value and value.dtype == Type.FLOAT16:
                op.inputs[index] = wide = Value(body, f"{value.name}_wide")
                ops.append(_cast(value, wide, Type.FLOAT, op.opset))
        ops.append(op)
        for index, value in enumerate(op.outputs):
            if value and value.dtype == Type.FLOAT16:
                op.outputs[index] = wide = Value(body, f"{value.name}_wide")
                ops.append(_cast(wide, value, Type.FLOAT16, op.opset))
                wide.producer, ops[-1].new_name = op, NEEDLESS_CAST + value.name
        op.rewritten = True
    body.ops = ops


def _reached(body: Body, ends: list[Value]) -> set[Op]:
    neighbours: dict[Value, list[Op]] = {}
    for op in filter(_may_widen, body.ops):
        for value in _halves(op):
            neighbours.setdefault(value, []).append(op)
    chosen: set[Op] = set()
    while ends:
        for op in neighbours.pop(ends.pop(), ()):
            chosen.add(op)
            ends += _halves(op)
    return chosen


def _may_widen(op: Op) -> bool:
    """Not where that would copy a cache or a table, which come from outside or go there."""
    if op.kind not in _WIDENED or op.is_sharded or op.result.dtype != Type.FLOAT16:
        return False
    if any(value.dtype is None for value in (*op.reads, *op.results)):
        return False
    if op.result.is_captured:  # onnxruntime loses such a value if two casts come to meet.
        return False
    return not any(
        value.is_output or not (value.producer or value.is_small or len(value.shape or ()) == 1)
        for value in _halves(op)
    )


def _halves(op: Op) -> list[Value]:
    return [value for value in (*op.reads, *op.results) if value.dtype == Type.FLOAT16]


def _cast(value: Value, result: Value, to: Type, opset: int) -> Op:
    op = Op("Cast", [value], [result], opset)
    op.attrs = {"to": int(to)}
    return op
