"""Functions of floats that take several of NumPy's steps, or round badly in a narrow type.

They keep blobs lazy. Kernels are called as those of `layout` are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from arena._graph.data import FLOATS, Data, type_of


def converted(x: Data, dtype: Any) -> Data:
    """`astype`, without a copy or a lazy step that does nothing."""
    return x if x.dtype == dtype else x.astype(dtype)


def unary(function: Callable[[Data], Data]) -> Callable[[Data], Data]:
    return lambda x: function(x)  # A ufunc would take a second input for its output.


def in_wide_floats(kernel: Callable[..., Data]) -> Callable[..., Data]:
    """Compute in float32 at least, and round once."""

    @functools.wraps(kernel)
    def widened(*operands: Data, **attributes: Any) -> Data:
        dtype = operands[0].dtype
        if type_of(dtype) not in FLOATS:
            return NotImplemented
        wide = np.float64 if dtype == np.float64 else np.float32
        y = kernel(*(x if x is None else converted(x, wide) for x in operands), **attributes)
        return converted(y, dtype)

    return widened


def _sigmoid(x: Data) -> Data:
    decay = np.exp(-np.abs(x))  # Never overflows, on either side.
    return np.where(x < 0, decay, 1) / (1 + decay)


def _hard_sigmoid(x: Data, *, alpha: float = 0.2, beta: float = 0.5) -> Data:
    return np.minimum(np.maximum(alpha * x + beta, 0), 1)


def _elu(x: Data, *, alpha: float = 1.0) -> Data:
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x)


def _leaky_relu(x: Data, *, alpha: float = 0.01) -> Data:
    return np.where(x < 0, alpha * x, x)


def _mean(*parts: Data) -> Data:
    return sum(parts[1:], parts[0]) / len(parts)


_KERNELS: dict[str, Callable[..., Data]] = {
    "Acos": unary(np.arccos),
    "Acosh": unary(np.arccosh),
    "Asin": unary(np.arcsin),
    "Asinh": unary(np.arcsinh),
    "Atan": unary(np.arctan),
    "Atanh": unary(np.arctanh),
    "Cosh": unary(np.cosh),
    "Elu": _elu,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": unary(lambda x: x * _hard_sigmoid(x, alpha=1 / 6)),
    "LeakyRelu": _leaky_relu,
    "Mean": _mean,
    "Mish": unary(lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "Sigmoid": _sigmoid,
    "Sinh": unary(np.sinh),
    "Softplus": unary(lambda x: np.logaddexp(x, 0)),
    "Softsign": unary(lambda x: x / (1 + np.abs(x))),
    "Tan": unary(np.tan),
}
KERNELS = {name: in_wide_floats(kernel) for name, kernel in _KERNELS.items()}
