"""Rules for operations that join tensors, pad them, or pick rows out of them."""

from collections.abc import Sequence

import numpy as np

import arena
from arena import Blob
from arena._host.folding import Refusal
from arena.mlir._numbers import Lazy
from arena.mlir._rules import KnownOp, Rule, fields


def _concatenating(axis_name: str) -> Rule:
    def rule(step: KnownOp) -> Blob:
        parts = [step.whole(index) for index in range(len(step.operands))]
        return arena.concatenate(parts, axis=step.attribute(axis_name).value)

    return rule


def _padded(source: Blob, fill: Blob, lows: Sequence[int], highs: Sequence[int]) -> Blob:
    """A negative width cuts, and may cut into the padding of the other side."""
    edges = list(zip(lows, highs, strict=True))
    if not edges:
        return source
    padded = source.pad([(max(low, 0), max(high, 0)) for low, high in edges], fill.numpy()[()])
    return padded[tuple(slice(max(-low, 0), high if high < 0 else None) for low, high in edges)]


def _stablehlo_pad(step: KnownOp) -> Blob:
    source, fill = step.whole(), step.operands[1]
    for axis, gap in enumerate(step.attribute("interior_padding")):
        shape = source.shape
        if gap and shape[axis] > 1:
            # A gap follows each element, on an axis of its own, and the last gap is cut off.
            before, after, nothing = shape[:axis], shape[axis + 1 :], [0] * (len(shape) + 1)
            gaps = [gap * (each == axis + 1) for each in range(len(nothing))]
            spaced = _padded(source.reshape((*before, shape[axis], 1, *after)), fill, nothing, gaps)
            joined = spaced.reshape((*before, shape[axis] * (gap + 1), *after))
            source = joined[(slice(None),) * axis + (slice(-gap),)]
    lows, highs = (list(step.attribute(f"edge_padding_{side}")) for side in ("low", "high"))
    return _padded(source, fill, lows, highs)


def _tensor_pad(step: KnownOp) -> Blob:
    *others, yielding = step.operation.regions[0].blocks[0]
    if any(other.operation.name != "arith.constant" for other in others):
        raise Refusal("unsupported", "the value that it fills in is not a constant")
    lows, highs = (list(step.attribute(f"static_{side}")) for side in ("low", "high"))
    return _padded(step.whole(), step.scalar(yielding.operands[0]), lows, highs)


def _gather(step: KnownOp) -> Blob:
    """Only a gather of whole rows, along any one axis."""
    table, indices = step.whole(0), step.whole(1)
    numbers = fields(step.attribute("dimension_numbers"))
    axes, offsets = numbers.get("start_index_map", []), numbers.get("offset_dims", [])
    whole_rows = [1 if axis in axes else length for axis, length in enumerate(table.shape)]
    if (
        len(axes) != 1
        or table.size == 0
        or numbers.get("collapsed_slice_dims") != axes
        or numbers.get("operand_batching_dims")
        or list(step.attribute("slice_sizes")) != whole_rows
    ):
        raise Refusal("unsupported", "only a gather of whole rows is folded")
    [axis], [vector_axis] = axes, numbers.get("index_vector_dim", [0])
    batch = [length for each, length in enumerate(indices.shape) if each != vector_axis]

    # An index out of range is clamped. The limit must itself fit in the indices' type.
    rows: Lazy = indices.reshape(batch)
    rows = np.minimum(np.maximum(rows, 0), min(table.shape[axis] - 1, np.iinfo(rows.dtype).max))
    taken = table.take(rows, axis=axis)
    batches = [each for each in range(taken.ndim) if each not in offsets]
    places = [*offsets[:axis], *batches, *offsets[axis:]]
    return taken.transpose(sorted(range(taken.ndim), key=places.__getitem__))


RULES: dict[str, Rule] = {
    "stablehlo.concatenate": _concatenating("dimension"),
    "stablehlo.gather": _gather,
    "stablehlo.pad": _stablehlo_pad,
    "tensor.concat": _concatenating("dim"),
    "tensor.pad": _tensor_pad,
}
