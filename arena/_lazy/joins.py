"""Concatenation and padding, which place their operands in the result and compute nothing."""

import bisect
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from arena._heap.arguments import as_shape
from arena._heap.errors import ArgumentError, BadScalarError
from arena._heap.native import Array
from arena._heap.sources import Handle, Shape
from arena._lazy.access import replaced
from arena._lazy.evaluator import Workspace
from arena._lazy.operations import Boxed, Lazy, lazy
from arena._lazy.program import Node, Program

# An operand, the start of a box in it, and where that box goes.
Part = tuple[Program, Shape, Array]


def concatenate(parts: Sequence[Handle], axis: int) -> Lazy:
    """The parts have one dtype."""
    first, dtype = parts[0]._shape, parts[0]._dtype
    if not first:
        raise ArgumentError("blobs with no axes cannot be concatenated: reshape them first")
    axis = normalize_axis_index(axis, len(first))
    for number, part in enumerate(parts):
        if len(part._shape) != len(first) or replaced(part._shape, axis, first[axis]) != first:
            raise ArgumentError(
                f"part {number} has shape {part._shape} and part 0 has {first}, "
                f"but they may differ only along axis {axis}"
            )
    edges = (0, *itertools.accumulate(part._shape[axis] for part in parts))
    shape = as_shape(replaced(first, axis, edges[-1]), dtype)
    return lazy(shape, dtype, CONCATENATE, (axis, edges), tuple(parts))


def pad(blob: Handle, widths: Any, value: Any) -> Lazy:
    before, after = _pairs(widths, len(blob._shape))
    shape = as_shape(map(sum, zip(before, blob._shape, after, strict=True)), blob._dtype)
    if np.ndim(value):
        raise ArgumentError(f"a blob is padded with one value, not with {value!r}")
    item = np.zeros(1, blob._dtype)
    try:
        item[0] = value[()] if isinstance(value, np.ndarray) else value
    except OverflowError as error:
        raise BadScalarError(str(error)) from None
    return lazy(shape, blob._dtype, PAD, (before, item.tobytes()), (blob,))


def _pairs(widths: Any, rank: int) -> tuple[Shape, Shape]:
    if isinstance(widths, Mapping):
        by_axis = {normalize_axis_index(axis, rank): pair for axis, pair in widths.items()}
        widths = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(rank)]
    given = np.asarray(widths)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"the widths of a pad must be integers, not {widths!r}")
    if (given < 0).any():
        raise ArgumentError(f"the widths {widths!r} must not be negative: slice the blob instead")
    try:
        before, after = np.broadcast_to(given, (rank, 2)).T.tolist() if rank else ((), ())
    except ValueError:
        raise ArgumentError(
            f"the widths {widths!r} are not one number, one pair, or a pair for each of {rank} axes"
        ) from None
    return tuple(before), tuple(after)


def _concatenated_parts(node: Node, start: Shape, out: Array) -> Iterator[Part]:
    axis, edges = node.parameters
    low, high = start[axis], start[axis] + out.shape[axis]
    for number in range(bisect.bisect_right(edges, low) - 1, bisect.bisect_left(edges, high)):
        first, end = max(low, edges[number]), min(high, edges[number + 1])
        if first < end:
            place = out[(slice(None),) * axis + (slice(first - low, end - low),)]
            yield node.operands[number], replaced(start, axis, first - edges[number]), place


def _padded_part(node: Node, start: Shape, out: Array) -> Iterator[Part]:
    """Fills the margins on the way."""
    (before, item), (operand,) = node.parameters, node.operands
    value = np.frombuffer(item, node.dtype)
    start = tuple(map(operator.sub, start, before))
    for axis, (first, length) in enumerate(zip(start, operand.shape, strict=True)):
        low, high, outer = max(0, -first), max(0, length - first), (slice(None),) * axis
        if low or high < out.shape[axis]:
            out[(*outer, slice(low))] = out[(*outer, slice(high, None))] = value
            out = out[(*outer, slice(low, high))]
    if out.size:
        yield operand, tuple(max(0, first) for first in start), out


def _assemble(workspace: Workspace, node: Node, start: Shape, out: Array) -> None:
    pending = [(node, start, out)]
    while pending:
        node, start, out = pending.pop()
        parts = _padded_part if node.operation is PAD else _concatenated_parts
        for operand, corner, place in parts(node, start, out):
            if operand.node and operand.node.operation.is_join:
                pending.append((operand.node, corner, place))
            else:
                workspace.read_into(operand, corner, place)


CONCATENATE = Boxed("concatenate", kernel=_assemble, is_join=True)
PAD = Boxed("pad", kernel=_assemble, is_join=True)
