"""A store and other users, other machines, copies of it, and a disk that runs low."""

import errno
import fcntl
import gc
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

import arena
from arena.store import Store, _store
from arena.store.entries import entries_of, open_cache
from tests.store.support import (
    SIZE,
    child,
    cut,
    elsewhere,
    file_with,
    files,
    has,
    rewrite,
    weight,
)

NOBODY = 65534
MiB = 1 << 20


def name_a_variant(ctx, store):
    """Gives the names of its two weights."""
    entries = entries_of(store)
    with entries.hold() as hold, entries.claim(b"variant", hold, ".onnx") as claim:
        weights = [entries.keep(ctx.put(weight(number, 4096)), hold) for number in range(2)]
        claim.refer(*weights)
        claim.write(b"graph")
        entries.set_name("chat", claim.publish("note"))
    return [each.file for each in weights]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def as_a_reader(folder, work):
    """What `work(entries)` gives in a process that may read the store, and not write to it."""

    def read():
        if os.geteuid() == 0:
            os.setuid(NOBODY)
        return work(entries_of(Store(folder)))

    subprocess.run(["chmod", "-R", "a+rX,a-w", folder], check=True)
    try:
        return elsewhere(read)
    finally:
        subprocess.run(["find", folder, "-type", "d", "-exec", "chmod", "u+w", "{}", "+"])


@pytest.fixture
def public():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.mark.parametrize("part", ["..", ".", "files", "names", "holds", "work", "index.sqlite"])
def test_a_store_that_others_may_write_to_is_refused(store, folder, part):
    mode = (folder / part).stat().st_mode
    (folder / part).chmod(mode | stat.S_IWOTH)
    with pytest.raises(PermissionError, match=r"Other users may write.*chmod") as caught:
        Store(folder)
    assert caught.value.filename == os.path.normpath(folder / part)
    (folder / part).chmod(mode)
    Store(folder)


def test_a_sticky_parent_will_do_and_nothing_is_made_under_another(tmp_path):
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError):
        Store(tmp_path / "new" / "store")
    assert os.listdir(tmp_path) == []
    tmp_path.chmod(0o1777)
    assert elsewhere(lambda: (os.umask(0), Store(tmp_path / "new" / "store").names())[1]) == []
    Store(tmp_path / "new" / "store")


def test_a_file_that_others_may_write_to_is_not_used(ctx, store, entries, folder):
    path = folder / "files" / name_a_variant(ctx, store)[0]
    path.chmod(0o666)
    with pytest.raises(PermissionError, match="Other users"):
        entries.open_name("chat", entries.hold())
    assert entries.find(b"variant", entries.hold()) is None
    name_a_variant(ctx, store)
    assert stat.S_IMODE(path.stat().st_mode) == 0o400


def test_opening_by_name_writes_nothing_and_holds_only_that(ctx, store, entries, folder):
    name_a_variant(ctx, store)
    store.keep(ctx.put(weight(9)))
    ctx.gc([])
    before = snapshot(folder)
    entries.open_name("chat", hold := entries.hold())
    assert snapshot(folder) == before
    store.remove("chat")
    assert elsewhere(lambda: Store(folder).gc().freed_blobs) == 1
    hold.close()
    assert store.gc().freed_blobs == 3


COPIES = {
    "cp -r": "cp -r store copy",
    "cp -a": "cp -a store copy",
    "tar": "mkdir copy && tar -c -C store . | tar -x -C copy",
    "mv": "mv store copy",
}


@pytest.mark.parametrize("command", COPIES.values(), ids=COPIES)
def test_a_read_only_copy_opens_and_hits_with_no_weight_read(ctx, public, command):
    def start(entries):
        sizes, pread = [], os.pread
        os.pread = lambda *args: sizes.append(len(data := pread(*args))) or data
        entry = entries.open_name("chat", hold := entries.hold())
        assert entries.find(b"variant", hold) == entry and entry.note == "note"
        entries.set_name("chat", entry)
        return sum(sizes)

    name_a_variant(ctx, Store(public / "store"))
    subprocess.run(command, shell=True, cwd=public, check=True)
    assert 0 < as_a_reader(public / "copy", start) < MiB // 32


