"""The six rules of docs/store.md."""

import errno
import os
import shutil
import time

import numpy as np
import pytest

import arena
from arena._host import syncing
from arena.store import Store, _digests
from tests.core.support import MiB, run_python
from tests.store.support import (
    DAMAGE,
    SIZE,
    bytes_read,
    child,
    counts,
    elsewhere,
    file_with,
    files,
    has,
    mapped,
    rewrite,
    weight,
)

W = weight(0)


def test_1_a_recipe_is_computed_once_across_restarts(ctx, store, tmp_path):
    assert has(store.keep(mapped(ctx, tmp_path / "w", W).T * 2), W.T * 2)
    code = """
import arena
store = arena.Store("store")
store.keep(arena.Context().map_file("w", "f4", (64, 64)).T * 2)
print(store.stats().hits, store.stats().misses, *{"onnx", "onnx_ir"} & set(sys.modules))
"""
    assert run_python(code, cwd=tmp_path).stdout.split() == ["1", "0"]


def test_1_any_change_to_a_recipe_misses(ctx, store, tmp_path):
    def variants(x):
        plain = [x.T, x[::-1], x[1:], x[:-1], x.astype("f2"), x.astype("f8"), x + 1, x - 1, 1 - x]
        return [*plain, x * 0.0, x * -0.0, x * 2, x * np.float64(2), np.exp(x), x + x.T]

    for _ in range(2):
        for blob, array in zip(variants(mapped(ctx, tmp_path / "w", W)), variants(W), strict=True):
            assert has(store.keep(blob), array)
    assert counts(store) == (15, 15)


def test_1_another_numpy_misses_only_where_it_can_change_bits(ctx, store, monkeypatch):
    store.save("name", {"exp": np.exp(ctx.put(W)), "transposed": ctx.put(W).T})
    monkeypatch.setattr(np, "__version__", "99.0")
    store.keep(ctx.put(W).T)
    assert counts(store) == (1, 2)
    store.keep(np.exp(ctx.put(W)))
    assert counts(store) == (1, 3)


def test_1_other_parts_and_dtypes_of_one_file_are_told_apart(ctx, store, tmp_path):
    W.tofile(tmp_path / "w")
    for dtype, count, start in [("f4", 2000, 0), ("f4", 2000, 4), ("i4", 2000, 0), ("f4", 1999, 0)]:
        blob = ctx.map_file(tmp_path / "w", dtype, count, start)
        assert has(store.keep(-blob), -np.frombuffer(W.tobytes(), dtype, count, start))


def test_1_a_rewritten_source_misses_though_size_and_time_are_restored(ctx, store, tmp_path):
    path = tmp_path / "w"
    blob = mapped(ctx, path, W)
    for at in range(5000, 5003):
        store.keep(blob.T)
        rewrite(path, at)
        with pytest.raises(arena.FormatError, match="rewritten"):
            store.keep(blob.T)
        blob = mapped(ctx, path)
        assert has(store.keep(blob.T), np.fromfile(path, "f4").reshape(64, 64).T)


def test_1_a_digest_is_not_taken_within_the_tick_of_the_last_write(tmp_path):
    (tmp_path / "w").write_bytes(b"new")
    status = (tmp_path / "w").stat()
    _digests.wait_for_tick(status)
    assert time.time_ns() - status.st_ctime_ns >= 20_000_000


def test_1_adopted_memory_is_hashed_once_in_each_call(ctx, store, monkeypatch):
    array, read, chunks = W.copy(), [], arena.Blob.chunks
    monkeypatch.setattr(arena.Blob, "chunks", lambda blob: read.append(blob) or chunks(blob))
    blob = ctx.adopt(array.view())
    store.save("rows", {str(row): blob[row] for row in range(8)})
    assert read == [blob]
    array += 1
    assert has(store.keep(blob[0]), W[0] + 1)


