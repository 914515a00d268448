"""Shape rules for operators on images and signals. They round as onnxruntime's kernels do."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from arena.plan import _sizes as sizes
from arena.plan._graph import DependsOnData, Step
from arena.plan._shapes import Measured, Shapes, rule
from arena.plan._spans import Size


def _windows(step: Step, kernel: list[Size]) -> Iterator[tuple[Size, Size, int, int, int]]:
    """For each spatial axis: its length, the kernel's reach, the stride and the two pads."""
    rank = len(kernel)
    dilations, strides = (step.attribute(name) or [1] * rank for name in ("dilations", "strides"))
    explicit = step.attribute("auto_pad", "NOTSET") == "NOTSET"
    pads = (explicit and step.attribute("pads")) or [0] * 2 * rank
    if (len(dilations), len(strides), len(pads)) != (rank, rank, 2 * rank):
        raise ValueError(f"its dilations, strides or pads do not fit a kernel of {rank} axes")
    reaches = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return zip(step.shape()[2:], reaches, strides, pads[:rank], pads[rank:], strict=True)


def _pads_to_same(step: Step) -> bool:
    return step.attribute("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


@rule("Conv ConvInteger QLinearConv DeformConv com.microsoft.FusedConv")
def _conv(step: Step) -> Shapes:
    weight = step.shape(3 if step.op == "QLinearConv" else 1)
    lengths = [
        sizes.ceil_divide(length, stride)
        if _pads_to_same(step)
        else sizes.floor_divide(length + before + after - reach, stride) + 1
        for length, reach, stride, before, after in _windows(step, weight[2:])
    ]
    return [[step.shape()[0], weight[0], *lengths]]


@rule("ConvTranspose")
def _conv_transpose(step: Step) -> Shapes:
    _, channels, *kernel = step.shape(1)
    extras = step.attribute("output_padding") or [0] * len(kernel)
    lengths = []
    for window, extra in zip(_windows(step, kernel), extras, strict=True):
        length, reach, stride, before, after = window
        full = (length - 1) * stride + reach + extra - before - after
        lengths.append(sizes.minimum(full, length * stride) if _pads_to_same(step) else full)
    if given := step.attribute("output_shape"):  # onnxruntime computes a length that is -1
        pairs = zip(given[-len(kernel) :], lengths, strict=True)
        lengths = [computed if length == -1 else length for length, computed in pairs]
    return [[step.shape()[0], channels * step.attribute("group", 1), *lengths]]


@rule("AveragePool LpPool MaxPool com.microsoft.QLinearAveragePool")
def _pool(step: Step) -> Shapes:
    if step.attribute("channels_last", 0):
        raise DependsOnData  # which leaves it to onnxruntime's inference
    kernel, lengths = step.required("kernel_shape"), []
    for window, size in zip(_windows(step, kernel), kernel, strict=True):
        length, reach, stride, before, after = window
        if _pads_to_same(step):  # the padding is chosen as if there were no dilation
            after = (sizes.ceil_divide(length, stride) - 1) * stride + size - length
        steps = sizes.quotient(length + before + after - reach, stride)
        if step.flag("ceil_mode"):
            last = sizes.ceil(steps)  # but a window that starts in the padding is dropped
            is_sure = sizes.at_most(after + stride, reach)
            lengths.append(last + (1 if is_sure else sizes.less(last * stride, length + before)))
        else:
            lengths.append(sizes.truncate(steps) + 1)
    return [step.shape()[:2] + lengths]


@rule("MaxUnpool")
def _unpool(step: Step) -> Shapes:
    lengths = [
        (length - 1) * stride + reach - before - after
        for length, reach, stride, before, after in _windows(step, step.required("kernel_shape"))
    ]
    return [step.argument(2) or step.shape()[:2] + lengths]


@rule("Resize Upsample")
def _resize(step: Step) -> Shapes:
    shape = step.shape()
    axes = step.attribute("axes") or range(len(shape))
    policy = step.attribute("keep_aspect_ratio_policy", "stretch")
    if not (new := step.argument(3)):
        scales = step.argument(min(len(step.inputs) - 1, 2), "scales")  # before opset 11, no roi
        new = [sizes.floor(_scaled(shape[a], scale)) for a, scale in zip(axes, scales, strict=True)]
    wanted = dict(zip(axes, new, strict=True))
    if policy == "stretch" or not step.argument(3):
        return [_with_lengths(shape, wanted)]
    standard = _in_proportion(shape, wanted, policy)
    if min(axes) >= 0:
        return [standard]
    # onnxruntime overlooks the axes that are counted from the end, against the standard.
    actual = _in_proportion(shape, {axis: n for axis, n in wanted.items() if axis >= 0}, policy)
    pairs = zip(standard, actual, strict=True)
    return [[a if a == b else Measured([sizes.maximum(a, b)]) for a, b in pairs]]


def _scaled(length: Size, scale: Size) -> Size:
    return sizes.to_float(sizes.to_float(length, 32) * scale, 32)


def _with_lengths(shape: list[Size], lengths: dict[int, Size]) -> list[Size]:
    changed = list(shape)
    for axis, length in lengths.items():
        changed[axis] = length
    return changed


def _in_proportion(shape: list[Size], wanted: dict[int, Size], policy: str) -> list[Size]:
    ratios = [sizes.quotient(n, sizes.maximum(shape[axis], 1)) for axis, n in wanted.items()]
    choose = sizes.minimum if policy == "not_larger" else sizes.maximum
    scale = sizes.to_float(reduce(choose, ratios or [1]), 32)
    rounded = {axis: sizes.floor_divide(2 * _scaled(shape[axis], scale) + 1, 2) for axis in wanted}
    return _with_lengths(shape, rounded)


@rule("DepthToSpace")
def _depth_to_space(step: Step) -> Shapes:
    (batch, channels, height, width), block = step.shape(), step.required("blocksize")
    return [[batch, sizes.floor_divide(channels, block**2), height * block, width * block]]


@rule("SpaceToDepth")
def _space_to_depth(step: Step) -> Shapes:
    (batch, channels, *lengths), block = step.shape(), step.required("blocksize")
    return [[batch, channels * block**2, *(sizes.floor_divide(x, block) for x in lengths)]]


@rule("AffineGrid")
def _affine_grid(step: Step) -> Shapes:
    batch, _, *lengths = step.argument(1)
    return [[batch, *lengths, len(lengths)]]


@rule("CenterCropPad")
def _center_crop_pad(step: Step) -> Shapes:
    shape = step.shape()
    axes = step.attribute("axes", range(len(shape)))
    if len(lengths := step.argument(1)) != len(axes):
        raise ValueError(f"it is given {len(lengths)} lengths for {len(axes)} axes")
    return [_with_lengths(shape, dict(zip(axes, lengths, strict=True)))]


@rule("Col2Im")
def _col2im(step: Step) -> Shapes:
    batch, columns, _ = step.shape()
    return [[batch, reduce(sizes.floor_divide, step.argument(2), columns), *step.argument(1)]]


@rule("DFT")
def _dft(step: Step) -> Shapes:
    shape, inverse = step.shape(), step.attribute("inverse", 0)
    [axis] = step.fixed_argument(2, "axis") or [1 if step.opset < 20 else -2]
    if not step.attribute("onesided", 0):
        [shape[axis]] = step.argument(1) or [shape[axis]]
    elif inverse:
        [shape[axis]] = step.argument(1) or [2 * (shape[axis] - 1)]
        return [[*shape[:-1], 1]]
    else:
        [length] = step.argument(1) or [shape[axis]]
        shape[axis] = sizes.floor_divide(length, 2) + 1
    return [[*shape[:-1], 2]]


@rule("MelWeightMatrix")
def _mel_weight_matrix(step: Step) -> Shapes:
    [bins], [length] = step.argument(0), step.argument(1)
    return [[sizes.floor_divide(length, 2) + 1, bins]]


@rule("STFT")
def _stft(step: Step) -> Shapes:
    batch, length = step.shape()[:2]
    [hop], [frame] = step.argument(1), step.argument(3) or step.shape(2)
    bins = sizes.floor_divide(frame, 2) + 1 if step.attribute("onesided", 1) else frame
    return [[batch, sizes.floor_divide(length - frame, hop) + 1, bins, 2]]
