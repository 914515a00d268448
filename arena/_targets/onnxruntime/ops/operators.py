"""The operators, each with a function that defines it for an onnxruntime without the library.

A function undoes the layout with nodes that onnxruntime folds as it opens the model, and then
calls the operator that the node replaced. It is written at the model's own opset, since
onnxruntime inlines it there.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np
import onnx

from arena._graph.data import Type
from arena._host.matrices import LAYOUT_VERSION
from arena._targets.onnxruntime.ops import DOMAIN

CONTRIB = "com.microsoft"
OLDEST_OPSET = 7  # As onnxruntime's.
OLDEST_OPSET_FOR_CODES = 9  # Flatten takes integers, and NonZero exists.
OLDEST_OPSET_FOR_BFLOAT16 = 13

_Attribute = onnx.AttributeProto
_SLICE_TAKES_INPUTS, _CONSTANT_TAKES_NUMBERS = 10, 12
_READ_AS_TENSORS = {"N": "i8", "K": "i8", "bits": "i8", "block_size": "i8", "alpha": "f4"}


class Storage(enum.Enum):
    """A matrix's kind, and the inputs that hold it."""

    Float = ("values",)
    Bfloat16Bits = ("bits",)  # As uint16, for the opsets that have no bfloat16.
    Symmetric = ("codes", "scales")
    Asymmetric = ("codes", "scales", "zero_points")


class Operator(NamedTuple):
    storage: Storage
    gathers: bool = False
    has_low_rank: bool = False
    has_bias: bool = False

    @property
    def name(self) -> str:
        """With the layout's version, so that an older library leaves the node to its function."""
        extras = "LowRank" * self.has_low_rank + "Bias" * self.has_bias
        kind = "Gather" if self.gathers else "MatMul"
        return f"{kind}{self.storage.name}{extras}_v{LAYOUT_VERSION}"

    @property
    def inputs(self) -> list[str]:
        extras = ["down", "up", "scale"] * self.has_low_rank + ["bias"] * self.has_bias
        return ["indices" if self.gathers else "x", *self.storage.value, *extras]

    @property
    def is_quantized(self) -> bool:
        return "codes" in self.storage.value


def attributes(opset: int, **numbers: Any) -> dict[str, Any]:
    """A node's attributes. At an old opset, its function can read numbers only in other forms."""
    extras: dict[str, Any] = {}
    if opset < _CONSTANT_TAKES_NUMBERS:
        for name, dtype in _READ_AS_TENSORS.items():
            if name in numbers:
                extras[f"{name}_tensor"] = np.array([numbers[name]], dtype)
    if opset < _SLICE_TAKES_INPUTS:
        extras["N_list"] = [numbers["N"]]
    return numbers | extras


def function(operator: Operator, opset: int, names: list[str]) -> onnx.FunctionProto:
    """`names` are those of a node's attributes."""
    body = _Body(opset)
    result = (_gather if operator.gathers else _product)(body, operator)
    opsets = {node.domain: 1 if node.domain else opset for node in body.nodes}
    imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
    return onnx.helper.make_function(
        DOMAIN, operator.name, operator.inputs, [result], body.nodes, imports, names
    )


def _product(body: _Body, operator: Operator) -> str:
    if operator.is_quantized:
        codes, scales, *zero_points = (body.rows(name) for name in operator.storage.value)
        shape = body.add("Concat", body.add("Shape", scales), body.constant([-1]), axis=0)
        operands = body.add("Reshape", codes, shape), body.widened(scales), *zero_points
        # The default `accuracy_level` keeps the activations as floats.
        form: Any = {name: (name, _Attribute.INT) for name in ("N", "K", "bits", "block_size")}
        y = body.add("MatMulNBits", "x", *operands, domain=CONTRIB, **form)
    else:
        columns = body.add("Transpose", _floats(body, operator), perm=[1, 0, 2])
        columns = body.without_padding(body.add("Flatten", columns, axis=1), axis=1)
        y = body.add("MatMul", "x", body.widened(columns))
    if operator.has_low_rank:
        narrow = body.add("MatMul", "x", body.add("Transpose", "down", perm=[1, 0]))
        y = body.add("Add", y, body.add("MatMul", narrow, "up"))
        y = body.add("Mul", y, "scale")
    y = body.add("Mul", y, body.vector("alpha"))
    return body.add("Add", y, "bias") if operator.has_bias else y


