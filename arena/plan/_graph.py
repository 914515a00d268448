"""The planner's own picture of a model: a straight list of steps over symbolic tensors.

It shares only constant tensors with the model, so later edits to either do not reach the other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from arena.plan._sizes import exact, simplify
from arena.plan._spans import Size, Unknown

Shape = tuple[Size, ...]

SMALL = 64  # elements: the contents of tensors up to this size are followed through the graph
_MOST_TO_READ = 4096  # elements of a constant that an operator takes its output's shape from


class DependsOnData(Exception):
    """A shape rule asked for something that is known only at run time."""


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: ir.DataType
    shape: Shape
    # Multiply to the number of elements. As a rule they are the shape, but a Reshape to a shape
    # that is data has a known count and unknown axes.
    factors: Shape
    constant: ir.TensorProtocol | None = None
    is_default: bool = False  # an input that need not be fed, since it has a constant
    # The elements, where they are known: numbers, or Sizes in an array of objects.
    contents: NDArray[Any] | None = None
    most: int | None = None  # if set, each element is a whole number from 0 to this
    # What a run learns from this tensor: each element, or the lengths of some axes.
    element_unknowns: list[Unknown] = field(default_factory=list)
    axis_unknowns: dict[int, Unknown] = field(default_factory=dict)

    @property
    def count(self) -> Size:
        return simplify(math.prod(self.factors))

    def is_within(self, count: int) -> bool:
        """Whether the shape is fixed, with at most `count` elements, or as many beside a zero."""
        is_fixed = all(isinstance(dim, int) for dim in self.shape)
        return is_fixed and math.prod(dim or 1 for dim in self.shape) <= count

    def read(self, most: int = _MOST_TO_READ) -> NDArray[Any] | None:
        if self.contents is None and self.constant is not None and self.is_within(most):
            self.contents = np.array(self.constant.numpy())
        return self.contents

    def sizes(self, most: int = _MOST_TO_READ) -> NDArray[np.object_]:
        """The contents as exact Sizes."""
        contents = self.read(most)
        if contents is not None and contents.dtype == object:
            return contents
        if contents is None or not np.isfinite(contents).all():
            raise DependsOnData
        to_size = (lambda x: simplify(exact(float(x)))) if self.dtype.is_floating_point() else int
        return objects([to_size(x) for x in contents.flat], contents.shape)


def objects(elements: list[Size], shape: Shape) -> NDArray[np.object_]:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def byte_count(dtype: ir.DataType, count: int) -> int:
    return (count * dtype.bitwidth + 7) // 8


@dataclass(eq=False)
class Step:
    """One operator. In `node`, inputs are called i0, i1, ... and outputs o0, o1, ..."""

    name: str
    node: onnx.NodeProto
    opsets: tuple[tuple[str, int], ...]
    inputs: list[Tensor | None]
    outputs: list[Tensor | None] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.signature = self.node.SerializeToString()
        # Qualified outside the standard domain, so that no rule is applied to a namesake.
        self.op: str = ".".join(filter(None, (self.node.domain, self.node.op_type)))

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}"

    @property
    def opset(self) -> int:
        return dict(self.opsets)[self.node.domain]

    @cached_property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor]

    @cached_property
    def results(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor]

    @cached_property
    def is_measured(self) -> bool:
        """Whether the shape of a result is known only after the operator ran."""
        return any(tensor.axis_unknowns for tensor in self.results)

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def shape(self, index: int = 0) -> list[Size]:
        tensor = self.input(index)
        if tensor is None:
            raise ValueError(f"input {index} is missing")
        return list(tensor.shape)

    def attribute(self, name: str, default: Any = None) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def flag(self, name: str, *, default: bool = False) -> bool:
        """onnxruntime's kernels take most flags to be set only if they are 1."""
        return bool(self.attribute(name, int(default)) == 1)

    def required(self, name: str) -> Any:
        if (value := self.attribute(name)) is None:
            raise ValueError(f"attribute {name!r} is missing")
        return value

    def argument(self, index: int, name: str = "") -> list[Size]:
        """The elements of an input, which older opsets give as attribute `name`; [] if absent."""
        if (value := self.attribute(name)) is not None:
            return [simplify(exact(x)) for x in np.ravel(value).tolist()]
        tensor = self.input(index)
        most = max(_MOST_TO_READ, len(self.node.output))  # Split reads a length for each output
        return list(tensor.sizes(most).flat) if tensor and tensor.count != 0 else []

    def fixed_argument(self, index: int, name: str = "") -> list[int]:
        elements = self.argument(index, name)
        if not all(isinstance(element, int) for element in elements):
            raise DependsOnData
        return elements


@dataclass
class Program:
    inputs: list[Tensor]
    steps: list[Step]
    outputs: list[Tensor]
    dimensions: dict[str, list[str | None]]  # for each input, the names of its dynamic axes
    bounds: dict[str, tuple[int, int]]
