"""Arithmetic on lazy blobs, with MLIR's values where those of NumPy differ or are missing.

Where MLIR calls a result undefined (division by zero, a float that no integer holds), the operands
are streamed to look for such an element, and the operation is refused.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from arena import Blob
from arena._host.folding import Refusal
from arena.mlir._libm import libm
from arena.mlir._types import DType

# A blob, which NumPy's functions take and give although their annotations do not say so.
Lazy: TypeAlias = Any
Function: TypeAlias = Callable[..., Lazy]


def _cast(x: Lazy, dtype: DType) -> Lazy:
    return x if x.dtype == dtype else x.astype(dtype)


def anywhere(condition: Lazy) -> bool:
    return any(chunk.any() for chunk in condition.chunks())


# How an operation reads its operands. In `arith` its name says; in StableHLO their type does.


def as_float(x: Lazy) -> Lazy:
    """Narrow floats are computed in float32. It has so many more bits that + - * / and sqrt
    round back to what the narrow type itself would give."""
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


def as_signed(x: Lazy) -> Lazy:
    return -x.astype(np.int8) if x.dtype == np.bool_ else _cast(x, np.dtype(f"i{x.dtype.itemsize}"))


def as_unsigned(x: Lazy) -> Lazy:
    return _cast(x, np.dtype(f"u{x.dtype.itemsize}"))


def as_typed(x: Lazy) -> Lazy:
    if x.dtype.kind == "c":
        raise Refusal("unsupported", "complex arithmetic is not folded")
    return as_float(x) if is_float(x.dtype) else x


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biuc"  # The kinds of ml_dtypes' floats vary.


# Casts.


def convert(x: Lazy, dtype: DType) -> Blob:
    """Integers wrap, floats round to nearest even, and a float to an integer rounds to zero."""
    if is_float(x.dtype) and not is_float(dtype):
        _require_integer_range(x, dtype)
    elif x.dtype.kind in "iu" and dtype == np.bool_:
        x = x & 1
    elif is_float(dtype) and dtype.itemsize < 4 and dtype != np.float16:
        x = _exactly_float32(x)
    result: Blob = _cast(x, dtype)
    return result


def _require_integer_range(x: Lazy, dtype: DType) -> None:
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    whole = np.trunc(x)
    if anywhere(~((whole >= float(low)) & (whole < float(high + 1)))):
        raise Refusal("undefined", f"an element does not fit in {dtype}")


def _exactly_float32(x: Lazy) -> Lazy:
    """ml_dtypes casts by way of float32, which must not round a first time."""
    single = _cast(x, np.dtype(np.float32))
    if not np.can_cast(x.dtype, np.float32):
        changed = np.not_equal(single.astype(x.dtype), x) & ~np.isnan(single)
        if anywhere(changed):
            raise Refusal("unsupported", "an element would be rounded twice")
    return single


# Floats.


def in_libm(name: str) -> Function:
    return lambda *operands: libm(name, len(operands))(*operands)


def _ordering_zeros(pick: Function, sign_wanted: bool) -> Function:
    """NumPy gives either of 0.0 and -0.0; in MLIR the negative one is the smaller."""

    def function(a: Lazy, b: Lazy) -> Lazy:
        if not is_float(a.dtype):
            return pick(a, b)
        tie = np.where(np.signbit(a), *((a, b) if sign_wanted else (b, a)))
        return np.where(np.equal(a, b), tie, pick(a, b))

    return function


maximum, minimum = _ordering_zeros(np.maximum, False), _ordering_zeros(np.minimum, True)
max_number, min_number = _ordering_zeros(np.fmax, False), _ordering_zeros(np.fmin, True)


def rsqrt(x: Lazy) -> Lazy:
    return 1 / np.sqrt(x)


def sign(x: Lazy) -> Lazy:
    return np.copysign(np.sign(x), x) if is_float(x.dtype) else np.sign(x)


def is_normal(x: Lazy) -> Lazy:
    smallest = float(ml_dtypes.finfo(x.dtype).smallest_normal)  # type: ignore[no-untyped-call]
    return np.isfinite(as_float(x)) & (np.abs(as_float(x)) >= smallest)


def fused_multiply_add(a: Lazy, b: Lazy, c: Lazy) -> Lazy:
    """In float64 the product is exact. Rounding the sum to an odd last bit keeps the cast that
    follows from rounding a second time."""
    if a.dtype == np.float64:
        raise Refusal("unsupported", "there is no wider type to keep the product exact")
    product, c = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + c
    part = total - product
    error = (product - (total - part)) + (c - part)  # Knuth's TwoSum.
    is_even = np.equal(np.fmod(total / np.spacing(total), 2), 0)
    return np.where(is_even & (np.abs(error) > 0), np.nextafter(total, error * np.inf), total)


def float_to_integer_power(base: Lazy, exponent: Lazy) -> Lazy:
    """By repeated squaring, as MLIR does it: `pow` would give other last bits."""
    square, exponent = as_float(base), as_signed(exponent)
    bits, power = as_unsigned(np.abs(exponent)), square.dtype.type(1)
    while anywhere(np.not_equal(bits, 0)):
        power = np.where(np.equal(bits & 1, 1), power * square, power)
        square, bits = square * square, bits >> 1
    return np.where(exponent < 0, 1 / power, power)


# Integers.


def _dividing(function: Function) -> Function:
    def checked(a: Lazy, b: Lazy) -> Lazy:
        if anywhere(np.equal(b, 0)):
            raise Refusal("undefined", "it divides by zero")
        # The divisor alone comes first, since the dividend may be a long chain.
        may_overflow = b.dtype.kind == "i" and anywhere(np.equal(b, -1))
        if may_overflow and anywhere(np.equal(b, -1) & np.equal(a, np.iinfo(a.dtype).min)):
            raise Refusal("undefined", "it divides the smallest integer by -1")
        return function(a, b)

    return checked


floor_divide, remainder = _dividing(np.floor_divide), _dividing(np.fmod)
truncate_divide = _dividing(lambda a, b: (a - np.fmod(a, b)) // b)
ceil_divide = _dividing(lambda a, b: a // b + np.not_equal(a % b, 0))


def integer_power(a: Lazy, b: Lazy) -> Lazy:
    """It wraps. A negative exponent gives 1 / a ** -b, rounded towards zero."""
    if anywhere(b < 0) and anywhere((b < 0) & np.equal(a, 0)):
        raise Refusal("undefined", "it raises zero to a negative power")
    power = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & np.not_equal(np.abs(a), 1), a.dtype.type(0), power)


def bit_width(x: Lazy) -> int:
    return 1 if x.dtype == np.bool_ else 8 * int(x.dtype.itemsize)


def leading_zeros(x: Lazy) -> Lazy:
    width, x = bit_width(x), as_unsigned(x)
    for step in range((width - 1).bit_length()):
        x = x | (x >> 2**step)  # Sets every bit below the highest one.
    return width - np.bitwise_count(x)


def trailing_zeros(x: Lazy) -> Lazy:
    width, x = bit_width(x), as_unsigned(x)
    return np.minimum(np.bitwise_count(~x & (x - 1)), width)
