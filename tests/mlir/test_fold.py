import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import arena
from tests.mlir.modules import (
    assert_same_bits,
    function,
    literal,
    names,
    parse,
    returned,
    with_resource,
)

# Larger than the least allowance, so that a second copy never pays.
WEIGHTS = np.arange(256 * 128, dtype=np.float32).reshape(256, 128)
NEGATE = "%r = arith.negf %w : $w\n return %r : $w"


def reasons(report):
    return [(left.op, left.reason) for left in report.left]


def chain(length, step="arith.addf %v{0}, %w"):
    steps = "".join(f"%v{i + 1} = {step.format(i)} : $w\n" for i in range(length))
    return f"%v0 = arith.negf %w : $w\n{steps} return %v{length} : $w"


def test_a_chain_gives_bytes_only_to_its_result(ctx, ir):
    array = np.tile(WEIGHTS, (8, 8))
    weights = ctx.put(array)
    module = function(ir, chain(8), w=weights)
    report = arena.mlir.fold(ctx, module)
    assert ctx.stats().live_blobs == 2
    assert ctx.stats().peak_resident_bytes < 3 * array.nbytes  # No room for a third.
    assert names(module) == ["arith.constant"]
    assert report.folded == {"arith.negf": 1, "arith.addf": 8}
    assert (report.nodes_before, report.nodes_after) == (12, 3)
    assert report.bytes_before == report.bytes_after == array.nbytes
    ctx.gc([module])
    assert not weights.alive
    assert_same_bits(returned(ctx, module)[0], 7 * array)
    assert not arena.mlir.fold(ctx, module).folded


def test_a_long_chain_that_reads_each_value_many_times_folds(ctx, ir):
    module = function(ir, chain(1200, "arith.maximumf %v{0}, %v{0}"), w=ctx.put(WEIGHTS[0]))
    arena.mlir.fold(ctx, module)
    assert_same_bits(returned(ctx, module)[0], -WEIGHTS[0])


def test_splats_and_small_constants_join_a_fold_and_are_otherwise_left_to_mlir(ctx, ir):
    body = """
        %two = stablehlo.constant dense<2.0> : tensor<f32>
        %twos = stablehlo.broadcast_in_dim %two, dims = [] : (tensor<f32>) -> $w
        %ones = stablehlo.constant dense<1.0> : $w
        %scaled = stablehlo.multiply %w, %twos : $w
        %r = stablehlo.add %scaled, %ones : $w
        %small = stablehlo.negate %two : tensor<f32>
        "test.use"(%small) : (tensor<f32>) -> ()
        return %r : $w"""
    module = function(ir, body, dialect="stablehlo", w=ctx.put(WEIGHTS))
    assert arena.mlir.fold(ctx, module).left == []
    assert names(module) == [*["stablehlo.constant"] * 2, "stablehlo.negate", "test.use"]
    assert_same_bits(returned(ctx, module)[0], WEIGHTS * 2 + 1)


def test_a_transpose_takes_its_destination_with_it(ctx, iree):
    body = """
        %empty = tensor.empty() : tensor<128x256xf32>
        %r = linalg.transpose ins(%w : $w) outs(%empty : tensor<128x256xf32>) permutation = [1, 0]
        return %r : tensor<128x256xf32>"""
    module = function(iree, body, w=ctx.put(WEIGHTS))
    arena.mlir.fold(ctx, module)
    assert names(module) == ["arith.constant"]


@pytest.mark.parametrize("form", ["dense", "mlir", "mlirbc"])
def test_constants_of_a_parsed_file_fold_and_leave_no_copy(ctx, ir, tmp_path, form):
    value = literal(WEIGHTS) if form == "dense" else "dense_resource<w>"
    text = f"func.func @f() -> $w {{ %w = arith.constant {value} : $w\n {NEGATE} }}"
    text = with_resource(text.replace("$w", "tensor<256x128xf32>"), WEIGHTS)
    path = tmp_path / f"model.{form}"
    path.write_text(text)
    if form == "mlirbc":
        with path.open("wb") as file:
            ir.Module.parse(text).operation.write_bytecode(file)
    module = ir.Module.parseFile(str(path))
    arena.mlir.fold(ctx, module)
    assert ctx.stats().live_blobs == 1
    ctx.gc([module])
    assert_same_bits(returned(ctx, module)[0], -WEIGHTS)


