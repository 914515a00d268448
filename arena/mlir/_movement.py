"""Rules for operations that only move or repeat elements, or see their bits as another type."""

import numpy as np

from arena import Blob
from arena._host.folding import Refusal
from arena.mlir._rules import KnownOp, Rule


def _reshape(step: KnownOp) -> Blob:
    return step.whole().reshape(step.result.shape)


def _transpose(step: KnownOp) -> Blob:
    return step.whole().transpose(*step.attribute("permutation"))


def _tosa_transpose(step: KnownOp) -> Blob:
    return step.whole().transpose(*step.attribute("perms"))


def _extract_slice(step: KnownOp) -> Blob:
    offsets, sizes, strides = (
        step.attribute(f"static_{part}") for part in ("offsets", "sizes", "strides")
    )
    source, slices = step.whole(), []
    for offset, size, stride, extent in zip(offsets, sizes, strides, source.shape, strict=True):
        last = offset + (size - 1) * stride
        if stride == 0 or (size and not (0 <= offset < extent and 0 <= last < extent)):
            raise Refusal("undefined", "the slice is not inside its operand")
        stop = last + stride if size else offset
        slices.append(slice(offset, stop if stop >= 0 else None, stride))
    return source[tuple(slices)].reshape(step.result.shape)  # Axes of length 1 may be dropped.


def _slice(step: KnownOp) -> Blob:
    bounds = (step.attribute(part) for part in ("start_indices", "limit_indices", "strides"))
    return step.whole()[tuple(map(slice, *bounds))]


def _dynamic_slice(step: KnownOp) -> Blob:
    """A start is clamped so that the slice lies inside its operand."""
    source, slices = step.whole(), []
    for index, size, extent in zip(step.operands[1:], step.result.shape, source.shape, strict=True):
        start = min(max(index.numpy().item(), 0), extent - size)
        slices.append(slice(start, start + size))
    return source[tuple(slices)]


def _reverse(step: KnownOp) -> Blob:
    axes = list(step.attribute("dimensions"))
    rank = len(step.result.shape)
    return step.whole()[tuple(slice(None, None, -1 if a in axes else 1) for a in range(rank))]


def _broadcast(step: KnownOp, kept_axes: list[int]) -> Blob:
    """Axis i of the operand becomes axis `kept_axes[i]` of the result."""
    source = step.operands[0]
    if source.ndim == 0:
        return source
    extents = dict(zip(kept_axes, source.shape, strict=True))
    ordered = source.transpose(*sorted(range(source.ndim), key=kept_axes.__getitem__))
    spread = ordered.reshape([extents.get(axis, 1) for axis in range(len(step.result.shape))])
    return spread.broadcast_to(step.result.shape)


def _broadcast_in_dim(step: KnownOp) -> Blob:
    return _broadcast(step, list(step.attribute("broadcast_dimensions")))


def _linalg_broadcast(step: KnownOp) -> Blob:
    added = list(step.attribute("dimensions"))
    return _broadcast(step, [axis for axis in range(len(step.result.shape)) if axis not in added])


def _fill(step: KnownOp) -> Blob:
    value = step.scalar(step.operation.operands[0])
    if value.dtype != step.result.dtype:
        raise Refusal("unsupported", "it casts the value that it fills in")
    return value


def _iota(step: KnownOp) -> Blob:
    shape, axis = step.result.shape, step.attribute("iota_dimension").value
    if step.result.dtype.kind not in "iuf":
        raise Refusal("unsupported", f"an iota of {step.result.dtype} is not folded")
    counts = step.ctx.put(np.arange(shape[axis])).astype(step.result.dtype)
    return counts.reshape([-1] + [1] * (len(shape) - 1 - axis)).broadcast_to(shape)


def _bitcast(step: KnownOp) -> Blob:
    source, dtype = step.operands[0], step.result.dtype
    if source.dtype.itemsize != dtype.itemsize or (source.dtype == np.bool_) != (dtype == np.bool_):
        raise Refusal("unsupported", "the bit cast changes the size of an element")
    return source.view(dtype)


RULES: dict[str, Rule] = {
    "arith.bitcast": _bitcast,
    "linalg.broadcast": _linalg_broadcast,
    "linalg.fill": _fill,
    "linalg.transpose": _transpose,
    "stablehlo.bitcast_convert": _bitcast,
    "stablehlo.broadcast_in_dim": _broadcast_in_dim,
    "stablehlo.dynamic_slice": _dynamic_slice,
    "stablehlo.iota": _iota,
    "stablehlo.reshape": _reshape,
    "stablehlo.reverse": _reverse,
    "stablehlo.slice": _slice,
    "stablehlo.transpose": _transpose,
    "tensor.bitcast": _bitcast,
    "tensor.cast": _reshape,
    "tensor.collapse_shape": _reshape,
    "tensor.expand_shape": _reshape,
    "tensor.extract_slice": _extract_slice,
    "tensor.reshape": _reshape,
    "tensor.splat": _fill,
    "tosa.reshape": _reshape,
    "tosa.transpose": _tosa_transpose,
}
