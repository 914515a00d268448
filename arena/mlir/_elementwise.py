"""Rules for elementwise operations and casts, with the values that MLIR's own folders give.

Where MLIR calls a result undefined (division by zero, a shift past the width, a float that no
integer holds), the operands are streamed to look for such an element, and the operation is left.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from arena import Blob
from arena._host.folding import Refusal
from arena.mlir._libm import libm
from arena.mlir._rules import Rule, Step
from arena.mlir._types import DType

# A blob, which NumPy's functions take and give although their annotations do not say so.
Lazy: TypeAlias = Any
Function: TypeAlias = Callable[..., Lazy]


def _cast(x: Lazy, dtype: DType) -> Lazy:
    return x if x.dtype == dtype else x.astype(dtype)


def _anywhere(condition: Blob) -> bool:
    return any(chunk.any() for chunk in condition.chunks())


# How an operation reads its operands. In `arith` its name says; in StableHLO their type does.


def _as_float(x: Lazy) -> Lazy:
    """Narrow floats are computed in float32. It has so many more bits that + - * / and sqrt
    round back to what the narrow type itself would give."""
    return x if x.dtype.itemsize >= 4 else x.astype(np.float32)


def _as_signed(x: Lazy) -> Lazy:
    return -x.astype(np.int8) if x.dtype == np.bool_ else _cast(x, np.dtype(f"i{x.dtype.itemsize}"))


def _as_unsigned(x: Lazy) -> Lazy:
    return _cast(x, np.dtype(f"u{x.dtype.itemsize}"))


def _as_typed(x: Lazy) -> Lazy:
    if x.dtype.kind == "c":
        raise Refusal("unsupported", "complex arithmetic is not folded")
    return _as_float(x) if _is_float(x.dtype) else x


def _is_float(dtype: DType) -> bool:
    return dtype.kind not in "biuc"  # The kinds of ml_dtypes' floats vary.


def _rule(read: Function, function: Function) -> Rule:
    def rule(step: Step) -> Blob:
        rounding = step.attribute("roundingmode")
        if rounding is not None and rounding.value != 0:
            raise Refusal("unsupported", "it rounds other than to the nearest even number")
        return _convert(function(*map(read, step.operands)), step.result.dtype)

    return rule


def _rules(dialect: str, read: Function, /, **functions: Function) -> dict[str, Rule]:
    return {f"{dialect}.{name}": _rule(read, function) for name, function in functions.items()}


def _convert(x: Lazy, dtype: DType) -> Blob:
    """Integers wrap, floats round to nearest even, and a float to an integer rounds to zero."""
    if _is_float(x.dtype) and not _is_float(dtype):
        _require_integer_range(x, dtype)
    elif x.dtype.kind in "iu" and dtype == np.bool_:
        x = x & 1
    elif _is_float(dtype) and dtype.itemsize < 4 and dtype != np.float16:
        x = _exactly_float32(x)
    result: Blob = _cast(x, dtype)
    return result


def _require_integer_range(x: Lazy, dtype: DType) -> None:
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    whole = np.trunc(x)
    if _anywhere(~((whole >= float(low)) & (whole < float(high + 1)))):
        raise Refusal("undefined", f"an element does not fit in {dtype}")


def _exactly_float32(x: Lazy) -> Lazy:
    """ml_dtypes casts by way of float32, which must not round a first time."""
    single = _cast(x, np.dtype(np.float32))
    if not np.can_cast(x.dtype, np.float32):
        changed = np.not_equal(single.astype(x.dtype), x) & ~np.isnan(single)
        if _anywhere(changed):
            raise Refusal("unsupported", "an element would be rounded twice")
    return single


# Floats.


def _libm(name: str) -> Function:
    return lambda *operands: libm(name, len(operands))(*operands)


def _ordering_zeros(pick: Function, sign_wanted: bool) -> Function:
    """NumPy gives either of 0.0 and -0.0; in MLIR the negative one is the smaller."""

    def function(a: Lazy, b: Lazy) -> Lazy:
        if not _is_float(a.dtype):
            return pick(a, b)
        tie = np.where(np.signbit(a), *((a, b) if sign_wanted else (b, a)))
        return np.where(np.equal(a, b), tie, pick(a, b))

    return function


_maximum, _minimum = _ordering_zeros(np.maximum, False), _ordering_zeros(np.minimum, True)
_max_number, _min_number = _ordering_zeros(np.fmax, False), _ordering_zeros(np.fmin, True)


def _rsqrt(x: Lazy) -> Lazy:
    return 1 / np.sqrt(x)


def _sign(x: Lazy) -> Lazy:
    return np.copysign(np.sign(x), x) if _is_float(x.dtype) else np.sign(x)


# Integers.


def _dividing(function: Function) -> Function:
    def checked(a: Lazy, b: Lazy) -> Lazy:
        if _anywhere(np.equal(b, 0)):
            raise Refusal("undefined", "it divides by zero")
        # The divisor alone comes first, since the dividend may be a long chain.
        may_overflow = b.dtype.kind == "i" and _anywhere(np.equal(b, -1))
        if may_overflow and _anywhere(np.equal(b, -1) & np.equal(a, np.iinfo(a.dtype).min)):
            raise Refusal("undefined", "it divides the smallest integer by -1")
        return function(a, b)

    return checked


_floor_divide, _remainder = _dividing(np.floor_divide), _dividing(np.fmod)
_truncate_divide = _dividing(lambda a, b: (a - np.fmod(a, b)) // b)
_ceil_divide = _dividing(lambda a, b: a // b + np.not_equal(a % b, 0))


def _shift(read: Function, function: Function) -> Rule:
    def rule(step: Step) -> Blob:
        x, count = step.operands
        width = 1 if x.dtype == np.bool_ else 8 * x.dtype.itemsize
        if _anywhere(_as_unsigned(count) >= width):
            raise Refusal("undefined", f"it shifts by {width} bits or more")
        return _convert(function(read(x), read(count)), step.result.dtype)

    return rule


def _float_to_integer(read: Function) -> Rule:
    def rule(step: Step) -> Blob:
        if step.result.dtype == np.bool_:
            raise Refusal("unsupported", "a cast from a float to i1 is not folded")
        target = np.dtype(f"{'i' if read is _as_signed else 'u'}{step.result.dtype.itemsize}")
        return _convert(_convert(_as_float(step.operands[0]), target), step.result.dtype)

    return rule


def _identity(x: Lazy) -> Lazy:
    return x


# Comparisons.

_RELATIONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
# By the value of the attribute `predicate`.
_CMPI = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_CMPF = (
    *("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord"),
    *("ueq", "ugt", "uge", "ult", "ule", "une", "uno", "true"),
)


def _cmpi(step: Step) -> Lazy:
    predicate = _CMPI[step.attribute("predicate").value]
    read = _as_unsigned if predicate.startswith("u") else _as_signed
    return _RELATIONS[predicate[-2:]](*map(read, step.operands))


def _cmpf(step: Step) -> Lazy:
    predicate = _CMPF[step.attribute("predicate").value]
    if predicate in ("false", "true"):
        return step.operands[0].context.put(np.array(predicate == "true"))
    a, b = map(_as_float, step.operands)
    unordered = np.isnan(a) | np.isnan(b)
    if predicate in ("ord", "uno"):
        return unordered if predicate == "uno" else ~unordered
    related = _RELATIONS[predicate[1:]](a, b)
    return related | unordered if predicate.startswith("u") else related & ~unordered


def _compare(step: Step) -> Lazy:
    if "TOTALORDER" in str(step.attribute("compare_type")):
        raise Refusal("unsupported", "comparisons in total order are not folded")
    direction = str(step.attribute("comparison_direction")).rstrip(">")[-2:].lower()
    return _RELATIONS[direction](*map(_as_typed, step.operands))


def _select(step: Step) -> Lazy:
    return np.where(*step.operands)


# StableHLO.


def _by_type(on_floats: Function, on_integers: Function | None = None) -> Function:
    def function(*operands: Lazy) -> Lazy:
        if _is_float(operands[0].dtype):
            return on_floats(*operands)
        if on_integers is None:
            raise Refusal("unsupported", "it is folded only for floats")
        return on_integers(*operands)

    return function


def _stablehlo_convert(step: Step) -> Lazy:
    x, dtype = _as_typed(step.operands[0]), step.result.dtype
    if dtype.kind == "c":
        raise Refusal("unsupported", "complex arithmetic is not folded")
    return np.not_equal(x, 0) if dtype == np.bool_ else _convert(x, dtype)


_IN_LIBM = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "erf"),
    *("erfc", "exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "round", "sin", "sinh"),
    *("tan", "tanh"),
)
_STABLEHLO_IN_LIBM = {
    **{name: name for name in ("atan2", "cbrt", "log", "tan", "tanh")},
    "cosine": "cos",
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "power": "pow",
    "round_nearest_afz": "round",
    "sine": "sin",
}

RULES: dict[str, Rule] = {
    **_rules(
        "arith",
        _as_float,
        addf=np.add,
        subf=np.subtract,
        mulf=np.multiply,
        divf=np.divide,
        remf=np.fmod,
        negf=np.negative,
        maximumf=_maximum,
        minimumf=_minimum,
        maxnumf=_max_number,
        minnumf=_min_number,
        extf=_identity,
        truncf=_identity,
    ),
    **_rules(
        "arith",
        _as_signed,
        addi=np.add,
        subi=np.subtract,
        muli=np.multiply,
        divsi=_truncate_divide,
        floordivsi=_floor_divide,
        ceildivsi=_ceil_divide,
        remsi=_remainder,
        maxsi=np.maximum,
        minsi=np.minimum,
        extsi=_identity,
        trunci=_identity,
        index_cast=_identity,
        sitofp=_identity,
    ),
    **_rules(
        "arith",
        _as_unsigned,
        divui=_floor_divide,
        ceildivui=_ceil_divide,
        remui=_remainder,
        maxui=np.maximum,
        minui=np.minimum,
        extui=_identity,
        index_castui=_identity,
        uitofp=_identity,
    ),
    **_rules("arith", _identity, andi=np.bitwise_and, ori=np.bitwise_or, xori=np.bitwise_xor),
    "arith.shli": _shift(_as_unsigned, np.left_shift),
    "arith.shrsi": _shift(_as_signed, np.right_shift),
    "arith.shrui": _shift(_as_unsigned, np.right_shift),
    "arith.fptosi": _float_to_integer(_as_signed),
    "arith.fptoui": _float_to_integer(_as_unsigned),
    "arith.cmpi": _cmpi,
    "arith.cmpf": _cmpf,
    "arith.select": _select,
    **_rules(
        "math",
        _as_float,
        **{name: _libm(name) for name in _IN_LIBM},
        powf=_libm("pow"),
        absf=np.abs,
        ceil=np.ceil,
        copysign=np.copysign,
        floor=np.floor,
        isfinite=np.isfinite,
        isinf=np.isinf,
        isnan=np.isnan,
        roundeven=np.rint,
        rsqrt=_rsqrt,
        sqrt=np.sqrt,
        trunc=np.trunc,
    ),
    "math.absi": _rule(_as_signed, np.abs),
    "math.ctpop": _rule(_as_unsigned, np.bitwise_count),
    **_rules(
        "stablehlo",
        _as_typed,
        **{name: _by_type(_libm(function)) for name, function in _STABLEHLO_IN_LIBM.items()},
        **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
        abs=np.abs,
        add=np.add,
        ceil=np.ceil,
        clamp=lambda low, x, high: _minimum(_maximum(x, low), high),
        divide=_by_type(np.divide, _truncate_divide),
        floor=np.floor,
        is_finite=np.isfinite,
        logistic=lambda x: 1 / (1 + libm("exp")(-x)),
        maximum=_maximum,
        minimum=_minimum,
        multiply=np.multiply,
        negate=np.negative,
        remainder=_by_type(np.fmod, _remainder),
        round_nearest_even=np.rint,
        rsqrt=_rsqrt,
        sign=_sign,
        sqrt=np.sqrt,
        subtract=np.subtract,
    ),
    "stablehlo.popcnt": _rule(_as_unsigned, np.bitwise_count),
    "stablehlo.shift_left": _shift(_as_unsigned, np.left_shift),
    "stablehlo.shift_right_arithmetic": _shift(_as_signed, np.right_shift),
    "stablehlo.shift_right_logical": _shift(_as_unsigned, np.right_shift),
    "stablehlo.compare": _compare,
    "stablehlo.convert": _stablehlo_convert,
    "stablehlo.select": _select,
}
