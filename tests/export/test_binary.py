"""PREFIX.bin: its format, and what it stores only once."""

import hashlib
import json
import struct

import numpy as np
import pytest

from arena.export import to_c
from tests.export.support import DUMP, assert_holds, build, dumped, noise, put_all

# Programs in the field read version 1. Never edit these two to make a test pass.
VERSION_1_ARRAYS = {
    "w": np.array([[1, 2], [3, 4]], np.int16),
    'é"🙂': np.array(1.0, np.float32),
    "tied": np.array([[1, 2], [3, 4]], np.int16),
}
LAYOUT = rb'[["tied",0,16,[2,2]],["w",0,16,[2,2]],["\u00e9\"\ud83d\ude42",2,32,[]]]'
VERSION_1 = b"".join(
    [
        b"ARENABIN" + struct.pack("<IIQQ", 1, 3, 260, 71) + hashlib.sha256(LAYOUT).digest(),
        (struct.pack("<3Q", 192, 192, 256) + LAYOUT).ljust(128, b"\0"),
        bytes.fromhex("0100 0200 0300 0400").ljust(64, b"\0"),
        bytes.fromhex("0000803f"),
    ]
)


@pytest.mark.parametrize("embed", [True, False])
def test_version_1_is_written_byte_for_byte(ctx, tmp_path, embed):
    to_c(put_all(ctx, VERSION_1_ARRAYS), tmp_path, embed=embed)
    assert (tmp_path / "weights.bin").read_bytes() == VERSION_1


def test_version_1_still_loads(ctx, tmp_path):
    zeros = {name: np.zeros_like(array) for name, array in VERSION_1_ARRAYS.items()}
    to_c(put_all(ctx, zeros), tmp_path, embed=False)
    (tmp_path / "old.bin").write_bytes(VERSION_1)
    assert_holds(dumped(build(tmp_path, DUMP, "-DLOAD"), tmp_path / "old.bin"), VERSION_1_ARRAYS)


def sharing(blobs, folder):
    """Export, check every tensor's bytes, and return the groups of names that share an offset."""
    to_c(blobs, folder)
    binary = (folder / "weights.bin").read_bytes()
    count, _, layout_size = struct.unpack_from("<IQQ", binary, 12)
    layout = json.loads(binary[64 + 8 * count :][:layout_size])
    groups = {}
    for (name, *_), offset in zip(
        layout, struct.unpack_from(f"<{count}Q", binary, 64), strict=True
    ):
        assert binary[offset:].startswith(blobs[name].numpy().tobytes())
        groups.setdefault(offset, []).append(name)
    return list(groups.values())


@pytest.mark.parametrize("shape", [(), (3, 5), (300, 500), (200, 300, 1, 1), (100_001,)])
def test_equal_tensors_are_stored_once_whatever_backs_them(ctx, tmp_path, shape):
    array = noise("i4", shape)
    (tmp_path / "raw").write_bytes(b"x" + array.tobytes())
    blobs = {
        "adopted": ctx.adopt(array.copy()),
        "lazy": ctx.put(array.T).T,
        "mapped": ctx.map_file(tmp_path / "raw", "i4", shape, 1),
        "put": ctx.put(array),
        "put again": ctx.put(array),
    }
    live = ctx.stats().live_blobs
    assert sharing(blobs, tmp_path) == [list(blobs)]
    assert ctx.stats().live_blobs == live
    assert (tmp_path / "weights.bin").stat().st_size < array.nbytes + 512


def test_tensors_that_differ_in_one_bit_or_only_in_type_stay_apart(ctx, tmp_path):
    zeros = np.zeros((400, 300), np.float32)
    arrays = {"zeros": zeros, "ints": zeros.view("i4"), "turned": zeros.reshape(300, 400)}
    for place in (0, zeros.size // 2 + 150, zeros.size - 1):
        arrays[f"negative at {place}"] = changed = zeros.copy()
        changed.flat[place] = -0.0
    blobs = {name: ctx.adopt(array) for name, array in arrays.items()}
    assert sharing(blobs, tmp_path) == [[name] for name in sorted(arrays)]