def test_operations_in_nested_regions_fold(ctx, ir):
    body = """
        %r = scf.execute_region -> $w {
          %inner = arith.negf %w : $w
          scf.yield %inner : $w
        }
        return %r : $w"""
    module = function(ir, body, w=ctx.put(WEIGHTS))
    arena.mlir.fold(ctx, module)
    assert names(module) == ["scf.execute_region", "arith.constant", "scf.yield"]
    assert module.operation.verify()


def test_a_tied_weight_gets_no_second_copy(ctx, ir):
    module = function(ir, "%r = arith.negf %w : $w\n return %r, %w : $w, $w", w=ctx.put(WEIGHTS))
    assert reasons(arena.mlir.fold(ctx, module)) == [("arith.negf", "growth")]
    assert ctx.stats().live_blobs == 1
    report = arena.mlir.fold(ctx, module, arena.FoldPolicy(allowance=WEIGHTS.nbytes))
    assert report.bytes_after == 2 * WEIGHTS.nbytes


@pytest.mark.parametrize(
    "other",
    [
        "func.func @g() -> $w { %w = arith.constant dense_resource<w> : $w\n return %w : $w }",
        "util.global private @g = dense_resource<w> : $w",
    ],
)
def test_a_weight_is_tied_across_the_module(ctx, iree, other):
    text = f"{other}\n func.func @f() -> $w {{ %w = arith.constant dense_resource<w> : $w\n"
    text = f"{text}{NEGATE} }}".replace("$w", "tensor<256x128xf32>")
    module = parse(iree, text, w=ctx.put(WEIGHTS))
    assert reasons(arena.mlir.fold(ctx, module)) == [("arith.negf", "growth")]


def test_slices_that_share_out_a_weight_fold_together(ctx, ir):
    half = "tensor<128x128xf32>"
    body = f"""
        %top = stablehlo.slice %w [0:128, 0:128] : ($w) -> {half}
        %bottom = stablehlo.slice %w [128:256, 0:128] : ($w) -> {half}
        return %top, %bottom : {half}, {half}"""
    module = function(ir, body, w=ctx.put(WEIGHTS))
    arena.mlir.fold(ctx, module, arena.FoldPolicy(allowance=0))
    assert_same_bits(np.concatenate(returned(ctx, module)), WEIGHTS)


def test_a_huge_result_is_left_and_what_comes_before_it_folds(ctx, ir):
    huge = "tensor<10000x256x128xf32>"
    body = f"""
        %n = stablehlo.negate %w : $w
        %r = stablehlo.broadcast_in_dim %n, dims = [1, 2] : ($w) -> {huge}
        return %r : {huge}"""
    module = function(ir, body, w=ctx.put(WEIGHTS))
    report = arena.mlir.fold(ctx, module)
    assert report.folded == {"stablehlo.negate": 1}
    assert reasons(report) == [("stablehlo.broadcast_in_dim", "growth")]
    assert ctx.stats().peak_resident_bytes < 4 << 20


def test_a_weight_is_widened_only_on_the_way_to_a_narrow_result_or_by_force(ctx, ir):
    narrow, wide = ctx.put(np.tile(WEIGHTS, 2).astype("f2")), "tensor<256x256xf32>"
    widen = f"%wide = arith.extf %w : $w to {wide}\n %n = arith.negf %wide : {wide}\n"
    module = function(ir, f"{widen} return %n : {wide}", w=narrow)
    assert ("arith.extf", "quantised") in reasons(arena.mlir.fold(ctx, module))
    assert arena.mlir.fold(ctx, module, arena.FoldPolicy(force="arith.extf")).left == []
    assert_same_bits(returned(ctx, module)[0], -narrow.numpy().astype("f4"))

    module = function(ir, f"{widen} %r = arith.truncf %n : {wide} to $w\n return %r : $w", w=narrow)
    arena.mlir.fold(ctx, module)
    assert_same_bits(returned(ctx, module)[0], -narrow.numpy())


