"""What can become of a store's folder, and the format that later releases must read."""

import os
import random
import resource
import shutil
import sqlite3
import stat
import tempfile
from contextlib import closing
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import arena
from arena.store import Store, _names
from arena.store.entries import ForeignFolder
from tests.store.support import (
    DAMAGE,
    SIZE,
    bytes_read,
    child,
    counts,
    elsewhere,
    files,
    has,
    mapped,
    rewrite,
    weight,
)

W = weight(0)
NOBODY = 65534
VERSION_1 = Path(__file__).with_name("version_1")
IN_VERSION_1 = {
    "matrix": np.arange(12, dtype="f4").reshape(3, 4).T,
    "the same bytes": np.arange(12, dtype="f4").reshape(3, 4).T.copy().view("u1"),
    "重み\n": np.array(1.5, ml_dtypes.bfloat16),
    "empty": np.zeros((0, 2), ">i2"),
    "record": np.array([(1, [2, 3])], [("a", "u1"), ("b", "f2", 2)]),
}


def fill(store, ctx):
    store.save("name", {"w": ctx.put(W)})
    store.keep(ctx.put(W).T)
    ctx.gc([])


def assert_works(store, ctx):
    assert has(store.load(ctx, "name")["w"], W)
    assert has(store.keep(ctx.put(W).T), W.T)
    store.verify()
    assert store.stats().stored_bytes == 2 * SIZE
    ctx.gc([])
    assert (store.gc().freed_blobs, store.names()) == (1, ["name"])


def test_the_committed_store_of_version_1_opens(ctx, folder):
    store = Store(shutil.copytree(VERSION_1, folder))
    assert store.names() == ["../ünï'code", "nothing", "weights"]
    loaded = store.load(ctx, "weights")
    assert list(loaded) == list(IN_VERSION_1)
    assert all(has(loaded[name], array) for name, array in IN_VERSION_1.items())
    assert has(store.keep(ctx.put(np.arange(5, dtype="i8"))), np.arange(5, dtype="i8"))
    assert counts(store) == (1, 0)
    store.verify()
    ctx.gc([])
    assert store.gc() == arena.Collection(1, 40, 0)


@pytest.mark.parametrize("exists", [True, False])
def test_a_store_is_for_its_user_alone_and_its_files_are_sealed(ctx, folder, exists):
    if exists:
        folder.mkdir(0o755)
    fill(Store(folder), ctx)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in files(folder)} == {0o400}


@pytest.mark.parametrize(
    ("name", "cause"), [("thesis.tex", "no store"), ("arena-store-v2", "upgrade arena")]
)
def test_another_folder_or_a_newer_format_is_refused_untouched(folder, name, cause):
    folder.mkdir(0o755)
    (folder / name).touch()
    with pytest.raises(arena.FormatError, match=cause):
        Store(folder)
    with pytest.raises(NotADirectoryError):
        Store(folder / name)
    assert (os.listdir(folder), stat.S_IMODE(folder.stat().st_mode)) == ([name], 0o755)


def test_a_store_that_lost_its_marker_is_marked_again(ctx, store, folder):
    fill(store, ctx)
    (folder / "arena-store-v1").unlink()
    assert_works(Store(folder), ctx)
    assert (folder / "arena-store-v1").exists()


@pytest.mark.parametrize("part", [".", "files", "names", "holds", "work"])
def test_a_folder_that_is_deleted_under_an_open_store_is_made_again(ctx, store, folder, part):
    fill(store, ctx)
    shutil.rmtree(folder / part)
    fill(store, ctx)
    assert_works(store, ctx)


def test_a_folder_with_some_of_a_stores_names_is_refused(folder):
    for name in ("files", "names", "work"):
        (folder / name).mkdir(parents=True)
    with pytest.raises(ForeignFolder):
        Store(folder)


