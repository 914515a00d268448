"""The ways to make a blob, and to look at it."""

import copy
import errno
import os
import pickle
import signal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arena
from arena._host.mapping import lend_unaligned
from tests.core.support import MiB, holds, mappings, open_files, pattern, resident, run_python

SIZES = [0, 1, 5000, MiB + 3]


@pytest.mark.parametrize("size", SIZES)
def test_put_makes_one_aligned_read_only_copy(ctx, size):
    array = pattern(1, size)
    blob = ctx.put(array)
    assert ctx.put(array[::-1].copy()[::-1]) == blob == ctx.get(blob.id)
    array[:] = 0
    view = blob.numpy()
    assert holds(blob, 1) and view.ctypes.data % 64 == 0
    for each in view, view.base:
        with pytest.raises(ValueError, match="WRITEABLE"):
            each.setflags(write=True)
    assert (ctx.stats().live_blobs, ctx.stats().live_bytes) == (1, size)


def test_only_equal_dtype_shape_and_bytes_are_merged(ctx):
    shapes = [(), (1,), (1, 1), (4,), (1, 4), (4, 1), (2, 2), (2, 3), (3, 2), (0,), (0, 2), (0, 3)]
    dtypes = ["f4", ">f4", "i4", "u1", "?", ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, "V1"]
    arrays = [np.zeros(shape, dtype) for shape in shapes for dtype in dtypes] + [np.float32(-0.0)]
    blobs = [ctx.put(array) for array in arrays]
    assert len(set(blobs)) == len(arrays)
    assert [ctx.put(array) for array in arrays] == blobs
    assert [(b.shape, b.dtype) for b in blobs] == [(a.shape, a.dtype) for a in arrays]


@pytest.mark.parametrize("dtype", ["M8[s]", "U3", "i2,f8", "c32", ml_dtypes.int4, ">u2"])
@pytest.mark.parametrize("count", [6, 300_000])
def test_any_fixed_size_dtype_works(ctx, dtype, count):
    array = np.frombuffer(bytes(range(1, 7)) * (count // 6 * np.dtype(dtype).itemsize), dtype)
    blob = ctx.put(array)
    assert blob.numpy().dtype == dtype and blob.numpy().tobytes() == array.tobytes()
    raw = array.view(f"V{array.itemsize}")
    assert blob.reshape(2, -1).T.numpy().tobytes() == raw.reshape(2, -1).T.tobytes()


def test_equality_means_the_same_blob(ctx):
    blob = ctx.put([1, 2])
    assert (blob == blob + 0, blob != blob + 0, blob == blob.numpy()) == (False, True, False)
    assert np.equal(blob, blob + 0).numpy().all()


@pytest.mark.parametrize("size", SIZES)
def test_build_starts_from_zeros_and_is_uniqued(ctx, size):
    with ctx.speculate():
        ctx.put(pattern(1, size))
    zeros = ctx.build(size, "u1", lambda out: None)
    assert zeros == ctx.put(np.zeros(size, "u1"))


def test_build_makes_no_copy(ctx):
    addresses = []
    blob = ctx.build(MiB, "u1", lambda out: addresses.append(out.ctypes.data))
    assert addresses == [blob.numpy().ctypes.data]


@pytest.mark.parametrize("escape", [lambda out: out, lambda out: out[1:], memoryview])
def test_an_out_that_outlives_build_cannot_change_the_blob(ctx, escape):
    kept = []
    blob = ctx.build(8, "u1", lambda out: kept.append(escape(out)))
    kept[0][0] = 9
    assert not blob.numpy().any()


def test_fill_may_use_the_context_and_may_fail(ctx):
    def fill(out):
        out[:] = ctx.put(pattern(1)).numpy()
        ctx.gc([])

    assert holds(ctx.build(4096, "u1", fill), 1)
    with pytest.raises(ZeroDivisionError):
        ctx.build(MiB, "u1", lambda out: 1 / 0)
    assert ctx.stats().live_blobs == 1 and ctx.stats().resident_bytes < MiB


def test_mapped_blobs_share_a_descriptor_and_a_mapping(ctx, tmp_path):
    np.arange(3000, dtype="i8").tofile(path := tmp_path / "data")
    blobs = [ctx.map_file(path, "i8", (), 8 * i) for i in range(3000)]
    path.rename(tmp_path / "moved")
    (tmp_path / "moved").unlink()
    before = mappings()
    views = [blob.numpy() for blob in blobs]
    assert views == list(range(3000)) and mappings() < before + 10
    assert len(open_files(tmp_path)) <= 2  # One is the lease, which the views keep.
    ctx.gc([])
    assert views[-1] == 2999
    del views
    assert not open_files(tmp_path)


def test_a_mapped_file_leaves_nothing_resident(ctx, tmp_path):
    np.ones(64 * MiB, "u1").tofile(tmp_path / "data")
    blob = ctx.map_file(tmp_path / "data", "u1", 64 * MiB)
    corner, before = blob[:1].numpy(), resident()
    assert blob.numpy().all() and all(chunk.all() for chunk in blob.chunks())
    assert resident() < before + 16 * MiB and corner[0] == 1


def rewrite(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # what a write does, on any clock


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 10), rewrite])
@pytest.mark.parametrize(
    "read",
    [
        lambda blob, _: blob.numpy(),
        lambda blob, _: (blob + 1).numpy(),
        lambda blob, _: list(blob.chunks()),
        lambda blob, _: blob.materialize(),
        lambda blob, _: blob.lend(),
        lambda blob, out: blob.write_to(out, 0),
    ],
)
def test_a_file_that_changed_raises_instead_of_giving_other_bytes(ctx, tmp_path, damage, read):
    pattern(1, MiB).tofile(path := tmp_path / "data")
    blob = ctx.map_file(path, "u1", MiB)
    damage(path)
    with open(tmp_path / "out", "wb") as out, pytest.raises(arena.ArenaError, match="data' was"):
        read(blob, out)
    assert ctx.map_file(path, "u1", 10).numpy().tolist() == pattern(1)[:10].tolist()


