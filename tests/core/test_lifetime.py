"""Rules 1 to 5 of docs/lifetime.md, and eager mode."""

import collections
import functools
import gc
import types
import weakref

import numpy as np
import pytest

import arena
from tests.core.support import KiB, MiB, holds, pattern, resident, run_python


@pytest.mark.parametrize("cause", ["gc", "rollback", "close"])
def test_a_stale_handle_says_what_freed_it_and_its_view_still_reads(ctx, cause):
    checkpoint = ctx.checkpoint()
    blob = ctx.put(pattern(1))
    view, stream = blob.numpy(), blob.chunks()
    getattr(ctx, cause)(*{"gc": [[]], "rollback": [checkpoint], "close": []}[cause])
    for use in blob.numpy, blob.lend, blob.materialize, blob.transpose, stream.__next__:
        with pytest.raises(arena.StaleBlobError, match=cause):
            use()
    assert not blob.alive and np.array_equal(view, pattern(1))
    assert ctx.stats().pinned_bytes == view.size
    del view
    assert ctx.stats().pinned_bytes == 0


def test_a_view_outlives_its_context():
    view = arena.Context().put(pattern(1)).numpy()
    gc.collect()
    assert np.array_equal(view, pattern(1))


def test_finalizers_can_use_a_context_that_dies_in_the_same_cycle():
    code = """
import gc, arena

class Loader:
    def __init__(self):
        self.ctx, self.cycle = arena.Context(), self
        self.checkpoint, self.weight = self.ctx.checkpoint(), self.ctx.put(7)

    def __del__(self):
        print(self.weight.numpy())
        self.ctx.rollback(self.checkpoint)
        self.ctx.close()

Loader()
gc.collect()
"""
    process = run_python(code)
    assert (process.returncode, process.stdout, process.stderr) == (0, "7\n", "")


def test_a_closed_context_refuses_new_work(ctx):
    ctx.close()
    for call in ctx.checkpoint, lambda: ctx.put(1), lambda: ctx.adopt(1), lambda: ctx.gc([]):
        with pytest.raises(arena.ArenaError, match="closed"):
            call()
    assert ctx.stats().resident_bytes == 0


def test_rollback_spares_an_older_blob_that_put_returned_again(ctx):
    older = ctx.put(pattern(1))
    before = ctx.stats()
    with ctx.speculate():
        assert ctx.put(pattern(1)) == older
        younger = ctx.put(pattern(2, 100 * KiB))
    assert holds(older, 1) and not younger.alive
    assert ctx.stats().resident_bytes == before.resident_bytes


def test_commit_hands_blobs_to_the_enclosing_checkpoint(ctx):
    with ctx.speculate() as outer:
        middle, inner = ctx.checkpoint(), ctx.checkpoint()
        blob = ctx.put(1)
        ctx.commit(middle)
        with pytest.raises(arena.ArenaError, match="closed"):
            ctx.rollback(inner)
        assert blob.alive
    assert not blob.alive
    with pytest.raises(arena.ArenaError, match="closed"):
        ctx.commit(outer)


def test_gc_inside_a_checkpoint_frees_only_what_rollback_would(ctx):
    older = ctx.put(1)
    with ctx.speculate():
        outer = ctx.put(2)
        with ctx.speculate():
            ctx.put(1), ctx.put(2)
            kept, dropped = ctx.put(3), ctx.put(4)
            assert ctx.gc([kept]).freed_blobs == 1
            assert older.alive and outer.alive and kept.alive and not dropped.alive
        assert outer.alive and not kept.alive


def test_gc_compacts_around_views_and_gives_the_pages_back(ctx):
    noise = pattern(0, 64 * KiB)
    blobs = [ctx.put(noise[i : i + 20 * KiB]) for i in range(4000)]
    views = [blob.numpy() for blob in blobs[::100]]
    before = resident()
    collection = ctx.gc(blobs[::10])
    assert (collection.freed_blobs, collection.freed_bytes) == (3600, 3600 * 20 * KiB)
    assert collection.moved_bytes > 0 and resident() < before - 60 * MiB
    assert ctx.stats().resident_bytes < 1.4 * ctx.stats().live_bytes
    assert [v.ctypes.data for v in views] == [b.numpy().ctypes.data for b in blobs[::100]]
    for i in range(0, 4000, 10):
        assert ctx.put(noise[i : i + 20 * KiB]) == blobs[i]


class Attributes:
    def __init__(self, value):
        self.value = value

    def method(self):
        pass


class Slots:
    __slots__ = ("__hidden",)

    def __init__(self, value):
        self.__hidden = value


