"""Each rule gives the bits that MLIR's own folders, or StableHLO's interpreter, give."""

import ctypes

import numpy as np
import pytest

import arena
from tests.mlir.modules import DTYPES, assert_same_bits, folded_both_ways, function, returned

FLOATS, WIDE_FLOATS = ["f8E4M3FN", "bf16", "f16", "f32", "f64"], ["f32", "f64"]
INTEGERS = ["i8", "i16", "i32", "i64"]
SIZE = 256


def pair(element):
    """Two operands that meet in every pair of awkward values, and in random ones."""
    dtype, rng = np.dtype(DTYPES[element]), np.random.default_rng(0)
    random = np.frombuffer(rng.bytes(2 * SIZE * dtype.itemsize), dtype).reshape(2, SIZE).copy()
    if dtype == np.bool_:
        return random.view(np.uint8) > 127
    if dtype.kind in "iu":
        awkward = np.array([0, 1, -1, 7, -7, 2]).astype(dtype)
        awkward = np.append(awkward, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    else:
        awkward = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -2.5, 1.5]).astype(dtype)
        with np.errstate(invalid="ignore"):
            random[random != random] = np.nan  # No signalling ones.
        random[:, 160:] = rng.normal(size=(2, SIZE - 160)) * 3
    random[:, :64] = np.repeat(awkward, 8), np.tile(awkward, 8)
    return random


def uniform(element, low, high, seed=0):
    return np.random.default_rng(seed).uniform(low, high, SIZE).astype(DTYPES[element])


def divisible(element):
    a, b = pair(element)
    b[(b == 0) | ((b == -1) & (a == np.iinfo(a.dtype).min))] = 3
    return a, b


def tensor(element):
    return f"tensor<{SIZE}x{element}>"


@pytest.fixture
def like_mlir(ctx, iree):
    from iree.compiler.passmanager import PassManager

    def compare(text, result, *operands):
        ours, dense = folded_both_ways(ctx, iree, text, result, operands, "arith")
        PassManager.parse("builtin.module(canonicalize)").run(dense.operation)
        assert_same_bits(ours, returned(ctx, dense)[0])

    return compare


@pytest.mark.parametrize(
    "name", ["addf", "subf", "mulf", "divf", "remf", "maximumf", "minimumf", "maxnumf", "minnumf"]
)
def test_float_arithmetic(like_mlir, name):
    for element in FLOATS:
        like_mlir(f"arith.{name} %a, %b : $a", "$a", *pair(element))


@pytest.mark.parametrize(
    "name", ["addi", "subi", "muli", "andi", "ori", "xori", "maxsi", "maxui", "minsi", "minui"]
)
def test_integer_arithmetic(like_mlir, name):
    for element in "i1", *INTEGERS:
        like_mlir(f"arith.{name} %a, %b : $a", "$a", *pair(element))


@pytest.mark.parametrize(
    "name", ["divsi", "divui", "remsi", "remui", "floordivsi", "ceildivsi", "ceildivui"]
)
def test_integer_division(like_mlir, name):
    for element in INTEGERS:
        a, b = divisible(element)
        if name == "ceildivsi":  # MLIR gives up on the smallest integer.
            a, b = (np.maximum(x, np.iinfo(x.dtype).min + 1) for x in (a, b))
        like_mlir(f"arith.{name} %a, %b : $a", "$a", a, b)


@pytest.mark.parametrize("name", ["shli", "shrsi", "shrui"])
def test_shifts(like_mlir, name):
    for element in INTEGERS:
        a, b = pair(element)
        like_mlir(f"arith.{name} %a, %b : $a", "$a", a, b % (8 * a.itemsize))


def test_integer_comparisons(like_mlir):
    for predicate in "eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge":
        for element in "i1", "i8", "i64":
            like_mlir(f"arith.cmpi {predicate}, %a, %b : $a", tensor("i1"), *pair(element))


