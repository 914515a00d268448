"""What compilers round differently is left where a step function reads it."""

import numpy as np
import pytest

import arena
from tests.mlir.modules import function, names, parse
from tests.mlir.running import in_xla

POWERS = np.float32(2) ** np.arange(-60, 60, dtype="f4")
T, INTEGERS, FLAGS = (f"tensor<120x{element}>" for element in ("f32", "i32", "i1"))
LOG, FLOOR = f"%l = stablehlo.log %w : {T}", f"%s = stablehlo.floor %v : {T}"
WEIGHT = f"%w = stablehlo.constant dense_resource<w> : {T}"


def left(ctx, module, **policy):
    report = arena.mlir.fold(ctx, module, arena.FoldPolicy(**policy))
    assert module.operation.verify()
    return [(each.op, each.reason) for each in report.left]


@pytest.mark.ci
@pytest.mark.parametrize("ir", ["jaxlib.mlir.ir"], indirect=True)
def test_a_floor_of_a_sum_is_xlas(ctx, ir):
    body = f"""
        %zero = stablehlo.constant dense<0.0> : tensor<f32>
        %v = stablehlo.reduce(%w init: %zero) applies stablehlo.add across dimensions = [1]
            : ($w, tensor<f32>) -> {T}
        {FLOOR}
        return %s : {T}"""
    shares = np.random.default_rng(0).dirichlet(np.ones(50), 120).astype("f4")
    plain, folded = (function(ir, body, dialect="stablehlo", w=ctx.put(shares)) for _ in range(2))
    arena.mlir.fold(ctx, folded)
    results = [in_xla(m, *(w.numpy() for w in arena.mlir.hoist(ctx, m))) for m in (plain, folded)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    "step, result",
    [
        (f"stablehlo.ceil %v : {T}", T),
        (f"stablehlo.convert %v : ({T}) -> {INTEGERS}", INTEGERS),
        (f"stablehlo.compare GT, %v, %w : ({T}, {T}) -> {FLAGS}", FLAGS),
        (f"arith.fptosi %v : {T} to {INTEGERS}", INTEGERS),
        (f"math.roundeven %v : {T}", T),
    ],
)
def test_only_what_is_exact_folds_before_a_step(ctx, ir, step, result):
    body = f"""
        %a = stablehlo.abs %w : {T}
        %l = stablehlo.log %a : {T}
        %v = stablehlo.negate %l : {T}
        %s = {step}
        return %s : {result}"""
    module = function(ir, body, dialect="stablehlo", w=ctx.put(POWERS))
    assert left(ctx, module) == [("stablehlo.log", "undefined")]
    assert "stablehlo.abs" not in names(module)
    assert left(ctx, module, force={"stablehlo.log"}) == []


@pytest.mark.parametrize(
    "body, others",
    [
        (f"{LOG} %v = stablehlo.multiply %l, %x : {T} {FLOOR}", ""),
        (
            f"{LOG} %s = call @f(%x, %l) : ({T}, {T}) -> {T}",
            f"func.func private @f(%u: {T}, %v: {T}) -> {T} {{ {FLOOR} return %s : {T} }}",
        ),
        (
            f"%v = call @f(%w) : ({T}) -> {T} {FLOOR}",
            f"func.func private @f(%w: {T}) -> {T} {{ {LOG} return %l : {T} }}",
        ),
        (f"%v = scf.execute_region -> {T} {{ {LOG} scf.yield %l : {T} }} {FLOOR}", ""),
        (
            f"""{LOG} %s = "test.loop"(%x) ({{ ^body(%v: {T}):
                %f = stablehlo.floor %v : {T}
                "test.yield"(%l) : ({T}) -> () }}) : ({T}) -> {T}""",
            "",
        ),
        (f'{LOG} "test.store"(%l) : ({T}) -> () %v = "test.load"() : () -> {T} {FLOOR}', ""),
    ],
)
def test_a_step_counts_through_calls_regions_and_memory(ctx, ir, body, others):
    text = f"{others} func.func @main(%x: {T}) -> {T} {{ {WEIGHT} {body} return %s : {T} }}"
    module = parse(ir, text, w=ctx.put(POWERS))
    assert [reason for _, reason in left(ctx, module)] == ["undefined"]


def test_a_step_of_another_value_stops_nothing(ctx, ir):
    text = f"""
        func.func private @f(%v: {T}, %u: {T}) -> {T} {{
            {FLOOR} %r = stablehlo.add %s, %u : {T} return %r : {T} }}
        func.func @main(%x: {T}) -> {T} {{
            {WEIGHT} {LOG} %r = call @f(%x, %l) : ({T}, {T}) -> {T} return %r : {T} }}"""
    assert left(ctx, parse(ir, text, w=ctx.put(POWERS))) == []