def _gather(body: _Body, operator: Operator) -> str:
    if not operator.is_quantized:
        rows = body.add("Gather", body.rows(_floats(body, operator)), "indices")
        return body.widened(rows)
    # GatherBlockQuantized would do, but many versions and providers lack it or its zero points.
    codes, scales, *zero_points = (
        body.widened(body.add("Gather", body.rows(name), "indices"))
        for name in operator.storage.value
    )
    one = onnx.numpy_helper.from_array(np.ones(1, np.float32))
    ones = body.add("ConstantOfShape", body.vector("K"), value=one)
    columns = body.add("Reshape", body.add("NonZero", ones), body.constant([-1]))
    blocks = body.add("Div", columns, body.vector("block_size"))
    if zero_points:
        zero = _unpacked(body, zero_points[0], blocks)
    else:
        zero = body.add(
            "Mul", body.power_of_two(body.vector("bits")), body.constant(np.float32(0.5))
        )
    steps = body.add("Sub", _unpacked(body, codes, columns), zero)
    return body.add("Mul", steps, body.add("Gather", scales, blocks, axis=-1))


def _unpacked(body: _Body, packed: str, positions: str) -> str:
    """The codes at these positions of the last axis. Their bytes are given as floats."""
    bits, eight = body.vector("bits"), body.constant([8])
    offsets = body.add("Mul", positions, bits)
    places = body.add("Div", offsets, eight)
    shifts = body.add("Sub", offsets, body.add("Mul", places, eight))
    picked = body.add("Gather", packed, places, axis=-1)
    shifted, _ = body.divide(picked, body.power_of_two(shifts))
    return body.divide(shifted, body.power_of_two(bits))[1]


def _floats(body: _Body, operator: Operator) -> str:
    """bfloat16 bits are decoded as `base + 2 * mantissa * half_step`, by sign and exponent."""
    if operator.storage is Storage.Float:
        return "values"
    top = np.arange(512, dtype=np.uint32)
    exponent, sign = (top & 255).astype(np.int32), np.where(top & 256, -1, 1)
    half_step = np.ldexp(1.0, np.maximum(exponent, 1) - 135)
    half_step[exponent == 255] = -np.finfo(np.float32).max  # A mantissa turns infinity into NaN.
    tables = (top << 23).view(np.float32), (sign * half_step).astype(np.float32)

    bits = body.widened("bits")
    high, mantissa = body.divide(bits, body.constant(np.float32(128)))
    index = body.add("Cast", high, to=Type.INT32)
    bases, half_steps = (body.add("Gather", body.constant(table), index) for table in tables)
    return body.add("Add", bases, body.add("Mul", body.add("Add", mantissa, mantissa), half_steps))


class _Body:
    """A function's nodes. Each call adds some, and gives the name of their result."""

    def __init__(self, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._opset = opset

    def add(self, kind: str, *inputs: str, domain: str | None = None, **attrs: Any) -> str:
        """An attribute that is a tuple refers to one of the caller's, by name and type."""
        node = onnx.helper.make_node(kind, inputs, [f"{kind}_{len(self.nodes)}"], domain=domain)
        for name, value in attrs.items():
            if isinstance(value, tuple):
                node.attribute.add(name=name, ref_attr_name=value[0], type=value[1])
            else:
                node.attribute.append(onnx.helper.make_attribute(name, value))
        self.nodes.append(node)
        return node.output[0]

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.asarray(value)))

    def vector(self, name: str) -> str:
        """A number among the caller's attributes, as a tensor of one element."""
        if self._opset < _CONSTANT_TAKES_NUMBERS:
            return self.add("Constant", value=(f"{name}_tensor", _Attribute.TENSOR))
        if name == "alpha":
            number = self.add("Constant", value_float=(name, _Attribute.FLOAT))
        else:
            number = self.add("Constant", value_int=(name, _Attribute.INT))
        return self.add("Reshape", number, self.constant([1]))

    def widened(self, value: str) -> str:
        return self.add("Cast", value, to=Type.FLOAT)

    def power_of_two(self, exponent: str) -> str:
        """Up to 256, and exact, which Pow is not on every provider."""
        return self.add("Gather", self.constant(2 ** np.arange(9, dtype=np.float32)), exponent)

    def divide(self, number: str, divisor: str) -> tuple[str, str]:
        """The quotient and the remainder of whole floats. Old opsets have no Mod."""
        quotient = self.add("Floor", self.add("Div", number, divisor))
        return quotient, self.add("Sub", number, self.add("Mul", quotient, divisor))

    def without_padding(self, value: str, axis: int) -> str:
        if self._opset < _SLICE_TAKES_INPUTS:
            ends = "N_list", _Attribute.INTS
            return self.add("Slice", value, starts=[0], ends=ends, axes=[axis])
        return self.add("Slice", value, self.constant([0]), self.vector("N"), self.constant([axis]))

    def rows(self, panels: str) -> str:
        """A row for each output."""
        perm = [0, 2, 1, 3] if panels == "codes" else [0, 2, 1]
        rows = self.add("Flatten", self.add("Transpose", panels, perm=perm), axis=2)
        return self.without_padding(rows, axis=0)
