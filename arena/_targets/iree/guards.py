"""Makes a module fail where onnxruntime does, and IREE would read or write whatever lies there.

That is at an index out of range, a division by zero, and open lengths that do not fit. A check of
values may end after the node has begun, so the node also gets an operand that is harmless.
"""

from __future__ import annotations

import itertools

from iree.compiler import ir

from arena import FormatError
from arena._targets.iree.corrections import correct
from arena._targets.iree.torch_ops import (
    BOOL,
    INT,
    attribute_of,
    form_of,
    integer,
    is_constant,
    kind_of,
    length_of,
    op,
    product_of,
    tensor_type,
    tensors_of,
)

_ALONG_AN_AXIS = ("Gather", "GatherElements", "ScatterElements")
_ALONG_SEVERAL = ("GatherND", "ScatterND")
# The sign matters to these, and IREE ignores it or is not known to heed it.
_SIGNED_ONLY = {"Abs", "Clip", "Div", "MaxPool", "Mod", "Pow", "PRelu", "Shrink", "Sign", "TopK"}
_SIGNED_ONLY |= {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean", "Unique"}
_MISFIT = "the shapes of the operands do not fit"


def add_guards(module: ir.Module) -> None:
    """`module` comes from IREE's importer of ONNX."""
    nodes: list[ir.Operation] = []

    def collect(operation: ir.Operation) -> ir.WalkResult:
        nodes.extend([operation] * (operation.name == "torch.operator"))
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    for node in nodes:
        kind = kind_of(node)
        if kind in _SIGNED_ONLY and any(
            form_of(each)[1].startswith("ui") for each in tensors_of(node)
        ):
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
            elif kind in ("GRU", "LSTM", "RNN"):
                _guard_sequence_lengths(node)
            elif kind == "Reshape":
                _spell_out_reshape(node)
            else:
                correct(node, kind)


def _guard_lengths(node: ir.Operation, kind: str) -> None:
    """IREE itself checks those of products and of elementwise nodes."""
    tensors = tensors_of(node)
    if not any("?" in form_of(each)[0] for each in tensors):
        return
    data, rank = tensors[0], len(form_of(tensors[0])[0])
    others = [axis for axis in range(rank) if axis != attribute_of(node, "axis") % rank]

    def require(relation: str, first: ir.Value, second: ir.Value) -> None:
        _require(node, op(f"aten.{relation}.int", BOOL, first, second), _MISFIT)

    if kind == "Concat":
        for other, axis in itertools.product(tensors[1:], others):
            require("eq", length_of(other, axis), length_of(data, axis))
    elif kind in ("GatherElements", "ScatterElements"):
        for axis in others:
            require("le", length_of(tensors[1], axis), length_of(data, axis))
    elif kind == "Conv":
        groups = integer(attribute_of(node, "group") or 1)
        channels = op("aten.mul.int", INT, length_of(tensors[1], 1), groups)
        require("eq", length_of(data, 1), channels)


def _spell_out_reshape(node: ir.Operation) -> None:
    """IREE guesses which open lengths are kept, and misses a -1 that is computed at run time.

    Neither can happen from a single axis to lengths that are all worked out.
    """
    data, shape = node.operands
    (old, element), (new, _) = form_of(data), form_of(node.result)
    if "?" not in old + new:
        return
    size, one, lengths = op("aten.numel", INT, data), integer(1), []

    def replaced(length: ir.Value, special: int, by: ir.Value) -> ir.Value:
        is_special = op("aten.Int.bool", INT, op("aten.eq.int", BOOL, length, integer(special)))
        step = op("aten.sub.int", INT, by, length)
        return op("aten.add.int", INT, length, product_of([is_special, step]))

    for axis, known in enumerate(new):
        if known != "?":
            lengths.append(integer(int(known)))
            continue
        item = op("aten.select.int", tensor_type([], "si64"), shape, integer(0), integer(axis))
        length = op("aten.item", INT, item)
        copies_zeros = axis < len(old) and not attribute_of(node, "allowzero")
        lengths.append(replaced(length, 0, length_of(data, axis)) if copies_zeros else length)
    others = op("prim.max.int", INT, op("aten.neg.int", INT, product_of(lengths)), one)
    rest = op("aten.floordiv.int", INT, size, others)
    lengths = [replaced(n, -1, rest) if k == "?" else n for n, k in zip(lengths, new, strict=True)]
    _require(node, op("aten.eq.int", BOOL, product_of(lengths), size), _MISFIT)

    if len(old) > 1 and "?" in old:
        data = op(
            "aten.flatten.using_ints", tensor_type(["?"], element), data, integer(0), integer(-1)
        )
    listed = op("prim.ListConstruct", "!torch.list<int>", *lengths)
    node.result.replace_all_uses_with(op("aten.view", node.result.type, data, listed))
    node.erase()


def _guard_indices(node: ir.Operation, kind: str) -> None:
    data, indices = node.operands[0], node.operands[1]
    lengths, _ = form_of(data)
    if kind in _ALONG_AN_AXIS:
        first, count = attribute_of(node, "axis") % len(lengths), 1
    elif (last := form_of(indices)[0][-1]).isdigit():
        first, count = attribute_of(node, "batch_dims"), int(last)
    else:
        return  # IREE refuses it.
    if is_constant(indices) and "?" not in lengths[first : first + count]:
        return
    if count == 1:
        length = length_of(data, first)
        lowest = op("aten.neg.int", INT, length)
        highest = op("aten.sub.int", INT, length, integer(1))
        harmless = op("aten.clamp", indices.type, indices, lowest, highest)
    else:
        shape = op("aten._shape_as_tensor", tensor_type([str(len(lengths))], "si64"), data)
        row, part = tensor_type([str(count)], "si64"), map(integer, (0, first, first + count, 1))
        ends = op("aten.slice.Tensor", row, shape, *part)
        highest = op("aten.sub.Scalar", row, ends, integer(1), integer(1))
        harmless = op("aten.maximum", indices.type, indices, op("aten.neg", row, ends))
        harmless = op("aten.minimum", indices.type, harmless, highest)
    _replace_operand(node, harmless, "an index is out of range")


def _guard_divisor(node: ir.Operation) -> None:
    lengths, element = form_of(divisor := node.operands[1])
    if element.startswith("si") and not is_constant(divisor):
        is_zero = op("aten.eq.Scalar", tensor_type(lengths, "i1"), divisor, integer(0))
        harmless = op("aten.masked_fill.Scalar", divisor.type, divisor, is_zero, integer(1))
        _replace_operand(node, harmless, "an integer is divided by zero")


def _replace_operand(node: ir.Operation, harmless: ir.Value, fault: str) -> None:
    """The run fails unless `harmless` equals the second operand."""
    _require_equal(node, "Tensor", node.operands[1], harmless, fault)
    node.operands[1] = harmless


def _guard_sequence_lengths(node: ir.Operation) -> None:
    """IREE ignores them, and runs on over the padding."""
    if len(node.operands) > 4 and (given := node.operands[4]) in tensors_of(node):
        steps = length_of(node.operands[0], attribute_of(node, "layout"))
        _require_equal(node, "Scalar", given, steps, "IREE takes no sequence that is padded")


def _require_equal(node: ir.Operation, kind: str, a: ir.Value, b: ir.Value, fault: str) -> None:
    lengths, _ = form_of(a)
    differs = op(f"aten.ne.{kind}", tensor_type(lengths, "i1"), a, b)
    if lengths:
        differs = op("aten.any", tensor_type([], "i1"), differs)
    _require(node, op("aten.__not__", BOOL, op("aten.Bool.Tensor", BOOL, differs)), fault)


def _require(node: ir.Operation, condition: ir.Value, fault: str) -> None:
    name = node.location.name_str if isinstance(node.location, ir.NameLoc) else ""
    message = ir.StringAttr.get(f"in {kind_of(node)} {name!a}, {fault}")
    ir.Operation.create("torch.runtime.assert", [], [condition], {"message": message})
