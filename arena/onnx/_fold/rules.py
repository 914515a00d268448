"""Exact rewrites of nodes that stay, or that turn out to do nothing.

A rule returns the value that the node's first result equals, or None. It may rewrite the node.
Rules go by `Op.kind`, so they never meet a definition that is newer than they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from arena._graph.data import FLOATS, Array, Type, is_float
from arena._graph.ir import Dim, Op, Value
from arena._graph.schemas import kind_of
from arena._graph.shapes import entries
from arena.onnx._fold.arithmetic import TYPES
from arena.onnx._fold.opsets import can_hold, can_write

Constant: TypeAlias = Callable[[Array], Value]
Rule: TypeAlias = Callable[[Op, Value, Constant], Value | None]


def _made_by(value: Value, *kinds: str) -> Op | None:
    """The node that gives `value`, if it is of these kinds and a reader may go around it."""
    op = value.producer
    if not op or op.kind not in kinds or op.pending or op.refusal or op.is_skipped:
        return None
    return None if value.is_annotated or op.is_sharded else op


def _keeps_shape(op: Op, x: Value) -> bool:
    return x.shape is not None and x.shape == op.result.shape


def _if_shape_is_kept(op: Op, x: Value, constant: Constant) -> Value | None:
    return x if _keeps_shape(op, x) else None


def _identity(op: Op, x: Value, constant: Constant) -> Value | None:
    return x


def _dropout(op: Op, x: Value, constant: Constant) -> Value | None:
    return None if op.is_random else x


def _cast(op: Op, x: Value, constant: Constant) -> Value | None:
    if first := _made_by(x, "Cast"):
        origin = first.reads[0].current()
        if origin.dtype == op.attrs.get("to") and _holds(x.dtype, origin.dtype):
            return origin
    # A cast to float8 saturates infinities, even those of its own type.
    is_plain = x.dtype in FLOATS or not is_float(x.dtype)
    return x if x.dtype is not None and x.dtype == op.attrs.get("to") and is_plain else None


def _holds(wide: Type | None, narrow: Type | None) -> bool:
    """Whether one type has every value of another."""
    if wide is None or narrow is None or not TYPES.issuperset([wide, narrow]):
        return False
    is_wider = wide.bitwidth > narrow.bitwidth or narrow == Type.BOOL
    return is_wider and np.can_cast(narrow.numpy(), wide.numpy())


def _cast_like(op: Op, x: Value, constant: Constant) -> Value | None:
    like = op.input(1)
    if like is None or like.dtype is None or not kind_of("Cast", "", op.opset):
        return None
    op.rewrite("Cast", [x], **op.attrs, to=int(like.dtype))
    return _cast(op, x, constant)


def _alone(op: Op, x: Value, constant: Constant) -> Value | None:
    return x if len(op.inputs) == 1 else None


def _neutral(element: float, *, commutes: bool) -> Rule:
    """`x + 0.0` is not `x` when that is -0.0, so the neutral element is matched by its bytes."""

    def rule(op: Op, x: Value, constant: Constant) -> Value | None:
        y = op.input(1)
        for kept, other in [(x, y), (y, x)][: 1 + commutes]:
            if not (kept and other and other.is_small) or other.dtype == Type.STRING:
                continue
            if other.shape == () or _keeps_shape(op, kept):
                array = other.operand()
                if array.tobytes() == np.array(element).astype(array.dtype).tobytes() * array.size:
                    return kept
        return None

    return rule


def _where(op: Op, mask: Value, constant: Constant) -> Value | None:
    _, a, b = op.reads
    if negation := _made_by(mask, "Not"):
        op.rewrite("Where", [negation.reads[0].current(), b, a])
    elif mask.is_small and (mask.operand().all() or not mask.operand().any()):
        return _if_shape_is_kept(op, a if mask.operand().all() else b, constant)
    return None


def _slice(op: Op, x: Value, constant: Constant) -> Value | None:
    steps = op.input(4)
    if steps and set(entries(steps) or [None]) != {1}:
        return None
    starts, ends = entries(op.input(1)) or [None], entries(op.input(2)) or [None]
    to_the_end = set(starts) == {0} and all(type(end) is int and end >= 2**62 for end in ends)
    return x if to_the_end or _keeps_shape(op, x) else None


def _pad(op: Op, x: Value, constant: Constant) -> Value | None:
    return x if set(op.attrs.get("pads") or entries(op.input(1)) or [None]) == {0} else None


def _literal_shape(wanted: Sequence[Dim | None], old: Sequence[Dim], *, exact: bool) -> Any:
    """A constant for Reshape that asks for these lengths, or None.

    Zero copies a length and -1 infers one; but nothing can be inferred beside a length of zero.
    """
    target = [
        0 if type(d) is not int and d in old[axis : axis + 1] else d
        for axis, d in enumerate(wanted)
    ]
    if exact and 0 in wanted:
        return None
    open_axes = [axis for axis, d in enumerate(target) if type(d) is not int]
    if len(open_axes) == 1 and all(type(d) is not int or d > 0 for d in target):
        target[open_axes.pop()] = -1
    return None if open_axes else np.array(target, np.int64)


def _reshape(op: Op, x: Value, constant: Constant) -> Value | None:
    shape = op.input(1)
    wanted = entries(shape)
    if _keeps_shape(op, x):
        return x
    if shape is None or wanted is None:
        return None
    if shape.data is None:
        target = _literal_shape(wanted, x.shape or (), exact=bool(op.attrs.get("allowzero")))
        if target is None or not can_hold(op.result.body, Type.INT64):
            return None
        shape, wanted = constant(target), target.tolist()
        op.rewrite("Reshape", [x, shape])
    if 0 not in wanted and (first := _made_by(x, "Reshape", "Flatten", "Squeeze", "Unsqueeze")):
        op.inputs = [first.reads[0].current(), shape]
        return _if_shape_is_kept(op, op.reads[0], constant)
    return None


def _regroup(op: Op, x: Value, constant: Constant) -> Value | None:
    """Squeeze, Unsqueeze and Flatten, which may undo the node before them."""
    if first := _made_by(x, "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        origin = first.reads[0].current()
        if _keeps_shape(op, origin):
            return origin
    return _if_shape_is_kept(op, x, constant)


def _permutation(op: Op) -> list[int] | None:
    rank = len(op.reads[0].shape or ())
    perm = list(op.attrs.get("perm") or range(rank)[::-1])
    return perm if perm and sorted(perm) == list(range(rank or len(perm))) else None


def _transpose(op: Op, x: Value, constant: Constant) -> Value | None:
    perm = _permutation(op)
    if perm is None:
        return None
    first = _made_by(x, "Transpose")
    if first and (before := _permutation(first)) and len(before) == len(perm):
        x, perm = first.reads[0].current(), [before[axis] for axis in perm]
        op.rewrite("Transpose", [x], perm=tuple(perm))
    if perm == sorted(perm):
        return x
    if x.shape and op.opset >= 5 and x.data is None and not (x.producer and x.producer.pending):
        moved = [axis for axis in perm if x.shape[axis] != 1]
        target = _literal_shape([x.shape[axis] for axis in perm], x.shape, exact=True)
        is_allowed = can_write("Reshape", op.opset, x.dtype) and can_hold(
            op.result.body, Type.INT64
        )
        if moved == sorted(moved) and target is not None and is_allowed:
            op.rewrite("Reshape", [x, constant(target)])
            return _reshape(op, x, constant)
    return None


def absorb_transposes(op: Op, *_: object) -> None:
    """Gemm can transpose its factors itself."""
    for index, flag in enumerate(["transA", "transB"]):
        factor = op.input(index)
        first = factor and _made_by(factor, "Transpose")
        if first and _permutation(first) == [1, 0] and not op.must_be_exact:
            inputs = [*op.inputs[:index], first.reads[0].current(), *op.inputs[index + 1 :]]
            op.rewrite("Gemm", inputs, **op.attrs | {flag: int(not op.attrs.get(flag))})


def _conv(op: Op, x: Value, constant: Constant) -> Value | None:
    """Zeros that a Pad puts around the image become the convolution's own padding."""
    pad = _made_by(x, "Pad")
    if not pad or pad.input(3) or op.attrs.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    if 0 in (pad.reads[0].shape or ()):
        return None
    # Without padding, onnxruntime may sum in another order over one channel or one pixel.
    filters = op.reads[1].static_shape or (1, 1)
    if op.must_be_exact and 1 in (math.prod(filters[1:2]), math.prod(filters[2:])):
        return None
    pads: Any = pad.attrs.get("pads") or entries(pad.input(1)) or [None]
    fill, rank = pad.input(2), len(pads) // 2
    if pad.attrs.get("mode", "constant") != "constant" or pad.attrs.get("value", 0):
        return None
    if fill and not (fill.is_small and not fill.operand().any()):
        return None
    if not all(type(n) is int and n >= 0 for n in pads) or any([*pads[:2], *pads[rank : rank + 2]]):
        return None
    added = [*pads[2:rank], *pads[rank + 2 :]]
    own = op.attrs.get("pads", [0] * len(added))
    if added and len(own) == len(added):
        total = tuple(a + b for a, b in zip(own, added, strict=True))
        op.rewrite("Conv", [pad.reads[0].current(), *op.inputs[1:]], **op.attrs | {"pads": total})
    return None


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Concat", "Max", "Min", "Sum"], _alone),
    **dict.fromkeys(["Expand", "Tile"], _if_shape_is_kept),
    **dict.fromkeys(["Flatten", "Squeeze", "Unsqueeze"], _regroup),
    "Add": _neutral(-0.0, commutes=True),
    "Cast": _cast,
    "CastLike": _cast_like,
    "Conv": _conv,
    "Div": _neutral(1, commutes=False),
    "Dropout": _dropout,
    "Gemm": absorb_transposes,
    "Identity": _identity,
    "Mul": _neutral(1, commutes=True),
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "Sub": _neutral(0.0, commutes=False),
    "Transpose": _transpose,
    "Where": _where,
}
