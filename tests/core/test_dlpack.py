"""A blob stays as it is, even if the consumer writes to what DLPack called read-only."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import arena
from tests.core.support import MiB, mappings, resident


def mapped(ctx, array, folder, offset=0):
    (folder / "data").write_bytes(bytes(offset) + array.tobytes())
    return ctx.map_file(folder / "data", array.dtype, array.shape, offset)


MAKERS = {
    "stored": lambda ctx, array, folder: ctx.put(array),
    "a run of a stored blob": lambda ctx, array, folder: ctx.put(np.stack([array, array]))[1],
    "adopted": lambda ctx, array, folder: ctx.adopt(array.copy()),
    "lazy": lambda ctx, array, folder: ctx.put(array) * 1,
    "mapped": lambda ctx, array, folder: mapped(ctx, array, folder, 64),
    "a run of a mapped blob": lambda ctx, a, folder: mapped(ctx, np.stack([a, a]), folder)[1],
    "misaligned": lambda ctx, array, folder: mapped(ctx, array, folder, 1),
    "kept": lambda ctx, array, folder: arena.Store(folder / "store").keep(ctx.put(array)),
}
every_kind = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
every_shape = pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (100, 100)])


class Forward:
    """Lets NumPy consume a capsule that was asked for with other options than its own."""

    def __init__(self, blob, **options):
        self.capsule = blob.__dlpack__(max_version=(1, 0), **options)

    def __dlpack__(self, **ignored):
        return self.capsule


@every_kind
@every_shape
def test_a_consumer_that_ignores_the_flag_cannot_change_the_blob(ctx, tmp_path, make, shape):
    array = np.full(shape, 3, "f4")
    blob = make(ctx, array, tmp_path)
    earlier, exported = blob.numpy(), np.from_dlpack(Forward(blob))
    assert_array_equal(exported, array, strict=True)
    ctypes.memset(exported.ctypes.data, 0, exported.nbytes)
    for view in earlier, blob.numpy(), np.from_dlpack(blob):
        assert_array_equal(view, array)


@pytest.mark.parametrize("copy", [None, False])
def test_numpy_shares_the_bytes_of_a_stored_or_adopted_blob(ctx, copy):
    for blob in ctx.put(np.arange(6.0)), ctx.adopt(np.arange(6.0))[2:]:
        view = np.from_dlpack(blob, copy=copy)
        assert np.shares_memory(view, blob.numpy()) and not view.flags.writeable


@every_kind
def test_a_copy_that_is_asked_for_is_made(ctx, tmp_path, make):
    blob = make(ctx, np.ones(10_000), tmp_path)
    copied = np.from_dlpack(blob, copy=True)
    assert ctx.stats().pinned_bytes == 0
    ctypes.memset(copied.ctypes.data, 0, copied.nbytes)
    assert blob.numpy().all()


def test_a_mapped_blob_is_not_copied_and_its_export_outlives_the_context(tmp_path):
    with arena.Context("1MiB") as ctx:
        blob, before = mapped(ctx, np.ones(32 * MiB, "u1"), tmp_path), resident()
        exported = np.from_dlpack(Forward(blob))
        assert resident() - before < 4 * MiB
    assert exported.all()


def test_small_mapped_blobs_do_not_take_a_mapping_each(ctx, tmp_path):
    rows, before = mapped(ctx, np.ones((500, 8)), tmp_path), mappings()
    exported = [np.from_dlpack(rows[number]) for number in range(500)]
    assert mappings() - before < 50 and np.all(exported)


def test_a_capsule_that_nobody_takes_gives_its_bytes_back(ctx):
    blob = ctx.put(np.ones(1000, ml_dtypes.bfloat16))
    capsule = blob.__dlpack__(max_version=(1, 0), copy=False)
    assert ctx.stats().pinned_bytes
    del capsule
    assert ctx.stats().pinned_bytes == 0


@pytest.mark.parametrize("dtype", [">f4", "S3", ml_dtypes.int4, ml_dtypes.float4_e2m1fn])
def test_a_dtype_that_dlpack_lacks_is_refused_before_it_is_computed(ctx, dtype):
    huge = ctx.put(np.zeros((), dtype)).broadcast_to((1 << 50,))
    with pytest.raises(BufferError):
        huge.__dlpack__(max_version=(1, 0))


def test_the_old_protocol_cannot_say_read_only_and_is_refused(ctx):
    with pytest.raises(BufferError):
        ctx.put(np.ones(3)).__dlpack__()


def test_a_freed_blob_is_not_exported(ctx):
    blob = ctx.put(np.ones(3))
    ctx.gc([])
    with pytest.raises(arena.StaleBlobError):
        np.from_dlpack(blob)


@pytest.mark.ci
@every_kind
@every_shape
def test_torch_cannot_change_a_blob_in_place(ctx, tmp_path, make, shape):
    import torch

    array = np.full(shape, 3, "f4")
    blob = make(ctx, array, tmp_path)
    for take in torch.from_dlpack, torch.as_tensor, lambda x: torch.from_dlpack(x, copy=True):
        assert_array_equal(take(blob).mul_(2).numpy(), array * 2)
        assert_array_equal(blob.numpy(), array)


@pytest.mark.ci
def test_torch_shares_stored_bytes_when_it_is_told_to(ctx):
    import torch

    blob = ctx.put(np.ones(6))
    assert torch.from_dlpack(blob, copy=False).data_ptr() == blob.numpy().ctypes.data


@pytest.mark.ci
@pytest.mark.parametrize(
    "name",
    ["bfloat16", *(f"float8_{f}" for f in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))],
)
def test_torch_takes_narrow_floats(ctx, tmp_path, name):
    import torch

    values = np.tile(np.float32([0.5, 1, 2, 8]), (5000, 1))
    array = values.astype(getattr(ml_dtypes, name))
    for blob in ctx.put(array), mapped(ctx, array, tmp_path), ctx.put(values).astype(array.dtype):
        old_protocol = blob.__dlpack__(copy=True)
        for tensor in torch.from_dlpack(blob), torch.from_dlpack(old_protocol):
            assert tensor.dtype == getattr(torch, name)
            assert_array_equal(tensor.float().numpy(), values)
