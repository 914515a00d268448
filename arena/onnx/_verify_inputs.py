"""Makes up inputs on which a wrong fold would show.

A model may act differently past some length: it cuts its input at 512, or takes a branch at 4096.
So the free dimensions climb beyond every constant that the graph compares or slices with.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from arena import ArenaError
from arena._graph.io.message import walk

Feeds = dict[str, NDArray[Any]]
Axis = str | int  # A free dimension: its name, or else its position.
Lengths = dict[Axis, int]

MOST_ELEMENTS = 1 << 24  # Of one input.
_MOST_CONSTANTS = 32
_MOST_AXES = 8
_USUAL = 8, 32, 224, 1  # Tried for all axes at once, until the model accepts one.

_BOUNDING = {"Slice", "Gather", "Range", "Trilu", "Clip", "Min", "Max", "Mod"}
_BOUNDING |= {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"}
_BOUNDS = {"starts", "ends", "min", "max"}  # Attributes, in old opsets.
_PASSING = {"Cast", "Concat", "Identity", "Neg", "Reshape", "Squeeze", "Unsqueeze"}
_ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}


class _Input(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    dims: list[tuple[int | None, Axis]]  # A fixed length, or None and the axis that gives it.

    def shape(self, lengths: Lengths) -> tuple[int, ...]:
        return tuple(lengths[axis] if fixed is None else fixed for fixed, axis in self.dims)


class Inputs:
    """The inputs of a graph that have no default, and ways to choose their free lengths."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        defaults = {tensor.name for tensor in graph.initializer}
        defaults |= {tensor.values.name for tensor in graph.sparse_initializer}
        self._inputs = [_input(info) for info in graph.input if info.name not in defaults]
        self._is_batch: dict[Axis, bool] = {}
        for each in self._inputs:
            for position, (fixed, axis) in enumerate(each.dims):
                if fixed is None:
                    self._is_batch.setdefault(axis, position == 0)
        self._axes = list(self._is_batch)[:_MOST_AXES]
        self._random = np.random.default_rng(0)

    def starts(self) -> Iterator[Lengths]:
        """Modest lengths, the likeliest to be accepted first."""
        for length in _USUAL:
            batch = 2 if length == _USUAL[0] else 1
            even = {
                axis: batch if is_batch else length for axis, is_batch in self._is_batch.items()
            }
            yield even
            # A mask may have to cover both a cache and the new tokens.
            yield from (even | {axis: 2 * even[axis]} for axis in self._axes)

    def climbs(self, start: Lengths, constants: Iterable[int]) -> Iterator[list[Lengths]]:
        """Series of growing lengths: for the axes other than the batch together, then each alone.

        No step more than doubles, so that the cost of one run foretells that of the next.
        """
        ordered = sorted(constants)
        if len(ordered) > _MOST_CONSTANTS:
            del ordered[_MOST_CONSTANTS // 2 : -_MOST_CONSTANTS // 2]
        rungs = {3, *ordered, *(constant + 1 for constant in ordered)}
        rungs |= {2**power for power in range((max(rungs) - 1).bit_length() + 1)}
        inner = [axis for axis in start if not self._is_batch[axis]]
        for axes in inner, *([axis] for axis in self._axes):
            least = min((start[axis] for axis in axes), default=1)
            yield [
                start | {axis: rung * (start[axis] // least) for axis in axes}
                for rung in sorted(rungs)
            ]

    def fits(self, lengths: Lengths) -> bool:
        """Whether no input that has a free dimension is too large to make."""
        free = (each for each in self._inputs if any(fixed is None for fixed, _ in each.dims))
        return all(math.prod(each.shape(lengths)) <= MOST_ELEMENTS for each in free)

    def feeds(self, lengths: Lengths, *, wide: bool = False) -> Feeds:
        """Seeded numbers that most models take, or `wide` ones that reach more of their range."""
        return {
            each.name: self._numbers(each.dtype, each.shape(lengths), wide=wide)
            for each in self._inputs
        }

    def _numbers(self, dtype: np.dtype[Any], shape: tuple[int, ...], *, wide: bool) -> NDArray[Any]:
        size = math.prod(shape)
        top = 8 if wide and size > 4 else 1  # A few numbers may be sizes, which must stay small.
        if "float" in dtype.name:
            return self._random.uniform(-top if wide else 0, top, shape).astype(dtype)
        # Zeros and ones are valid as token ids, masks and flags. A length or a count needs the one.
        numbers = self._random.integers(int(size <= 2), top + 1, shape)
        if wide and dtype.kind == "b":
            numbers = (numbers + 1) % 2
        return np.asarray(numbers).astype(str if dtype.kind == "O" else dtype)


def _input(info: onnx.ValueInfoProto) -> _Input:
    tensor = info.type.tensor_type
    if not (tensor.elem_type and tensor.HasField("shape")):
        raise ArenaError(
            f"cannot verify: input {info.name!r} is no tensor of a known rank. "
            "Give real inputs as `feeds`, or with --inputs."
        )
    dims = [
        (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None, d.dim_param or at)
        for at, d in enumerate(tensor.shape.dim)
    ]
    return _Input(info.name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims)


def bounds_in(model: onnx.ModelProto) -> set[int]:
    """The lengths that the model compares or slices with. Its small tensors must be embedded."""
    messages = list(walk(model))
    known = {m.name: _numbers_of(m) for m in messages if isinstance(m, onnx.TensorProto)}
    functions = {function.name for function in model.functions}  # A call may pass a bound.
    found: set[float] = set()
    for node in (message for message in messages if isinstance(message, onnx.NodeProto)):
        if node.op_type in _BOUNDING or node.op_type in functions:
            found.update(number for name in node.input for number in known.get(name, ()))
            found.update(n for a in node.attribute if a.name in _BOUNDS for n in _numbers_in(a))
        elif node.output:
            known[node.output[0]] = _result(node, known)
    return {int(abs(number)) for number in found if 1 <= abs(number) < MOST_ELEMENTS}


def _result(node: onnx.NodeProto, known: Mapping[str, list[float]]) -> list[float]:
    """The constants that reach a node's result, roughly."""
    if node.op_type == "Constant":
        return [number for attribute in node.attribute for number in _numbers_in(attribute)]
    if node.op_type not in _PASSING and node.op_type not in _ARITHMETIC:
        return []
    operands = [known.get(name, []) for name in node.input]
    if node.op_type in _ARITHMETIC and len(operands) == 2 and all(operands):
        with np.errstate(all="ignore"):
            operands = _ARITHMETIC[node.op_type].outer(*operands).tolist()
    elif node.op_type in ("Reshape", "Squeeze", "Unsqueeze"):
        operands = operands[:1]
    return [number for numbers in operands for number in numbers][:_MOST_AXES]


def _numbers_in(attribute: onnx.AttributeProto) -> list[float]:
    if attribute.HasField("t"):
        return _numbers_of(attribute.t)
    return [attribute.i, attribute.f, *attribute.ints[:_MOST_AXES]]


def _numbers_of(tensor: onnx.TensorProto) -> list[float]:
    is_number = tensor.data_type in (tensor.INT32, tensor.INT64, tensor.FLOAT, tensor.DOUBLE)
    if not is_number or tensor.external_data or math.prod(tensor.dims) > _MOST_AXES:
        return []
    return [*map(float, onnx.numpy_helper.to_array(tensor).flat)]
