"""Types and shapes, derived from the model's inputs.

What a model declares about its intermediate values is often stale, and equal names of dimensions
often mean nothing, so neither is believed. The commonest operators have rules here, which follow
unknown lengths through shape arithmetic. onnx's inference does the rest.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx

from arena.onnx._graph.data import Type
from arena.onnx._graph.ir import (
    Dim,
    Op,
    Shape,
    Value,
    attribute_key,
    declared_shape,
    node_proto,
    unknown,
)

Facts: TypeAlias = tuple[Type | None, Shape | None]

MAX_RANK = 64

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
_READS_FLOATS = frozenset({"Resize", "Upsample", "Range", "OneHot"})


def entries(value: Value | None) -> list[Dim | None] | None:
    """The elements of a short vector of integers, each None if nothing is known of it."""
    if value is None or value.dtype not in (Type.INT64, Type.INT32):
        return None
    shape = value.static_shape
    if shape is None or len(shape) > 1 or math.prod(shape) > MAX_RANK:
        return None
    known = value.operand() if value.data is not None else value.content
    return [None] * math.prod(shape) if known is None else known.reshape(-1).tolist()


def broadcast(shapes: Sequence[Shape | None]) -> Shape | None:
    if None in shapes:
        return None
    known: Any = set(shapes) - {()}
    if len(known) < 2:
        return known.pop() if known else ()
    result: list[Dim] = []
    for column in itertools.zip_longest(*(shape[::-1] for shape in known), fillvalue=1):
        lengths = {d for d in column if type(d) is int and d != 1}
        unknowns = [d for d in column if type(d) is not int]
        if len(lengths) > 1:
            return None
        result.append(lengths.pop() if lengths else frozenset().union(*unknowns) or 1)
    return tuple(result[::-1])


class Inference:
    """Infers one node at a time, and remembers onnx's answers, since layers repeat."""

    def __init__(self) -> None:
        self._answers: dict[Any, list[tuple[Type | None, tuple[Any, ...] | None]]] = {}

    def annotate(self, op: Op) -> None:
        """Record on the results of `op` what is certain about them."""
        if op.kind == "If" and len(op.bodies) == 2:
            facts = [_either(*pair) for pair in zip(*(b.outputs for b in op.bodies), strict=False)]
        elif op.schema and not op.bodies:
            facts = self.infer(op, op.inputs)
            if op.type in _DOUBTS and _DOUBTS[op.type](op, facts[0][1]):
                facts = [(dtype, _beyond_doubt(op, shape)) for dtype, shape in facts]
        else:
            facts = [(None, _believed(op, value)) for value in op.outputs]
        for value, (dtype, shape) in zip(op.outputs, facts, strict=False):
            if value and value.producer is op:
                value.dtype, value.shape = dtype or value.dtype, shape
                value.content = None

    def infer(self, op: Op, inputs: Sequence[Value | None]) -> list[Facts]:
        """The type and shape of each output of a standard operator with these inputs."""
        rule = _RULES.get(op.kind)
        if rule and op.opset >= 7 and len(op.outputs) == 1 and inputs and None not in inputs:
            facts = rule(op, *inputs)
            if facts:
                return [facts]

        symbols: dict[Dim, str] = {}
        operands = [_signature(op, value, symbols) if value else None for value in inputs]
        key = op.type, op.domain, op.opset, attribute_key(op), *map(bool, op.outputs), *operands
        answer = self._answers.get(key)
        if answer is None:
            answer = self._answers[key] = _ask_onnx(op, operands)
        dims = {name: dim for dim, name in symbols.items()}
        return [
            (
                dtype,
                shape and tuple(d if type(d) is int else dims.get(d) or unknown() for d in shape),
            )
            for dtype, shape in answer
        ]


def _signature(op: Op, value: Value, symbols: dict[Dim, str]) -> tuple[Any, ...]:
    """All that onnx is told about an operand, with unknown lengths numbered as they come."""
    dims = (
        d if type(d) is int else symbols.setdefault(d, f"d{len(symbols)}")
        for d in value.shape or ()
    )
    shape = None if value.shape is None else tuple(dims)
    may_be_read = value.dtype in (Type.INT64, Type.INT32) or op.type in _READS_FLOATS
    if may_be_read and value.is_small and len(shape or ()) < 2 and value.dtype != Type.STRING:
        return value.dtype, shape, value.operand().tobytes()
    return value.dtype, shape, None


