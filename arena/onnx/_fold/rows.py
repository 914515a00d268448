"""Makes a lazy step of an operator that only the libraries compute, if its rows are independent.

A library's rounding may follow the number of rows that it gets. So they always go to it in the same
groups, each of which is one block of a blockwise recipe.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import arena
from arena._graph.data import Array, Data, Type
from arena._graph.ir import Op
from arena._host.recipes import Blockwise
from arena.onnx._fold.cost import shapes_of
from arena.onnx._fold.layout import ints

GROUP_BYTES = 256 << 10  # Of operands and result together.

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


def by_groups(
    function: Callable[[list[Array]], Array],
    identity: bytes,
    blobs: Sequence[arena.Blob],
    dtype: Type,
    shape: tuple[int, ...],
    group: int,
) -> arena.Blob:
    """`function` of each `group` rows of the blobs. `identity` stands for it in the key."""
    row_shapes = tuple(blob.shape[1:] for blob in blobs)

    def kernel(*blocks: Array, out: Array, **_: object) -> None:
        for index in range(len(out)):
            pairs = zip(blocks, row_shapes, strict=True)
            out[index] = function([x[index].reshape(-1, *row) for x, row in pairs]).reshape(-1)

    step = Blockwise("onnx.node", 1, kernel, exact=False)

    def part(start: int, count: int, rows: int) -> arena.Blob:
        return step(
            *(blob[start : start + count * rows].reshape((-1,)) for blob in blobs),
            block=tuple(rows * math.prod(row) for row in row_shapes),
            width=rows * math.prod(shape[1:]),
            dtype=dtype.numpy(),
            identity=(identity, row_shapes),
        )

    count, rest = divmod(shape[0], group)
    result = part(0, count, group)
    if rest:
        result = arena.concatenate([result, part(count * group, 1, rest)])
    return result.reshape(shape)