def test_write_to_a_full_disk_raises(ctx):
    with open("/dev/full", "wb") as full, pytest.raises(OSError) as caught:
        ctx.put(pattern(1)).write_to(full, 0)
    assert caught.value.errno == errno.ENOSPC


def test_write_to_refuses_a_file_that_would_ignore_the_offset(ctx, tmp_path):
    with open(tmp_path / "out", "ab") as file, pytest.raises(ValueError, match="append mode"):
        ctx.put(1).write_to(file, 0)


def test_on_free_runs_once_after_the_blob_and_its_last_view(ctx):
    array, calls = np.arange(4), []
    view = ctx.adopt(array, lambda: calls.append(ctx.put(1)))[1:].numpy()
    assert np.shares_memory(view, array) and not view.flags.writeable
    ctx.gc([])
    assert not calls
    del view
    assert len(calls) == 1 and calls[0].alive


def test_adopted_memory_is_not_copied_where_a_layout_puts_it_in_order(ctx):
    array = np.arange(12.0).reshape(3, 4)
    assert np.shares_memory(ctx.adopt(array.T).T.numpy(), array)


def test_copies_share_blobs_and_pickling_says_what_to_do(ctx):
    ir = {"weight": ctx.put(1), "context": ctx}
    assert copy.deepcopy(ir) == ir
    for value in ir.values():
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(value)


MAKERS = {
    "stored": "ctx.put(array)",
    "viewed": "ctx.put(array); view = blob.numpy()",
    "lazy": "ctx.put(array) + 0",
    "adopted": "ctx.adopt(array)",
    "mapped": "array.tofile('data') or ctx.map_file('data', 'u1', array.size)",
}


@pytest.mark.ci
@pytest.mark.parametrize("size", [100, MiB])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_lent_buffer_stays_put_and_faults_once_its_blob_is_freed(tmp_path, make, size):
    code = f"""
import arena, numpy as np
ctx, array = arena.Context(), np.full({size}, 7, "u1")
garbage = [ctx.put(np.full(9000, i)) for i in range(9)]
blob = {make}
buffer = blob.lend()
ctx.gc([blob])
assert buffer.readonly and bytes(buffer) == array.tobytes()
assert np.shares_memory(np.asarray(buffer), np.asarray(blob.lend()))
view = None
ctx.gc([buffer])
assert ctx.stats().resident_bytes == 0
others = [ctx.put(np.full({size}, i, "u1")).lend() for i in range(9)]
ctx.verify()
print("freed", flush=True)
buffer[0]
"""
    process = run_python(code, cwd=tmp_path)
    assert (process.stdout, process.returncode) == ("freed\n", -signal.SIGSEGV), process.stderr


