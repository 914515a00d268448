"""Reads and writes operations of the torch dialect, in which IREE imports ONNX."""

from __future__ import annotations

import functools
import re
from typing import Any

from iree.compiler import ir

INT, BOOL = "!torch.int", "!torch.bool"
_TENSOR = re.compile(r"!torch\.vtensor<\[(.*)\],(\w+)>")


def op(name: str, result: ir.Type | str, *operands: ir.Value, **attributes: Any) -> ir.Value:
    result = ir.Type.parse(result) if isinstance(result, str) else result
    return ir.Operation.create(f"torch.{name}", [result], list(operands), attributes).result


def integer(value: int) -> ir.Value:
    return op("constant.int", INT, value=ir.Attribute.parse(f"{value} : i64"))


def product_of(factors: list[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(op, "aten.mul.int", INT), factors, integer(1))


def length_of(tensor: ir.Value, axis: int) -> ir.Value:
    return op("aten.size.int", INT, tensor, integer(axis))


def tensors_of(node: ir.Operation) -> list[ir.Value]:
    return [operand for operand in node.operands if _TENSOR.fullmatch(str(operand.type))]


def tensor_type(lengths: list[str], element: str) -> str:
    return f"!torch.vtensor<[{','.join(lengths)}],{element}>"


def form_of(value: ir.Value) -> tuple[list[str], str]:
    """The lengths and the element type. The bindings show torch's types only as text."""
    match = _TENSOR.fullmatch(str(value.type))
    assert match, "`from_onnx` refuses a tensor of unknown rank"
    return [*filter(None, match[1].split(","))], match[2]


def kind_of(node: ir.Operation) -> str:
    return str(node.attributes["name"].value).removeprefix("onnx.")


def attribute_of(node: ir.Operation, name: str) -> int:
    name = f"torch.onnx.{name}"
    return int(node.attributes[name].value) if name in node.attributes else 0


def is_constant(value: ir.Value) -> bool:
    if isinstance(value.owner, ir.Block):
        return False
    producer = value.owner.operation
    return producer.name == "torch.operator" and kind_of(producer) == "Constant"
