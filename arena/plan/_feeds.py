"""What one run is given, checked against the plan before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from arena._graph.ir import Shape, Value
from arena._graph.shapes.lengths import shape_of
from arena.plan._errors import PlanError
from arena.plan._pack import ALIGNMENT
from arena.plan._spans import Size, Unknown, evaluate, unknowns
from arena.plan._steps import Steps, type_of


class _NotYetKnown(Exception):
    pass


class Lengths:
    """The values of the unknowns in one run, each checked against its range as it is learnt."""

    def __init__(self) -> None:
        self._known: dict[Unknown, int] = {}
        self._shapes: dict[Shape, tuple[int, ...]] = {}

    def learn(self, symbol: Unknown, value: int) -> None:
        if not symbol.low <= value <= symbol.high:
            raise PlanError(
                f"{symbol.label!r} is {value}, outside its bound {symbol.low}..{symbol.high}. "
                "Make a plan with a wider bound"
            )
        self._known[symbol] = value

    def learn_elements(self, symbols: list[Unknown], array: NDArray[Any]) -> None:
        for symbol, element in zip(symbols, array.flat, strict=False):
            self.learn(symbol, int(element))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        if (known := self._shapes.get(shape)) is None:
            known = self._shapes[shape] = tuple(map(self._length, shape))
        return known

    def check(self, shape: Shape) -> None:
        """Raise now if what is known so far puts `shape` past a bound."""
        for size in shape:
            with suppress(_NotYetKnown):
                self._length(size)

    def _length(self, size: Size) -> int:
        pending = self._missing(size)
        while pending:  # definitions can nest deeper than Python's stack
            symbol = pending[-1]
            if symbol.definition is None:
                raise _NotYetKnown
            if missing := self._missing(symbol.definition):
                pending += missing
            else:
                self.learn(pending.pop(), evaluate(symbol.definition, self._known))
        return evaluate(size, self._known)

    def _missing(self, size: Size) -> list[Unknown]:
        return [symbol for symbol in unknowns(size) if symbol not in self._known]


def checked_buffer(buffer: Any, size: int) -> NDArray[np.uint8]:
    view = memoryview(buffer)
    if view.readonly or not view.c_contiguous or "O" in view.format:
        raise PlanError("the buffer must be writable, contiguous bytes")
    if view.nbytes < size:
        raise PlanError(f"the buffer has {view.nbytes} bytes, and the plan needs {size}")
    memory = np.frombuffer(view, np.uint8, size)
    if size and memory.ctypes.data % ALIGNMENT:
        raise PlanError(
            f"the buffer must be aligned to {ALIGNMENT} bytes, as mmap.mmap(-1, plan.size) is"
        )
    return memory


def checked_feeds(
    steps: Steps, feeds: Mapping[str, ArrayLike]
) -> tuple[dict[Value, NDArray[Any]], Lengths]:
    inputs, required = {tensor.name: tensor for tensor in steps.inputs}, list(steps.dimensions)
    if not isinstance(feeds, Mapping):
        raise TypeError(f"feeds must map the inputs {required} to arrays")
    for name in (*feeds, *required):
        if name not in inputs or name not in feeds:
            fault = "is not fed" if name in inputs else "is not an input"
            raise PlanError(f"{name!r} {fault}. The inputs are {required}")

    arrays = {inputs[name]: _as_array(feed, inputs[name]) for name, feed in feeds.items()}
    lengths = Lengths()
    seen: dict[str, tuple[str, int]] = {}
    for tensor, array in arrays.items():
        name = tensor.name
        if array.dtype != type_of(tensor).numpy():
            raise PlanError(f"input {name!r} must be {type_of(tensor).numpy()}, not {array.dtype}")
        _check_shape(steps, tensor, array.shape, seen)
        if tensor.data is not None and not np.array_equal(array, tensor.data, equal_nan=True):
            raise PlanError(f"the plan rests on the default of {name!r}: do not feed it")
        for dim, length in zip(shape_of(tensor), array.shape, strict=True):
            if isinstance(dim, Unknown):
                lengths.learn(dim, length)
        lengths.learn_elements(steps.element_unknowns.get(tensor, []), array)
    return arrays, lengths


def _as_array(feed: ArrayLike, tensor: Value) -> NDArray[Any]:
    """Python's lists and numbers have no width of their own, so they take the input's."""
    array, dtype = np.asarray(feed), type_of(tensor).numpy()
    if type(feed) in (list, tuple, int, float) and array.dtype.kind in "if":
        converted = array.astype(dtype)
        if dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    return array


def _check_shape(
    steps: Steps, tensor: Value, shape: tuple[int, ...], seen: dict[str, tuple[str, int]]
) -> None:
    """`seen` has, for each dimension so far, the input that first gave its length, and that."""
    labels = steps.dimensions.get(tensor.name, [None] * len(shape_of(tensor)))
    expected = [label or dim for label, dim in zip(labels, shape_of(tensor), strict=True)]
    problem = f"input {tensor.name!r} has shape {list(shape)}"
    fixed = (a == b for a, b in zip(expected, shape, strict=False) if isinstance(a, int))
    if len(shape) != len(expected) or not all(fixed):
        raise PlanError(f"{problem}, and the model takes {expected}")
    for label, length in zip(labels, shape, strict=True):
        if label is None:
            continue
        low, high = steps.bounds[label]
        if not low <= length <= high:
            raise PlanError(f"{problem}, but {label!r} was planned for {low}..{high}")
        other, first = seen.setdefault(label, (tensor.name, length))
        if length != first:
            raise PlanError(f"{problem}, but {label!r} is {first} in input {other!r}")
