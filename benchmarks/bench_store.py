"""The store: hits, misses, sharing between processes, and many entries."""

import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import arena
from benchmarks.harness import Figure, MiB, benchmark, best_seconds, isolated


def write_weight(path, mebibytes):
    rows = np.random.default_rng(0).standard_normal((64, 4096), np.float32)
    with open(path, "wb") as file:
        for band in range(mebibytes):
            (rows + band).tofile(file)
        os.fsync(file.fileno())


def map_weight(ctx, path):
    return ctx.map_file(path, "f4", (path.stat().st_size // (4 * 4096), 4096))


def timed(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def keep_transposed(folder, path):
    """With a new handle and context, so that nothing is remembered but in the store."""
    with arena.Context(budget="16MiB") as ctx:
        arena.Store(folder).keep(map_weight(ctx, path).T)


def write_transposed(target, path):
    with arena.Context(budget="16MiB") as ctx, open(target, "wb") as file:
        map_weight(ctx, path).T.write_to(file, 0)
        os.fsync(file.fileno())


@benchmark
def keep():
    """Opening a store and keeping a transposed float32 weight, under a 16 MiB budget. The
    source's digest is known, except in the first row.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, plain, small, large = (Path(name, n) for n in ("store", "plain", "64", "512"))
        write_weight(small, 64)
        write_weight(large, 512)
        store = arena.Store(folder)
        first, misses, writes = timed(keep_transposed, folder, small), [], []
        for _ in range(7):
            store.gc()
            os.sync()
            misses.append(timed(keep_transposed, folder, small))
            writes.append(timed(write_transposed, plain, small))
            plain.unlink()
        keep_transposed(folder, large)
        hit, large_hit = best_seconds(
            lambda: keep_transposed(folder, small),
            lambda: keep_transposed(folder, large),
            repeat=50,
        )
    miss, write, peer = min(misses) * 1e3, min(writes) * 1e3, "`write_to` and `fsync`"
    hit, large_hit = hit * 1e3, large_hit * 1e3
    yield Figure("64 MiB: a miss on a new source", first * 1e3, "ms", peer, write)
    yield Figure("64 MiB: a miss", miss, "ms", peer, write, max_ratio=1.5)
    yield Figure("64 MiB: a hit", hit, "ms", "the miss", miss, max_ratio=0.1)
    yield Figure("512 MiB: a hit", large_hit, "ms", "the hit on 64 MiB", hit, max_ratio=1.2)


def proportional_size():
    rollup = Path("/proc/self/smaps_rollup").read_text()
    return int(rollup.partition("Pss:")[2].split()[0]) * 1024


def read_set(folder, path, barrier, results):
    ctx, store = arena.Context(), arena.Store(folder)
    barrier.wait()
    idle = proportional_size()
    barrier.wait()
    blobs = transposed_parts(ctx, path) if path else store.load(ctx, "set")
    views = [blob.numpy() for blob in blobs.values()]
    for view in views:
        view.max()
    barrier.wait()
    results.put(proportional_size() - idle)
    barrier.wait()


def transposed_parts(ctx, path):
    parts = map_weight(ctx, path).reshape(64, -1, 4096)
    return {str(number): parts[number].T for number in range(64)}


def growth_of_four(folder, path):
    spawn = multiprocessing.get_context("spawn")
    barrier, results = spawn.Barrier(4, timeout=100), spawn.Queue()
    readers = [
        spawn.Process(target=read_set, args=(folder, path, barrier, results)) for _ in range(4)
    ]
    for reader in readers:
        reader.start()
    growth = sum(results.get(timeout=100) for _ in readers)
    for reader in readers:
        reader.join()
    return growth / MiB


@benchmark
def sharing():
    """Four processes read 64 transposed weights of 512 MiB in all: the sum of their PSS, above
    their idle size.
    """
    with tempfile.TemporaryDirectory() as name, arena.Context() as ctx:
        folder, path = Path(name, "store"), Path(name, "weights")
        write_weight(path, 512)
        arena.Store(folder).save("set", transposed_parts(ctx, path))
        ours, theirs = growth_of_four(folder, None), growth_of_four(folder, path)
    yield Figure("From one store", ours, "MiB", "the size of the set", 512, max_ratio=1.1)
    yield Figure("From one store", ours, "MiB", "each computes its own", theirs)


def fill(folder, count):
    """Seconds to save and to load, and the descriptors that are open then."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    ctx, store = arena.Context(), arena.Store(folder)
    blobs = {f"layer.{number}": ctx.put(np.full(16, number, "f4")) for number in range(count)}
    save, loaded = timed(store.save, "many", blobs), {}
    load = timed(lambda: loaded.update(store.load(ctx, "many")))
    views = [blob.numpy() for blob in loaded.values()]
    assert [view[0] for view in views] == list(range(count))
    return save, load, len(os.listdir("/proc/self/fd"))


@benchmark
def many():
    """100,000 distinct small tensors under one name, beside 10,000. Opening and a hit should not
    grow; the rest has ten times the work.
    """
    with tempfile.TemporaryDirectory() as name, arena.Context() as ctx:
        blob, times = ctx.put(np.ones((64, 64), "f4")).T, []
        for count in (100_000, 10_000):
            folder = Path(name, str(count))
            save, load, descriptors = isolated(fill, folder, count).result
            if count == 100_000:
                yield Figure("Descriptors, with a view of each", descriptors, "", at_most=256)
            (opening,) = best_seconds(lambda at=folder: arena.Store(at, "1GiB"), repeat=50)
            store = arena.Store(folder)
            (hit,) = best_seconds(lambda store=store: store.keep(blob), repeat=50)
            (gc,) = best_seconds(store.gc, repeat=3)
            store.remove("many")
            times.append([opening, hit, gc, timed(store.gc), save, load])
    targets = {"Opening": 1.5, "A hit": 1.5, "`gc` that keeps them": 15}
    targets |= dict.fromkeys(["`gc` that removes them", "`save`", "`load`"])
    for (what, most), large, small in zip(targets.items(), *times, strict=True):
        yield Figure(what, large * 1e3, "ms", "with 10,000", small * 1e3, max_ratio=most)
