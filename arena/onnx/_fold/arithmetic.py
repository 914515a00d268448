"""Elementwise operators on the types that NumPy computes with. They keep blobs lazy.

Kernels are called as those of `layout` are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from arena._graph.data import FLOATS, SMALL, Data, Type, type_of
from arena.onnx._fold import activations
from arena.onnx._fold.questions import everywhere, has_no_nan

TYPES = FLOATS | {Type.BOOL} | {t for t in Type if t.is_integer() and t.bitwidth >= 8}
_HALVES = Type.FLOAT16, Type.BFLOAT16


def scans(kind: str, result: Type) -> bool:
    """Whether a kernel first looks at every element, for one that has no agreed result."""
    if kind == "Sign":
        return result in _HALVES
    return kind in ("Cast", "Div", "Mod", "Pow") and result.is_integer()


def _is_integer(x: Data) -> bool:
    return bool(x.dtype.kind in "iu")


def _binary(function: Callable[[Data, Data], Data]) -> Callable[..., Data]:
    def kernel(a: Data, b: Data, *, broadcast: int = 0, axis: int | None = None) -> Data:
        if broadcast and axis is not None:  # Before opset 7, `axis` said where `b` begins.
            b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
        return function(a, b)

    return kernel


def _variadic(function: Callable[[Data, Data], Data]) -> Callable[..., Data]:
    return lambda *operands: functools.reduce(function, operands)


def _check_division(a: Data, b: Data) -> None:
    if not everywhere(lambda divisor: np.not_equal(divisor, 0), b):
        raise ValueError("an integer is divided by zero")
    if a.dtype.kind == "i" and not everywhere(lambda divisor: np.not_equal(divisor, -1), b):
        overflows = np.logical_and(np.equal(a, np.iinfo(a.dtype).min), np.equal(b, -1))
        if not everywhere(np.logical_not, overflows):
            raise ValueError("the smallest integer is divided by -1")


def _divide(a: Data, b: Data) -> Data:
    if not _is_integer(a):
        return a / b
    _check_division(a, b)
    return (a - np.fmod(a, b)) // b  # Exact, so NumPy's floor and ONNX's truncation agree.


def _fits_doubles(x: Data) -> bool:
    return everywhere(lambda part: np.abs(part.astype(np.float64)) < 2**53, x)


def _modulo(a: Data, b: Data, *, fmod: int = 0) -> Data:
    if _is_integer(a):
        _check_division(a, b)
        if fmod and a.dtype.itemsize == 8 and not all(map(_fits_doubles, (a, b))):
            return NotImplemented
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _power(a: Data, b: Data) -> Data:
    if not _is_integer(a):
        wide = np.float32 if b.dtype == a.dtype != np.float64 else np.float64
        # `power` is the faster, but may be off by a bit. And it takes the root for an exponent
        # of a half, which differs at minus infinity.
        is_plain_weight = a.size > SMALL and isinstance(b, np.ndarray) and 0.5 not in b
        power = np.power if is_plain_weight else np.float_power
        return power(a.astype(wide), b.astype(wide)).astype(a.dtype)
    if not _is_integer(b):
        return NotImplemented
    size, limit = np.power(a.astype(np.float64), b.astype(np.float64)), np.iinfo(a.dtype).max
    # Runtimes go through doubles, which hold no more than this exactly.
    fits = everywhere(lambda x: np.abs(x) <= min(limit, 2**53), size)
    if not (fits and everywhere(lambda exponent: (exponent >= 0) & (exponent <= limit), b)):
        raise ValueError("an integer power is a fraction, or too large")
    return np.power(a, b.astype(a.dtype))


def _clip(x: Data, min: Any = None, max: Any = None) -> Data:
    limits = Type.FLOAT if x.dtype == np.float16 else type_of(x.dtype)  # As in onnxruntime.
    if limits == Type.BFLOAT16 and (min is None or max is None):
        return NotImplemented  # Runtimes differ on whether an absent bound clips an infinity.
    low = np.asarray(limits.min if min is None else min, x.dtype).reshape(())
    high = np.asarray(limits.max if max is None else max, x.dtype).reshape(())
    if low != low or high != high:
        raise ValueError("runtimes differ on a bound that is a NaN")
    return np.minimum(np.maximum(x, low), high)


def _sign(x: Data) -> Data:
    is_disputed = type_of(x.dtype) in _HALVES and not has_no_nan(x)
    return NotImplemented if is_disputed else np.sign(x)


def _cast(x: Data, *, to: int, saturate: int = 1, round_mode: str = "up") -> Data:
    target = Type(to)
    dtype = target.numpy()
    if target not in TYPES:
        return NotImplemented  # These saturate or round.
    if type_of(x.dtype) in FLOATS and target.is_integer():
        low, high = target.min, target.max + 1
        whole = np.trunc(x.astype(np.float64))
        if not everywhere(lambda part: (part >= float(low)) & (part < float(high)), whole):
            raise ValueError(f"a value does not fit in {dtype}")
    return x.astype(dtype)


def _dequantize(x: Data, scale: Data, zero: Data = None, *, axis: int = 1) -> Data:
    if scale.dtype != np.float32 or scale.ndim > 1:
        return NotImplemented
    shape = (-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if scale.size > 1 else ()
    if zero is not None:
        x = x.astype(np.int32) - zero.reshape(shape).astype(np.int32)
    return x.astype(np.float32) * scale.reshape(shape)


_UNARY: dict[str, Callable[[Data], Data]] = {
    "Abs": np.abs,
    "BitwiseNot": np.invert,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Exp": np.exp,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Log": np.log,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, np.zeros((), x.dtype)),
    "Round": np.rint,
    "Sign": _sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
_BINARY: dict[str, Callable[[Data, Data], Data]] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": _divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": _power,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
KERNELS: dict[str, Callable[..., Data]] = {
    **{name: activations.unary(function) for name, function in _UNARY.items()},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **activations.KERNELS,
    "Cast": _cast,
    "Clip": _clip,
    "DequantizeLinear": _dequantize,
    "Max": _variadic(np.maximum),
    "Min": _variadic(np.minimum),
    "Mod": _modulo,
    "Sum": _variadic(np.add),
    "Where": lambda mask, a, b: np.where(mask, a, b),
}
