"""Rules for elementwise operations and casts, with the values that MLIR's own folding gives."""

import numpy as np

from arena import Blob
from arena._host.folding import Refusal
from arena.mlir import _numbers
from arena.mlir._numbers import (
    Function,
    Lazy,
    anywhere,
    as_float,
    as_signed,
    as_typed,
    as_unsigned,
    convert,
    in_libm,
    is_float,
)
from arena.mlir._rules import KnownOp, Rule


def _rule(read: Function, function: Function) -> Rule:
    def rule(step: KnownOp) -> Blob:
        rounding = step.attribute("roundingmode")
        if rounding is not None and rounding.value != 0:
            raise Refusal("unsupported", "it rounds other than to the nearest even number")
        return convert(function(*map(read, step.operands)), step.result.dtype)

    return rule


def _rules(dialect: str, read: Function, /, **functions: Function) -> dict[str, Rule]:
    return {f"{dialect}.{name}": _rule(read, function) for name, function in functions.items()}


def _shift(read: Function, function: Function) -> Rule:
    def rule(step: KnownOp) -> Blob:
        x, count = step.operands
        width = _numbers.bit_width(x)
        if anywhere(as_unsigned(count) >= width):
            raise Refusal("undefined", f"it shifts by {width} bits or more")
        return convert(function(read(x), read(count)), step.result.dtype)

    return rule


def _float_to_integer(read: Function) -> Rule:
    def rule(step: KnownOp) -> Blob:
        if step.result.dtype == np.bool_:
            raise Refusal("unsupported", "a cast from a float to i1 is not folded")
        target = np.dtype(f"{'i' if read is as_signed else 'u'}{step.result.dtype.itemsize}")
        return convert(convert(as_float(step.operands[0]), target), step.result.dtype)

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


def _cmpi(step: KnownOp) -> Lazy:
    predicate = _CMPI[step.attribute("predicate").value]
    read = as_unsigned if predicate.startswith("u") else as_signed
    return _RELATIONS[predicate[-2:]](*map(read, step.operands))


def _cmpf(step: KnownOp) -> Lazy:
    predicate = _CMPF[step.attribute("predicate").value]
    if predicate in ("false", "true"):
        return step.ctx.put(np.array(predicate == "true"))
    a, b = map(as_float, step.operands)
    unordered = np.isnan(a) | np.isnan(b)
    if predicate in ("ord", "uno"):
        return unordered if predicate == "uno" else ~unordered
    related = _RELATIONS[predicate[1:]](a, b)
    return related | unordered if predicate.startswith("u") else related & ~unordered


def _compare(step: KnownOp) -> Lazy:
    if "TOTALORDER" in str(step.attribute("compare_type")):
        raise Refusal("unsupported", "comparisons in total order are not folded")
    direction = str(step.attribute("comparison_direction")).rstrip(">")[-2:].lower()
    return _RELATIONS[direction](*map(as_typed, step.operands))


def _select(step: KnownOp) -> Lazy:
    return np.where(*step.operands)


# StableHLO.


def _by_type(on_floats: Function, on_integers: Function) -> Function:
    return lambda a, b: (on_floats if is_float(a.dtype) else on_integers)(a, b)


def _stablehlo_convert(step: KnownOp) -> Lazy:
    x, dtype = as_typed(step.operands[0]), step.result.dtype
    if dtype.kind == "c":
        raise Refusal("unsupported", "complex arithmetic is not folded")
    return np.not_equal(x, 0) if dtype == np.bool_ else convert(x, dtype)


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
    "round_nearest_afz": "round",
    "sine": "sin",
}

# IEEE 754 leaves the others one answer. Compilers approximate these, each in its own way.
APPROXIMATED = {
    *(f"math.{name}" for name in (*_IN_LIBM, "fpowi", "powf", "rsqrt")),
    *(f"stablehlo.{name}" for name in (*_STABLEHLO_IN_LIBM, "logistic", "power", "rsqrt")),
    *("chlo.erf", "chlo.erfc"),
} - {"math.round", "stablehlo.round_nearest_afz"}