def test_float_comparisons_agree_with_mlir_on_each_scalar(ctx, iree):
    from iree.compiler.passmanager import PassManager

    a, b = pair("f32")[:, :64]
    relations = ["eq", "gt", "ge", "lt", "le", "ne"]
    for predicate in "false", "true", "ord", "uno", *(o + r for o in "ou" for r in relations):
        text = f"arith.cmpf {predicate}, %a, %b : $a"
        ours, _ = folded_both_ways(ctx, iree, text, "tensor<64xi1>", (a, b), "arith")
        scalars = "".join(  # MLIR has no folder for this one on tensors.
            f"%a{i} = arith.constant {x:#x} : f32\n %b{i} = arith.constant {y:#x} : f32\n"
            f"%r{i} = arith.cmpf {predicate}, %a{i}, %b{i} : f32\n"
            for i, (x, y) in enumerate(zip(a.view("u4"), b.view("u4"), strict=True))
        )
        results = ", ".join(f"%r{i}" for i in range(64))
        gather = f"%r = tensor.from_elements {results} : tensor<64xi1>\n return %r : tensor<64xi1>"
        dense = function(iree, scalars + gather)
        PassManager.parse("builtin.module(canonicalize)").run(dense.operation)
        assert_same_bits(ours, returned(ctx, dense)[0])


def test_select_and_operations_on_signs_and_bits(like_mlir):
    like_mlir("arith.select %a, %b, %c : $a, $b", "$b", pair("i1")[0], *pair("bf16"))
    for element in FLOATS:
        like_mlir("arith.negf %a : $a", "$a", pair(element)[0])
        like_mlir("math.absf %a : $a", "$a", pair(element)[0])
        like_mlir("math.copysign %a, %b : $a", "$a", *pair(element))
    for element in INTEGERS:
        like_mlir("math.absi %a : $a", "$a", pair(element)[0])
    for element in "i1", *INTEGERS:
        a = pair(element)[0]
        counts = np.arange(SIZE) % (8 * a.itemsize)
        shifted = (
            [] if element == "i1" else [a >> counts.astype(a.dtype), a << counts.astype(a.dtype)]
        )
        for name in "ctpop", "ctlz", "cttz":
            for operand in a, *shifted:
                like_mlir(f"math.{name} %a : $a", "$a", operand)


def test_integer_powers_wrap_and_round_towards_zero(like_mlir, like_stablehlo):
    for element in INTEGERS:
        a, b = pair(element)
        a[(a == 0) & (b < 0)] = -1
        like_mlir("math.ipowi %a, %b : $a", "$a", a, b)
    like_stablehlo("power %a, %b : $a", "$a", a, b % 70 - 3 * (a != 0))
    like_stablehlo("power %a, %b : $a", "$a", *pair("ui8"))


def test_integer_powers_of_floats_match_to_the_last_bit(like_mlir):
    for element in WIDE_FLOATS:
        for integer in "i8", "i64":
            operands = uniform(element, -9, 9), uniform(integer, -30, 30, seed=1)
            like_mlir("math.fpowi %a, %b : $a, $b", "$a", *operands)
            like_mlir("math.fpowi %a, %b : $a, $b", "$a", pair(element)[0], pair(integer)[1])
    like_mlir("math.fpowi %a, %b : $a, $b", "$a", pair("f32")[0], np.zeros(SIZE, "i4"))


def test_a_fused_multiply_add_rounds_once(ctx, ir):
    fmaf = ctypes.CFUNCTYPE(*[ctypes.c_float] * 4)(("fmaf", ctypes.CDLL("libm.so.6")))
    a, b = pair("f32")
    c = np.roll(b, 3)
    # Products halfway between two floats, which an addend too small for float64 must decide.
    a[64:128] = 1 + np.arange(1, 128, 2) / 2**12
    b[64:128], c[64:128] = 1 + 2**-12, np.tile([2**-80, -(2**-80)], 32)
    ours, _ = folded_both_ways(ctx, ir, "math.fma %a, %b, %c : $a", "$a", (a, b, c), "arith")
    assert_same_bits(ours, np.float32([*map(fmaf, a, b, c)]))


def test_operations_of_newer_dialects(ctx, iree, like_mlir):
    for name in "maximumnumf", "minimumnumf":
        like_mlir(f"arith.{name} %a, %b : $a", "$a", *pair("f32"))
    like_mlir(
        f"arith.convertf %a : $a to {tensor('bf16')}",
        tensor("bf16"),
        uniform("bf16", -9, 9).astype("f2"),
    )
    a = pair("f16")[0]
    bounds = np.full_like(a, -1), np.full_like(a, 2)
    text = "math.clampf %a to [%b, %c] : $a"
    ours, _ = folded_both_ways(ctx, iree, text, "$a", (a, *bounds), "arith")
    assert_same_bits(ours, np.clip(a, *bounds))
    ours, _ = folded_both_ways(ctx, iree, "math.isnormal %a : $a", tensor("i1"), [a], "arith")
    assert_same_bits(ours, ~np.isin(a.view("u2") >> 10 & 31, [0, 31]))


