"""The memory of the core."""

import ctypes
import gc
import os
import tempfile
import time
from pathlib import Path

import numpy as np

import arena
from benchmarks.bench_speed import weights
from benchmarks.harness import Figure, MiB, benchmark, isolated, mappings, resident


def scattered_sizes():
    """40,000 sizes from 256 B to 64 KiB, evenly spread in the logarithm, and which stay."""
    random = np.random.default_rng(0)
    return (2 ** random.uniform(8, 16, 40_000)).astype(int).tolist(), random.random(40_000) < 0.1


def fragment_arena():
    sizes, stays = scattered_sizes()
    noise = np.random.default_rng(0).integers(0, 256, 1 << 17, np.uint8)
    start, ctx = resident(), arena.Context()
    blobs = (ctx.put(noise[i : i + size]) for i, size in enumerate(sizes))
    roots = [blob for blob, keep in zip(blobs, stays, strict=True) if keep]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    full = resident()
    ctx.gc(roots)
    return (resident() - start) / ctx.stats().live_bytes, max(0, resident("VmHWM") - full) / MiB


def fragment_glibc():
    sizes, stays = scattered_sizes()
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    start = resident()
    pointers = np.fromiter((ctypes.memset(libc.malloc(size), 1, size) for size in sizes), np.uint64)
    for pointer in pointers[~stays]:
        libc.free(int(pointer))
    libc.malloc_trim(0)
    return (resident() - start) / np.array(sizes)[stays].sum()


@benchmark
def fragmentation():
    """40,000 blobs of 256 B to 64 KiB, nine in ten then freed. The growth of the whole process
    counts, Python's handles included."""
    (ours, extra), theirs = isolated(fragment_arena).result, isolated(fragment_glibc).result
    peer = "glibc after `malloc_trim`"
    yield Figure("Resident over live bytes", ours, "x", peer, theirs, at_most=1.25)
    yield Figure("Added to the peak by compaction", extra, "MiB", at_most=8)


def stream_chain(steps):
    blob = arena.Context().put(np.ones(4 * MiB, np.float32))
    for step in range(steps):
        blob = blob + step
    Path("/proc/self/clear_refs").write_text("5")
    return sum(chunk.size for chunk in blob.chunks())


@benchmark
def long_recipes():
    """A 16 MiB weight goes through a chain of additions and is streamed out with `chunks()`."""
    long, short = (isolated(stream_chain, steps).peak / MiB for steps in (320, 32))
    yield Figure("Peak with 320 lazy steps", long, "MiB", "with 32", short, max_ratio=1.02)


def round_trip(budget, count, size):
    array = weights(size // 4)
    with tempfile.TemporaryDirectory() as folder, arena.Context(budget, folder) as ctx:
        start, began, blobs = resident(), time.perf_counter(), []
        for number in range(count):
            array[0] = number
            blobs.append(ctx.put(array))
        for number, blob in enumerate(blobs):
            array[0] = number
            assert np.array_equal(blob.numpy(), array)
        return (resident("VmHWM") - start) / MiB, time.perf_counter() - began


@benchmark
def budget():
    """Blobs of 4 MiB are put, then read back and compared. Spilling has to pay for the disk;
    the last row, where nothing spills, is the best of five."""
    (growth, spilling), (unlimited, plain) = (
        isolated(round_trip, limit, 256, 4 * MiB).result for limit in ("64MiB", None)
    )
    what = "1 GiB under a 64 MiB budget"
    yield Figure(f"{what}: growth", growth, "MiB", "no budget", unlimited, at_most=80)
    yield Figure(f"{what}: time", spilling, "s", "no budget", plain)
    turns = [
        [isolated(round_trip, limit, 256, 4 * MiB).result[1] for limit in ("2GiB", None)]
        for _ in range(5)
    ]
    ours, theirs = map(min, zip(*turns, strict=True))
    yield Figure("1 GiB within a 2 GiB budget", ours, "s", "no budget", theirs, max_ratio=1.05)


def compile_many(count):
    random, ctx, marks = np.random.default_rng(0), arena.Context(), []
    library = ctx.put(weights(256, 256))
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            shape = tuple(random.integers(1, 400, 2).tolist())
            dtype = random.choice(["f2", "f4", "f8", "i1", "i4", "u2"])
            path = Path(folder, "weights")
            path.unlink(missing_ok=True)
            np.full(shape, number % 100, dtype).tofile(path)
            weight = ctx.map_file(path, dtype, shape)
            with ctx.speculate():
                (weight * library[0, 0]).materialize()
            (weight.T + ctx.put(np.full(shape[0], 1, dtype))).materialize().numpy()
            weight.numpy()
            ctx.gc([library])
            if number + 1 in (count // 10, count):
                gc.collect()
                marks.append((resident() / MiB, mappings(), len(os.listdir("/proc/self/fd"))))
    return [last - first for first, last in zip(*marks, strict=True)]


@benchmark
def long_life():
    """10,000 compilations in one context, each with a file, shapes and a dtype of its own.
    Growth from the 1,000th to the last."""
    memory, maps, descriptors = isolated(compile_many, 10_000).result
    yield Figure("Resident memory", memory, "MiB", at_most=1)
    yield Figure("Mappings", maps, "", at_most=4)
    yield Figure("Descriptors", descriptors, "", at_most=0)
