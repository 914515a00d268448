"""Runs a program on onnxruntime's kernels, with each result bound to its place in the buffer.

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
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from arena._host.c_heap import Trimmer
from arena.plan._errors import PlanError
from arena.plan._feeds import Lengths, checked_buffer, checked_feeds
from arena.plan._graph import Program, Step, Tensor, byte_count
from arena.plan._kernels import KERNEL_ERRORS, Kernels, names

_LONG_STEP = 3e-4  # seconds. A shorter step has no time to fill much scratch memory.


class _Place(NamedTuple):
    address: int
    data: NDArray[np.uint8]


class Runner:
    """Holds the sessions and the constants' bytes. Threads may share it, each with a buffer."""

    def __init__(
        self, program: Program, views: set[Step], slots: dict[Tensor, tuple[int, int]], size: int
    ) -> None:
        self._program, self._slots, self._size = program, slots, size
        kernels, steps = Kernels(), _without_weight_transposes(program)
        self._calls = [_View(step) if step in views else _Call(step, kernels) for step in steps]
        read = {tensor for step in steps for tensor in step.operands}.union(program.outputs)
        self._constants = {t: _place_of(t.constant) for t in read if t.constant is not None}
        self._shapes = dict.fromkeys(tensor.shape for step in steps for tensor in step.results)

    def run(self, feeds: Mapping[str, ArrayLike], buffer: Any, copy: bool) -> list[NDArray[Any]]:
        memory = checked_buffer(buffer, self._size)
        arrays, lengths = checked_feeds(self._program, feeds)
        for shape in self._shapes:
            lengths.check(shape)

        places, base = dict(self._constants), memory.ctypes.data
        for tensor, array in arrays.items():
            # An output of the last run, fed back, would be overwritten while it is still needed.
            apart = array.copy() if np.may_share_memory(array, memory) else array
            places[tensor] = _place_of(ir.Tensor(apart, tensor.dtype))
        for tensor, (offset, size) in self._slots.items():
            places[tensor] = _Place(base + offset, memory[offset : offset + size])

        heap = Trimmer()
        for call in self._calls:
            started = time.perf_counter()
            try:
                call(places, lengths)
            except KERNEL_ERRORS as error:
                raise PlanError(f"{call.step} failed: {error}") from error
            if time.perf_counter() - started > _LONG_STEP:
                heap.check()
            for tensor in call.step.results:
                if tensor.element_unknowns:
                    lengths.learn_elements(tensor, _array(tensor, places[tensor], lengths))

        outputs = [(t, _array(t, places[t], lengths)) for t in self._program.outputs]
        return [array.copy() if copy or t not in self._slots else array for t, array in outputs]


class _View(NamedTuple):
    step: Step

    def __call__(self, places: dict[Tensor, _Place], lengths: Lengths) -> None:
        source, result = self.step.operands[0], self.step.results[0]
        old, new = lengths.shape(source.shape), lengths.shape(result.shape)
        if math.prod(old) != math.prod(new):
            raise PlanError(f"{self.step} failed: shape {list(old)} cannot become {list(new)}")
        places[result] = places[source]


class _Call:
    """One step's kernel. Each thread keeps its binding while shapes and addresses stay the same."""

    def __init__(self, step: Step, kernels: Kernels) -> None:
        self.step = step
        self._bound = step.operands + step.results
        self._last = threading.local()
        try:
            self._session = kernels.session(step, [tensor.dtype for tensor in step.operands])
        except KERNEL_ERRORS as error:
            raise PlanError(f"onnxruntime cannot run {step}: {error}") from error

    def __call__(self, places: dict[Tensor, _Place], lengths: Lengths) -> None:
        if self.step.is_measured:
            return self._run_and_measure(places, lengths)
        key = [(lengths.shape(tensor.shape), places[tensor].address) for tensor in self._bound]
        if key != getattr(self._last, "key", None):
            self._last.binding, self._last.key = self._bind(places, lengths), key
        self._session.run_with_iobinding(self._last.binding)

    def _bind(self, places: dict[Tensor, _Place], lengths: Lengths) -> Any:
        step, binding = self.step, self._session.io_binding()

        def arguments(tensor: Tensor) -> tuple[object, ...]:
            shape = _fitting_shape(tensor, places[tensor], lengths)
            return "cpu", 0, int(tensor.dtype), shape, places[tensor].address

        for name, tensor in zip(names(step.node.input), step.operands, strict=True):
            binding.bind_input(name, *arguments(tensor))
        for name, tensor in zip(names(step.node.output), step.results, strict=True):
            binding.bind_output(name, *(() if self.step.is_measured else arguments(tensor)))
        return binding

    def _run_and_measure(self, places: dict[Tensor, _Place], lengths: Lengths) -> None:
        """The shapes cannot be given in advance, so the kernel allocates, and we copy."""
        binding = self._bind(places, lengths)
        self._session.run_with_iobinding(binding)
        for tensor, value in zip(self.step.results, binding.get_outputs(), strict=True):
            array = value.numpy()
            for axis, symbol in tensor.axis_unknowns.items():
                lengths.learn(symbol, array.shape[axis])
            if array.shape != _fitting_shape(tensor, places[tensor], lengths):
                raise PlanError(f"{self.step} gave shape {list(array.shape)}, against the plan")
            places[tensor].data[: array.nbytes] = array.reshape(-1).view(np.uint8)


def _without_weight_transposes(program: Program) -> list[Step]:
    """Let MatMul read a weight that was not folded, instead of transposing it in every run."""
    weights = {
        step.results[0]: step.operands[0]
        for step in program.steps
        if step.op == "Transpose"
        and step.attribute("perm", [1, 0]) == [1, 0]
        and step.operands[0].constant is not None
        and step.operands[0].dtype == ir.DataType.FLOAT
        and len(step.shape()) == 2
    }
    node = onnx.helper.make_node(
        "FusedMatMul", ["i0", "i1"], ["o0"], domain="com.microsoft", transB=1
    )
    steps = []
    for step in program.steps:
        if step.op == "MatMul" and step.operands[1] in weights:
            inputs = [step.inputs[0], weights[step.operands[1]]]
            step = Step(step.name, node, (("", step.opset), (node.domain, 1)), inputs, step.outputs)
        steps.append(step)
    unread = weights.keys() - {t for step in steps for t in step.operands} - {*program.outputs}
    return [step for step in steps if unread.isdisjoint(step.results)]


def _place_of(tensor: ir.TensorProtocol) -> _Place:
    """The bytes as kernels read them; a view where they are already stored that way."""
    if tensor.dtype.bitwidth < 8:
        data = np.frombuffer(tensor.tobytes(), np.uint8)
    else:
        data = np.require(tensor.numpy(), requirements=("C", "A")).reshape(-1).view(np.uint8)
    return _Place(data.ctypes.data, data)


def _fitting_shape(tensor: Tensor, place: _Place, lengths: Lengths) -> tuple[int, ...]:
    shape = lengths.shape(tensor.shape)
    if byte_count(tensor.dtype, math.prod(shape)) > len(place.data):
        raise PlanError(f"{tensor.name!r} has shape {list(shape)}, past its planned size")
    return shape


def _array(tensor: Tensor, place: _Place, lengths: Lengths) -> NDArray[Any]:
    shape = _fitting_shape(tensor, place, lengths)
    data = place.data[: byte_count(tensor.dtype, math.prod(shape))]
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(data, tensor.dtype, shape=ir.Shape(shape)).numpy()
    return data.view(tensor.dtype.numpy()).reshape(shape)