def _ask_onnx(
    op: Op, operands: Sequence[tuple[Any, ...] | None]
) -> list[tuple[Type | None, tuple[Any, ...] | None]]:
    assert op.schema
    nothing: list[Any] = [(None, None)] * len(op.outputs)
    types, constants = {}, {}
    for index, operand in enumerate(operands):
        if operand:
            dtype, shape, raw = operand
            if dtype is None:
                return nothing
            types[f"i{index}"] = onnx.helper.make_tensor_type_proto(dtype, shape)
            if raw is not None:
                constants[f"i{index}"] = onnx.TensorProto(data_type=dtype, dims=shape, raw_data=raw)
    opsets = [onnx.helper.make_opsetid(op.domain, op.opset)]
    try:
        node = node_proto(op)
        if op.schema.has_type_and_shape_inference_function:
            found = onnx.shape_inference.infer_node_outputs(
                op.schema, node, types, constants, opset_imports=opsets
            )
        else:
            found = _infer_expansion(node, types, opsets)
    except Exception:  # The node is invalid. Its errors come from C++, in many types.
        return nothing
    return [_facts(found.get(name)) for name in node.output]


def _infer_expansion(
    node: onnx.NodeProto, types: dict[str, onnx.TypeProto], opsets: list[onnx.OperatorSetIdProto]
) -> dict[str, onnx.TypeProto]:
    """For an operator defined as a function, whose body onnx looks into only within a model."""
    inputs = [onnx.helper.make_value_info(name, kind) for name, kind in types.items()]
    graph = onnx.helper.make_graph([node], "node", inputs, [])
    model = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph, opset_imports=opsets))
    return {info.name: info.type for info in model.graph.value_info}


def _facts(proto: onnx.TypeProto | None) -> tuple[Type | None, tuple[Any, ...] | None]:
    if proto is None or not proto.tensor_type.elem_type:
        return None, None
    tensor = proto.tensor_type
    dims = (d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim)
    shape = tuple("" if type(d) is int and d < 0 else d for d in dims)
    return Type(tensor.elem_type), shape if tensor.HasField("shape") else None


def _either(first: Value, second: Value) -> Facts:
    a, b = first.current().shape, second.current().shape
    if a is None or b is None or len(a) != len(b):
        return None, None
    return None, tuple(x if x == y else unknown() for x, y in zip(a, b, strict=True))


def _believed(op: Op, value: Value | None) -> Shape | None:
    """The declared shape of an unknown operator's result: there is nothing else to go by.

    A model whose inputs were made dynamic afterwards still declares the old lengths. So beside a
    dynamic input, it must admit to being dynamic, and is not believed on what may be the batch.
    """
    shape = None if value is None or op.schema else declared_shape(value)
    if shape is None or all(v.static_shape is not None for v in op.reads):
        return shape
    is_stale = frozenset not in map(type, shape)
    return tuple(unknown() if is_stale or not axis or d == 1 else d for axis, d in enumerate(shape))


# Where onnx's inference and the runtimes are known to differ about a length.


def _beyond_doubt(op: Op, shape: Shape | None) -> Shape | None:
    """The batch and the channels, where `op` surely leaves them alone."""
    if shape is None:
        return None
    before = () if _crops(op) else op.reads[0].shape or ()
    return tuple(
        d
        if axis < 2 and (d in before[axis : axis + 1] or op.type == "ConvTranspose")
        else unknown()
        for axis, d in enumerate(shape)
    )


def _crops(op: Op) -> bool:
    return op.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"


def _window_starts_in_padding(op: Op, shape: Shape | None) -> bool:
    if not op.attrs.get("ceil_mode"):
        return _pads_by_itself(op, shape) and "dilations" in op.attrs
    before, after = op.reads[0].shape or (), shape or ()
    strides = op.attrs.get("strides", itertools.repeat(1))
    pads = op.attrs.get("pads", itertools.repeat(0))
    return _pads_by_itself(op, shape) or any(
        isinstance(old, int) and isinstance(new, int) and (new - 1) * stride >= old + pad
        for old, new, stride, pad in zip(before[2:], after[2:], strides, pads, strict=False)
    )


def _pads_by_itself(op: Op, _: Shape | None) -> bool:
    return bool(op.attrs.get("auto_pad", "NOTSET") != "NOTSET")


def _rounds_a_length(op: Op, _: Shape | None) -> bool:
    floats = [v.operand() for v in op.reads[1:] if v.is_small and v.dtype == Type.FLOAT]
    inexact = any(x * 64 % 1 for scales in floats for x in scales.ravel().tolist())
    return inexact or _crops(op) or op.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"


