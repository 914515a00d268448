"""Lazy blobs give NumPy's values, from every kind of operand and through every way of reading."""

import math
import threading

import ml_dtypes
import numpy as np
import pytest

import arena
from tests.core.recipes import RandomRecipe, assert_reads_as, assert_same_bits


@pytest.mark.parametrize("budget", [None, "4MiB"])
@pytest.mark.parametrize("seeds", range(0, 200, 50))
def test_random_recipes_match_numpy(kernels, budget, seeds, tmp_path):
    for seed in range(seeds, seeds + 50):
        print("seed", seed)
        with arena.Context(budget, tmp_path) as ctx, np.errstate(all="ignore"):
            recipe = RandomRecipe(ctx, tmp_path, seed)
            rank = recipe.random.randrange(4)
            lengths = [0, 1, 2, 3, 6, 12, 17, 24] + ([64, 100, 133] * 3 if rank < 3 else [8] * 5)
            blob, array = recipe.leaf(tuple(recipe.random.choices(lengths, k=rank)))
            for _ in range(recipe.random.randrange(9)):
                blob, array = recipe.step(blob, array)
            assert_reads_as(blob, array, tmp_path)
            assert_same_bits(blob.materialize().numpy(), array)
            ctx.verify()


@pytest.mark.ci
@pytest.mark.parametrize("item", [1, 2, 3, 4, 8, 16])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1025, 1031), (1, 0)), ((70001, 17), (1, 0)), ((2, 3, 50, 90), (0, 2, 3, 1))],
)
def test_transposes_of_every_item_size(kernels, ctx, tmp_path, item, shape, axes):
    data = np.random.default_rng(0).bytes(math.prod(shape) * item)
    (tmp_path / "in").write_bytes(data)
    array = np.frombuffer(data, f"V{item}").reshape(shape)
    expected = array.transpose(axes).copy()
    assert_reads_as(
        ctx.map_file(tmp_path / "in", array.dtype, shape).transpose(axes), expected, tmp_path
    )
    assert_same_bits(ctx.put(array).transpose(axes).numpy(), expected)
    assert ctx.put(array.transpose(axes)) == ctx.put(expected)


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_vector_casts_round_as_numpy_does(kernels, ctx, narrow):
    every = np.arange(1 << 16, dtype="u2").view(narrow)
    with np.errstate(all="ignore"):
        wide = every.astype("f4")
        assert_same_bits(ctx.put(every).astype("f4").numpy(), wide)
        nudges = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001], "u4")
        near_ties = (wide.view("u4")[:-3, None] + nudges[:7]).view("f4")
        assert_same_bits(ctx.put(near_ties).astype(narrow).numpy(), near_ties.astype(narrow))


def test_layouts_that_no_strides_can_express(ctx, tmp_path):
    array = np.arange(600 * 407, dtype="f4").reshape(600, 407)
    array.tofile(tmp_path / "in")

    def scramble(x):
        return (x.T.reshape(600, 407).T + 1).reshape(-1)[5::2]

    for blob in ctx.put(array), ctx.map_file(tmp_path / "in", "f4", array.shape):
        assert_reads_as(scramble(blob), scramble(array), tmp_path)


def test_a_recipe_whose_uses_double_at_every_level_is_read_in_bounded_time(ctx):
    array = np.arange(5040, dtype="u8")
    blob = ctx.put(array)
    for level in range(60):
        rows = [2, 3, 5, 7, 16][level % 5]
        blob, array = (x + x.reshape(rows, -1).T.reshape(-1)[::-1] for x in (blob, array))
    assert_same_bits(blob.numpy(), array)


@pytest.mark.ci
def test_two_interlocked_stencils_are_computed_in_stages(ctx):
    def run(a, b):
        for _ in range(300):
            a, b = a[1:] + b[:-1], a[:-1] - b[1:]
        return a

    start = np.arange(308), np.arange(308) ** 2
    assert_same_bits(run(*map(ctx.put, start)).numpy(), run(*start))


def test_a_large_read_works_where_no_thread_can_start(ctx):
    previous = threading.stack_size(1 << 60)
    try:
        assert (ctx.put(np.ones(1 << 22, "u1")) + 1).numpy().min() == 2
    finally:
        threading.stack_size(previous)