@pytest.mark.parametrize(
    ("policy", "reason"),
    [(arena.FoldPolicy(skip="arith.negf"), "skipped"), (arena.FoldPolicy(work=100), "work")],
)
def test_the_policy_can_leave_an_operation(ctx, ir, policy, reason):
    module = function(ir, NEGATE, w=ctx.put(WEIGHTS))
    assert reasons(arena.mlir.fold(ctx, module, policy)) == [("arith.negf", reason)]
    assert "arith.negf" in names(module)


@pytest.mark.parametrize(
    ("text", "result", "a", "b", "reason"),
    [
        ("arith.divsi %a, %b : $a", "$a", np.int32([1, 2]), np.int32([1, 0]), "undefined"),
        ("arith.remui %a, %b : $a", "$a", np.int32([1, 2]), np.int32([1, 0]), "undefined"),
        ("arith.divsi %a, %b : $a", "$a", np.int8([-128, 2]), np.int8([-1, 1]), "undefined"),
        ("arith.shli %a, %b : $a", "$a", np.int8([1, 2]), np.int8([8, 1]), "undefined"),
        ("arith.shrsi %a, %b : $a", "$a", np.int8([1, 2]), np.int8([-1, 1]), "undefined"),
        ("arith.fptosi %a : $a to $b", "$b", np.float32([2**31]), np.int32([0]), "undefined"),
        ("arith.fptosi %a : $a to $b", "$b", np.float32([np.nan]), np.int32([0]), "undefined"),
        ("arith.fptoui %a : $a to $b", "$b", np.float32([-1]), np.int32([0]), "undefined"),
        ("arith.truncf %a upward : $a to $b", "$b", np.ones(1), np.float32([0]), "unsupported"),
        ("math.ipowi %a, %b : $a", "$a", np.int8([2, 0]), np.int8([1, -1]), "undefined"),
        ("math.fma %a, %a, %a : $a", "$a", np.ones(1), np.int8(0), "unsupported"),
        ("stablehlo.dot %a, %a : ($a, $a) -> $b", "$b", np.int8([1]), np.int8(1), "unsupported"),
        *[
            (
                f"{name} %a : $a to {result}",
                result,
                np.int32([0x1010001]),
                np.int8(0),
                "unsupported",
            )
            for name, result in [
                ("arith.sitofp", "tensor<1xbf16>"),
                ("arith.trunci", "tensor<1xi4>"),
                ("tensor.cast", "tensor<?xi32>"),
                ("tensor.bitcast", "tensor<1xui32>"),
            ]
        ],
    ],
)
def test_what_has_no_sure_value_is_left_with_its_reason(ctx, iree, text, result, a, b, reason):
    module = function(iree, f"%r = {text}\n return %r : {result}", a=ctx.put(a), b=ctx.put(b))
    before = str(module), ctx.stats().live_blobs
    assert reasons(arena.mlir.fold(ctx, module)) == [(text.split()[0], reason)]
    assert (str(module), ctx.stats().live_blobs) == before


def test_the_codes_of_a_quantized_constant_are_not_taken_for_its_values(ctx, iree):
    codes = f"{literal(np.arange(1024).astype('i1'))} : tensor<1024xi8>"
    a, b = (f"tensor<1024x!quant.uniform<i8:f32, {scale}>>" for scale in (1.0, 2.0))
    body = f"""
        %a = "stablehlo.constant"() {{value = {codes}}} : () -> {a}
        %b = "stablehlo.constant"() {{value = {codes}}} : () -> {b}
        %r = stablehlo.compare EQ, %a, %b : ({a}, {b}) -> tensor<1024xi1>
        return %r : tensor<1024xi1>"""
    module = function(iree, body)
    before = str(module)
    [left] = arena.mlir.fold(ctx, module).left
    assert (left.op, left.reason) == ("stablehlo.constant", "unsupported")
    with pytest.warns(UserWarning, match="2 large constants of 2,048 bytes in stablehlo.constant"):
        assert arena.mlir.externalize(ctx, module) == {}
    assert str(module) == before