_DOUBTS: dict[str, Callable[[Op, Shape | None], bool]] = {
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], _window_starts_in_padding),
    **dict.fromkeys(["Resize", "Upsample"], _rounds_a_length),
    **dict.fromkeys(["STFT", "DFT", "MaxUnpool"], lambda *_: True),
    "ConvTranspose": _pads_by_itself,
    "Range": lambda op, _: op.reads[0].dtype != Type.INT64,
}


# The rules. One that gives None leaves the node to onnx.


def _arithmetic(op: Op, a: Value, b: Value) -> Facts | None:
    return (a.dtype, broadcast([a.shape, b.shape])) if a.dtype == b.dtype else None


def _like_first(op: Op, x: Value, *others: Value) -> Facts | None:
    return (x.dtype, x.shape) if x.data is None else None  # Let onnx check what will be computed.


def _comparison(op: Op, a: Value, b: Value) -> Facts | None:
    return (Type.BOOL, broadcast([a.shape, b.shape])) if a.dtype == b.dtype else None


def _where(op: Op, mask: Value, a: Value, b: Value) -> Facts | None:
    if mask.dtype != Type.BOOL or a.dtype != b.dtype:
        return None
    return a.dtype, broadcast([mask.shape, a.shape, b.shape])


def _matmul(op: Op, a: Value, b: Value) -> Facts | None:
    if not (a.shape and b.shape and len(a.shape) > 1 < len(b.shape) and a.dtype == b.dtype):
        return None
    batch = broadcast([a.shape[:-2], b.shape[:-2]])
    return None if batch is None else (a.dtype, (*batch, a.shape[-2], b.shape[-1]))


def _lengths(value: Value) -> Shape | None:
    lengths = entries(value)
    if lengths is None or any(type(d) is int and d < 0 for d in lengths):
        return None
    return tuple(unknown() if d is None else d for d in lengths)


def _expand(op: Op, x: Value, shape: Value) -> Facts | None:
    return x.dtype, broadcast([x.shape, _lengths(shape)])


def _constant_of_shape(op: Op, shape: Value) -> Facts | None:
    fill = op.attrs.get("value")
    return Type.FLOAT if fill is None else Type.from_numpy(fill.dtype), _lengths(shape)


def _range(op: Op, start: Value, limit: Value, delta: Value) -> Facts | None:
    if entries(start) == [0] and entries(delta) == [1] and (length := _lengths(limit)):
        # A limit of which nothing is known is a fresh unknown, and so claims nothing.
        return start.dtype, length
    return None


def _reshape(op: Op, x: Value, shape: Value) -> Facts | None:
    target = entries(shape)
    if target is None:
        return None
    dims: list[Dim] = []
    for axis, entry in enumerate(target):
        old = x.shape[axis] if x.shape and axis < len(x.shape) else None
        if not op.attrs.get("allowzero"):
            # A zero copies the old length, and so does an unknown that turns out to be zero.
            entry = old if entry == 0 else entry if type(entry) is int or entry == old else None
        dims.append(unknown() if entry is None else entry)
    if any(type(d) is int and d < -1 for d in dims) or dims.count(-1) > 1:
        return x.dtype, None
    if -1 in dims:
        axis = dims.index(-1)
        dims[axis] = _quotient(x.shape, dims[:axis] + dims[axis + 1 :])
    return x.dtype, tuple(dims)


def _quotient(whole: Shape | None, part: Sequence[Dim]) -> Dim:
    if whole is None:
        return unknown()
    total, divisor = (math.prod(d for d in dims if isinstance(d, int)) for dims in (whole, part))
    above, below = (Counter(d for d in dims if not isinstance(d, int)) for dims in (whole, part))
    if divisor == 0 or total % divisor or below - above:
        return unknown()
    rest = [*(above - below).elements()]
    if not rest:
        return total // divisor
    return rest[0] if len(rest) == 1 and total == divisor else unknown()


def _slice(op: Op, x: Value, *bounds: Value) -> Facts | None:
    axes: Any = entries(bounds[2]) if len(bounds) > 2 else None
    if not x.shape or axes is None or bounds[2].data is None:
        return None
    if all(value.data is not None for value in bounds):
        return None
    cut = {axis % len(x.shape) for axis in axes}
    return x.dtype, tuple(unknown() if axis in cut else d for axis, d in enumerate(x.shape))


_RULES: dict[str, Callable[..., Facts | None]] = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    **dict.fromkeys(["Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"], _comparison),
    **dict.fromkeys(["And", "Or", "Xor"], _comparison),
    **dict.fromkeys(["BatchNormalization", "LayerNormalization", "Softmax"], _like_first),
    **dict.fromkeys(["Erf", "Identity", "Relu", "Sigmoid", "Sqrt", "Tanh"], _like_first),
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "MatMul": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Where": _where,
}
