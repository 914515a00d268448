"""Whole files that refer to each other, as the loader uses them."""

import gc
import os
import tempfile
import time

import pytest

import arena
from arena.store import Store
from arena.store.entries import entries_of, temporary_entries
from tests.store.support import DAMAGE, child, counts, elsewhere, files, rewrite, weight


def obtain(store, hold, text, *parts, suffix=""):
    """An entry with `text`, which refers to one entry for each part: a text, or a tuple again."""
    with entries_of(store).claim(text.encode(), hold, suffix) as claim:
        if not claim.found:
            for part in parts:
                claim.refer(obtain(store, hold, *([part] if isinstance(part, str) else part)))
            claim.path.write_text(text)
            claim.publish({"parts": len(parts)})
        return claim.entry


def texts(folder):
    return sorted(path.read_text() for path in files(folder))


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
        assert entries.recipe_keys().alias(b"plain", entry, (1, 2)).note == [1, 2]
        found = entries.find(b"plain", hold)
    assert (found.path, found.note) == (entry.path, [1, 2])


def test_a_claim_that_publishes_nothing_leaves_nothing(entries, folder):
    with pytest.raises(KeyboardInterrupt), entries.claim(b"key", entries.hold()) as claim:
        claim.path.write_text("half")
        raise KeyboardInterrupt
    with entries.claim(b"key", entries.hold()) as claim:
        assert not claim.found
        claim.write(b"whole")
        (claim.folder / "scratch").touch()
    assert files(folder) == os.listdir(folder / "work") == []


def test_a_hit_does_not_wait_for_a_writer(store, entries, folder):
    obtain(store, entries.hold(), "model")
    with entries.store.workspace(entries.digest(b"model").hex()):
        assert elsewhere(lambda: obtain(store, entries.hold(), "model").cached)


def test_inner_claims_are_synced_at_the_end_and_not_believed_before(
    store, entries, folder, monkeypatch
):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), synced.add(os.fstat(file).st_ino)))
    with entries.hold() as hold, entries.claim(b"outer", hold):
        inner = obtain(store, hold, "inner")
        assert obtain(store, hold, "inner").cached
        assert not synced and not entries.store.index.seals([inner.file])
    assert synced == {inner.status.st_ino} and entries.store.index.seals([inner.file])


def test_a_note_goes_with_a_gc_though_another_is_kept(store, entries):
    def note(key, hold):
        with entries.claim(key, hold) as claim:
            return claim.entry if claim.found else claim.publish(key.hex())

    entries.set_name("name", note(b"kept", hold := entries.hold()))
    note(b"dropped", hold)
    hold.close()
    store.gc()
    assert (note(b"kept", hold).cached, note(b"dropped", hold).cached) == (True, False)


def test_variants_have_their_size_use_and_names(store, entries):
    def label(model):
        return {"label": {"model": model, "options": {"bits": "4"}}}

    hold, start = entries.hold(), time.time()
    for model in ("old", "new"):
        with entries.claim(model.encode(), hold, ".onnx") as claim:
            claim.refer(obtain(store, hold, "weight"))
            claim.write(model.encode())
            claim.publish(label(model))
    entries.set_name("chat", entries.find(b"old", hold))
    found = entries.variants()
    assert [(each.note, each.size, each.names) for each in found] == [
        (label("old"), 9, ["chat"]),
        (label("new"), 9, []),
    ]
    assert all(start <= each.last_use <= time.time() for each in found)


def test_an_entry_opens_by_its_name_or_its_file(ctx, store, entries, folder):
    with entries.hold() as hold:
        made = obtain(store, hold, "model", "weight")
        entries.set_name("chat", made)
    store.save("tensors", {"w": ctx.put(weight(0))})
    by_name = entries.open_name("chat", hold)
    assert (by_name.path, by_name.note, by_name.referents) == (made.path, made.note, made.referents)
    assert entries.open_file(made.file, made.referents, made.note, entries.hold()) == by_name
    with pytest.raises(KeyError):
        entries.open_name("other", hold)
    with pytest.raises(arena.FormatError, match="names tensors"):
        entries.open_name("tensors", hold)
    store.remove("chat")
    assert store.gc().freed_blobs == 0
    rewrite(entries.folder / made.referents[0])
    with pytest.raises(arena.FormatError, match="damaged or missing"):
        entries.open_file(made.file, made.referents, made.note, entries.hold())


def scratch_entry():
    entries = temporary_entries()
    with entries.claim(b"key", hold := entries.hold()) as claim:
        claim.write(b"bytes")
        return claim.publish().path, hold


def test_a_temporary_store_goes_with_its_last_hold_in_any_process(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.disable()
    try:
        path, *holds = scratch_entry()
        elsewhere(holds.clear)
        with child(lambda pipe: (pipe.recv(), holds.clear())) as other:
            holds.clear()
            assert path.read_bytes() == b"bytes"
            other.pipe.send("leave")
            other.receive()
        assert not path.parents[1].exists()
    finally:
        gc.enable()


def test_a_dead_process_s_temporary_store_is_cleared_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    kept = []
    path = elsewhere(lambda: kept.extend(scratch_entry()) or kept[0])
    assert path.exists()
    temporary_entries()
    assert not path.parents[1].exists()


def test_digests_and_keys_follow_content_and_store_nothing(ctx, entries, folder, tmp_path):
    weight(0).tofile(path := tmp_path / "w")
    digest = entries.file_digest(path)
    rewrite(path)
    assert entries.file_digest(path) != digest
    rewrite(path)
    assert entries.file_digest(path) == digest
    blob = ctx.put(weight(0))
    keys = entries.recipe_keys()
    assert keys.blob_key(blob.T) == keys.blob_key(ctx.map_file(path, "f4", (64, 64)).T)
    assert len({keys.blob_key(each) for each in (blob, blob.T, blob.reshape(-1))}) == 3
    assert files(folder) == []
