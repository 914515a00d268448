"""How Python's operators and NumPy's functions reach a blob."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def _forward(ufunc: np.ufunc) -> Callable[[T, object], T]:
    return lambda self, other: ufunc(self, other)


def _both_ways(ufunc: np.ufunc) -> tuple[Callable[[T, object], T], Callable[[T, object], T]]:
    return _forward(ufunc), lambda self, other: ufunc(other, self)


def _unary(ufunc: np.ufunc) -> Callable[[T], T]:
    return lambda self: ufunc(self)


class Operators:
    """NumPy's own mixin would make `==` elementwise, and `+=` write in place."""

    __slots__ = ()

    __add__, __radd__ = _both_ways(np.add)
    __sub__, __rsub__ = _both_ways(np.subtract)
    __mul__, __rmul__ = _both_ways(np.multiply)
    __matmul__, __rmatmul__ = _both_ways(np.matmul)
    __truediv__, __rtruediv__ = _both_ways(np.true_divide)
    __floordiv__, __rfloordiv__ = _both_ways(np.floor_divide)
    __mod__, __rmod__ = _both_ways(np.remainder)
    __divmod__, __rdivmod__ = _both_ways(np.divmod)
    __and__, __rand__ = _both_ways(np.bitwise_and)
    __or__, __ror__ = _both_ways(np.bitwise_or)
    __xor__, __rxor__ = _both_ways(np.bitwise_xor)
    __lshift__, __rlshift__ = _both_ways(np.left_shift)
    __rshift__, __rrshift__ = _both_ways(np.right_shift)
    __lt__ = _forward(np.less)
    __le__ = _forward(np.less_equal)
    __gt__ = _forward(np.greater)
    __ge__ = _forward(np.greater_equal)
    __neg__ = _unary(np.negative)
    __pos__ = _unary(np.positive)
    __abs__ = _unary(np.absolute)
    __invert__ = _unary(np.invert)


def _reshape(a: Any, shape: Any, order: str = "C") -> Any:
    return a.reshape(shape) if order == "C" else a.numpy().reshape(shape, order=order)


# A blob never changes, so it makes no difference whether a copy is asked for.
LAYOUT_FUNCTIONS: dict[object, Callable[..., Any]] = {
    np.reshape: _reshape,
    np.broadcast_to: lambda array, shape, subok=False: array.broadcast_to(shape),
    np.astype: lambda x, dtype, copy=True: x.astype(dtype),
}

# NumPy would read the whole blob for these, without a word.
_PICKING = ("argmax", "argmin", "max", "median", "min", "percentile", "quantile")
_ADDING = ("cumprod", "cumsum", "mean", "prod", "std", "sum", "var")
REDUCTIONS = frozenset(
    getattr(np, prefix + name) for name in (*_PICKING, *_ADDING) for prefix in ("", "nan")
).union(
    (np.amax, np.amin, np.average, np.count_nonzero),
    (np.cumulative_prod, np.cumulative_sum, np.linalg.norm, np.trace),
)


def call_on_views(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """NumPy's ordinary implementation, which takes a view of each blob that it needs."""
    return np.empty(0).__array_function__(function, (np.ndarray,), args, kwargs)
