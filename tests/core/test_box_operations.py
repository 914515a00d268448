"""Joins, gathers, views, products and reductions: one set of bits, in little memory."""

import os

import ml_dtypes
import numpy as np
import pytest

import arena
from tests.core.recipes import RandomRecipe, assert_reads_as, assert_same_bits
from tests.core.support import MiB


def normal(*shape, dtype="f4", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def read_in_chunks(blob):
    data = b"".join(chunk.tobytes() for chunk in blob.chunks())
    return np.frombuffer(data, blob.dtype).reshape(blob.shape)


class MixedRecipe(RandomRecipe):
    """After a step that may round otherwise, the array goes on with the blob's own bits."""

    def step(self, blob, array):
        steps = [super().step] * 4 + [self.join, self.pad, self.take, self.view, self.reduce]
        step = self.random.choice([*steps, self.multiply])
        return step(blob, array) if array.size < 50_000 else self.reduce(blob, array)

    def join(self, blob, array):
        if not array.ndim:
            return blob[None], array[None]
        axis, parts = self.random.randrange(-array.ndim, array.ndim), [(blob, array)]
        for _ in range(self.random.randrange(4)):
            shape = list(array.shape)
            shape[axis] = self.random.choice([0, 1, 5, 18])
            other = tuple(each.astype(array.dtype) for each in self.real_leaf(tuple(shape)))
            parts.append(self.random.choice([parts[0], other]))
        blobs, arrays = zip(*self.random.sample(parts, len(parts)), strict=True)
        return arena.concatenate(blobs, axis), np.concatenate(arrays, axis)

    def real_leaf(self, shape):
        while (pair := self.leaf(shape))[1].dtype.kind == "c":
            pass
        return pair

    def pad(self, blob, array):
        if not array.ndim:
            return blob.pad(1), array
        widths = [self.random.choices([0, 0, 1, 7], k=2) for _ in array.shape]
        return blob.pad(widths, 3), np.pad(array, widths, constant_values=3)

    def take(self, blob, array):
        if not array.size or not array.ndim:
            return blob, array
        axis = self.random.choice([None, *range(-1, array.ndim)])
        length = array.size if axis is None else array.shape[axis]
        shape = self.random.choice([(), (0,), (1,), (9,), (40,), (3, 4)])
        numbers = np.random.default_rng(self.random.getrandbits(32))
        indices = numbers.integers(-length, length, shape)
        given = self.random.choice([indices, self.ctx.put(indices.T).astype("i4").T])
        return blob.take(given, axis), np.asarray(np.take(array, indices, axis), array.dtype)

    def view(self, blob, array):
        dtype = self.random.choice(["u1", "i2", "i4"])
        try:
            # The payloads of NaNs may differ from NumPy's.
            expected = blob.numpy().copy().view(dtype)
        except ValueError:
            with pytest.raises(ValueError):
                blob.view(dtype)
            return blob, array
        assert_same_bits(blob.numpy(), array)
        return blob.view(dtype), expected

    def reduce(self, blob, array):
        name = self.random.choice(["sum", "mean", "max", "min"])
        axes = tuple(self.random.sample(range(array.ndim), self.random.randint(0, array.ndim)))
        options = {"axis": self.random.choice([None, axes, axes]), "keepdims": len(axes) % 2 == 1}
        if not array.size:
            return blob, array
        result, expected = getattr(blob, name)(**options), getattr(array, name)(**options)
        assert result.dtype == np.asarray(expected).dtype
        if name in ("max", "min") or result.dtype.kind in "iu":
            assert np.array_equal(result.numpy(), expected, equal_nan=True)
            return result, result.numpy().copy()
        wide = array.astype("c16" if array.dtype.kind == "c" else "f8")
        return self.close(result, *(getattr(x, name)(**options) for x in (wide, abs(wide))))

    def multiply(self, blob, array):
        if not array.ndim or array.dtype.kind == "c":
            return blob, array
        dtype = self.random.choice(["f2", "f4", "f8"])
        blob, array = blob.astype(dtype), array.astype(dtype)
        n = self.random.choice([1, 5, 40])
        if on_the_right := self.random.random() < 0.5:
            k = array.shape[-1]
            shape = self.random.choice([(k,), (k, n), (2, *[1] * (array.ndim - 2), k, n)])
        else:
            k = array.shape[-min(2, array.ndim)]
            shape = self.random.choice([(k,), (n, k)])
        other = tuple(each.astype(blob.dtype) for each in self.real_leaf(shape))
        (left, a), (right, b) = [(blob, array), other][:: 1 if on_the_right else -1]
        result = left @ right
        assert result.dtype == (a @ b).dtype
        a, b = a.astype("f8"), b.astype("f8")
        return self.close(result, a @ b, abs(a) @ abs(b))

    def close(self, blob, exact, magnitude):
        actual, limits = blob.numpy().copy(), ml_dtypes.finfo(blob.dtype.type)
        assert actual.shape == np.shape(exact)
        error = abs(actual.astype(np.asarray(exact).dtype) - exact)
        bound = 30 * float(limits.eps) * magnitude + float(limits.tiny)
        assert ((error <= bound) | ~(magnitude < float(limits.max))).all()
        return blob, actual


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("seeds", range(0, 240, 60))
def test_random_recipes_match_numpy_with_gc_rollback_and_spill_in_between(seeds, tmp_path):
    for seed in range(seeds, seeds + 60):
        print("seed", seed)
        budget = [None, "12MiB"][seed % 2]
        with arena.Context(budget, tmp_path) as ctx, np.errstate(all="ignore"):
            recipe = MixedRecipe(ctx, tmp_path, seed)
            rank, choose = recipe.random.randrange(4), recipe.random.choice
            lengths = [0, 1, 2, 3, 6, 12, 17] + ([64, 100, 300] * 2 if rank < 3 else [8] * 5)
            blob, array = recipe.leaf(tuple(recipe.random.choices(lengths, k=rank)))
            for _ in range(recipe.random.randrange(1, 8)):
                blob, array = recipe.step(blob, array)
                match choose(["gc", "rollback", "spill", None]):
                    case "gc":
                        ctx.gc(blob)
                    case "rollback":
                        with ctx.speculate():
                            recipe.step(blob, array)
                    case "spill" if budget:
                        with ctx.reserve(budget):
                            assert ctx.stats().spilled_bytes == ctx.stats().live_bytes
            assert_reads_as(blob, array, tmp_path)
            if array.nbytes < 8 * MiB and budget:
                with ctx.reserve(12 * MiB - max(128 << 10, array.nbytes)):
                    assert_same_bits(read_in_chunks(blob), array)
            ctx.verify()


ROUNDED = {
    "product": lambda x, y: x @ y,
    "product of halves": lambda x, y: x.astype("f2") @ y.astype("f2"),
    "product of doubles": lambda x, y: y.T.astype("f8") @ x.T,
    "sums of rows": lambda x, y: x.astype("f8").sum(1, keepdims=True) + np.zeros(3),
    "sums of columns": lambda x, y: (y.astype("f8") / 3).sum(0).reshape(-1, 3),
    "sums across a transpose": lambda x, y: (y.T.astype("f8") / 3).sum(1).reshape(3, -1),
    "means of outer axes": lambda x, y: (
        (x.astype("f8") / 3).reshape(10, 13, -1).mean((0, 2), True)[0]
    ),
    "sum of all": lambda x, y: (x.astype("f8") / 3).sum().broadcast_to((2, 2)),
}


@pytest.mark.parametrize("recipe", ROUNDED.values(), ids=ROUNDED)
def test_bits_depend_on_neither_the_budget_nor_the_part_that_is_read(recipe):
    x, y = normal(130, 700), normal(700, 69)
    with arena.Context() as ctx:
        whole = recipe(ctx.adopt(x), ctx.adopt(y)).numpy()
    for budget in "192KiB", "1MiB":
        with arena.Context(budget) as ctx:
            blob = recipe(ctx.adopt(x), ctx.adopt(y))
            assert_same_bits(read_in_chunks(blob), whole)
            for part in np.s_[1:12], np.s_[:, -1], np.s_[::-3, 1::2], np.s_[1, 0, ...]:
                assert_same_bits(read_in_chunks(blob[part].T), whole[part].T)


def test_a_product_has_the_same_bits_on_every_cpu(ctx, instructions):
    a, b = normal(7, 300), normal(300, 19)
    # A double holds the product of two floats exactly, which stands in for the fused step.
    runs = np.zeros((2, 7, 19), "f4")
    for k in range(300):
        runs[k // 256] = runs[k // 256] + np.outer(a[:, k].astype("f8"), b[k])
    assert_same_bits((ctx.put(a) @ b).numpy(), runs[0] + runs[1])
    wide = (a.astype("f8") @ ctx.put(b)).numpy()
    np.testing.assert_allclose(wide, a.astype("f8") @ b, atol=1e-12)


def test_two_threads_give_the_bits_of_one(ctx):
    blob = ctx.put(normal(1500, 9)) @ ctx.put(normal(9, 1500))
    assert_same_bits(blob[700:800].numpy(), blob.numpy()[700:800])
    assert_same_bits(blob.sum(0)[700:702].numpy(), blob.sum(0).numpy()[700:702])


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4"])
def test_sums_of_narrow_floats_do_not_stall(ctx, dtype):
    ones = ctx.put(np.ones((), dtype)).broadcast_to((4096, 2))
    assert ones.sum(0).numpy().tolist() == [4096] * 2
    assert ones.mean().numpy() == 1 and (ones.T @ ones).numpy()[0, 0] == 4096


@pytest.mark.parametrize("length", [2, 500])
def test_the_larger_of_two_zeros_is_the_positive_one_wherever_it_stands(ctx, length):
    zeros = ctx.put(np.where(np.eye(length), 0.0, -0.0))
    for axis in 0, 1, None:
        assert not np.signbit(zeros.max(axis).numpy()).any()
        assert np.signbit((-zeros).min(axis).numpy()).all()


def test_operations_over_no_items(ctx):
    empty = ctx.put(np.ones((0, 3), "f4"))
    assert empty.sum(0).numpy().tolist() == [0] * 3 and np.isnan(empty.mean().numpy())
    assert (empty.T @ empty).numpy().tolist() == [[0] * 3] * 3
    assert empty.pad(1, 7).numpy().tolist() == [[7] * 5] * 2
    assert empty.max(1).numpy().shape == (0,) and empty.take([]).numpy().shape == (0, 3)


def test_concatenate_takes_arrays_mixed_dtypes_and_no_axis(ctx):
    parts = [np.arange(4, dtype="i2").reshape(2, 2), np.ones((1, 2), "f4")]
    for axis in 0, None:
        joined = arena.concatenate(iter([ctx.put(parts[0]), parts[1]]), axis)
        assert_same_bits(joined.numpy(), np.concatenate(parts, axis))


def test_numpys_own_functions_still_give_arrays(ctx):
    blob = ctx.put(np.ones((2, 2)))
    results = np.concatenate([blob, blob]), np.take(blob, [0]), np.pad(blob, 1), np.dot(blob, blob)
    assert [type(each) for each in results] == [np.ndarray] * 4
    assert np.take(blob, [3]).shape == (1,)


def test_a_view_shares_the_bytes_unless_they_are_misaligned(ctx):
    blob = ctx.put(np.arange(64, dtype="u1").reshape(4, 16))
    assert np.shares_memory(blob.view("f4")[1:].reshape(-1).view("i8").numpy(), blob.numpy())
    shifted = blob.reshape(-1)[1:9].view("i4").numpy()
    assert shifted.flags.aligned and shifted.tobytes() == bytes(range(1, 9))


STREAMED = {
    "concatenate": lambda w: arena.concatenate([w[:, :5], w, w * 2], 1),
    "pad": lambda w: w.T.pad(3),
    "take of rows": lambda w: w.take(np.arange(1024) * 7 % 1024),
    "take of columns": lambda w: (w + 1).take(np.arange(1024) * 7 % 1024, 1),
    "take from a transpose": lambda w: w.T.take(np.arange(1024) * 77 % 1024),
    "extremes of a transpose": lambda w: w.T.reshape(2, 512, -1).max((1, 2)),
    "view": lambda w: (-w).view("u1"),
    "product": lambda w: (w + w[:, :8] @ w[:8]).T,
    "centring": lambda w: w - w.mean(0),
    "block maxima": lambda w: abs(w).reshape(-1, 2).max(1),
}


@pytest.mark.parametrize("name", STREAMED)
def test_every_operation_streams_what_the_budget_cannot_hold(name, tmp_path):
    array = normal(1024, 1024)
    array.tofile(tmp_path / "w")
    with arena.Context() as roomy, arena.Context("1MiB") as tight:
        blob = STREAMED[name](tight.map_file(tmp_path / "w", "f4", array.shape))
        assert_same_bits(read_in_chunks(blob), STREAMED[name](roomy.put(array)).numpy())


def test_long_rows_of_a_file_are_taken_in_any_order_until_it_is_cut(ctx, tmp_path):
    array, rows = normal(64, 2048), np.r_[np.arange(300) * 7 % 60, 63]
    array.tofile(tmp_path / "w")
    taken = ctx.map_file(tmp_path / "w", "f4", array.shape).take(rows)
    assert_same_bits(taken.numpy(), array[rows])
    os.truncate(tmp_path / "w", array.nbytes - 1)
    with pytest.raises(arena.FormatError, match="cut short"):
        taken.numpy()


def test_thousands_of_parts_stay_alive_and_are_read_in_little_memory():
    with arena.Context("1MiB") as ctx:
        rows = [ctx.put(np.full((1, 3), i)) * 2 for i in range(2000)]
        joined = arena.concatenate(rows)
        assert ctx.gc(joined).freed_blobs == 0
        assert joined.numpy()[:, 0].tolist() == list(range(0, 4000, 2))


DEEP = {
    "appending": lambda x, join: join([x, x[:1] if x.shape[0] < 9 else np.ones((1, 4))]),
    "rolling": lambda x, join: join([x[1:], x[:1] + 1]),
    "centring": lambda x, join: x - x.max(axis=0) + 1,
    "squaring": lambda x, join: (x @ x) % 7,
    "doubling": lambda x, join: join([x, x]).reshape(2, 4, 4).max(axis=0),
}


@pytest.mark.parametrize("step", DEEP.values(), ids=DEEP)
def test_deep_recipes_take_neither_recursion_nor_exponential_time(ctx, step):
    array = np.arange(16.0).reshape(4, 4)
    blob = ctx.put(array)
    for _ in range(300):
        blob, array = step(blob, arena.concatenate), step(array, np.concatenate)
    assert_same_bits(blob.numpy(), array)
    assert blob[1, 1].numpy() == array[1, 1]


def test_a_small_part_of_a_huge_join_is_quick(ctx):
    blob = ctx.put(np.arange(3))
    for _ in range(50):
        blob = arena.concatenate([blob, blob])
    assert blob[-4:].numpy().tolist() == [2, 0, 1, 2]


def test_indices_that_change_after_the_call_raise_and_read_no_other_memory(ctx):
    indices = np.zeros(2, "i8")
    taken = ctx.put(np.ones((4, 1024))).take(ctx.adopt(indices))
    indices[1] = 1 << 40
    with pytest.raises(IndexError):
        taken.numpy()
    assert ctx.stats().pinned_bytes == 0


@pytest.mark.parametrize(
    ("error", "misuse"),
    [
        (ValueError, lambda x: arena.concatenate([])),
        (ValueError, lambda x: arena.concatenate([x, np.ones((2, 4))])),
        (ValueError, lambda x: arena.concatenate([x, np.ones(3)])),
        (ValueError, lambda x: arena.concatenate([x, x], 2)),
        (ValueError, lambda x: arena.concatenate([x, arena.Context().put(x.numpy())])),
        (TypeError, lambda x: arena.concatenate([np.ones(2)])),
        (TypeError, lambda x: arena.concatenate(x)),
        (ValueError, lambda x: x.pad(-1)),
        (ValueError, lambda x: x.pad([(1, 1)] * 3)),
        (ValueError, lambda x: x.pad(1 << 62)),
        (ValueError, lambda x: x.pad(1, 1000)),
        (ValueError, lambda x: x.pad(1, [1, 2])),
        (TypeError, lambda x: x.pad(1.5)),
        (IndexError, lambda x: x.take([0, 2])),
        (IndexError, lambda x: x.take(-4, axis=1)),
        (IndexError, lambda x: x.take(np.array([(1 << 64) - 1], "u8"))),
        (IndexError, lambda x: x.take(x, axis=2)),
        (TypeError, lambda x: x.take([0.0])),
        (ValueError, lambda x: x.view("i2")),
        (TypeError, lambda x: x.view(object)),
        (ValueError, lambda x: x @ np.ones((2, 3))),
        (ValueError, lambda x: x @ 2.0),
        (TypeError, lambda x: x @ np.ones((3, 2), "i1")),
        (ValueError, lambda x: x.sum(2)),
        (ValueError, lambda x: x.mean((0, 0))),
        (TypeError, lambda x: x.max(0.5)),
    ],
)
def test_misuse_raises_at_the_call_and_makes_no_blob(ctx, error, misuse):
    blob = ctx.put(np.full((2, 3), 2, "i1"))
    with pytest.raises(error):
        misuse(blob)
    assert ctx.stats().live_blobs == 1