@pytest.mark.parametrize(
    ("functions", "low", "high"),
    [
        ("exp exp2 expm1 sin cos tan sinh cosh tanh asinh atan erf erfc cbrt", -6, 6),
        ("ceil floor round roundeven trunc", -6, 6),
        ("log log2 log10 log1p sqrt rsqrt acosh", 1, 100),
        ("asin acos atanh", -1, 1),
    ],
)
def test_math_functions_match_to_the_last_bit(like_mlir, functions, low, high):
    for element in WIDE_FLOATS:
        operand = uniform(element, low, high)
        operand[:4] = np.clip([0.5, 1.5, 2.5, -0.5], low, high)
        for name in functions.split():
            like_mlir(f"math.{name} %a : $a", "$a", operand)


def test_math_functions_of_two_operands(like_mlir):
    for element in WIDE_FLOATS:
        for name in "powf", "atan2":
            operands = uniform(element, 0.1, 9), uniform(element, -4, 4, seed=1)
            like_mlir(f"math.{name} %a, %b : $a", "$a", *operands)


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite"])
def test_float_classes_which_mlir_does_not_fold(ctx, ir, name):
    a = pair("bf16")[0]
    ours, _ = folded_both_ways(ctx, ir, f"math.{name} %a : $a", tensor("i1"), [a], "arith")
    assert_same_bits(ours, getattr(np, name)(a))


def test_casts(like_mlir):
    def cast(name, operand, target):
        like_mlir(f"arith.{name} %a : $a to {tensor(target)}", tensor(target), operand)

    for name in "extsi", "extui":
        for source, target in ("i1", "i8"), ("i8", "i32"), ("i32", "i64"):
            cast(name, pair(source)[0], target)
    for source, target in ("i8", "i1"), ("i64", "i16"):
        cast("trunci", pair(source)[0], target)
    for name in "sitofp", "uitofp":
        for source, target in ("i1", "f32"), ("i16", "bf16"), ("i32", "f16"), ("i64", "f32"):
            cast(name, pair(source)[0], target)
    for name in "index_cast", "index_castui":
        cast(name, pair("i32")[0], "index")
    cast("fptosi", uniform("f32", -128.9, 127.9), "i8")
    cast("fptoui", uniform("f64", -0.9, 2**32 - 1), "i32")
    cast("bitcast", pair("f32")[0], "i32")
    cast("bitcast", uniform("f16", -9, 9), "bf16")
    for source in "f16", "bf16":
        cast("extf", uniform(source, -9, 9), "f32")
    for source, target in ("f64", "f32"), ("f64", "f16"), ("f32", "f16"), ("f32", "bf16"):
        text = f"arith.truncf %a to_nearest_even : $a to {tensor(target)}"
        like_mlir(text, tensor(target), uniform(target, -9, 9).astype(DTYPES[source]))


@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        ("tensor.collapse_shape %a [[0, 1], [2]] : $a into $r", "6x4", lambda a: a.reshape(6, 4)),
        (
            "tensor.expand_shape %a [[0], [1], [2, 3]] output_shape [2, 3, 2, 2] : $a into $r",
            "2x3x2x2",
            lambda a: a.reshape(2, 3, 2, 2),
        ),
        ("tensor.reshape %a(%shape) : ($a, tensor<2xi32>) -> $r", "4x6", lambda a: a.reshape(4, 6)),
        (
            "tensor.extract_slice %a[1, 0, 1] [1, 3, 2] [1, 1, 2] : $a to $r",
            "3x2",
            lambda a: a[1, :, 1::2],
        ),
        (
            "tensor.extract_slice %a[0, 2, 0] [2, 3, 0] [1, -1, 1] : $a to $r",
            "2x3x0",
            lambda a: a[:, ::-1, :0],
        ),
        (
            "linalg.transpose ins(%a : $a) outs(%empty : $r) permutation = [2, 0, 1]",
            "4x2x3",
            lambda a: a.transpose(2, 0, 1),
        ),
        (
            "linalg.broadcast ins(%a : $a) outs(%empty : $r) dimensions = [1]",
            "2x5x3x4",
            lambda a: np.broadcast_to(a[:, None], (2, 5, 3, 4)),
        ),
    ],
)
def test_layout_operations(ctx, iree, text, shape, expected):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    body = f"""
        %shape = arith.constant dense<[4, 6]> : tensor<2xi32>
        %empty = tensor.empty() : $r
        %r = {text}
        return %r : $r"""
    module = function(iree, body.replace("$r", f"tensor<{shape}xf32>"), a=ctx.put(array))
    arena.mlir.fold(ctx, module)
    assert_same_bits(returned(ctx, module)[0], expected(array))


