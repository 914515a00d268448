"""Matrix products and reductions. They keep blobs lazy.

Kernels are called as those of `layout` are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import arena
from arena._graph.data import FLOATS, Data, to_blob, type_of
from arena.onnx._fold.activations import converted, in_wide_floats
from arena.onnx._fold.layout import ints
from arena.onnx._fold.questions import everywhere, has_no_nan

_Reduce = Callable[[Data, dict[str, Any]], Data]


def _matmul(a: Data, b: Data) -> Data:
    return a @ (to_blob(a.context, b) if isinstance(a, arena.Blob) else b)


def _gemm(
    a: Data,
    b: Data,
    c: Data = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Data:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError("its factors are not matrices")
    y = _matmul(a.T if transA else a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or not beta else y + (c if beta == 1 else c * beta)


def _reduction(of_floats: _Reduce | None, of_integers: _Reduce | None) -> Callable[..., Data]:
    def kernel(
        x: Data, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Data:
        chosen = normalize_axis_tuple([] if axes is None else ints(axes), x.ndim)
        is_float, is_integer = type_of(x.dtype) in FLOATS, x.dtype.kind in "iu"
        reduce = of_floats if is_float else of_integers if is_integer else None
        if not (reduce and x.size) or (noop_with_empty_axes and not chosen):
            return NotImplemented
        y = reduce(x, {"axis": chosen or None, "keepdims": bool(keepdims)})
        return y if y is NotImplemented else converted(y, x.dtype)

    return kernel


def _doubles(x: Data) -> Data:
    return converted(x, np.float64)


def _sum(x: Data, how: dict[str, Any]) -> Data:
    return x.sum(**how) if isinstance(x, arena.Blob) else _doubles(x).sum(**how)


def _mean(x: Data, how: dict[str, Any]) -> Data:
    return x.mean(**how) if isinstance(x, arena.Blob) else _doubles(x).mean(**how)


def _sum_of_squares(x: Data, how: dict[str, Any]) -> Data:
    return np.square(_doubles(x)).sum(**how)


def _extreme(method: str) -> _Reduce:
    def reduce(x: Data, how: dict[str, Any]) -> Data:
        y = getattr(x, method)(**how)
        # Runtimes differ on the rank of a NaN, and may compare integers as doubles.
        is_plain = _is_exact(y) if x.dtype.kind in "iu" else has_no_nan(y)
        return y if is_plain else NotImplemented

    return reduce


def _is_exact(size: Data, dtype: Any = None) -> bool:
    """Whether integers of this size neither wrap nor round in a runtime that uses doubles."""
    limit = min(2**53 - 1, np.iinfo(dtype or size.dtype).max)
    return everywhere(lambda part: np.abs(_doubles(part)) <= limit, size)


def _integer_sum(x: Data, how: dict[str, Any]) -> Data:
    return x.sum(**how) if _is_exact(np.abs(_doubles(x)).sum(**how), x.dtype) else NotImplemented


def _integer_product(x: Data, how: dict[str, Any]) -> Data:
    """Of a shape, as a rule."""
    if isinstance(x, arena.Blob) or not _is_exact(_doubles(x).prod(**how), x.dtype):
        return NotImplemented
    return x.prod(**how)


KERNELS: dict[str, Callable[..., Data]] = {
    "Gemm": in_wide_floats(_gemm),
    "MatMul": in_wide_floats(_matmul),
    "ReduceL1": _reduction(lambda x, how: _sum(np.abs(x), how), None),
    "ReduceL2": _reduction(lambda x, how: np.sqrt(_sum_of_squares(x, how)), None),
    "ReduceMax": _reduction(_extreme("max"), _extreme("max")),
    "ReduceMean": _reduction(_mean, None),
    "ReduceMin": _reduction(_extreme("min"), _extreme("min")),
    "ReduceProd": _reduction(None, _integer_product),
    "ReduceSum": _reduction(_sum, _integer_sum),
    "ReduceSumSquare": _reduction(_sum_of_squares, None),
}
