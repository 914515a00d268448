"""Shape rules for the operators that compute lengths, where onnx's inference only passes them on.

A rule gives the exact shape of each output; a single shape stands for all of them. The symbolic
inference of other libraries will not do: it takes slices to be in range and the operands of a
broadcast to be equal, and so can give a size that is too small.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import zip_longest

import onnx_ir as ir

from arena.plan import _sizes as sizes
from arena.plan._graph import DependsOnData, Step
from arena.plan._spans import Size, span

Shapes = list[list[Size]]
Rule = Callable[[Step], Shapes]

RULES: dict[str, Rule] = {}


@dataclass(frozen=True)
class Measured:
    """A length that is known only after the operator ran, and at most the product of `limit`."""

    limit: list[Size]


def rule(ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def _broadcast(*shapes: list[Size]) -> list[Size]:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return [sizes.broadcast(*column) for column in columns][::-1]


@rule(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor"
)
def _elementwise(step: Step) -> Shapes:
    return [_broadcast(*(list(tensor.shape) for tensor in step.operands))]


@rule("com.microsoft.QLinearAdd com.microsoft.QLinearMul")
def _quantized_elementwise(step: Step) -> Shapes:
    return [_broadcast(step.shape(0), step.shape(3))]


@rule("Dropout GroupNormalization MeanVarianceNormalization")
@rule("com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu")
@rule("com.microsoft.DequantizeLinear com.microsoft.QuantizeLinear")
def _unchanged(step: Step) -> Shapes:
    return [step.shape()]


@rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
def _reduce(step: Step) -> Shapes:
    shape, axes = step.shape(), step.fixed_argument(1, "axes")
    if not shape or (not axes and step.flag("noop_with_empty_axes")):
        return [shape]
    return _reduced(step, axes or range(len(shape)))


@rule("ArgMax ArgMin")
def _arg_reduce(step: Step) -> Shapes:
    return _reduced(step, [step.attribute("axis", 0)]) if step.shape() else [[]]


def _reduced(step: Step, axes: Iterable[int]) -> Shapes:
    shape = step.shape()
    gone = {range(len(shape))[axis] for axis in axes}
    if step.flag("keepdims", default=True):
        return [[1 if axis in gone else dim for axis, dim in enumerate(shape)]]
    return [[dim for axis, dim in enumerate(shape) if axis not in gone]]


@rule("MatMul MatMulInteger QLinearMatMul")
@rule("com.microsoft.DynamicQuantizeMatMul com.microsoft.MatMulIntegerToFloat")
def _matmul(step: Step) -> Shapes:
    return _multiplied(step.shape(0), step.shape(3 if step.op == "QLinearMatMul" else 1))


@rule("com.microsoft.FusedMatMul")
def _fused_matmul(step: Step) -> Shapes:
    def factor(shape: list[Size], name: str) -> list[Size]:
        if step.attribute(f"transBatch{name}"):  # the rows come before the batch
            shape = shape[1:-1] + shape[:1] + shape[1:][-1:]
        return shape[:-2] + shape[-2:][::-1] if step.attribute(f"trans{name}") else shape

    return _multiplied(factor(step.shape(0), "A"), factor(step.shape(1), "B"))


def _multiplied(a: list[Size], b: list[Size]) -> Shapes:
    return [_broadcast(a[:-2], b[:-2]) + a[-2:-1] + b[1:][-1:]]


@rule("Einsum")
def _einsum(step: Step) -> Shapes:
    terms, arrow, result = step.required("equation").replace(" ", "").partition("->")
    lengths: dict[str, list[Size]] = {}
    batches = []
    for term, tensor in zip(terms.split(","), step.operands, strict=True):
        head, _, tail = term.partition("...")
        shape = list(tensor.shape)
        batch = slice(len(head), len(shape) - len(tail))
        batches.append(shape[batch])
        del shape[batch]
        for letter, length in zip(head + tail, shape, strict=True):
            lengths.setdefault(letter, []).append(length)
    if not arrow:
        result = "..." + "".join(sorted(x for x in lengths if len(lengths[x]) == 1))
    axes = {letter: [sizes.broadcast(*lengths[letter])] for letter in lengths}
    axes["."] = _broadcast(*batches)
    return [[length for letter in result.replace("...", ".") for length in axes[letter]]]


@rule("Reshape")
def _reshape(step: Step) -> Shapes:
    old, new = step.shape(), step.argument(1, "shape")
    if any(dim != -1 and not sizes.at_most(0, dim) for dim in new):
        # No elements fit a shape of any lengths, so long as one is 0.
        limit = [] if 0 in old else [sizes.maximum(dim, 1) for dim in old]
        return [[Measured(limit)] * len(new)]
    if not step.flag("allowzero"):
        for axis, (copied, dim) in enumerate(zip(old, new, strict=False)):
            new[axis] = sizes.select(sizes.equal(dim, 0), copied, dim)
    if -1 in new:
        given = math.prod(dim for dim in new if dim != -1)
        new[new.index(-1)] = sizes.floor_divide(step.operands[0].count, sizes.simplify(given))
    return [new]


@rule("Flatten")
def _flatten(step: Step) -> Shapes:
    shape, axis = step.shape(), step.attribute("axis", 1)
    return [[math.prod(shape[:axis]), math.prod(shape[axis:])]]


@rule("Squeeze")
def _squeeze(step: Step) -> Shapes:
    shape = step.shape()
    if axes := step.fixed_argument(1, "axes"):
        dropped = {range(len(shape))[axis] for axis in axes}
        return [[dim for axis, dim in enumerate(shape) if axis not in dropped]]
    if any(not isinstance(sizes.equal(dim, 1), int) for dim in shape):
        raise ValueError(
            "it has no axes, so its rank depends on whether a dynamic length is 1. "
            "Give it axes, or a lower bound of 2"
        )
    return [[dim for dim in shape if dim != 1]]


@rule("Unsqueeze")
def _unsqueeze(step: Step) -> Shapes:
    shape, axes = step.shape(), step.fixed_argument(1, "axes")
    places = range(len(shape) + len(axes))
    for axis in sorted(places[axis] for axis in axes):
        shape.insert(axis, 1)
    return [shape]


@rule("Transpose")
def _transpose(step: Step) -> Shapes:
    shape = step.shape()
    order = step.attribute("perm") or range(len(shape))[::-1]
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"{order} is no order of {len(shape)} axes")
    return [[shape[axis] for axis in order]]


@rule("Expand")
def _expand(step: Step) -> Shapes:
    return [_broadcast(step.shape(), [sizes.maximum(dim, 0) for dim in step.argument(1)])]


@rule("ConstantOfShape")
def _given(step: Step) -> Shapes:
    return [step.argument(0)]


@rule("BlackmanWindow HammingWindow HannWindow")
def _window(step: Step) -> Shapes:
    return [step.argument(0)[:1]]


@rule("Range")
def _range(step: Step) -> Shapes:
    [start], [limit], [delta] = (step.argument(index) for index in range(3))
    if sizes.equal(delta, 0) != 0:
        raise DependsOnData
    if step.operands[0].dtype.is_integer():
        return [[sizes.ceil(sizes.quotient(limit - start, delta))]]
    distance = sizes.to_float(limit - start, 64)
    return [[sizes.ceil(sizes.to_float(sizes.quotient(distance, delta), 64))]]


@rule("Slice")
def _slice(step: Step) -> Shapes:
    shape, starts, ends = step.shape(), step.argument(1, "starts"), step.argument(2, "ends")
    try:
        axes = step.fixed_argument(3, "axes") or range(len(starts))
    except DependsOnData:
        return [[Measured([dim]) for dim in shape]]
    strides = step.argument(4) or [1] * len(starts)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        shape[axis] = _sliced(shape[axis], start, end, stride)
    return [shape]


def _sliced(length: Size, start: Size, end: Size, stride: Size) -> Size:
    if not isinstance(stride, int):
        return Measured([length])
    # onnxruntime reads these as "all the way", in either direction.
    if end in (2**31 - 1, 2**63 - 1):
        end = length if stride > 0 else -length - 1
    elif stride < 0 and not isinstance(end, int) and span(end)[1] >= 2**31 - 1:
        return Measured([sizes.ceil_divide(length, -stride)])
    start, end = (index + length * sizes.less(index, 0) for index in (start, end))
    if stride > 0:
        distance = sizes.minimum(end, length) - sizes.maximum(start, 0)
    else:
        distance = sizes.clamp(start, 0, length - 1) - sizes.clamp(end, -1, length - 1)
    return sizes.ceil_divide(sizes.maximum(distance, 0), abs(stride))


@rule("Concat com.microsoft.QLinearConcat")
def _concat(step: Step) -> Shapes:
    parts = step.inputs if step.op == "Concat" else step.inputs[2::3]  # less scales and zero points
    shapes = [tensor.shape for tensor in parts if tensor]
    # The other axes are equal, but onnxruntime overlooks that in an operand with no elements.
    filled = [shape for shape in shapes if all(span(dim)[0] > 0 for dim in shape)]
    shape, axis = list((filled or shapes)[0]), step.required("axis")
    others = {tuple(_with_axis(list(shape), axis, 1)) for shape in shapes}
    for part in reversed(shapes) if len(others) > 1 and not filled else ():
        is_filled = sizes.less(0, sizes.simplify(math.prod(part)))
        shape = [sizes.select(is_filled, new, old) for new, old in zip(part, shape, strict=True)]
    shape[axis] = sizes.total(shape[axis] for shape in shapes)
    return [shape]


def _with_axis(shape: list[Size], axis: int, length: Size) -> list[Size]:
    changed = list(shape)
    changed[axis] = length
    return changed


@rule("Split")
def _split(step: Step) -> Shapes:
    shape, axis, count = step.shape(), step.attribute("axis", 0), len(step.node.output)
    if not (parts := step.argument(1, "split")):
        parts = [sizes.ceil_divide(shape[axis], count)] * (count - 1)
        parts.append(shape[axis] - sum(parts))
    return [_with_axis(shape, axis, sizes.minimum(part, shape[axis])) for part in parts]


@rule("Tile")
def _tile(step: Step) -> Shapes:
    return [[dim * times for dim, times in zip(step.shape(), step.argument(1), strict=True)]]


@rule("Pad")
def _pad(step: Step) -> Shapes:
    shape, pads = step.shape(), step.argument(1, "pads")
    axes = step.fixed_argument(3) if step.input(3) else range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] += before + after
    return [shape]


@rule("OneHot")
def _one_hot(step: Step) -> Shapes:
    shape = step.shape()
    [depth] = step.argument(1)
    shape.insert(step.attribute("axis", -1) % (len(shape) + 1), sizes.floor(depth))
    return [shape]


@rule("TopK")
def _top_k(step: Step) -> Shapes:
    shape, axis = step.shape(), step.attribute("axis", -1)
    [k] = step.argument(1, "k")
    return [_with_axis(shape, axis, sizes.minimum(k, shape[axis]))]


@rule("GatherND")
def _gather_nd(step: Step) -> Shapes:
    shape, (*picks, depth), batch = step.shape(), step.shape(1), step.attribute("batch_dims", 0)
    if not isinstance(depth, int):
        raise ValueError("its rank depends on a dynamic length, the last of its indices")
    if batch < 0 or batch + depth > len(shape):
        raise ValueError(f"{len(shape)} axes are not {batch} of a batch and {depth} to index")
    return [picks + shape[batch + depth :]]


@rule("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(step: Step) -> Shapes:
    table = step.shape()
    if step.operands[0].dtype == ir.DataType.UINT8:  # its bytes are packed along the last axis
        table[-1] *= 8 // step.attribute("bits", 4)
    axis = range(len(table))[step.attribute("gather_axis", 0)]
    return [table[:axis] + step.shape(1) + table[axis + 1 :]]


@rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(step: Step) -> Shapes:
    return [step.shape(1) if step.attribute("reduction") == "none" else [], step.shape()]


@rule("NonZero")
def _non_zero(step: Step) -> Shapes:
    return [[max(len(step.shape()), 1), Measured([1, *step.operands[0].factors])]]


def _along_axis_or_flat(step: Step) -> tuple[list[Size], int]:
    axis = step.attribute("axis")
    return ([step.operands[0].count], 0) if axis is None else (step.shape(), axis)


@rule("Compress")
def _compress(step: Step) -> Shapes:
    shape, axis = _along_axis_or_flat(step)
    most = sizes.minimum(shape[axis], step.operands[1].count)
    return [_with_axis(shape, axis, Measured([most]))]


@rule("Unique")
def _unique(step: Step) -> Shapes:
    shape, axis = _along_axis_or_flat(step)
    found = Measured([shape[axis]])
    return [_with_axis(shape, axis, found), [found], [shape[axis]], [found]]


@rule("NonMaxSuppression")
def _non_max_suppression(step: Step) -> Shapes:
    batches, classes, boxes = step.shape(1)
    most, *_ = step.argument(2) or [boxes if step.input(2) else 0]
    return [[Measured([batches, classes, sizes.clamp(most, 0, boxes)]), 3]]
