"""Rule 7 of docs/lifetime.md, when the system fails or the user interrupts."""

import ctypes
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import arena
from tests.core.support import KiB, MiB, holds, pattern, run_python

LARGE = 256 * KiB


def calls(ctx, kept, folder):
    """One of every call that can allocate, map, read or write."""

    def put(number, size):
        kept[number] = ctx.put(pattern(number, size))

    def speculate():
        with ctx.speculate():
            ctx.put(pattern(99, LARGE))

    def write(blob):
        with open(folder / "out", "wb") as file:
            blob.write_to(file, 0)

    for number, size in enumerate([KiB, 160 * KiB, LARGE] * 3):
        yield lambda number=number, size=size: put(number, size)
    yield lambda: put(2, LARGE)
    yield lambda: ctx.build(LARGE, "u1", lambda out: out.fill(1))
    yield lambda: kept.update({50: ctx.map_file(folder / "in", "u1", LARGE)})
    yield speculate
    for blob in list(kept.values())[::3]:
        lazy = blob.reshape(32, -1).T + 1
        yield from (blob.numpy, blob.lend, lazy.materialize)
        yield lambda blob=blob: blob + np.uint8([1])
        yield lambda lazy=lazy: write(lazy)
    yield lambda: ctx.gc(kept)


def fail_each_call_in_turn(folder):
    """Runs in a process that has tests/c/faults.c preloaded."""
    fail_after = ctypes.CDLL(None).fail_after
    pattern(50, LARGE).tofile(folder / "in")
    for fault in itertools.count(1):
        kept, remaining = {}, fault
        with arena.Context(MiB, folder) as ctx:
            for call in calls(ctx, kept, folder):
                before = ctx.stats().live_blobs
                fail_after(remaining)
                try:
                    call()
                except (arena.ArenaError, OSError):
                    assert remaining and ctx.stats().live_blobs == before
                remaining = fail_after(0)
                if not remaining:
                    break
            ctx.verify()
            assert all(holds(blob, number) for number, blob in kept.items())
        if remaining:
            return fault - 1


@pytest.mark.ci
def test_each_allocation_mapping_read_and_write_fails_in_turn(tmp_path):
    shim, source = tmp_path / "faults.so", Path(__file__).parents[1] / "c" / "faults.c"
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-DPRELOAD"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", shim], check=True)
    code = f"from {__name__} import *; print(fail_each_call_in_turn(Path.cwd()))"
    process = run_python(code, cwd=tmp_path, env=os.environ | {"LD_PRELOAD": str(shim)})
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) > 50


def interrupt_at(moment, call):
    """Raise KeyboardInterrupt where Python would: as a function starts, or a C function returns."""

    def count(frame, event, argument):
        nonlocal moment
        if event in ("call", "c_return") and (moment := moment - 1) == 0:
            raise KeyboardInterrupt

    try:
        sys.setprofile(count)
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return moment <= 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda ctx, kept, checkpoint: ctx.gc(kept),
        lambda ctx, kept, checkpoint: ctx.rollback(checkpoint),
        lambda ctx, kept, checkpoint: (kept[0][::-1] + 1).materialize(),
        lambda ctx, kept, checkpoint: ctx.put(pattern(9, LARGE)).numpy(),
    ],
    ids=["gc", "rollback", "materialize", "put"],
)
def test_an_interrupt_at_any_moment_leaves_the_context_whole(call):
    for moment in itertools.count(1):
        with arena.Context() as ctx:
            kept = [ctx.put(pattern(number)) for number in range(3)]
            checkpoint = ctx.checkpoint()
            doomed = [ctx.put(pattern(number)) for number in range(3, 6)]
            interrupted = interrupt_at(moment, lambda: call(ctx, kept, checkpoint))  # noqa: B023
            ctx.verify()
            assert len({blob.alive for blob in doomed}) == 1
            assert all(holds(b, n) for n, b in enumerate(kept + doomed) if n < 3 or b.alive)
        assert ctx.stats().resident_bytes == 0
        if not interrupted:
            break
    assert moment > 10


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_leaves_no_checkpoint_open(ctx):
    for moment in itertools.count(1):
        older = ctx.put(1)
        interrupted = interrupt_at(moment, lambda: older + np.ones(2))  # noqa: B023
        ctx.gc([])
        assert not older.alive
        if not interrupted:
            break
