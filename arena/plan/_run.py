"""Runs the steps on onnxruntime's kernels, with each result bound to its place in the buffer.

Three checks keep every write inside the buffer, even if a shape rule is wrong. The buffer is at
least as long as the plan. Each result's bytes are compared with its slot before it is bound. And
onnxruntime refuses a bound output whose shape is not the one that the kernel computes.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

import arena
from arena._graph.data import Data, Packed, Type, bytes_for, read
from arena._graph.ir import Op, Value
from arena._graph.shapes.lengths import shape_of
from arena._host.c_heap import Trimmer
from arena.plan._errors import PlanError
from arena.plan._feeds import Lengths, checked_buffer, checked_feeds
from arena.plan._kernels import KERNEL_ERRORS, Kernels, named
from arena.plan._steps import Steps, described, operator_of, type_of

_LONG_STEP = 3e-4  # Seconds. A shorter step has no time to fill much scratch memory.


class _Place(NamedTuple):
    address: int
    data: NDArray[np.uint8]


class Runner:
    """Holds the sessions and the constants' bytes. Threads may share it, each with a buffer."""

    def __init__(
        self, steps: Steps, views: set[Op], slots: dict[Value, tuple[int, int]], size: int
    ) -> None:
        self._steps, self._slots, self._size = steps, slots, size
        kernels, ops = Kernels(), _without_weight_transposes(steps)
        self._calls = [_View(op) if op in views else _Call(op, steps, kernels) for op in ops]
        given = {v for op in ops for v in op.reads if not v.producer}.union(steps.outputs)
        constants = {v: steps.formulas.defaults.get(v, v).data for v in given if not v.producer}
        self._constants = {v: _place_of(x) for v, x in constants.items() if x is not None}
        self._shapes = dict.fromkeys(shape_of(value) for op in ops for value in op.results)

    def run(self, feeds: Mapping[str, ArrayLike], buffer: Any, copy: bool) -> list[NDArray[Any]]:
        memory = checked_buffer(buffer, self._size)
        arrays, lengths = checked_feeds(self._steps, feeds)
        for shape in self._shapes:
            lengths.check(shape)

        places, base = dict(self._constants), memory.ctypes.data
        for value, array in arrays.items():
            # An output of the last run, fed back, would be overwritten while it is still needed.
            places[value] = _place_of(array.copy() if np.may_share_memory(array, memory) else array)
        for value, (offset, size) in self._slots.items():
            places[value] = _Place(base + offset, memory[offset : offset + size])

        heap, element_unknowns = Trimmer(), self._steps.element_unknowns
        for call in self._calls:
            started = time.perf_counter()
            try:
                call(places, lengths)
            except KERNEL_ERRORS as error:
                raise PlanError(f"{described(call.op)} failed: {error}") from error
            if time.perf_counter() - started > _LONG_STEP:
                heap.check()
            for value in call.op.results:
                if symbols := element_unknowns.get(value):
                    lengths.learn_elements(symbols, _array(value, places[value], lengths))

        outputs = [(v, _array(v, places[v], lengths)) for v in self._steps.outputs]
        return [array.copy() if copy or v not in self._slots else array for v, array in outputs]


class _View(NamedTuple):
    op: Op

    def __call__(self, places: dict[Value, _Place], lengths: Lengths) -> None:
        source, result = self.op.reads[0], self.op.result
        old, new = lengths.shape(shape_of(source)), lengths.shape(shape_of(result))
        if math.prod(old) != math.prod(new):
            problem = f"shape {list(old)} cannot become {list(new)}"
            raise PlanError(f"{described(self.op)} failed: {problem}")
        places[result] = places[source]


