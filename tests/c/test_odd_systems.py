"""Python on systems that strain the C core: small stacks, odd file systems, a failing disk."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arena
from tests.c.support import CC, HERE, output_of
from tests.core.support import KiB, MiB, holds, open_files, pattern, run_python


def read_in_every_way():
    """Spills, maps and exports in the current folder. Gives whether a view was a file's pages."""
    square = pattern(0, MiB).view("u4").reshape(512, 512)
    square.tofile("odd.bin")
    with arena.Context("6MiB", ".") as ctx:
        spilled, mapped = ctx.put(square), ctx.map_file("odd.bin", "u4", square.shape)
        others = [ctx.put(pattern(number, MiB)) for number in range(1, 9)]
        assert ctx.stats().spilled_bytes and ctx.put(square) == spilled
        for blob in spilled, mapped:
            assert_array_equal(blob.T.numpy(), square.T)
            assert_array_equal(blob.reshape([2] * 18).T.numpy(), square.reshape([2] * 18).T)
            assert_array_equal(blob[::-7, 3::5].numpy(), square[::-7, 3::5])
            assert b"".join(map(bytes, blob.chunks())) == square.tobytes()
            assert_array_equal(np.from_dlpack(blob), square)
        assert all(holds(blob, number) for number, blob in enumerate(others, 1))

        arena.export.save_safetensors({"w": spilled}, "odd.safetensors")
        loaded = arena.export.load_safetensors(ctx, "odd.safetensors")["w"]
        view = loaded.numpy()
        is_in_place = ctx.stats().pinned_bytes == 0
        assert view.tobytes() == bytes(loaded.lend()) == square.tobytes()
    return is_in_place


def read_on_a_small_stack():
    import arena.export  # noqa: F401 (an import needs more stack than any read)

    threading.stack_size(64 * KiB)
    with ThreadPoolExecutor() as pool:
        return pool.submit(read_in_every_way).result()


def result_of(function, folder, **environment):
    code = f"from {__name__} import *; print({function.__name__}())"
    process = run_python(code, cwd=folder, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


def test_a_thread_with_a_small_stack_reads_everything(tmp_path):
    assert result_of(read_on_a_small_stack, tmp_path) == "True"


@pytest.mark.parametrize(
    ("refused", "is_in_place"), [("MAP_SHARED", True), ("MAP_SHARED|MAP_PRIVATE", False)]
)
def test_short_transfers_and_refused_mappings_are_no_damage(tmp_path, refused, is_in_place):
    shim = tmp_path / "shim.so"
    output_of(
        CC, "-shared", "-fPIC", f"-DREFUSED={refused}", HERE / "preload_odd_files.c", "-o", shim
    )
    assert result_of(read_in_every_way, tmp_path, LD_PRELOAD=str(shim)) == str(is_in_place)


DAMAGES = {
    "zeros": lambda data: bytes(len(data)),
    "cut": lambda data: data[:500],
    "one bit": lambda data: data[:900] + bytes([data[900] ^ 4]) + data[901:],
    # Whole blocks, each with its checksum, as a write to the wrong place leaves them.
    "misplaced": lambda data: data[1032:] + data[:1032],
}
READS = {
    "view": lambda blob: blob.numpy(),
    "loan": lambda blob: blob.lend(),
    "chunks": lambda blob: list(blob.chunks()),
    "items": lambda blob: (blob[890:895] + 1).numpy(),
    "transpose": lambda blob: list(blob.reshape(-1, 64).T.chunks()),
    "file": lambda blob: arena.export.save_safetensors({"w": blob}, "out.safetensors"),
    "equal put": lambda blob: blob.context.put(pattern(0, blob.nbytes)),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
@pytest.mark.parametrize("size", [4 * KiB, 512 * KiB])
def test_every_read_of_a_spill_that_the_disk_lost_raises(tmp_path, monkeypatch, size, damage):
    monkeypatch.chdir(tmp_path)
    with arena.Context("2MiB", tmp_path) as ctx:
        lost = ctx.put(pattern(0, size))
        with ctx.reserve(2 * MiB):
            (file,) = open_files(tmp_path)
        file.write_bytes(damage(file.read_bytes()))
        for read in READS.values():
            with pytest.raises(OSError, match="spill file lost") as raised:
                read(lost)
            assert (raised.value.errno, Path(raised.value.filename)) == (errno.EIO, tmp_path)
        ctx.gc([])
        assert holds(ctx.put(pattern(0, size)), 0)
        ctx.verify()


def test_the_older_bytes_that_a_lost_write_leaves_are_not_taken_for_the_blob(tmp_path):
    with arena.Context("2MiB", tmp_path) as ctx:
        older, neighbour = ctx.put(pattern(0)), ctx.put(pattern(1))
        with ctx.reserve(2 * MiB):
            (file,) = open_files(tmp_path)
        before = file.read_bytes()
        ctx.gc(neighbour)
        newer = ctx.put(pattern(2))
        with ctx.reserve(2 * MiB):
            assert not older.alive and file.stat().st_size == len(before)
        file.write_bytes(before)
        assert holds(neighbour, 1)
        with pytest.raises(OSError, match="spill file lost"):
            newer.numpy()