def test_1_a_source_that_changes_while_it_is_read_leaves_no_entry(
    ctx, store, tmp_path, monkeypatch
):
    blob, write_to = mapped(ctx, tmp_path / "w", W).T, arena.Blob.write_to
    monkeypatch.setattr(
        arena.Blob, "write_to", lambda *args: (rewrite(tmp_path / "w"), write_to(*args))
    )
    with pytest.raises(arena.FormatError, match="rewritten"):
        store.keep(blob)
    assert store.stats().stored_bytes == 0


def test_1_a_source_that_was_only_copied_moved_or_put_hits(ctx, store, tmp_path):
    store.keep(mapped(ctx, tmp_path / "w", W).T)
    store.keep(mapped(ctx, shutil.copy(tmp_path / "w", tmp_path / "copy")).T)
    store.keep(mapped(ctx, (tmp_path / "w").rename(tmp_path / "moved")).T)
    store.keep(ctx.put(W).T)
    store.keep(ctx.adopt(W).T)
    assert counts(store) == (4, 1)


def test_1_a_recipe_without_a_key_is_stored_by_its_bytes(ctx, store, folder):
    def scaled(factor):
        step = np.frompyfunc(lambda item: item * factor, 1, 1)
        return ctx.put(W[:2])._apply(lambda x: step(x).astype("f4"), [ctx.put(W[:2])], {})[0]

    for factor in (2, 4, 2):
        assert has(store.keep(scaled(factor)), W[:2] * factor)
    assert (counts(store), len(files(folder))) == ((0, 3), 2)


def test_2_a_hit_reads_and_writes_no_weight(ctx, store, folder, on_disk):
    def keep_all(store, ctx):
        blob = mapped(ctx, on_disk / "w")
        store.keep(store.keep(blob.T) + 1)
        store.save("name", {"plain": blob, "again": blob.T})
        store.load(ctx, "name")

    def again():
        other, before = Store(folder), bytes_read()
        keep_all(other, arena.Context())
        return bytes_read() - before, counts(other)

    weight(0, 8192).tofile(on_disk / "w")
    keep_all(store, ctx)
    inodes = [path.stat().st_ino for path in files(folder)]
    read, hits_and_misses = elsewhere(again)
    assert read < MiB // 2
    assert hits_and_misses == (4, 0)
    assert [path.stat().st_ino for path in files(folder)] == inodes


@pytest.mark.parametrize("rows", [1, 8192])
def test_3_bytes_are_synced_before_they_are_named(ctx, store, folder, monkeypatch, rows):
    """A power cut keeps only what was synced: of a file its bytes, of a folder its names."""
    synced, unsynced_folders, fsync, rename = set(), set(), os.fsync, os.rename

    def note_sync(descriptor):
        fsync(descriptor)
        synced.add(inode := os.fstat(descriptor).st_ino)
        unsynced_folders.discard(inode)

    def check_rename(source, target):
        assert os.stat(source).st_ino in synced
        synced.discard(os.stat(source).st_ino)
        assert not unsynced_folders or "files" in target
        rename(source, target)
        unsynced_folders.add(os.stat(os.path.dirname(target)).st_ino)

    monkeypatch.setattr(os, "fsync", note_sync)
    monkeypatch.setattr(os, "rename", check_rename)
    store.save("name", {"a": ctx.put(weight(1, rows)), "b": ctx.put(weight(2, rows)).T})
    assert not unsynced_folders
    assert {
        folder.stat().st_ino,
        folder.parent.stat().st_ino,
        (folder / "names").stat().st_ino,
    } <= synced


