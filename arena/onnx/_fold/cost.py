"""The steps that an operator takes, and how the libraries can compute it in blocks of rows."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from arena.onnx._fold.layout import ints
from arena.onnx._graph.data import Array, Data, describe, is_tensor, read
from arena.onnx._graph.ir import Op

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
_POINTWISE = frozenset(
    {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitShift", "Cast", "Celu", "Cosh", "Elu"}
    | {"Erf", "Expm1", "Gelu", "HardSigmoid", "HardSwish", "IsInf", "LeakyRelu", "Log1p", "Mean"}
    | {"Mish", "PRelu", "Pow", "Selu", "Shrink", "Sigmoid", "Sinh", "Softplus", "Softsign"}
    | {"Swish", "Tan", "ThresholdedRelu"}
)
_DEFAULT_AXIS = {
    **dict.fromkeys(["ArgMax", "ArgMin"], 0),
    **dict.fromkeys(["Hardmax", "LogSoftmax", "LpNormalization", "Softmax"], -1),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], 1),
}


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


def cut_operands(op: Op, operands: Sequence[Data], result: tuple[int, ...]) -> list[int]:
    """The operands whose first axis is the result's, if each row of it depends on theirs alone."""
    shapes = shapes_of(operands)
    rank = len(shapes[0]) if shapes else 0
    if not (rank and result):
        return []
    if op.kind in _POINTWISE or (op.attrs.get("block_size") and op.attrs.get("axis", 1) % rank):
        return [i for i, s in enumerate(shapes) if len(s) == len(result) and s[0] == result[0]]
    if op.kind == "MatMul":
        return [0] if rank >= 2 >= len(shapes[1]) else []
    if op.kind.startswith("Reduce") or op.kind == "CumSum":
        given = operands[1] if len(operands) > 1 else op.attrs.get("axes")
        axes = [] if given is None else ints(given)
    elif op.kind in _DEFAULT_AXIS and not op.attrs.get("block_size"):
        axes = [op.attrs.get("axis", _DEFAULT_AXIS[op.kind])]
        if op.kind.endswith("Linear") and (axes[0] % rank == 0 or math.prod(shapes[1]) == 1):
            return [i for i, shape in enumerate(shapes) if shape[:1] == result[:1]]
    else:
        return []
    return [0] if axes and all(axis % rank for axis in axes) else []
