import os
import resource
import signal

import numpy as np
import pytest

import arena
from tests.core.support import KiB, MiB, holds, open_files, pattern, resident, run_python


@pytest.fixture
def tight(tmp_path):
    with arena.Context("4MiB", tmp_path) as ctx:
        yield ctx
        ctx.verify()


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("256MiB", 256 * MiB),
        (" 256 mib\n", 256 * MiB),
        ("256\N{NO-BREAK SPACE}Mi", 256 * MiB),
        ("256MIB", 256 * MiB),
        ("256 mb", 256_000_000),
        ("1.5G", 1_500_000_000),
        ("4096", 4096),
        ("67108864B", 64 * MiB),
        ("4096 b", 4096),
        ("4096 bytes", 4096),
        (1e6, 1_000_000),
    ],
)
def test_a_budget_is_taken_as_people_type_it(text, size):
    assert arena.Context(text).budget == size


def test_a_reservation_and_an_allowance_take_text_too(ctx):
    assert arena.FoldPolicy(allowance="2048B").allowance == 2048
    with ctx.reserve("1MiB"):
        assert ctx.stats().resident_bytes == MiB


@pytest.mark.parametrize("text", ["", "lots", "12 mangoes", "-1M", "1,5G", "inf", "nan", -1])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is no size"):
        arena.Context(text)


def test_a_missing_spill_dir_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        arena.Context("1MiB", tmp_path / "absent")


@pytest.mark.parametrize("size", [3 * KiB, MiB])
def test_cold_blobs_spill_stay_uniqued_and_come_back(tight, tmp_path, size):
    count, before = 24 * MiB // size, resident()
    blobs = [tight.put(pattern(number, size)) for number in range(count)]
    assert tight.stats().spilled_bytes >= 20 * MiB and resident() < before + 12 * MiB
    assert tight.put(pattern(0, size)) == blobs[0]
    assert all(holds(blob, number) for number, blob in enumerate(blobs))
    assert not os.listdir(tmp_path)
    tight.gc([])
    assert not open_files(tmp_path)


def test_the_spill_file_reuses_freed_space(tight, tmp_path):
    blobs = []
    for number in range(200):
        blobs = [*blobs[-15:], tight.put(pattern(number, 300 * KiB + number * 2000))]
        tight.gc(blobs)
    (file,) = open_files(tmp_path)
    assert file.stat().st_size < 16 * MiB and holds(blobs[0], 184)


def test_the_error_says_what_was_asked_for_and_what_holds_the_memory(tight):
    views = [tight.put(pattern(number, MiB)).numpy() for number in range(3)]
    buffer = tight.put(pattern(3, MiB)).lend()
    with pytest.raises(MemoryError, match=r"1,048,576 more bytes.*4,194,304 are pinned"):
        tight.put(pattern(4, MiB))
    assert tight.stats().live_blobs == 4 and bytes(buffer) == pattern(3, MiB).tobytes()
    del views
    assert holds(tight.put(pattern(4, MiB)), 4)


def test_a_full_budget_still_finds_equal_blobs_and_compacts():
    with arena.Context("1MiB") as ctx:
        large = ctx.put(pattern(0, 512 * KiB))
        small = [ctx.put(pattern(number, 64)) for number in range(8192)]
        with pytest.raises(arena.BudgetExceededError, match="spill_dir"):
            ctx.put(1)
        assert ctx.put(pattern(0, 512 * KiB)) == large
        ctx.gc([large, small[::2]])
        assert holds(ctx.put(pattern(1, 256 * KiB)), 1) and holds(small[-2], 8190)
        ctx.verify()


def test_lazy_results_count_and_streaming_fits(tight):
    huge = (tight.put(np.arange(4096, dtype="f4")).broadcast_to((4096, 4096)).T + 1).astype("i4")
    with pytest.raises(arena.BudgetExceededError, match="chunks"):
        huge.numpy()
    assert sum(int(chunk.view("i4").sum()) for chunk in huge.chunks()) == 4096 * 4097 * 2048


def test_a_full_context_can_still_be_written_out(tmp_path):
    with arena.Context("8MiB") as ctx, open(tmp_path / "out", "wb") as file:
        blob = ctx.put(pattern(1, 8 * MiB - 256 * KiB))
        for each in blob, blob[::-1][::-1] + 0:
            each.write_to(file, 0)
            assert b"".join(map(bytes, each.chunks())) == (tmp_path / "out").read_bytes()
        assert blob[:4].numpy().tolist() == pattern(1)[:4].tolist()


def test_reserve_counts_memory_that_lives_elsewhere(tight):
    blob = tight.put(pattern(1, 2 * MiB))
    with tight.reserve(3 * MiB), pytest.raises(arena.BudgetExceededError):
        blob.numpy()
    assert holds(blob, 1)


def test_a_full_disk_fails_the_call_and_loses_nothing(tight, tmp_path):
    blobs, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 * MiB // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=tmp_path.name):
            for number in range(10):
                blobs.append(tight.put(pattern(number, MiB)))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert tight.stats().live_blobs == len(blobs) == 6
    assert all(holds(blob, number) for number, blob in enumerate(blobs))


def test_a_killed_process_leaves_no_spill_file(tmp_path):
    code = """
import os, arena, numpy as np
ctx = arena.Context("2MiB", ".")
blobs = [ctx.put(np.full(1 << 20, i, "u1")) for i in range(8)]
assert ctx.stats().spilled_bytes
os.kill(os.getpid(), 9)
"""
    assert run_python(code, cwd=tmp_path).returncode == -signal.SIGKILL
    assert not os.listdir(tmp_path)