def test_stablehlo_arithmetic(like_stablehlo):
    for element in "i1", "i32", "ui8", "bf16", "f32":
        for name in "add", "multiply", "maximum", "minimum":
            like_stablehlo(f"{name} %a, %b : $a", "$a", *pair(element))
        for direction in "EQ", "NE", "LT", "LE", "GT", "GE":
            text = f"compare {direction}, %a, %b : ($a, $b) -> {tensor('i1')}"
            like_stablehlo(text, tensor("i1"), *pair(element))
    for operands in divisible("i32"), divisible("ui32"), pair("f16"):
        for name in "subtract", "divide", "remainder":
            like_stablehlo(f"{name} %a, %b : $a", "$a", *operands)
    for element in "i8", "f32":
        a, b = pair(element)
        for name in "abs", "negate", "sign":
            like_stablehlo(f"{name} %a : $a", "$a", a)
        like_stablehlo("select %a, %b, %c : $a, $b", "$b", np.array(False), a, b)
        bounds = np.array([-2, 3], a.dtype)
        like_stablehlo("clamp %a, %b, %c : ($a, $b, $c) -> $b", "$b", bounds[0], a, bounds[1])


def test_stablehlo_bits_and_conversions(like_stablehlo):
    for element in "i8", "ui32":
        a, b = pair(element)
        for name in "and", "or", "xor", "shift_left", "shift_right_logical":
            like_stablehlo(f"{name} %a, %b : $a", "$a", a, b % 8)
        like_stablehlo("shift_right_arithmetic %a, %b : $a", "$a", a, b % 8)
        for name in "not", "popcnt", "count_leading_zeros":
            like_stablehlo(f"{name} %a : $a", "$a", a)
    for source in "i1", "i32", "ui8", "f32":
        for target in "i1", "i8", "ui32", "bf16", "f64":
            operand = (uniform("f32", 0, 9) // 0.7).astype(DTYPES[source])
            like_stablehlo(f"convert %a : ($a) -> {tensor(target)}", tensor(target), operand)
    like_stablehlo(f"bitcast_convert %a : ($a) -> {tensor('ui8')}", tensor("ui8"), pair("i8")[0])


def test_stablehlo_functions(like_stablehlo):
    x = uniform("f32", 0.1, 6)
    for name in "ceil", "floor", "round_nearest_afz", "round_nearest_even":
        like_stablehlo(f"{name} %a : $a", "$a", pair("f32")[0])
    like_stablehlo(f"is_finite %a : ($a) -> {tensor('i1')}", tensor("i1"), pair("f32")[0])
    # The interpreter computes these in float64, and the specification leaves the last bits open.
    for name in (
        *("cbrt", "cosine", "exponential", "exponential_minus_one", "log", "log_plus_one"),
        *("logistic", "rsqrt", "sine", "sqrt", "tan", "tanh"),
    ):
        like_stablehlo(f"{name} %a : $a", "$a", x, rtol=3e-7)
    for name in "atan2", "power":
        like_stablehlo(f"{name} %a, %b : $a", "$a", x, x[::-1], rtol=3e-7)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("reshape %a", "8x3"),
        ("transpose %a, dims = [2, 0, 1]", "4x2x3"),
        ("slice %a [1:2, 0:3:2, 1:4]", "1x2x3"),
        ("reverse %a, dims = [0, 2]", "2x3x4"),
        ("broadcast_in_dim %a, dims = [3, 0, 2]", "3x5x4x2"),
    ],
)
def test_stablehlo_layout_operations(like_stablehlo, text, shape):
    result = f"tensor<{shape}xui8>"
    like_stablehlo(f"{text} : ($a) -> {result}", result, np.arange(24, dtype="u1").reshape(2, 3, 4))
