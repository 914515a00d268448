"""Joins, products, reductions and calls, against StableHLO's interpreter and against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import arena
from tests.mlir.modules import DTYPES, assert_same_bits, function, literal, names, parse, returned


def numbers(*shape, element="f32"):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-5, 6, shape).astype(DTYPES[element])


@pytest.fixture
def compare(like_stablehlo):
    def compare(text, shape, *operands, element="f32"):
        result = f"tensor<{shape}{'x' * bool(shape)}{element}>"
        types = ", ".join(f"${name}" for name in "abc"[: len(operands)])
        like_stablehlo(f"{text} : ({types}) -> {result}", result, *operands)

    return compare


def test_concatenate(compare):
    parts = numbers(2, 3), numbers(2, 0), numbers(2, 5)
    compare("concatenate %a, %b, %c, dim = 1", "2x8", *parts)


@pytest.mark.parametrize(
    ("low", "high", "interior", "shape"),
    [
        ([1, 0], [2, 3], [0, 0], "6x7"),
        ([-1, 2], [0, -5], [0, 0], "2x1"),
        ([0, -1], [1, -2], [2, 1], "8x4"),
        ([-4, 0], [2, 0], [0, 0], "1x4"),
    ],
)
def test_pad(compare, low, high, interior, shape):
    text = f"pad %a, %b, low = {low}, high = {high}, interior = {interior}"
    compare(text, shape, numbers(3, 4), np.float32(-0.0))


@pytest.mark.parametrize("starts", [(1, 1), (-3, 9)])
def test_dynamic_slice(compare, starts):
    compare("dynamic_slice %a, %b, %c, sizes = [2, 2]", "2x2", numbers(3, 4), *np.int32(starts))


def gather(axis, offsets, vector_axis, sizes):
    dimensions = (
        f"offset_dims = {offsets}, collapsed_slice_dims = [{axis}], "
        f"start_index_map = [{axis}], index_vector_dim = {vector_axis}"
    )
    fields = (
        f"dimension_numbers = #stablehlo.gather<{dimensions}>, slice_sizes = array<i64: {sizes}>"
    )
    return f'"stablehlo.gather"(%a, %b) <{{{fields}}}>'


@pytest.mark.parametrize(
    ("text", "indices", "shape"),
    [
        (gather(0, [1, 2], 1, "1, 4, 5"), np.int32([[2], [-1], [7]]), "3x4x5"),
        (gather(1, [0, 3], 2, "3, 1, 5"), np.uint8([[3, 100], [0, 1]]), "3x2x2x5"),
        (gather(1, [0, 1], 0, "3, 1, 5"), np.int64([[3, 0]]), "3x5x2"),
        (gather(2, [1, 3], 2, "3, 4, 1"), np.int8([[4, 0], [1, 1]]), "2x3x2x4"),
    ],
)
def test_gather_of_rows_clamps_its_indices(compare, text, indices, shape):
    compare(text, shape, np.arange(60, dtype="f4").reshape(3, 4, 5), indices)


@pytest.mark.parametrize(
    ("dimensions", "a", "b", "shape"),
    [
        ("contracting_dims = [1] x [0]", (3, 4), (4, 5), "3x5"),
        ("contracting_dims = [0, 2] x [1, 0]", (2, 3, 4), (4, 2), "3"),
        ("batching_dims = [2] x [0], contracting_dims = [0] x [2]", (4, 3, 2), (2, 5, 4), "2x3x5"),
        ("contracting_dims = [] x []", (3,), (2,), "3x2"),
        ("contracting_dims = [0] x [0]", (3,), (3,), ""),
    ],
)
def test_dot_general(compare, dimensions, a, b, shape):
    for element in "f32", "bf16":
        operands = (np.abs(numbers(*each, element=element)) for each in (a, b))
        compare(f"dot_general %a, %b, {dimensions}", shape, *operands, element=element)


@pytest.mark.parametrize(
    ("body", "element", "initial"),
    [
        ("add", "f32", 0),
        ("add", "i8", 0),
        ("add", "i1", False),
        ("maximum", "f16", 4),
        ("minimum", "ui8", 255),
        ("and", "i1", True),
        ("or", "i1", False),
    ],
)
def test_reduce(compare, body, element, initial):
    values = numbers(3, 4, 50, element=element), np.array(initial, DTYPES[element])
    for axes, shape in ([2], "3x4"), ([2, 0], "4"), ([], "3x4x50"):
        text = f"reduce(%a init: %b) applies stablehlo.{body} across dimensions = {axes}"
        compare(text, shape, *values, element=element)


@pytest.mark.parametrize(("body", "initial"), [("maximum", -np.inf), ("minimum", np.inf)])
def test_an_extreme_orders_zeros_and_passes_on_nans(compare, body, initial):
    rows = np.float32(
        [[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0], [0, 0], [1, np.nan], [-0.0, -1], [0, 1]]
    )
    text = f"reduce(%a init: %b) applies stablehlo.{body} across dimensions = [1]"
    compare(text, "7", rows, np.float32(initial))
    compare(text, "7", rows[:, :0], np.float32(initial))


A, B, C = numbers(4, 6), numbers(6, 5), numbers(4, 5)
MAPS = ", ".join(f"affine_map<(m, n, k) -> ({each})>" for each in ("k, m", "n, k", "m, n"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("linalg.matmul ins(%a, %b : $a, $b) outs(%c : $c) -> $r", A @ B + C),
        ("linalg.matmul ins(%a, %b : $a, $b) outs(%twos : $r) -> $r", A @ B + 2),
        (
            f"linalg.matmul indexing_maps = [{MAPS}] ins(%b, %a : $b, $a) outs(%twos : $r) -> $r",
            (A @ B).T + 2,
        ),
        ("linalg.batch_matmul ins(%d, %d : $d, $d) outs(%d : $d) -> $r", lambda d: d @ d + d),
        ("linalg.matvec ins(%a, %v : $a, $v) outs(%twos : $r) -> $r", A @ A[0] + 2),
        ("linalg.vecmat ins(%v, %b : $v, $b) outs(%twos : $r) -> $r", A[0] @ B + 2),
        ("stablehlo.dot %a, %v : ($a, $v) -> $r", A @ A[0]),
        (
            "linalg.reduce { arith.addf } ins(%a : $a) outs(%v : $v) dimensions = [0]",
            A.sum(0) + A[0],
        ),
        (
            "linalg.reduce { arith.maximumf } ins(%a : $a) outs(%twos : $r) dimensions = [1]",
            np.maximum(A.max(1), 2),
        ),
        # StableHLO's interpreter aborts on the first, and reads the index of the second as signed.
        ("stablehlo.dot %n, %n : ($n, $n) -> $r", np.float32(0)),
        (gather(0, [], 0, "1").replace("%a, %b", "%v, %u") + " : ($v, $u) -> $r", A[0, -1]),
        ("tensor.concat dim(1) %a, %c : ($a, $c) -> $r", np.hstack([A, C])),
        (
            "tensor.pad %a low[1, 0] high[0, 2] "
            "{ ^bb0(%i: index, %j: index): tensor.yield %two : f32 } : $a to $r",
            np.pad(A, [(1, 0), (0, 2)], constant_values=2),
        ),
        ('"tosa.transpose"(%a) <{perms = array<i32: 1, 0>}> : ($a) -> $r', A.T),
    ],
    ids=lambda each: each.split()[0] if isinstance(each, str) else "",
)
def test_other_dialects_fold_and_leave_nothing_behind(ctx, iree, text, expected):
    arrays = {"a": A, "b": B, "c": C, "d": numbers(2, 3, 3), "v": A[0]}
    arrays |= {"n": numbers(0), "u": np.uint8([200])}
    expected = expected(arrays["d"]) if callable(expected) else expected
    body = f"%r = {text}\n return %r : $r"
    if "%twos" in body:
        fill = "linalg.fill ins(%two : f32) outs(%e : $r) -> $r"
        body = f"%e = tensor.empty() : $r  %twos = {fill} {body}"
    if "%two" in body:
        body = f"%two = arith.constant 2.0 : f32 {body}"
    body = body.replace("$r", f"tensor<{''.join(f'{n}x' for n in expected.shape)}f32>")
    blobs = {name: ctx.put(array) for name, array in arrays.items() if f"${name}" in body}
    module = function(iree, body, dialect="stablehlo" if "stablehlo" in text else "arith", **blobs)
    assert arena.mlir.fold(ctx, module).left == []
    assert module.operation.verify()
    assert len(names(module)) == 1
    assert_allclose(returned(ctx, module)[0], expected, strict=True)


@pytest.mark.parametrize(
    ("text", "result"),
    [
        (gather(0, [1], 1, "1, 2") + " : ($a, $b) -> $r", "1x2xf32"),
        ("stablehlo.dot %a, %a : ($a, $a) -> $r", "4x4xf16"),
        ("stablehlo.dot %b, %b : ($b, $b) -> $r", "1x1xi32"),
        (
            "stablehlo.reduce(%a init: %c) applies stablehlo.multiply across dimensions = [0] "
            ": ($a, $c) -> $r",
            "4xf32",
        ),
        (
            "stablehlo.reduce(%a init: %c) across dimensions = [0] : ($a, $c) -> $r "
            "reducer(%x: $c, %y: $c) { %s = stablehlo.add %x, %x : $c  stablehlo.return %s : $c }",
            "4xf32",
        ),
        (
            "tensor.pad %a low[1, 0] high[0, 0] { ^bb0(%i: index, %j: index): "
            "%n = arith.index_cast %i : index to i32  %f = arith.sitofp %n : i32 to f32 "
            "tensor.yield %f : f32 } : $a to $r",
            "5x4xf32",
        ),
    ],
)
def test_any_other_form_is_left(ctx, iree, text, result):
    body = f"%r = {text}\n return %r : $r".replace("$r", f"tensor<{result}>")
    arrays = {"a": numbers(4, 4), "b": np.int32([[1]]), "c": np.float32(1)}
    module = function(iree, body, **{name: ctx.put(array) for name, array in arrays.items()})
    before = str(module)
    assert [left.reason for left in arena.mlir.fold(ctx, module).left] == ["unsupported"]
    assert str(module) == before


def test_the_work_of_a_product_counts_its_inner_axis(ctx, ir):
    body = "%r = stablehlo.dot %a, %a : ($a, $a) -> $a\n return %r : $a"
    module = function(ir, body, a=ctx.put(numbers(20, 20)))
    [left] = arena.mlir.fold(ctx, module, arena.FoldPolicy(work=7999)).left
    assert left.reason == "work"
    assert arena.mlir.fold(ctx, module, arena.FoldPolicy(work=8000)).left == []


def test_a_merged_weight_is_the_only_thing_that_gets_bytes(ir, tmp_path):
    w, a, b = numbers(2048, 1024), numbers(2048, 8), numbers(8, 1024)
    w.tofile(tmp_path / "w")
    narrow = "tensor<2048x1024xbf16>"
    body = f"""
        %d = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0] : ($a, $b) -> $w
        %m = stablehlo.add %w, %d : $w
        %r = stablehlo.convert %m : ($w) -> {narrow}
        return %r : {narrow}"""
    with arena.Context(budget="7MiB") as ctx:
        blobs = {"w": ctx.map_file(tmp_path / "w", "f4", w.shape), "a": ctx.put(a), "b": ctx.put(b)}
        module = function(ir, body, **blobs)
        assert arena.mlir.fold(ctx, module).left == []
        assert_same_bits(returned(ctx, module)[0], (w + a @ b).astype(ml_dtypes.bfloat16))


W = numbers(512)


def calling(ir, functions):
    text = f"""{functions}
    func.func @main() -> $t {{
      %w = stablehlo.constant {literal(W)} : $t
      %r = call @f(%w) : ($t) -> $t
      return %r : $t }}"""
    return parse(ir, text.replace("$t", "tensor<512xf32>"))


NESTED = """
    func.func private @f(%x: $t) -> $t { %a = call @g(%x) : ($t) -> $t
                                         %b = call @h(%a) : ($t) -> $t  return %b : $t }
    func.func private @g(%x: $t) -> $t { %i = stablehlo.iota dim = 0 : $t
                                         %r = stablehlo.add %x, %i : $t  return %r : $t }
    func.func @h(%x: $t) -> $t { %r = stablehlo.negate %x : $t  return %r : $t }"""


def test_a_call_folds_and_takes_its_private_functions_with_it(ctx, ir):
    module = calling(ir, NESTED)
    assert arena.mlir.fold(ctx, module).folded == {"func.call": 1}
    assert [op.attributes["sym_name"].value for op in module.body] == ["h", "main"]
    assert names(module) == ["stablehlo.negate", "stablehlo.constant"]
    assert_same_bits(returned(ctx, module)[0], -(W + np.arange(512, dtype="f4")))


def test_the_policy_holds_inside_a_call(ctx, ir):
    module = calling(ir, NESTED)
    for policy in arena.FoldPolicy(skip="stablehlo.negate"), arena.FoldPolicy(work=1000):
        [left] = arena.mlir.fold(ctx, module, policy).left
        assert (left.op, left.reason) == ("func.call", "skipped" if policy.skip else "work")


def doubling(depth):
    """@f calls the last function 2 ** depth times."""
    body = "{{ %a = call @{0}(%x) : ($t) -> $t  %b = call @{0}(%a) : ($t) -> $t  return %b : $t }}"
    heads = [f"func.func private @{'f' * (n + 1)}(%x: $t) -> $t" for n in range(depth + 1)]
    bodies = [body.format("f" * (n + 2)) for n in range(depth)]
    return "\n".join(map(str.__add__, heads, [*bodies, "{ return %x : $t }"]))


@pytest.mark.parametrize(
    "functions",
    [
        "func.func private @f($t) -> $t",
        "func.func @f(%x: $t) -> $t { %r = call @f(%x) : ($t) -> $t  return %r : $t }",
        'func.func @f(%x: $t) -> $t { "test.print"(%x) : ($t) -> ()  return %x : $t }',
        doubling(30),
        doubling(400),
    ],
    ids=["declared", "recursive", "effects", "exponential", "deep"],
)
def test_a_call_that_cannot_be_computed_is_left(ctx, ir, functions):
    [left] = arena.mlir.fold(ctx, calling(ir, functions)).left
    assert (left.op, left.reason) == ("func.call", "unsupported")