@pytest.mark.parametrize(
    ("command", "damage"),
    [
        ("cp -r", lambda one, other: cut(one)),
        ("cp -r", lambda one, other: (one.unlink(), shutil.copy(other, one))),
        ("cp -r", lambda one, other: (cut(one), os.truncate(one, MiB))),
        ("cp -a", lambda one, other: (rewrite(one, 5000), os.utime(one))),
    ],
    ids=["cut", "mismatched", "half copied", "edited"],
)
def test_a_damaged_copy_is_an_error(ctx, public, command, damage):
    def start(entries):
        assert entries.find(b"variant", entries.hold()) is None
        with pytest.raises(arena.FormatError, match=r"'chat'.*damaged or missing"):
            entries.open_name("chat", entries.hold())

    weights = name_a_variant(ctx, Store(public / "store"))
    subprocess.run(COPIES[command], shell=True, cwd=public, check=True)
    damage(*(public / "copy" / "files" / file for file in weights))
    as_a_reader(public / "copy", start)


def test_what_is_added_to_a_shared_store_is_shared_too(ctx, store, folder):
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    name_a_variant(ctx, store)
    added = [*files(folder), *(folder / "names").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in added} == {0o444}


def test_machines_that_share_a_store_over_nfs_see_each_other_s_locks(ctx, folder, monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(descriptor, operation):
        """See flock(2). No other machine sees the lock on a folder."""
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and operation & fcntl.LOCK_EX:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            flock(descriptor, operation)

    def work(pipe):
        store.keep(ctx.put(weight(0)))
        with entries_of(store).claim(b"key", entries_of(store).hold()) as claim:
            claim.write(b"draft")
            pipe.send(claim.path)
            pipe.recv()
            with entries_of(store).store.locked():
                pipe.send("locked")
                pipe.recv()

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    store = Store(folder)
    with child(work) as other:
        draft = other.receive()
        assert store.gc().freed_blobs == 0 and draft.exists()
        other.pipe.send("lock")
        other.receive()
        with open(folder / "arena-store-v1", "r+") as marker, pytest.raises(BlockingIOError):
            flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert store.gc().freed_blobs == 1 and not draft.exists()


@pytest.mark.parametrize("stride", [97, pytest.param(11, marks=pytest.mark.ci)])
def test_an_interrupt_at_any_bytecode_leaks_no_hold(ctx, store, entries, folder, stride):
    def use():
        with entries.hold() as hold, entries.claim(b"key", hold) as claim:
            entry = claim.entry if claim.found else claim.publish()
        entries.open_file(entry.file, [], None, entries.hold())

    def is_interrupted(at):
        steps = iter(range(at, -1, -1))

        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(steps, 1) == 0:
                raise KeyboardInterrupt
            return trace

        with suppress(KeyboardInterrupt):
            sys.settrace(trace)
            try:
                use()
            finally:
                sys.settrace(None)
        return next(steps, None) is None

    def interrupt_everywhere():
        sys.unraisablehook, at = lambda _: None, 0
        gc.freeze()
        while use() or is_interrupted(at := at + stride):
            gc.collect()
            assert store.gc().freed_blobs == 1, at
            assert not any(any(table.read_bytes()[32:]) for table in folder.glob("holds/*")), at
        return at

    assert elsewhere(interrupt_everywhere) > 1000


def test_a_cache_evicts_above_its_limit_and_turns_nothing_away(ctx, folder, monkeypatch):
    monkeypatch.setattr(_store, "_CACHE_LIMIT", 3 * SIZE)
    cache = open_cache(folder)
    for number in range(5):
        cache.keep(ctx.put(weight(number)))
        ctx.gc([])
    assert [number for number in range(5) if file_with(folder, weight(number))] == [3, 4]
    assert has(cache.keep(ctx.put(weight(5, 1024))), weight(5, 1024))
    assert (cache.limit, len(files(folder))) == (3 * SIZE, 1)


def test_a_cache_makes_room_on_a_low_disk_and_leaves_a_reserve(ctx, folder, monkeypatch):
    def usage(_):
        used = 90 * SIZE + sum(
            path.stat().st_size for path in folder.glob("[fw]*/**/*") if path.is_file()
        )
        return 104 * SIZE, used, 104 * SIZE - used

    cache = open_cache(folder)
    monkeypatch.setattr(shutil, "disk_usage", usage)
    for number in range(8):
        cache.keep(ctx.put(weight(number)))
        ctx.gc([])
    assert [number for number in range(8) if file_with(folder, weight(number))] == [5, 6, 7]
    with pytest.raises(OSError, match="No space left"):
        cache.keep(ctx.put(weight(8, 13 * 64)))
    assert len(files(folder)) == 3
    assert has(cache.keep(ctx.put(weight(8, 11 * 64))), weight(8, 11 * 64))
