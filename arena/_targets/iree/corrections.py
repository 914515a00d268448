"""Gives onnxruntime's values for the nodes that IREE compiles to others, or refuses the node."""

from __future__ import annotations

import math
from collections.abc import Callable

from iree.compiler import ir

from arena import FormatError
from arena._targets.iree.torch_ops import (
    attribute_of,
    form_of,
    integer,
    op,
    tensor_type,
    tensors_of,
)

# From here on, asinh and acosh are log(2x) to the last bit. IREE squares x, which overflows.
_FAR = {"f64": 2.0**26, "f32": 2.0**11}


def correct(node: ir.Operation, kind: str) -> None:
    """Needs an insertion point before `node`, which it may erase."""
    if kind == "GridSample":
        _refuse("reads past the image in a GridSample")
    elif kind == "AveragePool":
        _correct_pool(node)
    elif kind == "DepthToSpace" and "CRD" in _text(node, "mode"):
        size = integer(attribute_of(node, "blocksize"))
        _replace(node, op("aten.pixel_shuffle", node.result.type, node.operands[0], size))
    elif kind in _OF_FLOATS and all(form_of(x)[1][0] in "bf" for x in tensors_of(node)):
        _replace(node, _OF_FLOATS[kind](node))


def _correct_pool(node: ir.Operation) -> None:
    """IREE takes what a last window overhangs for padding, and counts that too."""
    if attribute_of(node, "ceil_mode") and attribute_of(node, "count_include_pad"):
        pads = node.attributes["torch.onnx.pads"] if _text(node, "pads") else ()
        if any(each.value for each in pads) or "SAME" in _text(node, "auto_pad"):
            _refuse("miscounts the padding of an AveragePool with ceil_mode")
        del node.attributes["torch.onnx.count_include_pad"]


def _keep_nans(node: ir.Operation) -> ir.Value:
    y = _again(node, *node.operands)
    for x in tensors_of(node):
        y = _where(_test("isnan", x), x, y)
    return y


def _equal(node: ir.Operation) -> ir.Value:
    """IREE takes `x == x`, which is how exporters look for a NaN, to be true."""
    is_number = _test("logical_not", _test("isnan", node.operands[0]))
    return op("aten.logical_and", node.result.type, _again(node, *node.operands), is_number)


def _power(node: ir.Operation) -> ir.Value:
    """IREE goes through the logarithm of the base, unless the exponent is a constant."""
    x, n = node.operands
    y = _again(node, _map("abs", x), n)
    signed = _where(_is_whole(_map("mul.Scalar", n, 0.5)), y, _map("neg", y))
    y = _where(_test("lt.Scalar", x, 0), _where(_is_whole(n), signed, _filled(y, math.nan)), y)
    y = _where(_test("eq.Scalar", n, 0), _filled(y, 1), y)
    return _where(_test("eq.Scalar", x, 1), x, y)


def _periodic(node: ir.Operation) -> ir.Value:
    """IREE loses the digits of a large angle, such as a late position's in a rotary embedding."""
    x = node.operands[0]
    if form_of(x)[1] != "f32":
        return _again(node, x)
    turns = _map("mul.Scalar", _cast(x, "f64"), 1 / math.tau)
    part = op("aten.sub.Tensor", turns.type, turns, _map("round", turns), integer(1))
    return _again(node, _cast(_map("mul.Scalar", part, math.tau), "f32"))


def _acosh(node: ir.Operation, x: ir.Value | None = None) -> ir.Value:
    x = node.operands[0] if x is None else x
    is_far = _test("gt.Scalar", _map("abs", x), _FAR.get(form_of(x)[1], 128))
    return _where(is_far, _map("add.Scalar", _map("log", x), math.log(2), 1), _again(node, x))


def _asinh(node: ir.Operation) -> ir.Value:
    """IREE's formula cancels below zero."""
    y = _acosh(node, _map("abs", x := node.operands[0]))
    return _where(_test("lt.Scalar", x, 0), _map("neg", y), y)


_OF_FLOATS: dict[str, Callable[[ir.Operation], ir.Value]] = {
    **dict.fromkeys(["Clip", "Max", "Min", "Sign"], _keep_nans),
    **dict.fromkeys(["Cos", "Sin", "Tan"], _periodic),
    "Acosh": _acosh,
    "Asinh": _asinh,
    "Equal": _equal,
    "Pow": _power,
}


def _refuse(fault: str) -> None:
    raise FormatError(f'IREE {fault}: use target="onnxruntime"')


def _text(node: ir.Operation, name: str) -> str:
    name = f"torch.onnx.{name}"
    return str(node.attributes[name]) if name in node.attributes else ""


def _replace(node: ir.Operation, value: ir.Value) -> None:
    node.result.replace_all_uses_with(value)
    node.erase()


def _again(node: ir.Operation, *operands: ir.Value) -> ir.Value:
    """The node as IREE computes it, which has no attribute but its name, on these operands."""
    name = {"name": node.attributes["name"]}
    return ir.Operation.create(node.name, [node.result.type], list(operands), name).result


def _cast(x: ir.Value, element: str) -> ir.Value:
    to = ir.Attribute.parse(f"{ {'f32': 1, 'f64': 11}[element] } : si64")
    attributes = {"name": ir.StringAttr.get("onnx.Cast"), "torch.onnx.to": to}
    result = ir.Type.parse(tensor_type(form_of(x)[0], element))
    return ir.Operation.create("torch.operator", [result], [x], attributes).result


def _number(value: float) -> ir.Value:
    return op("constant.float", "!torch.float", value=ir.FloatAttr.get(ir.F64Type.get(), value))


def _map(name: str, x: ir.Value, *numbers: float) -> ir.Value:
    return op(f"aten.{name}", x.type, x, *map(_number, numbers))


def _test(name: str, x: ir.Value, *numbers: float) -> ir.Value:
    return op(f"aten.{name}", tensor_type(form_of(x)[0], "i1"), x, *map(_number, numbers))


def _where(condition: ir.Value, chosen: ir.Value, otherwise: ir.Value) -> ir.Value:
    return op("aten.where.self", otherwise.type, condition, chosen, otherwise)


def _is_whole(x: ir.Value) -> ir.Value:
    return op("aten.eq.Tensor", tensor_type(form_of(x)[0], "i1"), x, _map("floor", x))


def _filled(like: ir.Value, value: float) -> ir.Value:
    return _map("fill.Scalar", like, value)
