"""Shape rules for operators that move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from arena._graph.data import Type
from arena._graph.ir import Dim, Op, Shape, Value, unknown
from arena._graph.shapes.lengths import (
    Contradiction,
    Unknowable,
    are_numbers,
    argument,
    axes_in,
    axis_in,
    broadcast_or_fail,
    differ,
    entries,
    lengths_in,
    product,
    shape_of,
    text,
    total,
    unknowns,
    with_length,
)

_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)
_PAST_ANY_LENGTH = 2**62


def shape(op: Op, x: Value) -> Shape:
    if x.shape is None:
        return (unknown(),)
    return (len(x.shape[op.attrs.get("start") : op.attrs.get("end")]),)


def size(op: Op, x: Value) -> Shape:
    return ()


def constant_of_shape(op: Op, given: Value) -> Shape:
    return lengths_in(given)


def expand(op: Op, x: Value, given: Value) -> Shape:
    return broadcast_or_fail(shape_of(x), lengths_in(given))


def tile(op: Op, x: Value, repeats: Value) -> Shape:
    if entries(repeats) is None:
        return unknowns(len(shape_of(x)))
    return tuple(map(product, zip(shape_of(x), lengths_in(repeats), strict=True)))


def reshape(op: Op, x: Value, given: Value) -> Shape:
    target, allow_zero = entries(given), op.attrs.get("allowzero", 0)
    if target is None or allow_zero not in (0, 1):
        raise Unknowable
    dims: list[Dim] = []
    for axis, entry in enumerate(target):
        old = x.shape[axis] if x.shape and axis < len(x.shape) else None
        if not allow_zero:
            # A zero copies the old length, and so does an unknown that turns out to be zero.
            entry = old if entry == 0 else entry if type(entry) is int or entry == old else None
        dims.append(unknown() if entry is None else entry)
    if any(type(d) is int and d < -1 for d in dims) or dims.count(-1) > 1:
        raise Unknowable
    if -1 in dims:
        axis = dims.index(-1)
        dims[axis] = _quotient(x.shape, dims[:axis] + dims[axis + 1 :])
    if (before := x.static_shape) is not None and are_numbers(target):
        count, known = math.prod(before), math.prod(d for d in dims if type(d) is int)
        if count != known and (are_numbers(dims) or (known and count % known)):
            raise Contradiction(f"shape {text(before)} cannot become {text(target)}")
    return tuple(dims)


def _quotient(whole: Shape | None, part: Sequence[Dim]) -> Dim:
    if whole is None:
        return unknown()
    count, divisor = (math.prod(d for d in dims if type(d) is int) for dims in (whole, part))
    if divisor == 0 or count % divisor:
        return unknown()
    rest = [d for d in whole if type(d) is not int]
    for length in part:
        if type(length) is not int:
            if length not in rest:
                return unknown()
            rest.remove(length)
    return product([count // divisor, *rest])


def flatten(op: Op, x: Value) -> Shape:
    old, axis = x.shape, op.attrs.get("axis", 1)
    if old is None or abs(axis) > len(old):
        return unknowns(2)
    return product(old[:axis]), product(old[axis:])


def squeeze(op: Op, x: Value, given: Value | None = None) -> Shape:
    old, axes = shape_of(x), argument(op, "axes", given)
    if axes is None and are_numbers(old):
        return tuple(d for d in old if d != 1)
    if not axes or not are_numbers(axes):
        raise Unknowable  # Runtimes differ on an empty list.
    gone = axes_in(len(old), axes)
    if any(differ(old[axis], 1) for axis in gone):
        raise Contradiction(f"axes {axes} of shape {text(old)} are not of length 1")
    return tuple(d for axis, d in enumerate(old) if axis not in gone)


def unsqueeze(op: Op, x: Value, given: Value | None = None) -> Shape:
    dims, axes = list(shape_of(x)), argument(op, "axes", given)
    if axes is None or not are_numbers(axes):
        raise Unknowable
    for axis in sorted(axes_in(len(dims) + len(axes), axes)):
        dims.insert(axis, 1)
    return tuple(dims)


def transpose(op: Op, x: Value) -> Shape:
    old, perm = shape_of(x), op.attrs.get("perm")
    if perm is None:
        return old[::-1]
    if sorted(perm) != [*range(len(old))]:
        raise Unknowable
    return tuple(old[axis] for axis in perm)


def concat(op: Op, *parts: Value) -> Shape:
    shapes = [*map(shape_of, parts)]
    if len({*map(len, shapes)}) > 1:
        raise Unknowable
    axis = axis_in(len(shapes[0]), op.attrs["axis"])
    # The other lengths are equal, but onnxruntime overlooks that in a part with no elements.
    filled = [part for part in shapes if are_numbers(part) and 0 not in part]
    dims: list[Dim] = []
    for index, column in enumerate(zip(*shapes, strict=True)):
        if index == axis:
            dims.append(total(column))
        elif len(choices := {part[index] for part in filled} or set(column)) == 1:
            dims.append(choices.pop())
        elif filled:
            listed = " and ".join(map(text, dict.fromkeys(filled)))
            raise Contradiction(f"shapes {listed} cannot be joined along axis {axis}")
        else:
            dims.append(unknown())
    return tuple(dims)


def split(op: Op, x: Value, given: Value | None = None) -> list[Shape]:
    old, count = shape_of(x), len(op.outputs)
    axis = axis_in(len(old), op.attrs.get("axis", 0))
    length = old[axis]
    parts: Any = argument(op, "split", None) if given is None else entries(given, count)
    if parts is None and given is None and type(length) is int:
        most = -(-length // count)
        parts = [most] * (count - 1) + [length - most * (count - 1)]
    if not parts or len(parts) != count or op.attrs.get("num_outputs", count) != count:
        parts = [None] * count
    if are_numbers(parts) and differ(sum(parts), length):
        raise Contradiction(f"a length of {length} cannot be split into {parts}")
    return [with_length(old, axis, total([part])) for part in parts]


def slice_(op: Op, x: Value, *given: Value | None) -> Shape:
    dims = list(shape_of(x))
    named = zip(("starts", "ends", "axes", "steps"), (*given, *[None] * 4), strict=False)
    try:
        starts, ends, axes, steps = (argument(op, *pair) for pair in named)
    except Unknowable:
        return unknowns(len(dims))
    if starts is None or ends is None or not are_numbers(axes or ()):
        return unknowns(len(dims))
    cut = axes_in(len(dims), axes or range(len(starts)))
    for axis, start, end, step in zip(cut, starts, ends, steps or [1] * len(cut), strict=True):
        dims[axis] = _sliced(dims[axis], start, end, step)
    return tuple(dims)


def _sliced(length: Any, start: Any, end: Any, step: Any) -> Dim:
    if not are_numbers([length, start, end, step]):
        reaches_end = end == length or (type(end) is int and end >= _PAST_ANY_LENGTH)
        return length if (start, step) == (0, 1) and reaches_end else unknown()
    if end in _LARGEST_INTEGERS and (step < 0 or end < length):
        return unknown()  # onnxruntime reads these as "all the way", and the standard does not.
    # Going backwards from before the first element, ONNX takes that one and Python none.
    return len(range(length)[max(start, -length) : end : step])


def pad(op: Op, x: Value, *given: Value | None) -> Shape:
    dims, (widths, _, chosen) = list(shape_of(x)), (*given, None, None, None)[:3]
    try:
        pads, axes = argument(op, "pads", widths), argument(op, "axes", chosen)
    except Unknowable:
        return unknowns(len(dims))
    if pads is None or not are_numbers(axes or ()):
        return unknowns(len(dims))
    padded = range(len(dims)) if axes is None else axes_in(len(dims), axes)
    for axis, before, after in zip(padded, pads[: len(padded)], pads[len(padded) :], strict=True):
        dims[axis] = total([dims[axis], before, after])
    return tuple(dims)


def gather(op: Op, x: Value, indices: Value) -> Shape:
    old = shape_of(x)
    axis = axis_in(len(old), op.attrs.get("axis", 0))
    if indices.is_small and type(length := old[axis]) is int:
        wanted = indices.operand().reshape(-1).tolist()
        for index in (min(wanted), max(wanted)) if wanted else ():
            if not -length <= index < length:
                raise Contradiction(f"index {index} is outside a length of {length}")
    return old[:axis] + shape_of(indices) + old[axis + 1 :]


def gather_elements(op: Op, x: Value, indices: Value) -> Shape:
    return shape_of(indices)


def gather_nd(op: Op, x: Value, indices: Value) -> Shape:
    old, (*picks, depth), batch = shape_of(x), shape_of(indices), op.attrs.get("batch_dims", 0)
    if type(depth) is not int or batch < 0 or batch + depth > len(old):
        raise Unknowable
    return (*picks, *old[batch + depth :])


def gather_block_quantized(op: Op, codes: Value, indices: Value, *_: Value | None) -> Shape:
    table, bits = shape_of(codes), op.attrs.get("bits", 4)
    if codes.dtype is None or len(table) < 2 or bits not in (4, 8):
        raise Unknowable
    if codes.dtype == Type.UINT8:  # Its bytes are packed along the last axis.
        table = (*table[:-1], product([table[-1], 8 // bits]))
    axis = axis_in(len(table), op.attrs.get("gather_axis", 0))
    return table[:axis] + shape_of(indices) + table[axis + 1 :]
