"""What onnx knows about a node: the types that its schema allows, and its inference."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import onnx

from arena._graph.attributes import attribute_key, node_proto
from arena._graph.data import Type
from arena._graph.ir import Dim, Op, Shape, Value, unknown
from arena._graph.schemas import schema_of
from arena._graph.shapes.lengths import MAX_RANK

Facts: TypeAlias = tuple[Type | None, Shape | None]
_Answer: TypeAlias = tuple[Type | None, tuple[Any, ...] | None]  # With names for unknown lengths.

_READS_FLOATS = frozenset({"Resize", "Upsample", "Range", "OneHot"})
# From which input on an operator takes vectors, of whose every element onnx makes an axis.
_SPELLS_A_SHAPE = dict.fromkeys(["AffineGrid", "Col2Im", "Expand", "Reshape"], 1)
_SPELLS_A_SHAPE |= {"ConstantOfShape": 0, "MaxUnpool": 2}
_TYPES = {f"tensor({dtype.name.lower()})": dtype for dtype in Type}


@functools.lru_cache(maxsize=4096)
def _result_types(
    kind: str, domain: str, opset: int, operands: tuple[Type | None, ...], count: int
) -> tuple[Type | None, ...] | None:
    """Each result's type, as far as the operands' types tell it. None if those are not allowed."""
    schema: Any = schema_of(kind, domain, opset)
    inputs, outputs = schema.inputs, schema.outputs
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}

    def choices(formals: Sequence[Any], index: int) -> tuple[str, list[Type | None]]:
        name = formals[min(index, len(formals) - 1)].type_str
        return name, [_TYPES.get(choice) for choice in allowed.get(name, [name])]

    bound: dict[str, Type] = {}
    for index, dtype in enumerate(operands):
        if dtype is not None:
            name, types = choices(inputs, index)
            if dtype not in types or bound.setdefault(name, dtype) != dtype:
                return None
    results = (choices(outputs, index) for index in range(count))
    return tuple(types[0] if len(types) == 1 else bound.get(name) for name, types in results)


class Library:
    """Asks onnx about one node at a time, and remembers the answers, since layers repeat."""

    def __init__(self) -> None:
        self._answers: dict[Any, list[_Answer]] = {}

    def types(self, op: Op, inputs: Sequence[Value | None]) -> Sequence[Type | None]:
        dtypes = tuple([value and value.dtype for value in inputs])
        types = _result_types(op.type, op.domain, op.opset, dtypes, len(op.outputs))
        if types is None or None not in types:
            return types or [None] * len(op.outputs)
        # An attribute decides.
        operands = [(value.dtype, None, None) if value else None for value in inputs]
        return [dtype for dtype, _ in self._answer(op, operands)]

    def facts(self, op: Op, inputs: Sequence[Value | None]) -> list[Facts]:
        if any(map(_is_too_long, inputs[_SPELLS_A_SHAPE.get(op.type, len(inputs)) :])):
            return [(dtype, None) for dtype in self.types(op, inputs)]
        symbols: dict[Dim, str] = {}
        operands = [_signature(op, value, symbols) if value else None for value in inputs]
        answer = self._answer(op, operands)
        dims = {name: dim for dim, name in symbols.items()}
        return [
            (
                dtype,
                shape and tuple(d if type(d) is int else dims.get(d) or unknown() for d in shape),
            )
            for dtype, shape in answer
        ]

    def _answer(self, op: Op, operands: Sequence[tuple[Any, ...] | None]) -> list[_Answer]:
        key = op.type, op.domain, op.opset, attribute_key(op), *map(bool, op.outputs), *operands
        if (answer := self._answers.get(key)) is None:
            answer = self._answers[key] = _ask_onnx(op, operands)
        return answer


def _is_too_long(value: Value | None) -> bool:
    return any(type(d) is int and d > MAX_RANK for d in (value and value.shape) or ())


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


def _ask_onnx(op: Op, operands: Sequence[tuple[Any, ...] | None]) -> list[_Answer]:
    assert op.schema
    nothing: list[Any] = [(None, None)] * len(op.outputs)
    if op.type == "GatherND" and op.attrs.get("batch_dims", 0) < 0:
        return nothing  # onnx would read before the first axis, and can crash.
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
    except MemoryError:
        raise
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


def _facts(proto: onnx.TypeProto | None) -> _Answer:
    if proto is None or not proto.tensor_type.elem_type:
        return None, None
    tensor = proto.tensor_type
    dims = (d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim)
    shape = tuple("" if type(d) is int and d < 0 else d for d in dims)
    return Type(tensor.elem_type), shape if tensor.HasField("shape") else None
