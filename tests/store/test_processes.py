"""Many users of one store at once."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

import arena
from arena.store import Store
from arena.store.entries import entries_of
from tests.store.support import SIZE, child, counts, files, has, weight

SECONDS = float(os.environ.get("ARENA_STRESS_SECONDS", 0))


@pytest.mark.parametrize("count", [1, 128])
def test_processes_that_start_together_make_one_store_and_compute_once(ctx, folder, count):
    def keep(pipe):
        parts = ctx.put(weight(0, 8192)).reshape(count, -1, 64)
        pipe.recv()
        store = Store(folder)
        store.save("name", {str(number): parts[number].T for number in range(count)})
        assert has(store.load(ctx, "name")["0"], weight(0, 8192 // count).T)
        return store.stats().misses

    with ExitStack() as stack:
        children = [stack.enter_context(child(keep)) for _ in range(4)]
        for each in children:
            each.pipe.send("go")
        assert sum(each.receive() for each in children) == count


def test_threads_compute_once(ctx, store):
    blob = ctx.put(weight(0, 8192))
    with ThreadPoolExecutor(4) as pool:
        kept = list(pool.map(lambda _: store.keep(blob.T), range(8)))
    assert all(has(each, weight(0, 8192).T) for each in kept)
    assert counts(store) == (7, 1)


def test_nobody_waits_for_a_dead_writer_even_if_its_child_lives(store, folder):
    entries = entries_of(store)
    reading, writing = os.pipe()

    def write_for_ever(pipe):
        with entries.claim(b"key", entries.hold()) as claim:
            claim.path.write_text("half")
            if not os.fork():
                os.close(writing)
                os.read(reading, 1)
                os._exit(0)
            pipe.send("writing")
            pipe.recv()

    def obtain(key):
        with entries.claim(key, entries.hold()) as claim:
            claim.path.write_text(str(key))
            return claim.publish()

    with ThreadPoolExecutor(1) as pool, open(reading), open(writing, "w"):
        with child(write_for_ever) as writer:
            writer.receive()
            waiting = pool.submit(obtain, b"key")
            obtain(b"another key")
            store.gc()
            time.sleep(0.05)
            assert not waiting.done()
            assert [path.read_text() for path in folder.glob("work/*/*")] == ["half"]
        assert waiting.result(timeout=30).path.read_text() == "b'key'"
    assert os.listdir(folder / "work") == []


def test_a_fork_amid_other_threads_calls_leaves_a_working_store(ctx, store):
    stop = threading.Event()

    def churn():
        with arena.Context() as own:
            while not stop.is_set():
                store.keep(own.put(weight(1)).T)
                own.gc([])
                store.gc()

    with ThreadPoolExecutor(1) as pool:
        churning = pool.submit(churn)
        try:
            for _ in range(5):
                with child(lambda _: has(store.keep(ctx.put(weight(1)).T), weight(1).T)) as other:
                    assert other.receive()
        finally:
            stop.set()
        churning.result()


def test_a_call_from_amid_another_raises_and_does_not_wait_for_itself(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="signal handler"):
        patch.setattr(os, "listdir", lambda _: store.stats())
        store.names()
    assert store.names() == []


def act_at_random(folder, me, limit, steps):
    """Only this worker changes its own names, so it knows what they must hold. Gives them."""
    chosen, ctx, store = random.Random(me), arena.Context(), Store(folder, limit)
    model, held, end = {}, [], time.monotonic() + SECONDS

    def load(name):
        blobs = store.load(ctx, name)
        # Each tensor is named after its value, and each set has three.
        assert len(blobs) == 3 and all(has(blobs[text], weight(int(text)).T) for text in blobs)
        held.append((int(text := chosen.choice(list(blobs))), blobs[text]))
        return sorted(map(int, blobs))

    while (steps := steps - 1) > 0 or time.monotonic() < end:
        name, numbers = f"{me}.{chosen.randrange(2)}", sorted(chosen.sample(range(30), 3))
        with suppress(arena.BudgetExceededError):
            match chosen.choice(["keep", "keep", "save", "save", "remove", "peek", "gc", "verify"]):
                case "keep":
                    held.append((numbers[0], store.keep(ctx.put(weight(numbers[0])).T)))
                case "save":
                    store.save(name, {str(each): ctx.put(weight(each)).T for each in numbers})
                    model[name] = numbers
                case "remove" if model.pop(name, None):
                    store.remove(name)
                case "peek":
                    with suppress(KeyError):
                        load(chosen.choice(store.names() or [""]))
                case "gc":
                    store.gc()
                case "verify":
                    store.verify()
        assert [name for name in store.names() if name.startswith(f"{me}.")] == sorted(model)
        assert name not in model or load(name) == model[name]
        assert all(has(blob, weight(number).T) for number, blob in held)
        assert limit is None or store.stats().stored_bytes <= limit
        ctx.gc(held := held[-3:])
    ctx.close()
    return model


@pytest.mark.parametrize("limit", [None, 16 * SIZE])
@pytest.mark.parametrize("steps", [25, pytest.param(300, marks=pytest.mark.ci)])
def test_processes_and_threads_agree_with_a_model(ctx, folder, limit, steps):
    def two_threads(first):
        with ThreadPoolExecutor(2) as pool:
            one, two = pool.map(
                lambda me: act_at_random(folder, me, limit, steps), (first, first + 1)
            )
        return one | two

    model = {}
    with ExitStack() as stack:
        for each in [stack.enter_context(child(lambda _, n=n: two_threads(n))) for n in (0, 2, 4)]:
            model |= each.receive()
    store = Store(folder)
    store.verify()
    store.gc()
    assert {name: sorted(map(int, store.load(ctx, name))) for name in store.names()} == model
    assert len(files(folder)) * SIZE == store.stats().stored_bytes
    assert len(files(folder)) == len({number for numbers in model.values() for number in numbers})
