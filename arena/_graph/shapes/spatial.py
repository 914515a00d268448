"""Shape rules for operators on images and signals. They round as onnxruntime's kernels do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from arena._graph.ir import Dim, Op, Shape, Value
from arena._graph.shapes.algebra import Algebra
from arena._graph.shapes.lengths import (
    Contradiction,
    Unknowable,
    differ,
    padded,
    shape_of,
    with_lengths,
)

_SAME = ("SAME_UPPER", "SAME_LOWER")
_MOST_PLAIN = 2**15  # Kernels may overflow on larger attributes, each in its own way.


class _Window(NamedTuple):
    """A kernel on one axis of an image."""

    length: Dim
    size: Dim
    reach: Dim  # With its dilation.
    stride: int
    before: Dim
    after: Dim
    is_plain: bool  # If not, runtimes differ on it.


def _windows(op: Op, image: Shape, kernel: Sequence[Dim]) -> Iterator[_Window]:
    rank, attrs = len(kernel), op.attrs
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, padding = attrs.get("pads") or [0] * 2 * rank, attrs.get("auto_pad", "NOTSET")
    is_clear = padding == "NOTSET" or (padding in ("VALID", *_SAME) and not any(pads))
    if padding != "NOTSET":
        is_clear, pads = is_clear and len(pads) == 2 * rank, [0] * 2 * rank
    if (len(dilations), len(strides), len(pads)) != (rank, rank, 2 * rank):
        raise ValueError(f"its dilations, strides or pads do not fit a kernel of {rank} axes")
    columns = image[2:], kernel, dilations, strides, pads[:rank], pads[rank:]
    for length, size, dilation, stride, before, after in zip(*columns, strict=True):
        is_plain = is_clear and type(size) is int and length != 0
        is_plain = is_plain and all(0 < n < _MOST_PLAIN for n in (size, dilation, stride))
        is_plain = is_plain and all(0 <= n < _MOST_PLAIN for n in (before, after))
        yield _Window(length, size, (size - 1) * dilation + 1, stride, before, after, is_plain)


def _positions(alg: Algebra, op: Op, window: _Window) -> Dim:
    """How often a window fits."""
    length, size, reach, stride, before, after, is_plain = window
    is_conv, rounding = "Conv" in op.type, op.attrs.get("ceil_mode", 0)
    if op.attrs.get("auto_pad") in _SAME:
        count, is_usual = alg.ceil_divide(length, stride), reach == size and not rounding
        if is_conv or is_usual:
            return count if is_plain and is_usual else alg.disputed(count)
        # A pool chooses its padding as if there were no dilation.
        after, is_plain = (count - 1) * stride + size - length, False
    room = length + before + after - reach
    if is_plain and type(room) is int and room <= -stride and is_conv:
        raise Contradiction(f"a kernel that reaches over {reach} does not fit a length of {length}")
    if stride == 1 and before + after + 1 == reach:
        count = length
    elif is_conv:
        count = alg.floor_divide(room, stride) + 1
    elif rounding == 1:  # But a window that starts in the padding is dropped.
        last, is_sure = alg.ceil(alg.quotient(room, stride)), alg.at_most(after + stride, reach)
        count = last + (1 if is_sure else alg.less(last * stride, length + before))
    else:
        count = alg.truncate(alg.quotient(room, stride)) + 1
    is_agreed = is_plain and rounding in (0, 1) and not (type(room) is int and room < 0)
    return count if is_agreed else alg.disputed(count)


def conv(alg: Algebra, op: Op, *inputs: Value | None) -> Shape:
    image, weight = shape_of(inputs[0]), shape_of(inputs[3 if op.type == "QLinearConv" else 1])
    if differ(image[1], taken := weight[1] * op.attrs.get("group", 1)):
        raise Contradiction(f"its weights take {taken} channels, not {image[1]}")
    return image[0], weight[0], *(_positions(alg, op, w) for w in _windows(op, image, weight[2:]))


def conv_transpose(alg: Algebra, op: Op, x: Value, w: Value, bias: Value | None = None) -> Shape:
    image, (_, channels, *kernel), attrs = shape_of(x), shape_of(w), op.attrs
    extras, lengths = attrs.get("output_padding") or [0] * len(kernel), []
    for window, extra in zip(_windows(op, image, kernel), extras, strict=True):
        length, _, reach, stride, before, after, is_plain = window
        full = (length - 1) * stride + reach + extra - before - after
        if attrs.get("auto_pad") in _SAME:
            full = alg.minimum(full, length * stride)
            is_plain &= type(full) is int and full == length * stride
        lengths.append(full if is_plain and 0 <= extra < _MOST_PLAIN else alg.disputed(full))
    if given := attrs.get("output_shape"):  # onnxruntime computes a length that is -1.
        pairs = zip(given[-len(kernel) :], lengths, strict=True)
        lengths = [computed if length == -1 else length for length, computed in pairs]
    if given is not None and (len(given) != len(kernel) or min(given) <= 0):
        lengths = [*map(alg.disputed, lengths)]
    return image[0], channels * attrs.get("group", 1), *lengths


def pool(alg: Algebra, op: Op, x: Value, *_: Value | None) -> Shape:
    if op.attrs.get("channels_last"):
        raise Unknowable
    windows = _windows(op, image := shape_of(x), op.attrs["kernel_shape"])
    return image[0], image[1], *(_positions(alg, op, window) for window in windows)


def global_pool(alg: Algebra, op: Op, x: Value) -> Shape:
    batch, channels, *lengths = shape_of(x)
    return batch, channels, *[1] * len(lengths)


def unpool(alg: Algebra, op: Op, x: Value, indices: Value, given: Value | None = None) -> Shape:
    if given and (wanted := alg.lengths(given)):
        return wanted
    image, lengths = shape_of(x), []
    for length, _, reach, stride, *pads, is_plain in _windows(op, image, op.attrs["kernel_shape"]):
        full = (length - 1) * stride + reach - sum(pads)
        lengths.append(full if is_plain else alg.disputed(full))
    return *image[:2], *lengths


def resize(alg: Algebra, op: Op, x: Value, *given: Value | None) -> Shape:
    """Also Upsample. Before opset 11 the second input is the scales, and then it is a region."""
    old, attrs = shape_of(x), op.attrs
    scales, sizes = padded(given[op.type == "Resize" and op.opset >= 11 :], 2)
    named = attrs.get("axes") or range(len(old))
    axes = alg.axes(len(old), named)
    try:
        new = alg.lengths(sizes) if sizes else ()
        factors = () if new else alg.argument(op, "scales", scales) or ()
    except Unknowable:
        return with_lengths(old, {axis: alg.measured() for axis in axes})
    if not new:
        new = tuple(_scaled(alg, old[a], scale) for a, scale in zip(axes, factors, strict=True))
        if attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
            new = tuple(map(alg.disputed, new))
    wanted = dict(zip(named, new, strict=True))
    if factors or (policy := attrs.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return with_lengths(old, wanted)
    standard = _in_proportion(alg, old, wanted, policy)
    # onnxruntime overlooks the axes that are counted from the end, against the standard.
    actual = _in_proportion(alg, old, {a: n for a, n in wanted.items() if a >= 0}, policy)
    pairs = zip(standard, actual, strict=True)
    return tuple(a if a == b else alg.measured(alg.maximum(a, b)) for a, b in pairs)


def _in_float32(alg: Algebra, length: Dim, scale: Dim) -> Dim:
    return alg.to_float(alg.to_float(length, 32) * scale, 32)


def _scaled(alg: Algebra, length: Dim, scale: Dim) -> Dim:
    scaled = alg.floor(_in_float32(alg, length, scale))
    is_agreed = type(scaled) is not int or scaled == alg.floor(length * scale)
    return scaled if is_agreed else alg.disputed(scaled)


def _in_proportion(alg: Algebra, old: Shape, wanted: dict[int, Dim], policy: str) -> Shape:
    ratios = [alg.quotient(n, alg.maximum(old[axis], 1)) for axis, n in wanted.items()]
    choose = alg.minimum if policy == "not_larger" else alg.maximum
    scale = alg.to_float(reduce(choose, ratios or [1]), 32)
    rounded = (alg.floor_divide(2 * _in_float32(alg, old[axis], scale) + 1, 2) for axis in wanted)
    return with_lengths(old, dict(zip(wanted, map(alg.disputed, rounded), strict=True)))


def depth_to_space(alg: Algebra, op: Op, x: Value) -> Shape:
    (batch, channels, *lengths), block = shape_of(x), _block(alg, op)
    return batch, alg.floor_divide(channels, block**2), *(length * block for length in lengths)


def space_to_depth(alg: Algebra, op: Op, x: Value) -> Shape:
    (batch, channels, *lengths), block = shape_of(x), _block(alg, op)
    return batch, channels * block**2, *(alg.floor_divide(length, block) for length in lengths)


def _block(alg: Algebra, op: Op) -> int:
    block: int = op.attrs["blocksize"]
    if not 0 < block < _MOST_PLAIN:
        alg.dispute()
    return block


def affine_grid(alg: Algebra, op: Op, theta: Value, size: Value) -> Shape:
    batch, _, *lengths = alg.lengths(size)
    return batch, *lengths, len(lengths)


def center_crop_pad(alg: Algebra, op: Op, x: Value, given: Value) -> Shape:
    old, lengths = shape_of(x), alg.lengths(given)
    axes = alg.axes(len(old), op.attrs.get("axes", range(len(old))))
    if len(lengths) != len(axes):
        raise ValueError(f"it is given {len(lengths)} lengths for {len(axes)} axes")
    return with_lengths(old, dict(zip(axes, lengths, strict=True)))


def col2im(alg: Algebra, op: Op, x: Value, image: Value, block: Value) -> Shape:
    batch, columns, _ = shape_of(x)
    return batch, reduce(alg.floor_divide, alg.lengths(block), columns), *alg.lengths(image)


def taper(alg: Algebra, op: Op, size: Value) -> Shape:
    return alg.lengths(size)[:1]


def dft(
    alg: Algebra, op: Op, x: Value, size: Value | None = None, at: Value | None = None
) -> Shape:
    old, is_inverse = shape_of(x), op.attrs.get("inverse", 0)
    try:
        [axis] = alg.numbers(op, "axis", at) or [1 if op.opset < 20 else -2]
        given = alg.lengths(size) if size else ()
    except Unknowable:
        return tuple(alg.measured() for _ in old)
    [length], parts = given or [old[axis]], 2
    if op.attrs.get("onesided", 0) and is_inverse:
        [length], parts = given or [2 * (old[axis] - 1)], 1
    elif op.attrs.get("onesided", 0):
        length = alg.floor_divide(length, 2) + 1
    return tuple(map(alg.disputed, (*with_lengths(old, {axis: length})[:-1], parts)))


def mel_weight_matrix(alg: Algebra, op: Op, bins: Value, size: Value, *_: Value) -> Shape:
    [columns], [length] = alg.lengths(bins), alg.lengths(size)
    return alg.floor_divide(length, 2) + 1, columns


def stft(alg: Algebra, op: Op, *inputs: Value | None) -> Shape:
    signal, step, window, size = padded(inputs, 4)
    (batch, length, *_), [hop] = shape_of(signal), alg.lengths(step)
    [frame] = (size and alg.lengths(size)) or shape_of(window)
    bins = alg.floor_divide(frame, 2) + 1 if op.attrs.get("onesided", 1) else frame
    return batch, alg.floor_divide(length - frame, hop) + 1, bins, 2
