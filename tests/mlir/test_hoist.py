"""`hoist`, and real JAX against its own result."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import arena
from tests.mlir.modules import literal, names, operations, parse
from tests.mlir.running import in_xla

W = np.arange(512, dtype=np.float32)


def module_of(ctx, ir, text):
    """$w and $v are constants of the type $t: a resource of ours, and a dense one."""
    text = text.replace("$w", "stablehlo.constant dense_resource<w> : $t")
    text = text.replace("$v", f"stablehlo.constant {literal(-W)} : $t")
    return parse(ir, text.replace("$t", "tensor<512xf32>"), w=ctx.put(W))


def arities(module):
    functions = [op for op in operations(module) if op.name == "func.func"]
    return [len(function.regions[0].blocks[0].arguments) for function in functions]


def test_large_constants_become_trailing_arguments_and_equal_ones_share_one(ctx, ir):
    text = """func.func @main(%x: $t {test.note}) -> ($t, $t, $t, $t, $t) {
      %v = $v  %w = $w  %again = $w
      %splat = stablehlo.constant dense<1.0> : $t
      return %x, %again, %v, %w, %splat : $t, $t, $t, $t, $t }"""
    module = module_of(ctx, ir, text)
    assert arena.mlir.hoist(ctx, module) == [ctx.put(-W), ctx.put(W)]
    assert module.operation.verify()
    assert "return %arg0, %arg2, %arg1, %arg2, %cst" in str(module)
    assert arena.mlir.hoist(ctx, module) == []


def test_calls_pass_a_weight_on_to_the_functions_that_need_it(ctx, ir):
    text = """
    func.func @entry() -> $t { %a = call @middle() : () -> $t  %b = call @idle(%a) : ($t) -> $t
                               return %b : $t }
    func.func private @middle() -> $t { %a = call @"in ner"() : () -> $t
                                        %b = call @"in ner"() : () -> $t  return %b : $t }
    func.func private @"in ner"() -> $t { %w = $w  return %w : $t }
    func.func private @idle(%x: $t) -> $t { return %x : $t }"""
    module = module_of(ctx, ir, text)
    assert arena.mlir.hoist(ctx, module, "entry") == [ctx.put(W)]
    assert module.operation.verify()
    assert arities(module) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("visibility", "other"),
    [
        ("", ""),
        ("private", "func.func @other() -> $t { %a = call @inner() : () -> $t  return %a : $t }"),
        ("private", '"test.table"() {entries = [@inner]} : () -> ()'),
    ],
)
def test_a_function_that_others_can_call_keeps_its_signature(ctx, ir, visibility, other):
    text = f"""func.func @main() -> $t {{ %a = call @inner() : () -> $t  return %a : $t }}
    func.func {visibility} @inner() -> $t {{ %w = $w  return %w : $t }} {other}"""
    module = module_of(ctx, ir, text)
    with pytest.warns(UserWarning, match="hoist leaves 1 large constant of 2,048 bytes"):
        assert arena.mlir.hoist(ctx, module) == []
    assert not any(arities(module))
    assert literal(W).lower() in str(module).lower()


def test_a_small_resource_becomes_dense(ctx, ir):
    text = "func.func @main() -> $t { %w = arith.constant dense_resource<w> : $t  return %w : $t }"
    module = parse(ir, text.replace("$t", "tensor<2xi32>"), w=ctx.put(np.int32([3, 4])))
    assert arena.mlir.hoist(ctx, module) == []
    assert "dense<[3, 4]>" in str(module)


def test_a_refusal_changes_nothing(ctx, ir):
    text = """func.func @main() -> $t { %v = $v  return %v : $t }
    func.func @outer() -> $t { %a = call @main() : () -> $t  %v = $v
      %lost = stablehlo.constant dense_resource<lost> : $t  return %a : $t }"""
    module = module_of(ctx, ir, text)
    before = str(module), ctx.stats().live_blobs
    with pytest.raises(ValueError, match=r"no func\.func 'mian', but 'main', 'outer'"):
        arena.mlir.hoist(ctx, module, "mian")
    with pytest.raises(ValueError, match="other parts of the module use it"):
        arena.mlir.hoist(ctx, module)
    with pytest.raises(arena.FormatError, match="'lost' has no data"), pytest.warns(UserWarning):
        arena.mlir.hoist(ctx, module, "outer")
    with pytest.raises(TypeError, match=r"not a func\.func"):
        arena.mlir.hoist(ctx, module.body.operations[0])
    assert (str(module), ctx.stats().live_blobs) == before


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def through_arena(ctx, function, x, policy=None):
    """Check XLA's results after `fold` and `hoist`. Gives the module, report and blobs."""
    import jax

    module = jax.jit(function).lower(x).compiler_ir("stablehlo").operation.clone()
    report = arena.mlir.fold(ctx, module, policy)
    weights = arena.mlir.hoist(ctx, module)
    ctx.gc(weights)
    expected = jax.tree.leaves(jax.jit(function)(x))
    for ours, theirs in zip(in_xla(module, x, *weights), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert_allclose(ours.astype("f4"), np.asarray(theirs, "f4"), rtol=1e-4, atol=1e-4)
    return module, report, weights


@pytest.mark.ci
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "prepare",
    [
        "w.T.T * 2",
        "w + 0.5 * (a @ b)",
        "jnp.einsum('ir,rj->ij', a, b)",
        "jnp.concatenate([w[:, :5], a, w], axis=1)",
        "jnp.pad(w, ((0, 0), (3, 1)), constant_values=2)",
        "jnp.take(w, jnp.arange(-3, 61), axis=0)",
        "w[jnp.arange(64)[::-1]]",
        "w[:, np.array([7, 7, 99, 0])]",
        "w / jnp.linalg.norm(w, axis=0) - w.mean(1, keepdims=True)",
        "jnp.round(w / jnp.abs(w).max(0) * 127).astype('int8')",
        "(w - w.mean(0)) * jax.lax.rsqrt(w.var(0) + 1e-5)",
        "jax.lax.erf(w) - jax.lax.erfc(w)",
        "jax.lax.dynamic_slice(w, (0, 3), (64, 9))",
        "jnp.tril(w).astype('bfloat16')",
        "jnp.where(w > 0, w, 0)",
        "w > 0",
    ],
)
def test_xla_runs_a_jax_module_whose_weights_were_folded(ctx, prepare):
    import jax
    import jax.numpy as jnp

    def function(x):
        arrays = {"w": normal(64, 48), "a": normal(64, 8), "b": normal(8, 48)}
        weights = {name: jnp.array(array) for name, array in arrays.items()}
        return x @ eval(prepare, {"jax": jax, "jnp": jnp, "np": np} | weights)

    module, report, weights = through_arena(ctx, function, normal(2, 64))
    assert report.left == []
    assert len(weights) == 1
    product = operations(module)[-2]
    assert product.name == "stablehlo.dot_general"
    assert product.operands[1] == product.parent.regions[0].blocks[0].arguments[1]
    assert len(names(module)) <= 2  # In a product of two types, JAX also converts `x`.
    assert arities(module) == [2]


