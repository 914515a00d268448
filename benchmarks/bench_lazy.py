"""Joins, gathers, products and reductions of a matrix that is far larger than the budget."""

import os
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import arena
from benchmarks.bench_speed import milliseconds, weights
from benchmarks.harness import Figure, MiB, benchmark, isolated, resident

SIDE, RANK, BUDGET = 8192, 16, "16MiB"
ROWS = np.random.default_rng(0).integers(0, SIDE, 5000)

# Each takes the matrix and the two factors of an adapter.
OPERATIONS = {
    "`concatenate`": lambda w, a, b: arena.concatenate([w[:, :5], w, a], axis=1),
    "`pad`": lambda w, a, b: w.pad(3),
    "`take` of rows": lambda w, a, b: w.take(ROWS),
    "`take` of columns": lambda w, a, b: w.take(ROWS, axis=1),
    "`view` of a transpose": lambda w, a, b: w.T.view("u1"),
    "`(W + A @ B).T`": lambda w, a, b: (w + a @ b).T,
    "`W @ A`": lambda w, a, b: w @ a,
    "`sum` of all": lambda w, a, b: w.sum(),
    "`W - W.mean(0)`": lambda w, a, b: w - w.mean(0),
    "`max` of each block of 32": lambda w, a, b: abs(w).reshape(-1, 32).max(1),
    "`min` of rows": lambda w, a, b: w.min(1),
}
TIMED = {
    "`(W + A @ B).T` at rank 16": lambda w, a, b: (w + a @ b).T,
    "The largest magnitude of each block of 32": lambda w, a, b: abs(w).reshape(-1, 32).max(1),
    "`take` of 5,000 rows": lambda w, a, b: w.take(ROWS, axis=0),
}


def factors():
    return weights(SIDE, RANK, seed=1), weights(RANK, SIDE, seed=2)


def operands(ctx, path):
    return ctx.map_file(path, "f4", (SIDE, SIDE)), *map(ctx.put, factors())


def stream(blob):
    for _ in blob.chunks():
        pass


def growth_while_streaming(name, path):
    with arena.Context(BUDGET) as ctx:
        before = resident()
        stream(OPERATIONS[name](*operands(ctx, path)))
        return (resident("VmHWM") - before) / MiB


@benchmark
def memory():
    """The growth of the whole process while `chunks()` reads an operation on a mapped float32
    matrix of 256 MiB, under a budget of 16 MiB and with nowhere to spill."""
    with tempfile.NamedTemporaryFile() as file:
        weights(SIDE, SIDE).tofile(file.name)
        for name in OPERATIONS:
            growth = isolated(growth_while_streaming, name, file.name).result
            yield Figure(name, growth, "MiB", at_most=16)


@benchmark
def speed():
    """`chunks()` reads the result from the same file and under the same budget. NumPy has the
    matrix in memory already, has no budget, and gives a contiguous array."""
    with tempfile.TemporaryDirectory() as folder, arena.Context(BUDGET) as ctx:
        arrays = weights(SIDE, SIDE), *factors()
        arrays[0].tofile(path := Path(folder, "matrix"))
        blobs = operands(ctx, path)
        for what, operation in TIMED.items():
            ours, theirs = milliseconds(
                lambda operation=operation: stream(operation(*blobs)),
                lambda operation=operation: np.ascontiguousarray(operation(*arrays)),
                repeat=5,
            )
            yield Figure(what, ours, "ms", "NumPy", theirs, max_ratio=1)


def times_of_square_products(threads):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    times = {}
    for dtype in "float32", "float64":
        a, b = (weights(2048, 2048, seed=seed).astype(dtype) for seed in (1, 2))
        with arena.Context() as ctx:
            lazy = ctx.put(a) @ ctx.put(b)
            # Turns of several calls, since the threads of BLAS spin for a while after each.
            calls = lazy.numpy, partial(np.matmul, a, b)
            turns = [[milliseconds(call, repeat=3)[0] for call in calls] for _ in range(3)]
            times[dtype] = np.min(turns, axis=0).tolist()
    return times


@benchmark
def product():
    """`(a @ b).numpy()` for two matrices of 2,048 by 2,048, beside NumPy's OpenBLAS with the
    kernels that it chooses for this CPU, on as many threads."""
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE":
        os.environ.pop(name, None)
    for threads, where in (1, "one thread"), (2, "two threads"):
        os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
        for dtype, (ours, theirs) in isolated(times_of_square_products, threads).result.items():
            yield Figure(f"{dtype} on {where}", ours, "ms", "BLAS", theirs, max_ratio=1.5)
