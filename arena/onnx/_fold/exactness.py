"""Finds the nodes whose last bits matter, because a step function such as `Floor` comes after them.

Two right implementations of `Log` differ in the last bit, and `Floor` makes a whole number of that.
So such a node gives onnxruntime's bits or is left, and no rewrite may change how it rounds.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from arena._graph.data import FLOATS, Type, is_float
from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program
from arena._graph.schemas import schema_of
from arena._graph.shapes import Inference

# The step functions that may give floats, each with the first operand in which it is one.
_STEPS = {
    **dict.fromkeys(["Ceil", "Floor", "Hardmax", "Mod", "OneHot", "Range", "Round", "Sign"], 0),
    **dict.fromkeys(["Shrink", "ThresholdedRelu", "Unique"], 0),
    **dict.fromkeys(["GridSample", "MaxRoiPool", "Resize", "RoiAlign", "Upsample"], 1),
    **dict.fromkeys(["DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MoE", "QMoE"], 0),
}
# No rounding of their operands shows in their results.
_BLIND = frozenset({"EyeLike", "IsInf", "IsNaN", "Shape", "Size"})
# But at the edge of their domain, a last bit decides whether these give an infinity or a NaN.
_PARTIAL = {"Acos", "Acosh", "Asin", "Atanh", "Div", "Log", "Pow", "Reciprocal", "Sqrt"}
_PASS_THAT_ON = {"Abs", "Add", "Cast", "Identity", "Mul", "Neg", "ReduceMean", "ReduceSum", "Sub"}
_PASS_THAT_ON |= {"Concat", "Expand", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}

# IEEE 754 leaves these one answer. onnxruntime may approximate a root or a reciprocal.
_CORRECTLY_ROUNDED = frozenset(
    {"Abs", "Add", "Cast", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg"}
    | {"Equal", "Greater", "GreaterOrEqual", "IsNaN", "Less", "LessOrEqual"}
    | {"ReduceMax", "ReduceMin", "Relu", "Round", "Sign", "Sub", "Where"}
)

FEEDS_A_STEP = "a step function such as Floor or ArgMax depends on how it rounds"


def needs_onnxruntime(op: Op, dtypes: Iterable[Type | None]) -> bool:
    """Whether only onnxruntime may compute a node that does arithmetic on these types."""
    return op.must_be_exact and op.kind not in _CORRECTLY_ROUNDED and any(map(is_float, dtypes))


def mark_exact_nodes(program: Program, forced: Collection[str]) -> None:
    """Set `Op.must_be_exact`, in linear time. Needs the counts of uses."""
    ops = [op for body in program.bodies() for op in body.ops]
    if any(op.kind == "CastLike" and op.reads[1].dtype is None for op in ops):
        _infer_types(ops)  # Only its type tells whether such a node is a step.
    owners: dict[Body, list[Op]] = {}
    to_do = _tested_edges(ops)
    for op in ops:
        op.must_be_exact = False
        for inner in op.inner_bodies:
            owners.setdefault(inner, []).append(op)
        if (first := _first_stepped_operand(op)) is not None:
            to_do += op.inputs[first:]
    seen = set()
    while to_do:
        value = to_do.pop()
        if value is None or value.data is not None or value in seen:
            continue
        seen.add(value)
        if producer := value.producer:
            producer.must_be_exact = producer.type not in forced
            to_do += _sources_of_result(producer, producer.outputs.index(value))
        elif value in value.body.inputs:
            for owner in owners.get(value.body, ()):
                to_do += _sources_of_argument(owner, value.body, value.body.inputs.index(value))


def _tested_edges(ops: list[Op]) -> list[Value | None]:
    """The operands of each function such as `Log` whose result is tested for being finite."""
    to_do = [value for op in ops if _tests_finiteness(op) for value in op.reads]
    seen: set[Op] = set()
    edges: list[Value | None] = []
    while to_do:
        if (op := to_do.pop().producer) and op not in seen:
            seen.add(op)
            if op.type in _PASS_THAT_ON:
                to_do += op.reads
            elif op.type in _PARTIAL:
                edges += op.inputs[1:] if op.type == "Div" else op.inputs[:1]
    return edges


def _tests_finiteness(op: Op) -> bool:
    is_equal = op.kind == "Equal"
    return op.type in ("IsInf", "IsNaN") or (is_equal and any(map(_is_infinite, op.reads)))


def _infer_types(ops: list[Op]) -> None:
    inference = Inference()
    for op in ops:
        inference.annotate(op)
        if op.kind in ("Loop", "Scan") and op.opset >= 9:
            for inner, given in zip(op.bodies[0].inputs, op.inputs, strict=False):
                inner.dtype = inner.dtype or (given.dtype if given else None)


def _first_stepped_operand(op: Op) -> int | None:
    if op.callee or op.type in _BLIND or _tests_finiteness(op):
        return None
    if op.type == "Cast":
        return None if op.attrs.get("to") in FLOATS else 0
    if op.type == "CastLike":
        return None if op.reads and op.reads[-1].dtype in FLOATS else 0
    if op.domain == "ai.onnx.ml":
        return 0
    if op.is_unknown and any(value.dtype not in (None, *FLOATS) for value in op.results):
        return 0
    for index in _discrete_outputs(op.type, op.domain, op.opset):
        if any(value and value.uses for value in op.outputs[index : index + 1]):
            return 0
    return _STEPS.get(op.type)


def _is_infinite(value: Value) -> bool:
    if value.producer and value.producer.kind in ("Cast", "CastLike") and is_float(value.dtype):
        value = value.producer.reads[0]
    return value.is_small and value.dtype in FLOATS and bool(np.isinf(value.operand()).all())


@functools.lru_cache(maxsize=4096)
def _discrete_outputs(kind: str, domain: str, opset: int) -> list[int]:
    """Those that are never floats: flags, indices and quantised numbers."""
    outputs = schema.outputs if (schema := schema_of(kind, domain, opset)) else []
    return [i for i, each in enumerate(outputs) if not any("(float)" in t for t in each.types)]


def _sources_of_result(op: Op, index: int) -> Iterator[Value | None]:
    if op.callee:
        yield from op.callee.outputs[index : index + 1]
    elif op.type not in _BLIND:
        yield from op.inputs[:1] if op.type == "CastLike" else op.inputs
    for body in op.bodies:
        extra = len(body.outputs) - len(op.outputs)  # A loop's body gives its condition first.
        yield from body.outputs if op.is_unknown else body.outputs[index + extra :][:1]


def _sources_of_argument(op: Op, body: Body, index: int) -> list[Value | None]:
    if op.callee:
        return op.inputs[index : index + 1]
    if op.type == "Loop":
        return [op.input(index), *body.outputs[:index][-1:]]
    return [*op.inputs, *body.outputs]