def test_3_many_small_tensors_are_synced_at_once_before_any_is_named(
    ctx, store, folder, monkeypatch
):
    seen, sync_file_system = [], syncing._sync_file_system

    def note_sync(path):
        seen.append((len(list(folder.glob("work/*/*"))), files(folder)))
        return sync_file_system(path)

    monkeypatch.setattr(syncing, "_sync_file_system", note_sync)
    store.save("name", {str(number): ctx.put(np.int32(number)) for number in range(100)})
    assert seen == [(100, [])]


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("is_held", [True, False])
def test_4_damage_is_a_miss(ctx, store, folder, damage, is_held):
    old = store.keep(ctx.put(W).T)
    ctx.gc([old] * is_held)
    damage(file_with(folder, W.T))
    if is_held:
        with pytest.raises(arena.FormatError, match="deleted or changed"):
            old.numpy()
    assert has(store.keep(ctx.put(W).T), W.T)
    assert (counts(store), store.stats().stored_bytes) == ((0, 2), SIZE)
    assert not is_held or has(old, W.T)
    store.verify()


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_4_a_damaged_name_raises_until_it_is_saved_again(ctx, store, folder, damage):
    blobs = {"good": ctx.put(weight(1)), "bad": ctx.put(W)}
    store.save("hurt", blobs)
    store.save("whole", {"good": blobs["good"]})
    damage(file_with(folder, W))
    with pytest.raises(arena.FormatError, match=r"'hurt'.*'bad'"):
        store.load(ctx, "hurt")
    assert ctx.stats().live_blobs == 2
    with pytest.raises(arena.FormatError, match="'hurt'") as caught:
        store.verify()
    assert "whole" not in str(caught.value)
    store.save("hurt", blobs)
    store.verify()
    assert has(store.load(ctx, "hurt")["bad"], W)