def test_a_view_shares_the_bytes_of_a_loan_and_outlives_it(ctx):
    blob = ctx.put(np.full(MiB, 6, "u1")) + 1
    buffer, view = blob.lend(), blob.numpy()
    assert np.shares_memory(np.asarray(buffer), view) and not view.flags.writeable
    ctx.gc([])
    assert (view == 7).all()
    del view
    assert ctx.stats().resident_bytes == 0


def test_a_misaligned_file_is_lent_in_place_only_to_a_host_that_allows_it(ctx, tmp_path):
    array = np.arange(MiB, dtype="f4")
    (tmp_path / "data").write_bytes(b"-" + array.tobytes())
    blob = ctx.map_file(tmp_path / "data", "f4", MiB, offset=1)
    in_place = np.asarray(lend_unaligned(blob))
    assert ctx.stats().resident_bytes == 0
    copy = np.asarray(blob.lend())
    assert [each.ctypes.data % 4 for each in (in_place, copy, blob.numpy())] == [1, 0, 0]
    assert in_place.tobytes() == copy.tobytes() == array.tobytes()
    assert np.shares_memory(copy, np.asarray(blob.lend()))
    ctx.gc([])
    assert ctx.stats().resident_bytes == 0


@pytest.mark.ci
def test_dead_loans_between_live_ones_stay_under_the_limit_on_mappings(ctx):
    blobs = [ctx.put(np.int32(i)) for i in range(70_000)]
    buffers = [blob.lend() for blob in blobs]
    ctx.gc(blobs[::2])
    assert mappings() < 40_000 and buffers[-2].cast("i")[0] == 69_998


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (TypeError, "Python objects", lambda ctx, _: ctx.put(np.array([None]))),
        (TypeError, "Python objects", lambda ctx, _: ctx.adopt(np.zeros(1, "i4,O"))),
        (TypeError, "fixed size", lambda ctx, _: ctx.build(1, "U", print)),
        (ValueError, "overflows", lambda ctx, _: ctx.build((1 << 40, 1 << 40), "f4", print)),
        (ValueError, "negative", lambda ctx, _: ctx.build((-1,), "f4", print)),
        (MemoryError, "refused", lambda ctx, _: ctx.build(1 << 60, "u1", print)),
        (ValueError, "has only 8", lambda ctx, path: ctx.map_file(path, "f4", 2, 1)),
        (ValueError, "negative", lambda ctx, path: ctx.map_file(path, "f4", 1, -1)),
        (IsADirectoryError, "directory", lambda ctx, path: ctx.map_file(path.parent, "f4", 1)),
        (
            FileNotFoundError,
            "absent",
            lambda ctx, path: ctx.map_file(path.with_name("absent"), "f4", 1),
        ),
        (ValueError, "regular files", lambda ctx, _: ctx.map_file("/dev/zero", "f4", 1)),
        (ValueError, "another context", lambda ctx, _: ctx.put(arena.Context().put(1))),
        (ValueError, "another context", lambda ctx, _: ctx.put(1) + arena.Context().put(1)),
        (arena.StaleBlobError, "no live blob", lambda ctx, _: ctx.get(1 << 70)),
        (TypeError, "Checkpoint", lambda ctx, _: ctx.rollback(None)),
    ],
)
def test_bad_input_is_named_and_changes_nothing(ctx, tmp_path, error, words, call):
    (tmp_path / "data").write_bytes(bytes(8))
    blob = ctx.put(1)
    with pytest.raises(error, match=words):
        call(ctx, tmp_path / "data")
    assert ctx.stats().live_blobs == 1
    assert_array_equal(blob, 1)


def test_memray_sees_the_allocations_and_the_frees(tmp_path):
    import memray

    with memray.Tracker(tmp_path / "capture"), arena.Context() as ctx:
        for number in range(4):
            ctx.put(np.broadcast_to(np.uint8(number), 32 * MiB))
            ctx.gc([])
    reader = memray.FileReader(tmp_path / "capture")
    assert 32 * MiB <= reader.metadata.peak_memory < 48 * MiB
    assert sum(record.size for record in reader.get_leaked_allocation_records()) < 12 * MiB