@pytest.mark.ci
@pytest.mark.filterwarnings("error")
def test_xla_runs_weights_that_were_inside_loops_branches_and_nested_jits(ctx):
    import jax

    w, v, u = normal(32, 32) / 8, normal(32, 33), normal(33, 32) / 8

    def function(x):
        x = jax.lax.fori_loop(0, 3, lambda _, x: x @ w, x)
        x = jax.lax.cond(x[0, 0] > 0, lambda x: x @ v, lambda x: -x @ v, x)
        x, rows = jax.lax.scan(lambda x, row: (x + row.sum(), row[0]), x, w)
        return jax.jit(lambda x: x @ u)(x), rows

    assert len(through_arena(ctx, function, normal(2, 32))[2]) == 3


@pytest.mark.ci
def test_xla_takes_a_hoisted_weight_without_a_copy(ctx):
    import jax

    w = normal(64, 48)
    [weight] = through_arena(ctx, lambda x: x @ (jax.numpy.array(w) * 2), normal(2, 64))[2]
    view = weight.numpy()
    assert jax.device_put(view).unsafe_buffer_pointer() == view.ctypes.data


@pytest.mark.ci
def test_the_manuals_block_for_jax_runs(ctx):
    page = (Path(__file__).parents[2] / "docs" / "mlir.md").read_text()
    [block] = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    namespace = {"arena": arena, "np": np, "ctx": ctx}
    exec(block, namespace)
    assert len(namespace["weights"]) == 1
