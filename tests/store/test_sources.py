"""A hit is never stale, whatever the file system and the dates of its source."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import arena
from arena.store import Store, _file_systems, _index
from arena.store.entries import entries_of
from tests.store.support import bytes_read, has, mapped, rewrite, weight

W = weight(0, 256)
UNSAMPLED = 5000
KINDS = {"squashfs": 0x73717368, "erofs": 0xE0F5E1E2, "FAT": 0x4D44, "NFS": 0x6969, "unknown": 0}


@pytest.fixture(params=["/var/tmp", "/dev/shm"])
def path(request):
    with tempfile.TemporaryDirectory(dir=request.param) as name:
        yield Path(name, "w")


def date_all_files(monkeypatch, nanoseconds):
    for name in ("st_ctime_ns", "st_mtime_ns"):
        monkeypatch.setattr(os.stat_result, name, property(lambda status: nanoseconds))


def digest_at_a_start(folder, path):
    return entries_of(Store(folder)).file_digest(path)


@pytest.mark.parametrize("is_under_an_overlay", [False, True])
def test_a_write_through_an_open_mapping_misses(ctx, store, path, monkeypatch, is_under_an_overlay):
    if is_under_an_overlay:
        monkeypatch.setattr(_file_systems, "_kind", lambda _: _file_systems._OVERLAY)
    memory = np.memmap(path, "f4", "w+", shape=W.shape)
    for value in range(3):
        memory[20] = value
        assert has(store.keep(mapped(ctx, path).T), np.array(memory).T)


@pytest.mark.parametrize("seconds", [0, 1230768000, 4e9 + 0.123456])
def test_round_dates_and_those_ahead_of_the_clock_are_not_believed(
    folder, on_disk, monkeypatch, seconds
):
    date_all_files(monkeypatch, int(seconds * 1e9))
    W.tofile(path := on_disk / "w")
    before = digest_at_a_start(folder, path)
    rewrite(path, UNSAMPLED)
    assert digest_at_a_start(folder, path) != before


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_no_date_is_believed_on_a_file_system_that_may_invent_it(
    folder, on_disk, monkeypatch, kind
):
    date_all_files(monkeypatch, 1230768000_123456789)
    monkeypatch.setattr(_file_systems, "_kind", lambda _: kind)
    W.tofile(path := on_disk / "w")
    before = digest_at_a_start(folder, path)
    rewrite(path, UNSAMPLED)
    assert digest_at_a_start(folder, path) != before


def test_new_weights_under_a_lifelike_fixed_date_miss(folder, on_disk, monkeypatch):
    date_all_files(monkeypatch, 1230768000_123456789)
    W.tofile(path := on_disk / "w")
    before = digest_at_a_start(folder, path)
    (W + 1).tofile(path)
    assert digest_at_a_start(folder, path) != before


def publish(keys, key, hold):
    with keys.claim(key, hold) as claim:
        return claim.entry if claim.found else claim.publish()


def test_a_compilation_hashes_a_file_once_for_all_of_its_ranges(ctx, entries, path):
    weight(0, 8192).tofile(path)
    keys, before = entries.recipe_keys(), bytes_read()
    keys.file_digest(path)
    parts = [ctx.map_file(path, "f4", 1 << 18, offset) for offset in (0, 1 << 20, 0)]
    assert len({keys.blob_key(part * 2) for part in parts}) == 2
    assert bytes_read() - before < 1.2 * path.stat().st_size


@pytest.mark.parametrize("is_rewritten", [False, True])
def test_the_store_learns_no_key_of_a_source_that_changes_amid_a_compilation(
    entries, path, is_rewritten
):
    memory = np.memmap(path, "f4", "w+", shape=W.shape)
    memory[20] = 1
    keys, hold = entries.recipe_keys(), entries.hold()
    keys.file_digest(path)

    def build():
        with keys.claim(b"variant", hold) as claim:
            if is_rewritten:
                memory[20] = 2
            keys.remember(b"answer", "finite")
            made = publish(keys, b"weight", hold)
            keys.alias(b"alias", made)
            assert publish(keys, b"weight", hold).file == made.file
            claim.publish()

    if is_rewritten:
        with pytest.raises(arena.FormatError, match="changed after the compilation began"):
            build()
    else:
        build()
    known = [entries.find(key, hold) for key in (b"variant", b"weight", b"alias")]
    known.append(entries.recipe_keys().recall(b"answer"))
    assert [each is None for each in known] == [is_rewritten] * 4


def test_the_keys_and_answers_of_a_living_file_do_not_grow_for_ever(entries, monkeypatch):
    monkeypatch.setattr(_index, "_SPARE_KEYS", 20)
    monkeypatch.setattr(_index, "_MOST_ANSWERS", 20)
    keys, hold = entries.recipe_keys(), entries.hold()
    entry, _ = publish(keys, b"first", hold), publish(keys, b"only key of its file", hold)
    many = [bytes([number]) for number in range(100)]
    for key in many:
        keys.remember(key, "text")
        keys.alias(key, entry)
    assert [key for key in many if keys.recall(key)] == many[-20:]
    assert [key for key in many if entries.find(key, hold)] == many[-20:]
    assert entries.find(b"only key of its file", hold)
