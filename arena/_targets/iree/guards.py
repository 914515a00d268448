"""Makes a module fail where onnxruntime does, and IREE would read or write whatever lies there.

That is at an index out of range, a division by zero, and open lengths that do not fit. A check of
values may end after the node has begun, so the node also gets an operand that is harmless.
"""

from __future__ import annotations

import functools
import itertools
import re
from typing import Any

from iree.compiler import ir

from arena import FormatError

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_ALONG_SEVERAL = ("GatherND", "ScatterND")
# The sign matters to these, and IREE ignores it or is not known to heed it.
_SIGNED_ONLY = {"Abs", "Clip", "Div", "MaxPool", "Mod", "Pow", "PRelu", "Shrink", "Sign", "TopK"}
_SIGNED_ONLY |= {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "Unique"}
_MISFIT = "the shapes of the operands do not fit"
_INT, _BOOL = "!torch.int", "!torch.bool"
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
        if kind in _SIGNED_ONLY and any(_form(each)[1].startswith("ui") for each in _tensors(node)):
            raise FormatError(
                f"IREE would take the unsigned integers of a {kind} for signed ones: "
                'cast them first, or use target="onnxruntime"'
            )
        with node.context, node.location, ir.InsertionPoint(node):
            _guard_lengths(node, kind)
            if kind in _ALONG_AN_AXIS + _ALONG_SEVERAL:
                _guard_indices(node, kind)
            elif kind in ("Div", "Mod"):
                _guard_divisor(node)
            elif kind == "Reshape":
                _spell_out_reshape(node)


def _guard_lengths(node: ir.Operation, kind: str) -> None:
    """IREE itself checks those of products and of elementwise nodes."""
    tensors = _tensors(node)
    if not any("?" in _form(each)[0] for each in tensors):
        return
    data, rank = tensors[0], len(_form(tensors[0])[0])
    others = [axis for axis in range(rank) if axis != _attribute(node, "axis") % rank]

    def require(relation: str, first: ir.Value, second: ir.Value) -> None:
        _require(node, _op(f"aten.{relation}.int", _BOOL, first, second), _MISFIT)

    if kind == "Concat":
        for other, axis in itertools.product(tensors[1:], others):
            require("eq", _length(other, axis), _length(data, axis))
    elif kind in ("GatherElements", "ScatterElements"):
        for axis in others:
            require("le", _length(tensors[1], axis), _length(data, axis))
    elif kind == "Conv":
        groups = _integer(_attribute(node, "group") or 1)
        channels = _op("aten.mul.int", _INT, _length(tensors[1], 1), groups)
        require("eq", _length(data, 1), channels)


def _spell_out_reshape(node: ir.Operation) -> None:
    """IREE guesses which open lengths are kept, and misses a -1 that is computed at run time.

    Neither can happen from a single axis to lengths that are all worked out.
    """
    data, shape = node.operands
    (old, element), (new, _) = _form(data), _form(node.result)
    if "?" not in old + new:
        return
    size, one, lengths = _op("aten.numel", _INT, data), _integer(1), []

    def replaced(length: ir.Value, special: int, by: ir.Value) -> ir.Value:
        is_special = _op(
            "aten.Int.bool", _INT, _op("aten.eq.int", _BOOL, length, _integer(special))
        )
        step = _op("aten.sub.int", _INT, by, length)
        return _op("aten.add.int", _INT, length, _product([is_special, step]))

    for axis, known in enumerate(new):
        if known != "?":
            lengths.append(_integer(int(known)))
            continue
        item = _op("aten.select.int", _tensor([], "si64"), shape, _integer(0), _integer(axis))
        length = _op("aten.item", _INT, item)
        copies_zeros = axis < len(old) and not _attribute(node, "allowzero")
        lengths.append(replaced(length, 0, _length(data, axis)) if copies_zeros else length)
    others = _op("prim.max.int", _INT, _op("aten.neg.int", _INT, _product(lengths)), one)
    rest = _op("aten.floordiv.int", _INT, size, others)
    lengths = [replaced(n, -1, rest) if k == "?" else n for n, k in zip(lengths, new, strict=True)]
    _require(node, _op("aten.eq.int", _BOOL, _product(lengths), size), _MISFIT)

    if len(old) > 1 and "?" in old:
        data = _op(
            "aten.flatten.using_ints", _tensor(["?"], element), data, _integer(0), _integer(-1)
        )
    listed = _op("prim.ListConstruct", "!torch.list<int>", *lengths)
    node.result.replace_all_uses_with(_op("aten.view", node.result.type, data, listed))
    node.erase()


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
        length = _length(data, first)
        lowest = _op("aten.neg.int", _INT, length)
        highest = _op("aten.sub.int", _INT, length, _integer(1))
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
    is_sound = _op("aten.__not__", _BOOL, _op("aten.Bool.Tensor", _BOOL, differs))
    _require(node, is_sound, fault)
    node.operands[1] = harmless


def _require(node: ir.Operation, condition: ir.Value, fault: str) -> None:
    name = node.location.name_str if isinstance(node.location, ir.NameLoc) else ""
    message = ir.StringAttr.get(f"in {_kind(node)} {name!a}, {fault}")
    ir.Operation.create("torch.runtime.assert", [], [condition], {"message": message})


def _op(name: str, result: ir.Type | str, *operands: ir.Value, **attributes: Any) -> ir.Value:
    result = ir.Type.parse(result) if isinstance(result, str) else result
    return ir.Operation.create(f"torch.{name}", [result], list(operands), attributes).result


def _integer(value: int) -> ir.Value:
    return _op("constant.int", _INT, value=ir.Attribute.parse(f"{value} : i64"))


def _product(factors: list[ir.Value]) -> ir.Value:
    return functools.reduce(functools.partial(_op, "aten.mul.int", _INT), factors, _integer(1))


def _length(tensor: ir.Value, axis: int) -> ir.Value:
    return _op("aten.size.int", _INT, tensor, _integer(axis))


def _tensors(node: ir.Operation) -> list[ir.Value]:
    return [operand for operand in node.operands if _TENSOR.fullmatch(str(operand.type))]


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
