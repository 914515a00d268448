"""What both writers promise."""

import os

import ml_dtypes
import numpy as np
import pytest

import arena
from arena.export import save_safetensors, to_c
from tests.export.support import contents, noise, put_all

ARRAYS = {f"w{seed}": noise("f4", (300, 250 + seed), seed) for seed in range(4)}


def to_safetensors(blobs, folder, **options):
    save_safetensors(blobs, folder / "weights.safetensors", **options)


@pytest.fixture(params=[to_c, to_safetensors])
def write(request):
    return request.param


def test_equal_inputs_give_identical_files_in_any_order_and_of_any_kind(ctx, tmp_path, write):
    write(put_all(ctx, ARRAYS), tmp_path)
    first = contents(tmp_path)
    with arena.Context() as other:
        write({name: other.put(ARRAYS[name].T).T for name in reversed(ARRAYS)}, tmp_path)
    assert contents(tmp_path) == first


def test_a_lazy_blob_larger_than_the_budget_is_streamed(tmp_path, write):
    with arena.Context(budget="8MiB") as ctx:
        row = ctx.put(np.arange(1024, dtype=np.float32))
        write({"big": row.broadcast_to((4096, 1024)) + 1}, tmp_path)
    data = max(contents(tmp_path).values(), key=len)
    assert data.endswith(np.arange(1, 1025, dtype=np.float32).tobytes() * 4096)


def test_progress_rises_to_the_size_of_the_file(ctx, tmp_path, write):
    calls = []
    write(put_all(ctx, ARRAYS), tmp_path, progress=lambda *call: calls.append(call))
    size = max(map(len, contents(tmp_path).values()))
    assert calls == sorted(calls)
    assert calls[0] == (0, size)
    assert calls[-1] == (size, size)


@pytest.mark.parametrize(
    "dtype", ["longdouble", "U3", "S2", "M8[s]", ">f4", "i4,i4", ml_dtypes.int4, "float4_e2m1fn"]
)
def test_a_dtype_that_the_format_lacks_is_refused_by_name(ctx, tmp_path, write, dtype):
    with pytest.raises(TypeError, match=r"tensor 'odd' has dtype .* lacks"):
        write(put_all(ctx, ARRAYS | {"odd": np.zeros(2, dtype)}), tmp_path)
    assert os.listdir(tmp_path) == []


def test_wrong_arguments_are_refused(ctx, tmp_path, write):
    blob = ctx.put(np.int8(1))
    with pytest.raises(TypeError, match="mapping"):
        write([blob], tmp_path)
    with pytest.raises(TypeError, match="must be a str"):
        write({1: blob}, tmp_path)
    with pytest.raises(TypeError, match=r"ctx\.put"):
        write({"w": np.zeros(1)}, tmp_path)
    with pytest.raises(ValueError, match="not valid Unicode"):
        write({"\ud800": blob}, tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("shape", [(0,), (3,), (300, 250)])
def test_a_freed_blob_leaves_the_old_files_whole(ctx, tmp_path, write, shape):
    blobs = put_all(ctx, ARRAYS)
    write(blobs, tmp_path)
    before = contents(tmp_path)
    with ctx.speculate():
        blobs["freed"] = ctx.put(np.ones(shape, np.float32))
    with pytest.raises(arena.StaleBlobError):
        write(blobs, tmp_path)
    assert contents(tmp_path) == before


def test_an_interrupted_export_takes_away_the_folders_that_it_made(ctx, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        to_c(put_all(ctx, ARRAYS), tmp_path / "new" / "deeper", progress=interrupt)
    assert os.listdir(tmp_path) == []
