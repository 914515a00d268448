"""Whole files that refer to each other, as the loader uses them."""

import os

import pytest

import arena
from arena.store import Store
from arena.store.entries import entries_of
from tests.store.support import DAMAGE, counts, files, rewrite, weight


def obtain(store, hold, text, *parts, suffix=""):
    """An entry with `text`, which refers to one entry for each part: a text, or a tuple again."""

    def write(draft):
        for part in parts:
            draft.refer(obtain(store, hold, *([part] if isinstance(part, str) else part)))
        draft.path.write_text(text)
        return {"parts": len(parts)}

    return entries_of(store).obtain(text.encode(), write, hold, suffix=suffix)


def texts(folder):
    return sorted(path.read_text() for path in files(folder))


@pytest.fixture
def entries(store):
    return entries_of(store)


def test_an_entry_is_a_plain_file_with_its_note(store, entries):
    for cached in (False, True):
        with entries.hold() as hold:
            entry = obtain(store, hold, "model", "a", "b", suffix=".onnx")
        assert (entry.cached, entry.note, entry.size) == (cached, {"parts": 2}, 5)
        assert entry.path == entries.folder / f"{entry.digest.hex()}.onnx"
        assert (entry.path.read_text(), entry.path.stat().st_nlink) == ("model", 1)
        assert entries.file_digest(entry.path) == entry.digest
    assert counts(store) == (1, 3)


def test_holds_and_names_follow_references(ctx, store, entries, folder):
    with entries.hold() as hold:
        obtain(store, hold, "one", "shared", ("middle", "deep"))
        entries.set_name("two", obtain(store, hold, "two", "shared"))
    hold = entries.hold()
    entries.find(b"one", hold)
    assert store.gc().freed_blobs == 0
    del hold
    store.gc()
    assert (texts(folder), store.names()) == (["shared", "two"], ["two"])
    with pytest.raises(arena.FormatError, match="compiled variant"):
        store.load(ctx, "two")


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_referent_is_a_miss_that_holds_nothing(store, entries, folder, damage):
    with entries.hold() as hold:
        obtain(store, hold, "model", "whole", ("middle", "deep"))
        damage(entries.find(b"deep", hold).path)
    with entries.hold() as hold:
        assert entries.find(b"model", hold) is None
        assert not any(path.name in hold for path in files(folder))
        assert not obtain(store, hold, "model", "whole", ("middle", "deep")).cached
    assert texts(folder) == ["deep", "middle", "model", "whole"]


def test_the_limit_takes_an_entry_before_what_it_refers_to(folder):
    store = Store(folder, limit=12)
    for texts_of_one in (["aaaa", "bbbb", "cccc"], ["dddd"]):
        with entries_of(store).hold() as hold:
            obtain(store, hold, *texts_of_one)
    assert texts(folder) == ["bbbb", "cccc", "dddd"]


def test_an_alias_has_its_own_note(store, entries):
    with entries.hold() as hold:
        entry = obtain(store, hold, "packed")
        assert entries.alias(b"plain", entry, (1, 2)).note == [1, 2]
        found = entries.find(b"plain", hold)
    assert (found.path, found.note) == (entry.path, [1, 2])


def test_a_writer_that_fails_leaves_nothing(entries, folder):
    def write(draft):
        draft.path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        entries.obtain(b"key", write, entries.hold())
    assert files(folder) == os.listdir(folder / "work") == []


def test_digests_and_keys_follow_content_and_store_nothing(ctx, entries, folder, tmp_path):
    weight(0).tofile(path := tmp_path / "w")
    digest = entries.file_digest(path)
    rewrite(path)
    assert entries.file_digest(path) != digest
    rewrite(path)
    assert entries.file_digest(path) == digest
    blob = ctx.put(weight(0))
    assert entries.blob_key(blob.T) == entries.blob_key(ctx.map_file(path, "f4", (64, 64)).T)
    assert len({entries.blob_key(each) for each in (blob, blob.T, blob.reshape(-1))}) == 3
    assert files(folder) == []