def test_scalar_operands_join_a_fold_once_mlir_has_canonicalized_them(ctx, iree):
    from iree.compiler.passmanager import PassManager

    body = """
        %two = arith.constant 2.0 : f32
        %row = arith.constant 3 : index
        %twos = tensor.splat %two : $w
        %twice = arith.mulf %w, %twos : $w
        %r = tensor.extract_slice %twice[%row, 0] [1, 128] [1, 1] : $w to tensor<128xf32>
        return %r : tensor<128xf32>"""
    module = function(iree, body, w=ctx.put(WEIGHTS))
    PassManager.parse("builtin.module(canonicalize)").run(module.operation)
    arena.mlir.fold(ctx, module)
    assert_same_bits(returned(ctx, module)[0], WEIGHTS[3] * 2)


def test_a_foreign_resource_takes_no_room_in_the_arena_while_it_is_folded(ir):
    weights = np.tile(WEIGHTS, (32, 1))
    tensor = "tensor<8192x128xf32>"
    text = f"""func.func @main() -> {tensor} {{
        %w = arith.constant dense_resource<w> : {tensor}
        {NEGATE.replace("$w", tensor)}
    }}"""
    module = ir.Module.parse(with_resource(text, weights))
    with arena.Context(budget=weights.nbytes * 3 // 2) as ctx:
        assert arena.mlir.fold(ctx, module).left == []
        assert_same_bits(returned(ctx, module)[0], -weights)


def test_a_chain_folds_up_to_an_undefined_step(ctx, ir):
    body = """
        %zero = arith.subi %w, %w : $w
        %bad = arith.divsi %zero, %zero : $w
        %r = arith.addi %bad, %bad : $w
        return %r : $w"""
    module = function(ir, body, w=ctx.put(WEIGHTS.astype("i4")))
    arena.mlir.fold(ctx, module)
    assert names(module) == ["arith.constant", "arith.divsi", "arith.addi"]


def test_a_result_that_does_not_fit_in_the_budget_is_left(ir):
    with arena.Context(budget="6MiB") as ctx:
        module = function(ir, NEGATE, w=ctx.put(np.ones(1 << 20, np.float32)))
        assert reasons(arena.mlir.fold(ctx, module)) == [("arith.negf", "memory")]
        assert ctx.stats().live_blobs == 1


def test_an_error_leaves_the_module_and_the_arena_as_they_were(ctx, ir):
    body = """
        %good = arith.negf %w : $w
        %missing = arith.constant dense_resource<missing> : $w
        %bad = arith.negf %missing : $w
        return %good, %bad : $w, $w"""
    module = function(ir, body, w=ctx.put(WEIGHTS))
    before = str(module)
    with pytest.raises(arena.FormatError, match="'missing' has no data"):
        arena.mlir.fold(ctx, module)
    with pytest.raises(ZeroDivisionError):
        arena.mlir.fold(ctx, module, progress=lambda done, total: done / (total - 2))
    assert (str(module), ctx.stats().live_blobs) == (before, 1)


def test_a_gc_in_the_progress_callback_spares_the_results(ctx, ir):
    module = function(ir, NEGATE, w=ctx.put(WEIGHTS))
    arena.mlir.fold(ctx, module, progress=lambda done, total: ctx.gc([module]))
    assert_same_bits(returned(ctx, module)[0], -WEIGHTS)


@pytest.mark.parametrize("element", ["i1", "ui8", "bf16", "f32", "index"])
def test_a_small_result_is_dense_and_keeps_no_blob(ctx, iree, element):
    dtype = {"i1": bool, "ui8": "u1", "bf16": ml_dtypes.bfloat16, "f32": "f4", "index": "i8"}
    values = (np.arange(2048) % 5).astype(dtype[element])
    whole, part = f"tensor<2048x{element}>", f"tensor<2x5x{element}>"
    dialect = "arith" if element == "index" else "stablehlo"
    body = f"""
        %w = {dialect}.constant {literal(values)} : {whole}
        %s = tensor.extract_slice %w[1] [10] [1] : {whole} to tensor<10x{element}>
        %r = tensor.expand_shape %s [[0, 1]] output_shape [2, 5] : tensor<10x{element}> into {part}
        return %r : {part}"""
    module = function(iree, body)
    arena.mlir.fold(ctx, module)
    assert ctx.stats().live_blobs == 0
    assert_same_bits(returned(ctx, module)[0], values[1:11].reshape(2, 5))


def test_no_call_prints_a_dense_constant_to_learn_its_kind(ctx, ir):
    module = ir.Module.create()
    for array in np.arange(1 << 18, dtype="f4"), np.arange(1 << 17, dtype="c8"):
        tensor = arena.mlir.attribute(ctx.put(array), module.context).type
        value = ir.DenseElementsAttr.get(array.view("u1"), type=tensor)
        ir.Context.current.get_dialect_descriptor("arith")
        where = ir.InsertionPoint(module.body)
        ir.Operation.create("arith.constant", [tensor], attributes={"value": value}, ip=where)
    tracemalloc.start()
    try:
        arena.mlir.fold(ctx, module)
        assert tracemalloc.get_traced_memory()[1] < 1 << 19
    finally:
        tracemalloc.stop()


def test_invalid_ir_is_refused(ctx, ir):
    text = "func.func @f() { %w = arith.constant dense_resource<w> : $w\n %r = arith.addf %w, %w"
    text = f"{text} : $w\n return }}".replace("$w", "tensor<4xf32>")
    module = parse(ir, text, w=ctx.put(WEIGHTS[0, :4]))
    add = module.body.operations[0].regions[0].blocks[0].operations[1]
    add.result.set_type(ir.Type.parse("tensor<5xf32>"))
    with pytest.raises(arena.FormatError, match="invalid IR"):
        arena.mlir.fold(ctx, module)


def test_a_fold_spares_the_callers_blobs_and_can_be_rolled_back_on_a_clone(ctx, ir):
    module = function(ir, NEGATE, w=ctx.put(WEIGHTS))
    with ctx.speculate():
        unrooted, clone = ctx.put(WEIGHTS[0]), module.operation.clone()
        arena.mlir.fold(ctx, clone)
        assert unrooted.alive
        assert_same_bits(returned(ctx, clone)[0], -WEIGHTS)
    arena.mlir.check(ctx, module)
    assert names(module) == ["arith.constant", "arith.negf"]
    with pytest.raises(arena.StaleBlobError):
        arena.mlir.check(ctx, clone)


@pytest.mark.parametrize("seed", range(25))
def test_any_expression_keeps_its_values_and_stays_within_the_allowance(ctx, iree, seed):
    rng = np.random.default_rng(seed)
    arrays = {name: rng.integers(1, 99, 256, np.int32) for name in "abc"}
    values, lines = dict(arrays), []
    steps = {"addi": np.add, "muli": np.multiply, "xori": np.bitwise_xor, "remsi": np.fmod}
    for index in range(12):
        (x, y), step = rng.choice(list(values), 2), rng.choice(list(steps))
        step = "addi" if step == "remsi" and values[y].min() <= 0 else step
        values[f"v{index}"] = steps[step](values[x], values[y])
        lines.append(f"%v{index} = arith.{step} %{x}, %{y} : $a")
    outputs = rng.choice(list(values), 3)
    lines.append(f"return %{', %'.join(outputs)} : $a, $a, $a")
    module = function(iree, "\n".join(lines), **{n: ctx.put(a) for n, a in arrays.items()})

    allowance = 1024 * int(rng.integers(4))
    policy = arena.FoldPolicy(allowance=allowance, skip=rng.choice(["arith.xori", "none"]))
    report = arena.mlir.fold(ctx, module, policy)
    assert report.bytes_after <= report.bytes_before + allowance
    assert ctx.stats().live_bytes <= report.bytes_before + report.bytes_after
    ctx.gc([module])
    assert module.operation.verify()
    arena.mlir.fold(ctx, module)
    for actual, name in zip(returned(ctx, module), outputs, strict=True):
        assert_same_bits(actual, values[name])


def test_compilations_in_one_mlir_context_leave_only_the_library(ctx, ir):
    library = function(ir, "return %w : $w", w=ctx.put(WEIGHTS))
    sizes = set()
    for number in range(1, 10):
        arena.mlir.fold(ctx, function(ir, NEGATE, w=ctx.put(WEIGHTS + number)))
        assert ctx.gc([library]).freed_bytes == 2 * WEIGHTS.nbytes
        sizes.add(ctx.stats().resident_bytes)
    assert max(sizes) < 2 * WEIGHTS.nbytes
    assert_same_bits(returned(ctx, library)[0], WEIGHTS)
