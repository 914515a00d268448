"""Makes a module fail where onnxruntime does: at an index out of range, or a division by zero.

IREE checks neither, and reads or writes whatever lies there. The check may end after the node has
begun, so the node also gets an operand that is harmless.
"""

from __future__ import annotations

import re
from typing import Any

from iree.compiler import ir

from arena import FormatError

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_ALONG_SEVERAL = ("GatherND", "ScatterND")
_TENSOR = re.compile(r"!torch\.vtensor<\[(.*)\],(\w+)>")


def add_guards(module: ir.Module) -> None:
    """`module` comes from IREE's importer of ONNX."""
    nodes: list[ir.Operation] = []

    def collect(operation: ir.Operation) -> ir.WalkResult:
        nodes.extend([operation] * (operation.name == "torch.operator"))
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    for node in nodes:
        kind = _kind(node)
        with node.context, node.location, ir.InsertionPoint(node):
            if kind in _ALONG_AN_AXIS + _ALONG_SEVERAL:
                _guard_indices(node, kind)
            elif kind in ("Div", "Mod"):
                _guard_divisor(node)


def _guard_indices(node: ir.Operation, kind: str) -> None:
    data, indices = node.operands[0], node.operands[1]
    lengths, _ = _form(data)
    if kind in _ALONG_AN_AXIS:
        first, count = _attribute(node, "axis") % len(lengths), 1
    elif (last := _form(indices)[0][-1]).isdigit():
        first, count = _attribute(node, "batch_dims"), int(last)
    else:
        return  # IREE refuses it.
    if _is_constant(indices) and "?" not in lengths[first : first + count]:
        return
    if count == 1:
        length = _op("aten.size.int", "!torch.int", data, _integer(first))
        lowest = _op("aten.neg.int", "!torch.int", length)
        highest = _op("aten.sub.int", "!torch.int", length, _integer(1))
        harmless = _op("aten.clamp", indices.type, indices, lowest, highest)
    else:
        shape = _op("aten._shape_as_tensor", _tensor([str(len(lengths))], "si64"), data)
        row, part = _tensor([str(count)], "si64"), map(_integer, (0, first, first + count, 1))
        ends = _op("aten.slice.Tensor", row, shape, *part)
        highest = _op("aten.sub.Scalar", row, ends, _integer(1), _integer(1))
        harmless = _op("aten.maximum", indices.type, indices, _op("aten.neg", row, ends))
        harmless = _op("aten.minimum", indices.type, harmless, highest)
    _replace_operand(node, harmless, "an index is out of range")


def _guard_divisor(node: ir.Operation) -> None:
    lengths, element = _form(divisor := node.operands[1])
    if element.startswith("ui"):
        raise FormatError(
            f"IREE would take the unsigned integers of a {_kind(node)} for signed ones: "
            'cast them first, or use target="onnxruntime"'
        )
    if element.startswith("si") and not _is_constant(divisor):
        is_zero = _op("aten.eq.Scalar", _tensor(lengths, "i1"), divisor, _integer(0))
        harmless = _op("aten.masked_fill.Scalar", divisor.type, divisor, is_zero, _integer(1))
        _replace_operand(node, harmless, "an integer is divided by zero")


def _replace_operand(node: ir.Operation, harmless: ir.Value, fault: str) -> None:
    """The run fails unless `harmless` equals the second operand."""
    lengths, _ = _form(harmless)
    differs = _op("aten.ne.Tensor", _tensor(lengths, "i1"), node.operands[1], harmless)
    if lengths:
        differs = _op("aten.any", _tensor([], "i1"), differs)
    is_sound = _op("aten.__not__", "!torch.bool", _op("aten.Bool.Tensor", "!torch.bool", differs))
    name = node.location.name_str if isinstance(node.location, ir.NameLoc) else ""
    message = ir.StringAttr.get(f"in {_kind(node)} {name!a}, {fault}")
    ir.Operation.create("torch.runtime.assert", [], [is_sound], {"message": message})
    node.operands[1] = harmless


def _op(name: str, result: ir.Type | str, *operands: ir.Value, **attributes: Any) -> ir.Value:
    result = ir.Type.parse(result) if isinstance(result, str) else result
    return ir.Operation.create(f"torch.{name}", [result], list(operands), attributes).result


def _integer(value: int) -> ir.Value:
    return _op("constant.int", "!torch.int", value=ir.Attribute.parse(f"{value} : i64"))


def _tensor(lengths: list[str], element: str) -> str:
    return f"!torch.vtensor<[{','.join(lengths)}],{element}>"


def _form(value: ir.Value) -> tuple[list[str], str]:
    """The lengths and the element type. The bindings show torch's types only as text."""
    match = _TENSOR.fullmatch(str(value.type))
    assert match, "`from_onnx` refuses a tensor of unknown rank"
    return [*filter(None, match[1].split(","))], match[2]


def _kind(node: ir.Operation) -> str:
    return str(node.attributes["name"].value).removeprefix("onnx.")


def _attribute(node: ir.Operation, name: str) -> int:
    name = f"torch.onnx.{name}"
    return int(node.attributes[name].value) if name in node.attributes else 0


def _is_constant(value: ir.Value) -> bool:
    if isinstance(value.owner, ir.Block):
        return False
    producer = value.owner.operation
    return producer.name == "torch.operator" and _kind(producer) == "Constant"
