"""The memory that the libraries take for a node, beyond its operands and results.

A few attributes can make that any size: a convolution of one pixel with 2**28 of padding and
as long a stride has three results.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from arena._graph.data import Data, Type, describe, read
from arena._graph.ir import Op
from arena.onnx._fold import cost
from arena.onnx._fold.layout import ints

Shape = tuple[int, ...]

_STRING_OBJECT_BYTES = 64
_CHARACTER_BYTES = 4  # NumPy gives each string of an array this much for the longest one's length.
_MODELS = ("Classifier", "Ensemble", "Regressor")
_BLOCKS = {"block_size": 1, "group_size": -1, "size": 1}  # Each with its default axis.


def bytes_for(
    op: Op, operands: Sequence[Data], results: Sequence[Shape], *, gives_text: bool
) -> int:
    """An upper bound, but for a small factor. `results` is empty if their shapes are unknown."""
    shapes = cost.shapes_of(operands)
    if not operands or operands[0] is None:
        return 0
    if gives_text or any(x is not None and describe(x)[0] == Type.STRING for x in operands):
        return _text_bytes(op, operands, sum(map(math.prod, (*shapes, *results))))
    item = max(4, describe(operands[0])[0].bitwidth // 8)
    return item * max(0, _elements(op, operands, shapes, results[0] if results else ()))


def _elements(op: Op, operands: Sequence[Data], shapes: list[Shape], result: Shape) -> int:
    kind, x = op.type, shapes[0]
    if op.schema and "strides" in op.schema.attributes:
        return _windows(op, operands, shapes, result)
    if kind == "Pad":  # Negative pads may be cut off only after the others were added.
        pads = op.attrs.get("pads") or op.attrs.get("paddings") or ints(operands[1])
        if min(pads, default=0) < 0:
            axes = ints(operands[3]) if op.input(3) else range(len(x))
            added = {axis % len(x): pads[i :: len(axes)] for i, axis in enumerate(axes)}
            return math.prod(d + _positive(added.get(axis, ())) for axis, d in enumerate(x))
    elif kind in ("Resize", "Upsample"):  # They go one axis at a time.
        if 0 in result and op.attrs.get("antialias"):
            raise ValueError("nothing bounds the filter of an empty result")
        between = math.prod(map(max, x, result))
        return between if between > max(math.prod(x), math.prod(result)) else 0
    elif kind in ("Attention", "FlexAttention"):  # A score for each query and key.
        keys = shapes[1][-2] + sum(shape[-2] for shape in shapes[4:5] if shape)
        heads: int = op.attrs.get("q_num_heads", 1) if len(x) == 3 else 1
        return math.prod(x[:-1]) * heads * keys
    elif kind in ("GRU", "LSTM", "RNN"):  # The gates of every step.
        return math.prod((*x[:2], shapes[1][1]))
    elif kind == "GroupedMatMul":  # A matrix for each choice of a group.
        return math.prod((*shapes[2], *shapes[1][1:]))
    elif kind == "Einsum" and len(shapes) > 2:
        return cost.einsum_steps(op.attrs["equation"], shapes)
    elif kind == "RoiAlign":  # Four places and four weights for each sample of a region.
        return 12 * math.prod(result[2:]) * cost.samples_per_bin(op, read(operands[1]))
    elif kind == "FeatureVectorizer":
        return math.prod(x[:-1]) * _positive(op.attrs.get("inputdimensions", ()))
    elif op.domain and kind.endswith(_MODELS):
        return math.prod(x[:-1]) * max(map(_count, op.attrs.values()), default=0)
    for name, axis in _BLOCKS.items():  # An axis is padded to a whole block.
        block: int = op.attrs.get(name, 0)
        if block and block > (length := x[op.attrs.get("axis", axis)]):
            return math.prod(x) // max(1, length) * block
    return 0


def _windows(op: Op, operands: Sequence[Data], shapes: list[Shape], result: Shape) -> int:
    """The padded image, and for a convolution a copy of each window."""
    x, attrs = shapes[0], op.attrs
    image = ints(operands[1]) if op.type == "Col2Im" else x[2:]
    weight = shapes[cost.SECOND_FACTOR.get(op.type, 1)] if "Conv" in op.type else ()
    kernel = ints(operands[2]) if op.type == "Col2Im" else attrs.get("kernel_shape", weight[2:])
    ones = itertools.repeat(1)
    spreads = attrs.get("strides", ones) if op.type in ("ConvTranspose", "MaxUnpool") else ones
    pads = attrs.get("pads", ())
    padded = math.prod(
        length * spread + (width - 1) * dilation + _positive(pads[axis :: len(image)])
        for axis, (length, spread, width, dilation) in enumerate(
            zip(image, spreads, kernel, attrs.get("dilations", ones), strict=False)
        )
    )
    channels = (result if op.type in ("Col2Im", "ConvTranspose") else x)[:2]
    places = x[2:] if op.type == "ConvTranspose" else result[2:]
    return math.prod(channels) * (padded + (math.prod((*places, *kernel)) if weight else 0))


def _text_bytes(op: Op, operands: Sequence[Data], count: int) -> int:
    """No string of a result is longer than one from each operand and attribute together."""
    texts = [x.flat for x in operands if x is not None and describe(x)[0] == Type.STRING]
    texts += [np.ravel(np.array(value, object)) for value in op.attrs.values() if _is_text(value)]
    longest = sum(max(map(len, strings), default=0) for strings in texts)
    pieces = longest + 1 if op.type == "StringSplit" else 1
    return count * pieces * (_STRING_OBJECT_BYTES + _CHARACTER_BYTES * longest)


def _is_text(attribute: Any) -> bool:
    if isinstance(attribute, np.ndarray):
        return bool(attribute.dtype == object)
    first = attribute[0] if isinstance(attribute, tuple | list) and attribute else attribute
    return isinstance(first, str | bytes)


def _positive(numbers: Iterable[int]) -> int:
    return sum(max(0, number) for number in numbers)


def _count(attribute: Any) -> int:
    """How many classes or targets an attribute of a classical model can stand for."""
    if isinstance(attribute, tuple | list):
        return len(attribute)
    return attribute if type(attribute) is int else 0
