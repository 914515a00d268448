"""Shape rules for operators that move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

from arena._graph.data import Type
from arena._graph.ir import Dim, Op, Shape, Value
from arena._graph.shapes.algebra import Algebra
from arena._graph.shapes.lengths import (
    Contradiction,
    Shapes,
    Unknowable,
    are_numbers,
    axis_in,
    differ,
    padded,
    shape_of,
    text,
    with_lengths,
)

_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)
_PAST_ANY_LENGTH = 2**62


def shape(alg: Algebra, op: Op, x: Value) -> Shape:
    if x.shape is None:
        return (alg.measured(),)
    return (len(x.shape[op.attrs.get("start") : op.attrs.get("end")]),)


def size(alg: Algebra, op: Op, x: Value) -> Shape:
    return ()


def constant_of_shape(alg: Algebra, op: Op, given: Value) -> Shape:
    return alg.lengths(given)


def expand(alg: Algebra, op: Op, x: Value, given: Value) -> Shape:
    return alg.broadcast_or_fail(shape_of(x), alg.lengths(given))


def tile(alg: Algebra, op: Op, x: Value, repeats: Value) -> Shape:
    if repeats.static_shape is None:
        return tuple(alg.measured() for _ in shape_of(x))
    return tuple(d * times for d, times in zip(shape_of(x), alg.lengths(repeats), strict=True))


def one_hot(alg: Algebra, op: Op, indices: Value, depth: Value, values: Value) -> Shape:
    old, [count] = shape_of(indices), alg.elements(depth)
    axis = axis_in(len(old) + 1, op.attrs.get("axis", -1))
    return (*old[:axis], alg.floor(count), *old[axis:])


def reshape(alg: Algebra, op: Op, x: Value, given: Value | None = None) -> Shape:
    target, old = alg.argument(op, "shape", given) or [], x.shape
    if any(type(d) is int and d < -1 for d in target) or target.count(-1) > 1:
        raise ValueError(f"{text(target)} is no shape")
    dims = list(target)
    if not alg.flag(op, "allowzero"):  # A zero copies the old length, as may what is not a number.
        copies = [alg.measured() for _ in dims] if old is None else old
        for axis, (copy, d) in enumerate(zip(copies, target, strict=False)):
            if type(d) is int:
                dims[axis] = d or copy
            elif d != copy and alg.at_most(0, d):
                dims[axis] = alg.select(alg.equal(d, 0), copy, d)
    unsure = [axis for axis, d in enumerate(target) if type(d) is not int and not alg.at_most(0, d)]
    inferred = [axis for axis, d in enumerate(target) if d == -1]
    if unsure or old is None:  # Each of those may be the -1.
        # No elements fit a shape of any lengths, so long as one is 0.
        limit = [] if old is None or 0 in old else [alg.maximum(d, 1) for d in old]
        return with_lengths(dims, {axis: alg.measured(*limit) for axis in unsure + inferred})
    for axis in inferred:
        dims[axis] = _quotient(alg, alg.factors(x), dims[:axis] + dims[axis + 1 :])
    if are_numbers(old) and are_numbers(dims) and math.prod(old) != math.prod(dims):
        raise Contradiction(f"shape {text(old)} cannot become {text(target)}")
    return tuple(dims)


def _quotient(alg: Algebra, whole: Shape, part: Sequence[Dim]) -> Dim:
    """Of two products. What they have in common is cancelled first."""
    above, below = [d for d in whole if type(d) is not int], []
    for length in part:
        if length in above:
            above.remove(length)
        elif type(length) is not int:
            below.append(length)
    count, divisor = (math.prod(d for d in dims if type(d) is int) for dims in (whole, part))
    common = math.gcd(count, divisor) or 1
    products = math.prod(above) * (count // common), math.prod(below) * (divisor // common)
    return alg.floor_divide(*map(alg.simplify, products))


def flatten(alg: Algebra, op: Op, x: Value) -> Shape:
    old, axis = x.shape, op.attrs.get("axis", 1)
    if old is None:
        return alg.measured(), alg.measured()
    if abs(axis) > len(old):
        alg.dispute()
    return math.prod(old[:axis]), math.prod(old[axis:])


def squeeze(alg: Algebra, op: Op, x: Value, given: Value | None = None) -> Shape:
    old, axes = shape_of(x), alg.numbers(op, "axes", given)
    if axes == []:
        alg.dispute()
    if not axes:
        if not are_numbers(alg.equal(d, 1) for d in old):
            raise ValueError(
                "it has no axes, so its rank depends on whether a dynamic length is 1. "
                "Give it axes, or a lower bound of 2"
            )
        return tuple(d for d in old if d != 1)
    gone = alg.axes(len(old), axes)
    if any(differ(old[axis], 1) for axis in gone):
        raise Contradiction(f"axes {axes} of shape {text(old)} are not of length 1")
    return tuple(d for axis, d in enumerate(old) if axis not in gone)


def unsqueeze(alg: Algebra, op: Op, x: Value, given: Value | None = None) -> Shape:
    dims, axes = list(shape_of(x)), alg.numbers(op, "axes", given)
    if axes is None:
        raise ValueError("it has no axes")
    for axis in sorted(alg.axes(len(dims) + len(axes), axes)):
        dims.insert(axis, 1)
    return tuple(dims)


def transpose(alg: Algebra, op: Op, x: Value) -> Shape:
    old, perm = shape_of(x), op.attrs.get("perm")
    if not perm:
        if perm is not None and old:
            alg.dispute()
        return old[::-1]
    if sorted(perm) != [*range(len(old))]:
        raise ValueError(f"{list(perm)} is no order of {len(old)} axes")
    return tuple(old[axis] for axis in perm)


def concat(alg: Algebra, op: Op, *parts: Value) -> Shape:
    shapes = [*map(shape_of, parts)]
    if len({*map(len, shapes)}) > 1:
        alg.dispute()
    # The other lengths are equal, but onnxruntime overlooks that in a part with no elements.
    filled = [part for part in dict.fromkeys(shapes) if all(alg.at_most(1, d) for d in part)]
    dims = list((filled or shapes)[0])
    axis = axis_in(len(dims), op.attrs["axis"])
    for index in range(len(dims)):
        choices = {part[index] for part in filled or shapes}
        if index == axis:
            dims[index] = alg.total(part[index] for part in shapes)
        elif filled and sum(type(d) is int for d in choices) > 1:
            listed = " and ".join(map(text, filled))
            raise Contradiction(f"shapes {listed} cannot be joined along axis {axis}")
        elif len(choices) > 1 and not filled:  # The first part that has elements decides.
            for part in reversed(shapes):
                is_filled = alg.less(0, alg.simplify(math.prod(part)))
                dims[index] = alg.disputed(alg.select(is_filled, part[index], dims[index]))
    return tuple(dims)


def quantized_concat(alg: Algebra, op: Op, *inputs: Value) -> Shape:
    return concat(alg, op, *inputs[2::3])  # Less the scales and zero points.


def split(alg: Algebra, op: Op, x: Value, given: Value | None = None) -> Shapes:
    old, count = shape_of(x), len(op.outputs)
    length = old[axis := axis_in(len(old), op.attrs.get("axis", 0))]
    is_told = given is None or given.static_shape is not None
    parts = alg.argument(op, "split", given, count) if is_told else None
    if is_told and not parts:
        most = alg.ceil_divide(length, count)
        most = most if parts is None else alg.disputed(most)
        parts = [most] * (count - 1) + [length - most * (count - 1)]
    if not parts or len(parts) != count or op.attrs.get("num_outputs", count) != count:
        return [with_lengths(old, {axis: alg.measured(length)}) for _ in range(count)]
    if are_numbers(parts) and differ(sum(parts), length):
        raise Contradiction(f"a length of {length} cannot be split into {parts}")
    return [with_lengths(old, {axis: alg.limited(part, length)}) for part in parts]


def slice_(alg: Algebra, op: Op, x: Value, *given: Value | None) -> Shape:
    dims = list(shape_of(x))
    try:
        cuts = cuts_of(alg, op, len(dims), given)
    except Unknowable:
        return tuple(alg.measured(length) for length in dims)
    for axis, start, end, step in cuts:
        dims[axis] = _sliced(alg, dims[axis], start, end, step)
    return tuple(dims)


def cuts_of(
    alg: Algebra, op: Op, rank: int, given: Sequence[Value | None]
) -> list[tuple[int, Dim, Dim, Dim]]:
    """Each axis of a Slice, with its start, end and step."""
    first, last, chosen, strides = padded(given, 4)
    starts, ends = alg.argument(op, "starts", first) or [], alg.argument(op, "ends", last) or []
    axes = alg.axes(rank, alg.numbers(op, "axes", chosen) or range(len(starts)))
    steps = alg.argument(op, "steps", strides) or [1] * len(axes)
    return list(zip(axes, starts, ends, steps, strict=True))


def _sliced(alg: Algebra, length: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if type(step) is not int:
        return alg.measured(length)
    if (start, step) == (0, 1) and (
        end == length or (type(end) is int and end >= _PAST_ANY_LENGTH)
    ):
        return length
    if end in _LARGEST_INTEGERS:  # onnxruntime reads "all the way", and the standard does not.
        is_agreed = step > 0 and type(length) is int and length <= end
        end = length if is_agreed else alg.disputed(length if step > 0 else -length - 1)
    elif step < 0 and type(end) is not int and not alg.at_most(end, _LARGEST_INTEGERS[0] - 1):
        return alg.measured(alg.ceil_divide(length, -step))
    start, end = (index + length * alg.less(index, 0) for index in (start, end))
    if step > 0:
        distance = alg.minimum(end, length) - alg.maximum(start, 0)
    else:
        distance = alg.clamp(start, 0, length - 1) - alg.clamp(end, -1, length - 1)
    return alg.ceil_divide(alg.maximum(distance, 0), abs(step))


def pad(alg: Algebra, op: Op, x: Value, *given: Value | None) -> Shape:
    dims, (widths, _, chosen) = list(shape_of(x)), padded(given, 3)
    try:
        pads, named = alg.argument(op, "pads", widths) or [], alg.numbers(op, "axes", chosen)
    except Unknowable:
        return tuple(alg.measured() for _ in dims)
    axes = range(len(dims)) if named is None else alg.axes(len(dims), named)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] += before + after
    return tuple(dims)


def gather(alg: Algebra, op: Op, x: Value, indices: Value) -> Shape:
    old = shape_of(x)
    axis = axis_in(len(old), op.attrs.get("axis", 0))
    if indices.is_small and type(length := old[axis]) is int:
        wanted = indices.operand().reshape(-1).tolist()
        for index in (min(wanted), max(wanted)) if wanted else ():
            if not -length <= index < length:
                raise Contradiction(f"index {index} is outside a length of {length}")
    return old[:axis] + shape_of(indices) + old[axis + 1 :]


def gather_elements(alg: Algebra, op: Op, x: Value, indices: Value) -> Shape:
    return shape_of(indices)


def gather_nd(alg: Algebra, op: Op, x: Value, indices: Value) -> Shape:
    old, (*picks, depth), batch = shape_of(x), shape_of(indices), op.attrs.get("batch_dims", 0)
    if type(depth) is not int:
        raise ValueError("its rank depends on a dynamic length, the last of its indices")
    if batch < 0 or batch + depth > len(old):
        raise ValueError(f"{len(old)} axes are not {batch} of a batch and {depth} to index")
    return (*picks, *old[batch + depth :])


def gather_block_quantized(
    alg: Algebra, op: Op, codes: Value, indices: Value, *_: Value | None
) -> Shape:
    table, bits = shape_of(codes), op.attrs.get("bits", 4)
    if codes.dtype is None or len(table) < 2 or bits not in (4, 8):
        alg.dispute()
    if codes.dtype == Type.UINT8:  # Its bytes are packed along the last axis.
        table = (*table[:-1], table[-1] * (8 // bits))
    axis = axis_in(len(table), op.attrs.get("gather_axis", 0))
    return table[:axis] + shape_of(indices) + table[axis + 1 :]
