"""Whether memray, which users profile with, sees the memory that arena really takes."""

import numpy as np

import arena
from benchmarks.harness import Figure, MiB, benchmark, isolated


def fill_and_collect(blob_size):
    array = np.ones(blob_size // 8, np.int64)
    with arena.Context() as ctx:
        for round_number in range(4):
            for index in range(128 * MiB // blob_size):
                array[:2] = round_number, index
                ctx.put(array)
            ctx.gc([])


@benchmark
def peak():
    """Four rounds of putting 128 MiB and collecting it. If memray missed arena's allocations, its
    peak would be near 0; if it missed the frees, near 512 MiB.
    """
    for blobs, size in (("4 MiB", 4 * MiB), ("16 KiB", 16 * 1024)):
        run = isolated(fill_and_collect, size, memray=True)
        grown = (run.peak - run.idle) / MiB
        what = f"memray's peak, with blobs of {blobs}"
        yield Figure(what, run.traced / MiB, "MiB", "growth of resident memory", grown)
