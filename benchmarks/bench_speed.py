"""The speed of the core."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import arena
from benchmarks.harness import Figure, MiB, benchmark, best_seconds, isolated, mappings


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def small_arrays(count):
    return list(np.arange(count * 16, dtype=np.float32).reshape(count, 16))


def milliseconds(*functions, repeat=9):
    return [1e3 * seconds for seconds in best_seconds(*functions, repeat=repeat)]


def put_all(arrays):
    ctx = arena.Context()
    for array in arrays:
        ctx.put(array)
    return ctx


def intern_all(arrays):
    table = {}
    for array in arrays:
        table.setdefault((array.dtype, array.shape, array.tobytes()), array)
    return table


def milliseconds_to_make(*makers):
    """Like `milliseconds`, but what a maker returns is freed outside the timing."""

    def once(make):
        gc.collect()
        start = time.perf_counter()
        made = make()
        seconds = time.perf_counter() - start
        del made
        return 1e3 * seconds

    return map(min, zip(*([once(make) for make in makers] for _ in range(9)), strict=True))


@benchmark
def put():
    """Into a fresh context each time, so that nothing is found there already. Freeing is timed on
    neither side. The small arrays are 16 float32 values each, all different."""
    large, small = weights(16 * MiB), small_arrays(100_000)
    ours, theirs = milliseconds_to_make(lambda: put_all([large]), large.copy)
    yield Figure("`put` of 64 MiB", ours, "ms", "`ndarray.copy`", theirs, max_ratio=1.3)
    ours, theirs = milliseconds_to_make(lambda: put_all(small), lambda: intern_all(small))
    peer = "interning in a dict"
    yield Figure("`put` of 100,000 small arrays", ours, "ms", peer, theirs, max_ratio=4)


@benchmark
def lazy_reads():
    """`numpy()` of a lazy float32 blob. Large reads use a second thread."""
    ctx = arena.Context()
    for what, shape, axes, targets in [
        ("Transposed 4096x4096", (4096, 4096), (1, 0), (1.5, 1 / 6)),
        ("Transposed 4001x4099", (4001, 4099), (1, 0), (None, None)),
        ("NCHW to NHWC, 32x64x96x96", (32, 64, 96, 96), (0, 2, 3, 1), (None, None)),
        ("NCHW to NHWC, 100x3x224x224", (100, 3, 224, 224), (0, 2, 3, 1), (None, None)),
    ]:
        array = weights(*shape)
        blob = ctx.put(array).transpose(axes)
        ours, plain, numpy = milliseconds(blob.numpy, array.copy, array.transpose(axes).copy)
        yield Figure(what, ours, "ms", "a plain copy", plain, max_ratio=targets[0])
        yield Figure(what, ours, "ms", "NumPy's contiguous copy", numpy, max_ratio=targets[1])

    def recipe(w):
        return (w.T * 2 + 1).astype("f2")

    array = weights(4096, 4096)
    ours, theirs = milliseconds(recipe(ctx.put(array)).numpy, lambda: recipe(array))
    what = '`(w.T * 2 + 1).astype("f2")`, 4096x4096'
    yield Figure(what, ours, "ms", "NumPy", theirs, max_ratio=0.25)


def filled(count):
    ctx = arena.Context()
    return ctx, [ctx.put(array) for array in small_arrays(count)]


@benchmark
def speculation():
    """One speculation puts a small array, makes a lazy blob of it, and rolls back."""
    array = weights(64)

    def speculate(ctx):
        for _ in range(1000):
            with ctx.speculate():
                ctx.put(array).reshape(8, 8)

    empty = arena.Context()
    for count in 100_000, 1_000_000:
        full, _ = filled(count)
        ours, theirs = milliseconds(lambda full=full: speculate(full), lambda: speculate(empty))
        what = f"A speculation among {count:,} blobs"
        yield Figure(what, ours, "µs", "in an empty context", theirs, max_ratio=1.5)


def collect_nine_in_ten(count):
    before = mappings()
    ctx, blobs = filled(count)
    added, roots = mappings() - before, blobs[::10]
    del blobs
    gc.collect()
    start = time.perf_counter()
    ctx.gc(roots)
    return 1e3 * (time.perf_counter() - start), added


@benchmark
def collection():
    """`gc` keeps one small blob in ten. The best of three processes."""
    (small, _), (large, added) = (
        min(isolated(collect_nine_in_ten, count).result for _ in range(3))
        for count in (100_000, 1_000_000)
    )
    yield Figure("`gc` of 1,000,000 blobs", large, "ms", "of 100,000", small, max_ratio=12)
    yield Figure("Mappings added by 1,000,000 blobs", added, "", at_most=1000)


@benchmark
def two_threads():
    """How much faster two threads are than one at the same 16 arrays of 32 MiB."""
    arrays = [weights(8 * MiB, seed=seed) for seed in range(16)]
    ctx = arena.Context()

    def put(array):
        with ctx.speculate():
            ctx.put(array)

    def copy(array):
        array.copy()

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(2) as two:
        times = best_seconds(
            *(
                lambda pool=pool, work=work: list(pool.map(work, arrays))
                for work in (put, copy)
                for pool in (one, two)
            )
        )
    ours, theirs = times[0] / times[1], times[2] / times[3]
    what = "Gain of `put` from a second thread"
    yield Figure(what, ours, "x", "`ndarray.copy`", theirs, at_least=min(1.5, theirs))