def in_cycle(blob):
    cycle = [blob]
    cycle.append(cycle)
    return cycle


def in_array(blob, dtype):
    array = np.zeros((2, 2), dtype)
    array[1, 1] = (0, blob)
    return array


FOLLOWED = [
    lambda b: b,
    lambda b: ({frozenset([b]): 0},),
    lambda b: collections.deque([{0: b}.values()]),
    lambda b: types.MappingProxyType({0: b}),
    lambda b: lambda: b,
    lambda b: lambda default=b: None,
    lambda b: functools.partial(print, b),
    lambda b: Attributes(b).method,
    lambda b: in_array(b, "O"),
    lambda b: in_array(b, "i4,O"),
    lambda b: functools.reduce(lambda inner, _: [inner], range(50_000), b),
    lambda b: (b + 1).T,
    Slots,
    in_cycle,
]
NOT_FOLLOWED = [
    lambda b: type("Class", (), {"value": b})(),
    lambda b: (module := types.ModuleType("m"), setattr(module, "value", b)),
    lambda b: eval("lambda: value", {"value": b}),
    lambda b: [(b for _ in range(1))],
    lambda b: weakref.ref(b),
    lambda b: (b.id, b.context, b.numpy(), b.lend()),
]


@pytest.mark.parametrize("wrap", FOLLOWED)
def test_marking_follows(ctx, wrap):
    roots = wrap(blob := ctx.put(1))
    ctx.gc(roots)
    path = ctx.why_alive(blob, roots)
    assert blob.alive and path[0] is roots and path[-1] is blob


@pytest.mark.parametrize("wrap", NOT_FOLLOWED)
def test_marking_does_not_follow(ctx, wrap):
    roots = wrap(blob := ctx.put(1))
    assert ctx.why_alive(blob, roots) is None
    ctx.gc(roots)
    assert not blob.alive


def test_marking_ignores_stale_and_foreign_handles_and_refuses_iterators(ctx):
    with ctx.speculate():
        stale = ctx.put(1)
    blob, foreign = ctx.put(2), arena.Context().put(3)
    with pytest.raises(TypeError, match="iterator"):
        ctx.gc(iter([blob]))
    assert ctx.gc([stale, foreign, blob]).freed_blobs == 0


def test_a_tracer_replaces_the_walk_and_its_failure_frees_nothing(ctx):
    class Module:
        pass

    class Special(Module):
        pass

    arena.register_tracer(Module, lambda module: ([ctx.get(id)] for id in module.ids))
    module = Special()
    blobs = [ctx.put(i) for i in range(5)]
    module.ignored, module.ids = blobs, [blobs[0].id, "no id"]
    with pytest.raises(TypeError):
        ctx.gc(module)
    assert all(blob.alive for blob in blobs)
    module.ids = [blob.id for blob in blobs[:3]]
    ctx.gc(module)
    assert [blob.alive for blob in blobs] == [True] * 3 + [False] * 2


def test_eager_frees_with_the_last_handle_lazy_blob_or_lent_buffer():
    with arena.Context(eager=True) as ctx:
        blob = ctx.put(pattern(1, MiB))
        id, lazy, buffer, view = blob.id, blob + 1, blob.lend(), blob.numpy()
        del blob, lazy
        assert ctx.stats().live_blobs == 1
        del buffer
        assert ctx.stats().live_blobs == 0 and np.array_equal(view, pattern(1, MiB))
        with pytest.raises(arena.StaleBlobError):
            ctx.get(id)
        del view
        assert ctx.stats().resident_bytes == 0


def test_eager_compacts_without_a_gc():
    with arena.Context(eager=True) as ctx:
        noise = pattern(0, 64 * KiB)
        blobs = [ctx.put(noise[i : i + 20 * KiB]) for i in range(3000)][::10]
        assert ctx.stats().resident_bytes < 2.2 * ctx.stats().live_bytes
        assert np.array_equal(blobs[-1], noise[2990 : 2990 + 20 * KiB])


def test_eager_survives_pythons_collector_in_the_middle_of_any_call():
    thresholds, freed = gc.get_threshold(), []
    with arena.Context(eager=True) as ctx:
        gc.set_threshold(1)
        try:
            for number in range(300):
                in_cycle(ctx.put(pattern(number % 3)) + 1)
                in_cycle(ctx.adopt(pattern(9), lambda: freed.append(ctx.put(0).id)))
                assert holds(ctx.put(pattern(number % 3)), number % 3)
        finally:
            gc.set_threshold(*thresholds)
        gc.collect()
        assert ctx.stats().live_blobs == 0 and len(freed) == 300
        ctx.verify()