RULES: dict[str, Rule] = {
    **_rules(
        "arith",
        as_float,
        addf=np.add,
        subf=np.subtract,
        mulf=np.multiply,
        divf=np.divide,
        remf=np.fmod,
        negf=np.negative,
        maximumf=_numbers.maximum,
        minimumf=_numbers.minimum,
        maxnumf=_numbers.max_number,
        minnumf=_numbers.min_number,
        maximumnumf=_numbers.max_number,
        minimumnumf=_numbers.min_number,
        convertf=_identity,
        extf=_identity,
        truncf=_identity,
    ),
    **_rules(
        "arith",
        as_signed,
        addi=np.add,
        subi=np.subtract,
        muli=np.multiply,
        divsi=_numbers.truncate_divide,
        floordivsi=_numbers.floor_divide,
        ceildivsi=_numbers.ceil_divide,
        remsi=_numbers.remainder,
        maxsi=np.maximum,
        minsi=np.minimum,
        extsi=_identity,
        trunci=_identity,
        index_cast=_identity,
        sitofp=_identity,
    ),
    **_rules(
        "arith",
        as_unsigned,
        divui=_numbers.floor_divide,
        ceildivui=_numbers.ceil_divide,
        remui=_numbers.remainder,
        maxui=np.maximum,
        minui=np.minimum,
        extui=_identity,
        index_castui=_identity,
        uitofp=_identity,
    ),
    **_rules("arith", _identity, andi=np.bitwise_and, ori=np.bitwise_or, xori=np.bitwise_xor),
    "arith.shli": _shift(as_unsigned, np.left_shift),
    "arith.shrsi": _shift(as_signed, np.right_shift),
    "arith.shrui": _shift(as_unsigned, np.right_shift),
    "arith.fptosi": _float_to_integer(as_signed),
    "arith.fptoui": _float_to_integer(as_unsigned),
    "arith.cmpi": _cmpi,
    "arith.cmpf": _cmpf,
    "arith.select": _select,
    **_rules(
        "math",
        as_float,
        **{name: in_libm(name) for name in _IN_LIBM},
        powf=in_libm("pow"),
        absf=np.abs,
        ceil=np.ceil,
        clampf=lambda x, low, high: _numbers.maximum(_numbers.minimum(x, high), low),
        copysign=np.copysign,
        floor=np.floor,
        fma=_numbers.fused_multiply_add,
        isfinite=np.isfinite,
        isinf=np.isinf,
        isnan=np.isnan,
        roundeven=np.rint,
        rsqrt=_numbers.rsqrt,
        sqrt=np.sqrt,
        trunc=np.trunc,
    ),
    **_rules("math", as_signed, absi=np.abs, ipowi=_numbers.integer_power),
    **_rules(
        "math",
        _identity,
        ctlz=_numbers.leading_zeros,
        cttz=_numbers.trailing_zeros,
        fpowi=_numbers.float_to_integer_power,
        isnormal=_numbers.is_normal,
    ),
    "math.ctpop": _rule(as_unsigned, np.bitwise_count),
    **_rules(
        "stablehlo",
        as_typed,
        **{name: in_libm(function) for name, function in _STABLEHLO_IN_LIBM.items()},
        **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
        abs=np.abs,
        add=np.add,
        ceil=np.ceil,
        clamp=lambda low, x, high: _numbers.minimum(_numbers.maximum(x, low), high),
        divide=_by_type(np.divide, _numbers.truncate_divide),
        floor=np.floor,
        is_finite=np.isfinite,
        logistic=lambda x: 1 / (1 + in_libm("exp")(-x)),
        maximum=_numbers.maximum,
        minimum=_numbers.minimum,
        multiply=np.multiply,
        negate=np.negative,
        power=_by_type(in_libm("pow"), _numbers.integer_power),
        remainder=_by_type(np.fmod, _numbers.remainder),
        round_nearest_even=np.rint,
        rsqrt=_numbers.rsqrt,
        sign=_numbers.sign,
        sqrt=np.sqrt,
        subtract=np.subtract,
    ),
    **_rules("chlo", as_float, erf=in_libm("erf"), erfc=in_libm("erfc")),
    "chlo.square": _rule(as_typed, lambda x: x * x),
    "stablehlo.count_leading_zeros": _rule(_identity, _numbers.leading_zeros),
    "stablehlo.popcnt": _rule(as_unsigned, np.bitwise_count),
    "stablehlo.shift_left": _shift(as_unsigned, np.left_shift),
    "stablehlo.shift_right_arithmetic": _shift(as_signed, np.right_shift),
    "stablehlo.shift_right_logical": _shift(as_unsigned, np.right_shift),
    "stablehlo.compare": _compare,
    "stablehlo.convert": _stablehlo_convert,
    "stablehlo.select": _select,
}
