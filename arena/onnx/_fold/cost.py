"""The steps that an operator takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from arena._graph.data import Array, Data, describe, is_tensor, read
from arena._graph.ir import Op

# Only computing tells the size of their results, which is in proportion to their operands'.
SIZED_BY_DATA = frozenset(
    {"Compress", "NonMaxSuppression", "NonZero", "StringNormalizer", "StringSplit", "Unique"}
)

# A few numbers can ask these for a result of any size.
SIZED_BY_ARGUMENT = frozenset(
    {"AffineGrid", "BlackmanWindow", "CenterCropPad", "Col2Im", "ConstantOfShape", "ConvTranspose"}
    | {"DFT", "Expand", "HammingWindow", "HannWindow", "ImageDecoder", "MaxUnpool", "OneHot", "Pad"}
    | {"MelWeightMatrix", "Range", "Resize", "STFT", "Tile", "Unpack", "Upsample"}
)

SECOND_FACTOR = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}
_PRODUCTS = frozenset({"MatMul", "MatMulInteger", "QLinearMatMul"})
_SUPERLINEAR = frozenset(
    {"Attention", "CausalConvWithState", "DFT", "Det", "FlexAttention", "GRU", "GroupedMatMul"}
    | {"LSTM", "LinearAttention", "MaxRoiPool", "NonMaxSuppression", "RNN", "STFT"}
)


def shapes_of(operands: Sequence[Data]) -> list[tuple[int, ...]]:
    return [describe(x)[1] if is_tensor(x) else () for x in operands]


def steps(op: Op, operands: Sequence[Data], results: Sequence[tuple[int, ...]]) -> int:
    """Roughly the arithmetic steps that `op` takes to give results of these shapes."""
    shapes = shapes_of(operands)
    sizes = [math.prod(shape) for shape in (*shapes, *results)]
    result = math.prod(results[0]) if results else 0
    extra = 0
    if op.type in _PRODUCTS:
        extra = result * shapes[0][-1]
    elif op.type == "Gemm":
        extra = result * shapes[0][0 if op.attrs.get("transA") else -1]
    elif op.type in SECOND_FACTOR:
        extra = result * math.prod(shapes[SECOND_FACTOR[op.type]][1:])
    elif op.type == "ConvTranspose":
        extra = sizes[0] * math.prod(shapes[1][1:])
    elif op.type == "Einsum":
        extra = einsum_steps(op.attrs["equation"], shapes)
    elif op.type in _SUPERLINEAR:
        longest = max(d for shape in (*shapes, *results) for d in (1, *shape))
        extra = max(sizes) * longest
    elif op.type == "RoiAlign":
        extra = result * samples_per_bin(op, read(operands[1]))
    elif op.type == "TfIdfVectorizer":
        extra = sizes[0] * (1 + op.attrs["max_skip_count"]) * op.attrs["max_gram_length"]
    elif op.domain:  # A classical model holds its weights in attributes, and each row meets all.
        weights = (len(x) if type(x) is tuple else getattr(x, "size", 0) for x in op.attrs.values())
        is_lookup = op.type.endswith(("Encoder", "Mapper"))
        extra = (1 if is_lookup else math.prod(shapes[0][:-1])) * sum(weights)
    elif op.type == "LRN":
        extra = result * op.attrs["size"]
    elif "kernel_shape" in op.attrs:
        extra = result * math.prod(op.attrs["kernel_shape"])
    return sum(sizes) + max(0, extra)


def samples_per_bin(op: Op, regions: Array) -> int:
    """For RoiAlign. Unless an attribute says so, their number follows the size of the regions."""
    ratio: int = op.attrs.get("sampling_ratio", 0)
    if ratio > 0:
        return ratio**2
    corners = regions.astype(np.float64).reshape(-1, 2, 2) * op.attrs.get("spatial_scale", 1.0)
    bins = op.attrs.get("output_width", 1), op.attrs.get("output_height", 1)
    sides = np.abs(corners[:, 1] - corners[:, 0]) / bins + 1
    return int(sides.prod(1).max(initial=1))


def einsum_steps(equation: str, shapes: Sequence[tuple[int, ...]]) -> int:
    lengths: dict[str | int, int] = {}
    for term, shape in zip(
        equation.replace(" ", "").split("->")[0].split(","), shapes, strict=True
    ):
        head, _, tail = term.partition("...")
        labels: list[str | int] = [*head, *range(len(shape) - len(head + tail), 0, -1), *tail]
        for label, length in zip(labels, shape, strict=True):
            lengths[label] = max(length, lengths.get(label, 0))
    return math.prod(lengths.values())