def test_4_a_miss_outlasts_the_tick_of_a_slow_clock(ctx, store, folder, monkeypatch):
    exact, tick = os.stat_result.st_ctime_ns, 10_000_000
    slow = property(lambda status: exact.__get__(status) // tick * tick + 1)
    monkeypatch.setattr(os.stat_result, "st_ctime_ns", slow)
    for _ in range(10):
        assert has(store.keep(ctx.put(W)), W)
        rewrite(*files(folder))
    assert counts(store) == (0, 10)


def test_4_verify_finds_damage_that_left_no_trace(ctx, store, folder, monkeypatch):
    monkeypatch.setattr(os.stat_result, "st_ctime_ns", property(lambda status: 1))
    store.keep(ctx.put(W).T)
    store.save("name", {"w": ctx.put(W)})
    for path in files(folder):
        rewrite(path)
    store.load(ctx, "name")
    with pytest.raises(arena.FormatError, match="'name'"):
        store.verify()
    assert store.stats().stored_bytes == SIZE
    with pytest.raises(arena.FormatError):
        store.load(ctx, "name")
    assert has(store.keep(ctx.put(W).T), W.T)


def test_5_the_least_recently_used_go_first(ctx, folder):
    store = Store(folder, limit="48KiB")
    for number in (0, 1, 2, 0, 3, 4):
        store.keep(ctx.put(weight(number)))
        ctx.gc([])
        assert sum(path.stat().st_size for path in files(folder)) <= 3 * SIZE
    assert [number for number in range(5) if file_with(folder, weight(number))] == [0, 3, 4]
    assert Store(folder, limit=SIZE).stats().stored_bytes == SIZE
    assert file_with(folder, weight(4))


def test_5_a_full_store_says_what_holds_it_and_evicts_nothing_in_vain(ctx, folder):
    store = Store(folder, limit=3 * SIZE)
    store.save("pirate", {"w": ctx.put(weight(0))})
    store.keep(ctx.put(weight(1)))
    ctx.gc([])

    def hold(pipe):
        pipe.send(bool(store.keep(ctx.put(weight(2))).alive))
        pipe.recv()

    with child(hold) as other:
        other.receive()
        before, large = files(folder), ctx.put(weight(3, 128))
        for call in (lambda: store.keep(large), lambda: store.save("pirate", {"w": large})):
            with pytest.raises(arena.BudgetExceededError) as caught:
                call()
            assert "'pirate' keeps 16,384" in str(caught.value)
            assert f"process {other.pid} holds 16,384" in str(caught.value)
        assert (files(folder), os.listdir(folder / "work")) == (before, [])
    assert has(store.keep(large), weight(3, 128))
    assert has(store.load(ctx, "pirate")["w"], weight(0))
    assert has(store.keep(large.T.T), weight(3, 128))  # Equal bytes need no room.


def test_5_what_can_never_fit_is_refused_before_it_is_computed(ctx, folder):
    with pytest.raises(arena.BudgetExceededError, match="alone takes"):
        Store(folder, "1MiB").keep(ctx.put(W).broadcast_to((1 << 30, 64, 64)))


def test_5_a_save_does_not_evict_its_own_tensors(ctx, folder):
    store = Store(folder, limit=2 * SIZE)
    with pytest.raises(arena.BudgetExceededError):
        store.save("name", {str(number): ctx.put(weight(number)) for number in range(3)})
    assert store.names() == []
    assert store.gc().freed_bytes == 2 * SIZE


@pytest.mark.parametrize("end", ["gc", "rollback", "close", "eager"])
def test_6_a_hold_ends_when_its_blob_is_freed(store, folder, end):
    ctx = arena.Context(eager=end == "eager")
    checkpoint = ctx.checkpoint() if end == "rollback" else None
    kept = store.keep(ctx.put(W))
    assert store.gc().freed_blobs == 0
    if end == "eager":
        del kept
    else:
        {"gc": lambda: ctx.gc([]), "rollback": lambda: ctx.rollback(checkpoint)}.get(
            end, ctx.close
        )()
        with pytest.raises(arena.StaleBlobError):
            kept.numpy()
    assert elsewhere(lambda: Store(folder).gc()) == arena.Collection(1, SIZE, 0)


@pytest.mark.parametrize("view_of", [arena.Blob.numpy, np.from_dlpack])
@pytest.mark.parametrize("rows", [1, 256])
def test_6_a_view_holds_its_entry_while_it_lives(ctx, store, view_of, rows):
    view = view_of(store.keep(ctx.put(weight(0, rows))))
    ctx.gc([])
    assert store.gc().freed_blobs == 0
    assert np.array_equal(view, weight(0, rows))
    del view
    assert store.gc().freed_blobs == 1


def test_6_each_loaded_blob_has_a_hold_of_its_own(ctx, store, folder):
    store.save("name", {"a": ctx.put(weight(0)), "b": ctx.put(weight(1))})
    lazy = Store(folder).load(ctx, "name")["a"].T
    store.remove("name")
    assert store.gc().freed_blobs == 0
    ctx.gc(lazy)
    assert store.gc().freed_blobs == 1
    assert has(lazy, weight(0).T)


def test_6_a_hold_ends_though_the_disk_refused_to_record_that(ctx, store, folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def release_three():
        for number in range(3):
            store.keep(ctx.put(weight(number)))
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", refuse)
            ctx.gc([])

    release_three()
    assert store.gc().freed_blobs == 3
    release_three()
    store.keep(ctx.put(weight(3)))
    assert elsewhere(lambda: Store(folder).gc().freed_blobs) == 3


def test_6_a_hold_ends_with_its_process(ctx, store, folder):
    def hold(pipe):
        pipe.send(bool(store.keep(ctx.put(W)).alive))
        pipe.recv()

    with child(hold) as other:
        other.receive()
        (folder / "index.sqlite").unlink()
        assert store.gc().freed_blobs == 0
    assert store.gc().freed_blobs == 1
    assert os.listdir(folder / "holds") == []


def test_6_after_a_fork_parent_and_child_each_have_their_holds(ctx, store):
    parents, childs = store.keep(ctx.put(weight(0))), store.keep(ctx.put(weight(1)))

    def keep_one(pipe):
        pipe.recv()
        ctx.gc(childs)
        pipe.send(has(childs, weight(1)))
        pipe.recv()

    with child(keep_one) as other:
        ctx.gc(parents)
        assert store.gc().freed_blobs == 0
        other.pipe.send("go")
        assert other.receive()
        assert store.gc().freed_blobs == 0
    assert store.gc().freed_blobs == 1
    assert has(parents, weight(0))
