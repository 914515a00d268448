"""Runs a program on onnxruntime's kernels, with each result bound to its place in the buffer.

Three checks keep every write inside the buffer, even if a shape rule is wrong. The buffer is at
least as long as the plan. Each result's bytes are compared with its slot before it is bound. And
onnxruntime refuses a bound output whose shape is not the one that the kernel computes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from arena.plan import _sizes as sizes
from arena.plan._errors import PlanError
from arena.plan._graph import Program, Shape, Step, Tensor, byte_count
from arena.plan._kernels import KERNEL_ERRORS, Kernels, names
from arena.plan._pack import ALIGNMENT
from arena.plan._sizes import Size, Unknown

Bytes = NDArray[np.uint8]


class _NotYetKnown(Exception):
    pass


class _Lengths:
    """The values of the unknowns in one run, each checked against its range as it is learnt."""

    def __init__(self) -> None:
        self._known: dict[Size, sizes.Span] = {}
        self._shapes: dict[Shape, tuple[int, ...]] = {}

    def learn(self, symbol: Unknown, value: int) -> None:
        if not symbol.low <= value <= symbol.high:
            raise PlanError(
                f"{symbol.label!r} is {value}, outside its bound {symbol.low}..{symbol.high}. "
                "Make a plan with a wider bound"
            )
        self._known[symbol] = (value, value)

    def learn_elements(self, tensor: Tensor, array: NDArray[Any]) -> None:
        for symbol, element in zip(tensor.element_unknowns, array.flat, strict=False):
            self.learn(symbol, int(element))

    def shape(self, shape: Shape) -> tuple[int, ...]:
        if shape not in self._shapes:
            self._shapes[shape] = tuple(map(self._length, shape))
        return self._shapes[shape]

    def _length(self, size: Size) -> int:
        for symbol in sizes.unknowns(size) - self._known.keys():
            if symbol.definition is None:
                raise _NotYetKnown
            self.learn(symbol, self._length(symbol.definition))
        return int(sizes.span(size, self._known)[0])


class Runner:
    """Holds the sessions and the constants' bytes. Threads may share it, each with a buffer."""

    def __init__(
        self,
        program: Program,
        views: set[Step],
        places: dict[Tensor, tuple[int, int]],
        size: int,
    ) -> None:
        self._program, self._places, self._size = program, places, size
        kernels = Kernels()
        self._sessions = {}
        for step in program.steps:
            try:
                if step not in views:
                    session = kernels.session(step, [tensor.dtype for tensor in step.operands])
                    self._sessions[step] = session, names(step.node.input), names(step.node.output)
            except KERNEL_ERRORS as error:
                raise PlanError(f"onnxruntime cannot run {step}: {error}") from error
        read = {tensor for step in program.steps for tensor in step.operands}
        self._constants = {
            tensor: _place(_bytes_of(tensor.constant))
            for tensor in read.union(program.outputs)
            if tensor.constant is not None
        }
        self._shapes = {tensor.shape for step in program.steps for tensor in step.results}

    def run(self, feeds: Mapping[str, ArrayLike], buffer: Any, copy: bool) -> list[NDArray[Any]]:
        memory = self._checked_buffer(buffer)
        lengths = _Lengths()
        located = self._constants | self._checked_feeds(feeds, memory, lengths)
        for shape in self._shapes:  # so that a bound that the feeds alone break is met first
            with suppress(_NotYetKnown):
                lengths.shape(shape)
        base = memory.ctypes.data
        for tensor, (offset, size) in self._places.items():
            located[tensor] = (base + offset, memory[offset : offset + size])

        for step in self._program.steps:
            try:
                self._run_step(step, located, lengths)
            except KERNEL_ERRORS as error:
                raise PlanError(f"{step} failed: {error}") from error

        outputs = []
        for tensor in self._program.outputs:
            array = _array(located[tensor][1], tensor.dtype, lengths.shape(tensor.shape))
            outputs.append(array.copy() if copy or tensor not in self._places else array)
        return outputs

    def _run_step(
        self, step: Step, located: dict[Tensor, tuple[int, Bytes]], lengths: _Lengths
    ) -> None:
        if step in self._sessions:
            self._run_kernel(step, located, lengths)
        else:
            source, [result] = step.operands[0], step.results
            old, new = lengths.shape(source.shape), lengths.shape(result.shape)
            if math.prod(old) != math.prod(new):
                raise PlanError(f"{step} failed: shape {list(old)} cannot become {list(new)}")
            located[result] = located[source]
        for tensor in step.results:
            if tensor.element_unknowns:
                array = _array(located[tensor][1], tensor.dtype, tensor.shape)
                lengths.learn_elements(tensor, array)

    def _run_kernel(
        self, step: Step, located: dict[Tensor, tuple[int, Bytes]], lengths: _Lengths
    ) -> None:
        session, input_names, output_names = self._sessions[step]
        binding = session.io_binding()
        for name, tensor in zip(input_names, step.operands, strict=True):
            shape = lengths.shape(tensor.shape)
            binding.bind_input(name, "cpu", 0, int(tensor.dtype), shape, located[tensor][0])

        def fitting_shape(tensor: Tensor) -> tuple[int, ...]:
            shape = lengths.shape(tensor.shape)
            if byte_count(tensor.dtype, math.prod(shape)) > len(located[tensor][1]):
                raise PlanError(f"{tensor.name!r} has shape {list(shape)}, past its planned size")
            return shape

        measured = step.is_measured
        for name, tensor in zip(output_names, step.results, strict=True):
            if measured:  # its shape cannot be given in advance, so the kernel allocates it
                binding.bind_output(name)
            else:
                address = located[tensor][0]
                binding.bind_output(
                    name, "cpu", 0, int(tensor.dtype), fitting_shape(tensor), address
                )
        session.run_with_iobinding(binding)
        if measured:
            for tensor, array in zip(step.results, binding.copy_outputs_to_cpu(), strict=True):
                for axis, symbol in tensor.axis_unknowns.items():
                    lengths.learn(symbol, array.shape[axis])
                if array.shape != fitting_shape(tensor):
                    raise PlanError(f"{step} gave shape {list(array.shape)}, which was not planned")
                located[tensor][1][: array.nbytes] = array.reshape(-1).view(np.uint8)

    def _checked_buffer(self, buffer: Any) -> Bytes:
        view = memoryview(buffer)
        if view.readonly or not view.c_contiguous or "O" in view.format:
            raise PlanError("the buffer must be writable, contiguous bytes")
        if view.nbytes < self._size:
            raise PlanError(f"the buffer has {view.nbytes} bytes, and the plan needs {self._size}")
        memory = np.frombuffer(view, np.uint8, self._size)
        if self._size and memory.ctypes.data % ALIGNMENT:
            raise PlanError(
                f"the buffer must be aligned to {ALIGNMENT} bytes, as mmap.mmap(-1, plan.size) is"
            )
        return memory

    def _checked_feeds(
        self, feeds: Mapping[str, ArrayLike], memory: Bytes, lengths: _Lengths
    ) -> dict[Tensor, tuple[int, Bytes]]:
        inputs = {tensor.name: tensor for tensor in self._program.inputs}
        required = list(self._program.dimensions)
        if not isinstance(feeds, Mapping):
            raise TypeError(f"feeds must map the inputs {required} to arrays")
        for name in (*feeds, *required):
            if name not in inputs or name not in feeds:
                fault = "is not fed" if name in inputs else "is not an input"
                raise PlanError(f"{name!r} {fault}. The inputs are {required}")
        located = {}
        seen: dict[str, tuple[str, int]] = {}
        for name, feed in feeds.items():
            tensor, array = inputs[name], np.asarray(feed)
            if array.dtype != tensor.dtype.numpy():
                raise PlanError(f"input {name!r} must be {tensor.dtype.numpy()}, not {array.dtype}")
            self._check_shape(tensor, array.shape, seen, lengths)
            default = tensor.contents if tensor.is_default else None
            if default is not None and not np.array_equal(array, default, equal_nan=True):
                raise PlanError(f"the plan rests on the default of {name!r}: do not feed it")
            lengths.learn_elements(tensor, array)
            # An output of the last run, fed back, would be overwritten while it is still needed.
            array = array.copy() if np.may_share_memory(array, memory) else array
            located[tensor] = _place(_bytes_of(ir.Tensor(array, tensor.dtype)))
        return located

    def _check_shape(
        self,
        tensor: Tensor,
        shape: tuple[int, ...],
        seen: dict[str, tuple[str, int]],
        lengths: _Lengths,
    ) -> None:
        labels = self._program.dimensions.get(tensor.name, [None] * len(tensor.shape))
        expected = [label or dim for label, dim in zip(labels, tensor.shape, strict=True)]
        problem = f"input {tensor.name!r} has shape {list(shape)}"
        fixed = (a == b for a, b in zip(expected, shape, strict=False) if isinstance(a, int))
        if len(shape) != len(expected) or not all(fixed):
            raise PlanError(f"{problem}, and the model takes {expected}")
        for label, dim, length in zip(labels, tensor.shape, shape, strict=True):
            if label is None:
                continue
            low, high = self._program.bounds[label]
            if not low <= length <= high:
                raise PlanError(f"{problem}, but {label!r} was planned for {low}..{high}")
            other, first = seen.setdefault(label, (tensor.name, length))
            if length != first:
                raise PlanError(f"{problem}, but {label!r} is {first} in input {other!r}")
            if isinstance(dim, Unknown):
                lengths.learn(dim, length)


def _place(data: Bytes) -> tuple[int, Bytes]:
    return data.ctypes.data, data


def _bytes_of(tensor: ir.TensorProtocol) -> Bytes:
    """The bytes as kernels read them; a view where they are already stored that way."""
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.require(tensor.numpy(), requirements=("C", "A")).reshape(-1).view(np.uint8)


def _array(data: Bytes, dtype: ir.DataType, shape: tuple[int, ...]) -> NDArray[Any]:
    data = data[: byte_count(dtype, math.prod(shape))]
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(shape)).numpy()
    return data.view(dtype.numpy()).reshape(shape)
