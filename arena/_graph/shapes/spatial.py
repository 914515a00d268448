"""Shape rules for operators on images. A length on which runtimes differ is unknown."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from arena._graph.ir import Dim, Op, Shape, Value, unknown
from arena._graph.shapes.lengths import (
    Contradiction,
    Unknowable,
    axes_in,
    differ,
    entries,
    lengths_in,
    product,
    shape_of,
    total,
    unknowns,
)

_SAME = ("SAME_UPPER", "SAME_LOWER")


class _Window(NamedTuple):
    """A kernel on one axis of an image."""

    length: Dim
    size: int
    reach: int  # With its dilation.
    stride: int
    before: int
    after: int


def _windows(op: Op, image: Shape, kernel: Sequence[Any]) -> Iterator[_Window | None]:
    """One for each spatial axis: None if its attributes are not plain."""
    rank, attrs = len(kernel), op.attrs
    strides, dilations = (attrs.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = attrs.get("pads") or [0] * 2 * rank
    padding = attrs.get("auto_pad", "NOTSET")
    is_clear = padding == "NOTSET" or (padding in ("VALID", *_SAME) and not any(pads))
    columns = image[2:], kernel, dilations, strides, pads[:rank], pads[rank:]
    for length, size, dilation, stride, before, after in zip(*columns, strict=True):
        is_plain = (
            type(size) is int
            and all(0 < n < 2**15 for n in (size, dilation, stride))
            and all(0 <= n < 2**15 for n in (before, after))
        )
        if is_clear and is_plain:
            yield _Window(length, size, (size - 1) * dilation + 1, stride, before, after)
        else:
            yield None


def _positions(op: Op, window: _Window | None) -> Dim:
    """How often a window fits."""
    if window is None:
        return unknown()
    length, size, reach, stride, before, after = window
    pads_to_same, rounds_up = op.attrs.get("auto_pad") in _SAME, op.attrs.get("ceil_mode", 0)
    if pads_to_same and (reach != size or rounds_up):
        return unknown()
    if type(length) is not int:
        keeps_length = stride == 1 and (pads_to_same or before + after + 1 == reach)
        return length if keeps_length else unknown()
    if pads_to_same:
        return -(-length // stride)
    room = length + before + after - reach
    if room <= -stride and "Conv" in op.type:
        raise Contradiction(f"a kernel that reaches over {reach} does not fit a length of {length}")
    if room < 0 or not length or rounds_up not in (0, 1):
        return unknown()
    last = -(-room // stride) if rounds_up else room // stride
    return last if rounds_up and last * stride >= length + before else last + 1


def conv(op: Op, *inputs: Value | None) -> Shape:
    image, weight = shape_of(inputs[0]), shape_of(inputs[3 if op.type == "QLinearConv" else 1])
    if differ(image[1], taken := product([weight[1], op.attrs.get("group", 1)])):
        raise Contradiction(f"its weights take {taken} channels, not {image[1]}")
    lengths = [_positions(op, window) for window in _windows(op, image, weight[2:])]
    return image[0], weight[0], *lengths


def conv_transpose(op: Op, x: Value, w: Value, bias: Value | None = None) -> Shape:
    image, weight, attrs = shape_of(x), shape_of(w), op.attrs
    kernel = weight[2:]
    extras = attrs.get("output_padding") or [0] * len(kernel)
    lengths: list[Dim] = []
    for window, extra in zip(_windows(op, image, kernel), extras, strict=True):
        if window and type(window.length) is int and window.length > 0 and 0 <= extra < 2**15:
            spread = (window.length - 1) * window.stride + window.reach + extra
            lengths.append(total([spread - window.before - window.after]))
            if attrs.get("auto_pad") in _SAME:
                wanted = window.length * window.stride
                lengths[-1] = wanted if wanted <= spread else unknown()
        else:
            lengths.append(unknown())
    if (given := attrs.get("output_shape")) is not None:
        is_plain = len(given) == len(kernel) and min(given) > 0
        lengths = list(given if is_plain else unknowns(len(kernel)))
    return image[0], product([weight[1], attrs.get("group", 1)]), *lengths


def pool(op: Op, x: Value) -> Shape:
    image = shape_of(x)
    windows = _windows(op, image, op.attrs["kernel_shape"])
    return image[0], image[1], *(_positions(op, window) for window in windows)


def global_pool(op: Op, x: Value) -> Shape:
    batch, channels, *lengths = shape_of(x)
    return batch, channels, *[1] * len(lengths)


def resize(op: Op, x: Value, *given: Value | None) -> Shape:
    """Also Upsample. Before opset 11 the second input is the scales, and then it is a region."""
    dims, attrs = list(shape_of(x)), op.attrs
    scales, sizes = (*given[op.opset >= 11 :], None, None)[:2]
    axes = axes_in(len(dims), attrs.get("axes") or range(len(dims)))
    new: Sequence[Dim] = unknowns(len(axes))
    if sizes and sizes.shape != (0,):
        if entries(sizes) and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            new = lengths_in(sizes)
    elif attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        factors = scales.operand().tolist() if scales and scales.is_small else attrs.get("scales")
        if factors:
            new = [_scaled(dims[axis], scale) for axis, scale in zip(axes, factors, strict=True)]
    for axis, length in zip(axes, new, strict=True):
        dims[axis] = length
    return tuple(dims)


def _scaled(length: Dim, scale: float) -> Dim:
    if type(length) is not int:
        return length if scale == 1 else unknown()
    # onnxruntime multiplies in float32, where 0.7 * 10 is 7, though that 0.7 is a little less.
    exact = math.floor(length * scale)
    return total([exact]) if exact == int(np.float32(length) * np.float32(scale)) else unknown()


def depth_to_space(op: Op, x: Value) -> Shape:
    (batch, channels, *lengths), block = shape_of(x), _block(op)
    fewer = channels // block**2 if type(channels) is int else unknown()
    return batch, fewer, *(product([length, block]) for length in lengths)


def space_to_depth(op: Op, x: Value) -> Shape:
    (batch, channels, *lengths), block = shape_of(x), _block(op)
    shorter = (length // block if type(length) is int else unknown() for length in lengths)
    return batch, product([channels, block**2]), *shorter


def _block(op: Op) -> int:
    block: int = op.attrs["blocksize"]
    if not 0 < block < 2**15:
        raise Unknowable
    return block