def test_an_index_of_a_newer_format_is_refused(folder):
    Store(folder)
    with closing(sqlite3.connect(folder / "index.sqlite")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(arena.FormatError, match="upgrade arena"):
        Store(folder)


def test_a_home_folder_and_a_change_of_directory_work(ctx, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    fill(Store("~/deep/a ?#% b"), ctx)
    store = Store("deep/a ?#% b/")
    monkeypatch.chdir("/")
    assert_works(store, ctx)


def garble(path):
    path.write_bytes(random.Random(0).randbytes(path.stat().st_size))


@pytest.mark.parametrize(
    "damage",
    [*DAMAGE.values(), garble, lambda path: path.write_bytes(b"")],
    ids=[*DAMAGE, "garbled", "emptied"],
)
@pytest.mark.parametrize("is_reopened", [True, False])
def test_a_lost_index_loses_no_name(ctx, store, folder, damage, is_reopened):
    fill(store, ctx)
    damage(folder / "index.sqlite")
    if is_reopened:
        elsewhere(lambda: assert_works(Store(folder), ctx))
    else:
        assert_works(store, ctx)


def test_no_changed_byte_of_the_index_gives_a_wrong_value(ctx, store, folder, tmp_path):
    arrays = [weight(number) for number in range(3)]
    blobs = [mapped(ctx, tmp_path / str(place), array).T for place, array in enumerate(arrays)]
    store.save("name", {str(place): blob for place, blob in enumerate(blobs)})
    index, chosen = (folder / "index.sqlite").read_bytes(), random.Random(0)
    places = [at for at, byte in enumerate(index) if byte and not 60 <= at < 64]  # Not the version.
    for at in chosen.sample(places, 25):
        (folder / "index.sqlite").unlink()
        (folder / "index.sqlite").write_bytes(index[:at] + chosen.randbytes(1) + index[at + 1 :])
        store = Store(folder)
        assert all(has(store.keep(blob), a.T) for blob, a in zip(blobs, arrays, strict=True))
        store.verify()
        assert (store.gc().freed_blobs, store.stats().stored_bytes) == (0, 3 * SIZE)


def test_keys_that_were_swapped_in_the_index_miss(ctx, store, folder):
    for number in range(2):
        store.keep(ctx.put(weight(number)).T)
    with closing(sqlite3.connect(folder / "index.sqlite")) as db, db:
        db.execute("UPDATE keys SET file = (SELECT min(file) FROM keys)")
    assert all(has(store.keep(ctx.put(weight(number)).T), weight(number).T) for number in range(2))


@pytest.mark.parametrize("at", [0, 67, -5])
def test_a_damaged_record_is_reported_and_harms_no_other_name(ctx, store, folder, at):
    store.save("hurt", {"w": ctx.put(W)})
    (record,) = (folder / "names").iterdir()
    fill(store, ctx)
    rewrite(record, at % record.stat().st_size)
    for call in (store.verify, lambda: store.load(ctx, "hurt")):
        with pytest.raises(arena.FormatError, match="its record"):
            call()
    store.remove("hurt")
    assert_works(store, ctx)


@pytest.mark.parametrize(
    ("file", "dtype", "shape"),
    [("../../outside", "|u1", [SIZE]), (None, "|O", [SIZE // 8]), (None, "|u1", [SIZE + 1])],
)
def test_a_record_reaches_no_bytes_but_those_of_its_files(ctx, store, folder, file, dtype, shape):
    store.keep(ctx.put(W))
    W.tofile(folder.parent / "outside")
    content = {"tensors": {"w": [0, dtype, shape]}}
    record = _names.encode("name", [file or files(folder)[0].name], content)
    (folder / "names" / _names.file_of("name")).write_bytes(record)
    with pytest.raises(arena.FormatError):
        store.load(ctx, "name")


def test_strays_stop_nothing_and_no_link_is_followed(ctx, store, folder, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / ("0" * 64)).write_text("precious")
    for part in ("", "files", "names", "holds", "work"):
        (folder / part / "notes.txt").write_text("stray")
        (folder / part / "sub").mkdir()
        (folder / part / "link").symlink_to(tmp_path / "outside")
        os.mkfifo(folder / part / "pipe")
    store = Store(folder)
    fill(store, ctx)
    assert_works(store, ctx)
    shutil.rmtree(folder / "files")
    (folder / "files").symlink_to(tmp_path / "outside")
    with pytest.raises(arena.FormatError, match="plain folder"):
        Store(folder)
    assert (tmp_path / "outside" / ("0" * 64)).read_text() == "precious"


def test_a_copy_of_a_store_hits_and_is_read_through_only_once(ctx, store, folder, tmp_path):
    fill(store, ctx)
    store.save("large", {"w": ctx.put(weight(1, 4096))})
    held = store.keep(ctx.put(W).T)
    copy = Store(shutil.copytree(folder, tmp_path / "copy"))
    for most in (2 << 20, 1 << 19):
        before = bytes_read()
        copy.load(ctx, "large")
        assert bytes_read() - before < most
    copy.remove("large")
    copy.keep(ctx.put(W).T)
    assert counts(copy) == (1, 0)
    ctx.gc(held)
    assert copy.gc().freed_blobs == 2
    assert has(held, W.T)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_read_only_store_gives_hits_and_holds_them(ctx, has_index):
    def set_writable(folder, is_writable):
        for path in [folder, *folder.rglob("*")]:
            path.chmod((0o555 if path.is_dir() else 0o444) | 0o200 * is_writable)

    def read(pipe):
        if os.geteuid() == 0:
            os.setuid(NOBODY)
        store = Store(folder, limit=1)
        assert has(store.load(ctx, "name")["w"], W) and has(store.keep(ctx.put(W)), W)
        assert not has_index or has(store.keep(ctx.put(W).T), W.T)
        assert (store.names(), store.stats().stored_bytes) == (["name"], 2 * SIZE)
        store.verify()
        for call in (lambda: Store(folder).keep(ctx.put(W + 1)), lambda: store.remove("name")):
            with pytest.raises(PermissionError):
                call()
        pipe.send("holding")
        pipe.recv()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        elsewhere(lambda: fill(Store(folder), ctx))
        if not has_index:
            (folder / "index.sqlite").unlink()
            for part in ("holds", "work"):  # As in an archive that has no empty folders.
                shutil.rmtree(folder / part)
        set_writable(folder, False)
        with child(read) as reader:
            reader.receive()
            set_writable(folder, True)
            Store(folder).remove("name")
            assert Store(folder).gc().freed_blobs == (not has_index)
        assert Store(folder).gc().freed_blobs == 1 + has_index


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_a_full_disk_fails_a_miss_cleanly_and_still_gives_hits(ctx, store, folder, room):
    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match="too large") as caught:
            store.save("name", {"w": ctx.put(weight(1, 8192))})
        assert caught.value.filename == str(folder)
        with pytest.raises(OSError, match="too large") as caught:
            store.save("long" * room + "other", {"w": ctx.put(W)})
        assert caught.value.filename == str(folder)
        assert os.listdir(folder / "work") == []
        kept = store.keep(ctx.put(W).T)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert store.gc().freed_blobs == 0 and has(kept, W.T)
        ctx.gc([])
        assert_works(store, ctx)

    fill(store, ctx)
    elsewhere(work)


def test_gc_forgets_the_digests_of_sources_that_are_gone(ctx, store, folder, on_disk):
    for number in range(3):
        store.keep(mapped(ctx, on_disk / str(number), weight(number)).T)
    (on_disk / "0").unlink()
    rewrite(on_disk / "1")
    store.gc()
    with closing(sqlite3.connect(folder / "index.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM digests").fetchall() == [(1,)]


@pytest.mark.parametrize("limit", [None, 2 * SIZE])
def test_entries_that_a_power_cut_took_from_the_index_still_count(ctx, folder, limit):
    store, index = Store(folder), folder / "index.sqlite"
    store.keep(ctx.put(weight(0)))
    synced = index.read_bytes()
    for seed in 1, 2:
        store.keep(ctx.put(weight(seed)))
    ctx.gc([])
    index.unlink()
    index.write_bytes(synced)
    index.chmod(0o600)
    store = Store(folder, limit)
    store.keep(ctx.put(weight(3)))
    on_disk = sum(path.stat().st_size for path in (folder / "files").iterdir())
    assert store.stats().stored_bytes == on_disk == (limit or 4 * SIZE)
