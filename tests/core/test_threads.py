"""Rule 6 of docs/lifetime.md, and fork."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arena
from tests.core.support import KiB, holds, pattern, run_python


@pytest.fixture
def elsewhere():
    """Runs a call on one other thread."""
    with ThreadPoolExecutor(1) as worker:
        yield lambda function, *args: worker.submit(function, *args).result()


@pytest.mark.parametrize(
    "take", [lambda b: b.context.put(pattern(1)), lambda b: b.context.get(b.id), lambda b: b + 1]
)
def test_rollback_spares_what_another_thread_holds(ctx, elsewhere, take):
    theirs = elsewhere(ctx.checkpoint)
    with ctx.speculate():
        elsewhere(take, blob := ctx.put(pattern(1)))
    ctx.gc([])
    assert holds(blob, 1)
    with pytest.raises(arena.ArenaError, match="another thread"):
        ctx.rollback(theirs)
    elsewhere(ctx.rollback, theirs)
    assert ctx.stats().live_blobs == 0


def test_a_threads_exit_commits_its_checkpoints(ctx):
    made = []
    thread = threading.Thread(target=lambda: made.extend([ctx.checkpoint(), ctx.put(1)]))
    thread.start()
    thread.join()
    assert made[1].alive and ctx.gc([]).freed_blobs == 1


def test_a_blob_committed_while_another_thread_marks_is_not_lost(ctx, elsewhere):
    class Slow:
        pass

    checkpoint, blob = elsewhere(ctx.checkpoint), elsewhere(ctx.put, 1)
    arena.register_tracer(Slow, lambda _: [elsewhere(ctx.commit, checkpoint)])
    ctx.gc(Slow())
    assert blob.alive and ctx.gc([]).freed_blobs == 1


@pytest.mark.parametrize("options", [{}, {"eager": True}, {"budget": "12MiB"}], ids=str)
def test_eight_threads_put_speculate_and_collect(tmp_path, options):
    deadline = time.monotonic() + float(os.environ.get("ARENA_STRESS_SECONDS", 1))
    arrays = [pattern(n, size) for n in range(12) for size in (64, 30 * KiB, 500 * KiB)]
    kept = [None] * 8

    def work(me):
        choose, rounds = random.Random(me).choice, 0
        # On a busy machine the deadline may pass before a thread has had a turn.
        while rounds < 10 or time.monotonic() < deadline:
            with ctx.speculate() as checkpoint:
                array, other = choose(arrays), choose(arrays)
                blob = ctx.put(array)[::-1] + 1
                ctx.put(other)
                if choose([True, False]):
                    ctx.gc(blob)
                assert np.array_equal(blob, array[::-1] + 1)
                if choose([True, False]):
                    kept[me] = (blob, array)
                    ctx.commit(checkpoint)
            if rounds % 5 == 0:
                ctx.gc(kept)
            if kept[me]:
                assert np.array_equal(kept[me][0].operands[0], kept[me][1][::-1])
            rounds += 1

    with arena.Context(spill_dir=tmp_path, **options) as ctx, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
        ctx.verify()
        ctx.gc([])
        assert (ctx.stats().live_blobs, ctx.stats().resident_bytes) == (0, 0)


def test_parent_and_child_keep_their_spilled_blobs_whatever_the_other_does(tmp_path):
    code = """
import os, threading, arena
from tests.core.support import MiB, holds, pattern

ctx = arena.Context("4MiB", ".")
blobs = {n: ctx.put(pattern(n, MiB)) for n in range(12)}

def churn(numbers):
    for n in numbers:
        with ctx.speculate():
            ctx.put(pattern(n, MiB))

def go_own_way(parity):
    mine = {n: blob for n, blob in blobs.items() if n % 2 == parity}
    ctx.gc(mine)
    mine |= {n: ctx.put(pattern(n, MiB)) for n in range(100 + parity, 124, 2)}
    return mine

def check(mine):
    ctx.verify()
    assert all(holds(blob, n) for n, blob in mine.items())

busy = threading.Thread(target=churn, args=(range(1000, 1050),))
busy.start()
wait, go = os.pipe()
if (child := os.fork()) == 0:
    os.close(go)
    mine = go_own_way(0)
    os.read(wait, 1)
    check(mine)
    os._exit(0)
busy.join()
mine = go_own_way(1)
os.close(go)
assert os.waitpid(child, 0)[1] == 0
check(mine)
"""
    process = run_python(code, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