class _Call:
    """One step's kernel. Each thread keeps its binding while shapes and addresses stay the same."""

    def __init__(self, op: Op, steps: Steps, kernels: Kernels) -> None:
        self.op, self._is_measured = op, steps.is_measured(op)
        self._axis_unknowns = steps.axis_unknowns
        self._bound = [(value, shape_of(value)) for value in op.reads + op.results]
        self._last = threading.local()
        try:
            self._session = kernels.session(op)
        except KERNEL_ERRORS as error:
            raise PlanError(f"onnxruntime cannot run {described(op)}: {error}") from error

    def __call__(self, places: dict[Value, _Place], lengths: Lengths) -> None:
        if self._is_measured:
            return self._run_and_measure(places, lengths)
        key = [(lengths.shape(shape), places[value].address) for value, shape in self._bound]
        if key != getattr(self._last, "key", None):
            self._last.binding, self._last.key = self._bind(places, lengths), key
        self._session.run_with_iobinding(self._last.binding)

    def _bind(self, places: dict[Value, _Place], lengths: Lengths) -> Any:
        binding = self._session.io_binding()

        def arguments(value: Value) -> tuple[object, ...]:
            shape = _fitting_shape(value, places[value], lengths)
            return "cpu", 0, int(type_of(value)), shape, places[value].address

        for name, value in named("i", self.op.inputs).items():
            binding.bind_input(name, *arguments(value))
        for name, value in named("o", self.op.outputs).items():
            binding.bind_output(name, *(() if self._is_measured else arguments(value)))
        return binding

    def _run_and_measure(self, places: dict[Value, _Place], lengths: Lengths) -> None:
        """The shapes cannot be given in advance, so the kernel allocates, and we copy."""
        binding = self._bind(places, lengths)
        self._session.run_with_iobinding(binding)
        for value, output in zip(self.op.results, binding.get_outputs(), strict=True):
            array = output.numpy()
            for axis, symbol in self._axis_unknowns.get(value, {}).items():
                lengths.learn(symbol, array.shape[axis])
            if array.shape != _fitting_shape(value, places[value], lengths):
                problem = f"gave shape {list(array.shape)}, against the plan"
                raise PlanError(f"{described(self.op)} {problem}")
            places[value].data[: array.nbytes] = array.reshape(-1).view(np.uint8)


def _without_weight_transposes(steps: Steps) -> list[Op]:
    """Let MatMul read a weight that was not folded, instead of transposing it in every run."""
    weights = {
        op.result: weight
        for op in steps.ops
        if operator_of(op) == "Transpose" and tuple(op.attrs.get("perm", (1, 0))) == (1, 0)
        if not (weight := op.reads[0]).producer and weight.name not in steps.dimensions
        if weight.dtype == Type.FLOAT and len(shape_of(weight)) == 2
    }
    ops = []
    for op in steps.ops:
        if operator_of(op) == "MatMul" and op.reads[1] in weights:
            inputs = [op.inputs[0], weights[op.reads[1]]]
            op = Op("FusedMatMul", inputs, op.outputs, 1, domain="com.microsoft", name=op.name)
            op.attrs = {"transB": 1}
        ops.append(op)
    unread = weights.keys() - {value for op in ops for value in op.reads} - {*steps.outputs}
    return [op for op in ops if unread.isdisjoint(op.results)]


def _place_of(data: Data) -> _Place:
    """The bytes as kernels read them; a view where they are already stored that way."""
    data = data.blob if type(data) is Packed else data
    array = data.numpy() if isinstance(data, arena.Blob) else read(data)
    if Type.from_numpy(array.dtype).bitwidth < 8:
        array = np.frombuffer(ir.Tensor(array).tobytes(), np.uint8)
    array = np.require(array, requirements=("C", "A")).reshape(-1).view(np.uint8)
    return _Place(array.ctypes.data, array)


def _fitting_shape(value: Value, place: _Place, lengths: Lengths) -> tuple[int, ...]:
    shape = lengths.shape(shape_of(value))
    if bytes_for(type_of(value), shape) > len(place.data):
        raise PlanError(f"{value.name!r} has shape {list(shape)}, past its planned size")
    return shape


def _array(value: Value, place: _Place, lengths: Lengths) -> NDArray[Any]:
    dtype, shape = type_of(value), _fitting_shape(value, place, lengths)
    data = place.data[: bytes_for(dtype, shape)]
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, ir.DataType(dtype), shape=ir.Shape(shape)).numpy()
    return data.view(dtype.numpy()).reshape(shape)