@pytest.mark.parametrize("combine", [lambda x, w: x + w, lambda x, w: (w * 2) + x])
def test_streaming_memory_does_not_grow_with_the_recipe(combine):
    def peak(steps):
        with arena.Context() as ctx:
            weight = blob = ctx.adopt(np.ones(1 << 21, "f4"))
            for _ in range(steps):
                blob = combine(blob, weight)
            assert sum(chunk.size for chunk in blob.chunks()) == weight.nbytes
            return ctx.stats().peak_resident_bytes

    assert peak(100) == peak(10) < 12 << 20


def test_a_very_long_recipe_needs_no_recursion(ctx):
    blob = ctx.put(np.zeros((2, 2), "i4"))
    for _ in range(5000):
        blob = (blob + 1).T
    assert ctx.gc([blob]).freed_blobs == 0
    assert blob.numpy().tolist() == [[5000] * 2] * 2


@pytest.mark.parametrize(
    "same_order",
    [
        lambda x: x.transpose(1, 0, 2),
        lambda x: x.reshape(-1)[6:],
        lambda x: x[0, 1:],
        lambda x: x.T.T,
        lambda x: x.astype("f8"),
    ],
)
def test_layouts_that_keep_the_order_share_the_bytes(ctx, same_order):
    blob = ctx.put(np.arange(12.0).reshape(1, 4, 3))
    assert np.shares_memory(same_order(blob).numpy(), blob.numpy())


def test_reading_a_lazy_blob_caches_nothing(ctx):
    blob = ctx.put(np.ones((512, 512))).T * 2
    before = ctx.stats()
    assert blob.numpy()[0, 0] == 2
    assert (ctx.stats().resident_bytes, ctx.stats().live_bytes) == (before.resident_bytes, 2 << 20)


def test_array_operands_are_put_and_scalars_stay_scalars(ctx):
    blob, operand = ctx.put(np.ones(3, "f2")), np.arange(3, dtype="f2")
    total = operand + blob
    operand[:] = 9
    assert total.numpy().tolist() == [1, 2, 3]
    assert (blob * 2.5).dtype == "f2" and (blob * 2.5).operands == (blob,)
    assert (blob * np.float64(2)).dtype == "f8"


@pytest.mark.parametrize("exponent", [2, 0.5, -1.0, 3])
@pytest.mark.parametrize("dtype", ["?", "f2", "f4", "c8"])
def test_the_power_operator_takes_numpys_short_cuts(ctx, dtype, exponent):
    array = np.array([-0.0, -np.inf, 1.1, 3]).astype(dtype)
    with np.errstate(all="ignore"):
        assert_same_bits((ctx.put(array) ** exponent).numpy(), array**exponent)


def test_where_and_ufuncs_with_two_results_are_lazy(ctx):
    blob = ctx.put(np.arange(-3, 4))
    quotient, remainder = divmod(blob, 2)
    chosen = np.where(blob > 0, quotient, remainder)
    assert chosen.operands[1:] == (quotient, remainder)
    assert chosen.numpy().tolist() == [1, 0, 1, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda x: x + np.ones(5)),
        (ValueError, lambda x: x.reshape(5)),
        (ValueError, lambda x: x.transpose(0, 0)),
        (ValueError, lambda x: x.broadcast_to((3,))),
        (ValueError, lambda x: x.broadcast_to((1 << 62, 4, 2, 3))),
        (ValueError, lambda x: x + 1000),
        (ValueError, lambda x: x[2]),
        (IndexError, lambda x: x[0, 0, 0]),
        (TypeError, lambda x: x[[0]]),
        (TypeError, lambda x: x[True]),
        (TypeError, lambda x: x.astype(object)),
        (TypeError, lambda x: x + object()),
        (TypeError, lambda x: x & np.ones(3)),
        (TypeError, lambda x: np.add(x, 1, out=np.empty((2, 3)))),
        (TypeError, lambda x: np.add(1, 1, out=x)),
        (TypeError, lambda x: np.matmul(x, x)),
        (TypeError, np.sum),
        (TypeError, np.max),
        (TypeError, np.mean),
        (TypeError, np.linalg.norm),
        (TypeError, np.add.reduce),
        (TypeError, bool),
        (TypeError, list),
    ],
)
def test_misuse_raises_at_the_call_and_makes_no_blob(ctx, error, misuse):
    blob = ctx.put(np.ones((2, 3), "i1"))
    with pytest.raises(error):
        misuse(blob)
    assert ctx.stats().live_blobs == 1
