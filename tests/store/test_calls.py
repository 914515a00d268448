"""`keep`, `save` and `load` on all that a blob and a name can be."""

import os
import pickle
import resource
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import arena
from arena.store import Store
from tests.core.support import MiB, mappings
from tests.export.support import AWKWARD_NAMES, noise
from tests.store.support import SIZE, counts, elsewhere, files, has, mapped, weight

W = weight(0)
RECORD = np.dtype([("a", ">i2", (2, 3)), ("b", [("c", ml_dtypes.bfloat16)])], align=True)
DTYPES = ["?", "i1", ">u4", "f2", "c16", "M8[ms]", "S3", "V5", ml_dtypes.float8_e5m2, RECORD]


def test_every_dtype_and_shape_comes_back_aligned(ctx, store):
    arrays = {
        f"{dtype} {shape}": noise(dtype, shape)
        for dtype in DTYPES
        for shape in [(), (0, 3), (5, 1, 2)]
    }
    arrays["large"] = weight(1, 1024)
    blobs = {name: ctx.put(array) for name, array in arrays.items()}
    store.save("name", blobs)
    loaded = store.load(ctx, "name")
    assert list(loaded) == list(arrays)
    for name, blob in blobs.items():
        for kept in (loaded[name], store.keep(blob)):
            assert has(kept, blob.numpy())
            assert not kept.numpy().flags.writeable
            assert not kept.size or kept.numpy().ctypes.data % 64 == 0


@pytest.mark.parametrize("rows", [1, 1024])
def test_a_kept_blob_is_read_in_every_way_that_a_mapped_one_is(ctx, store, rows):
    array = weight(0, rows)
    kept = store.keep(ctx.put(array))
    ctx.gc(kept)
    assert (kept.context, kept.operands, ctx.stats().live_bytes) == (ctx, (), 0)
    assert b"".join(kept.chunks()) == bytes(kept.lend()) == array.tobytes()
    assert has(kept.materialize(), array) and has(kept.T + 1, array.T + 1)
    assert has(kept[0, 3:], array[0, 3:])
    assert np.array_equal(np.from_dlpack(kept), array)


def test_keep_streams_under_the_budget(store, tmp_path):
    ctx, array = arena.Context(budget="1MiB"), weight(0, 32768)
    assert has(store.keep(mapped(ctx, tmp_path / "w", array).T * 2), array.T * 2)
    assert ctx.stats().peak_resident_bytes <= MiB


def test_a_view_of_a_kept_blob_takes_no_private_memory(ctx, store):
    def private_bytes():
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10

    kept = store.keep(ctx.put(W).broadcast_to((1024, 64, 64)))
    before, views = private_bytes(), [kept.numpy(), kept.numpy()]
    assert views[0].max() == W.max() and np.shares_memory(*views)
    assert private_bytes() - before < kept.nbytes // 4


def test_equal_bytes_are_stored_once(ctx, store, folder):
    blob = ctx.put(W)
    store.save("a", {"x": blob, "y": blob.reshape(-1), "z": ctx.put(W.view("i4"))})
    store.save("b", {"x": blob.T.T, "y": store.keep(blob)})
    assert (len(files(folder)), store.stats().stored_bytes) == (1, SIZE)


def test_any_text_is_a_name(ctx, store, folder):
    names = [*AWKWARD_NAMES, "..", "../../out", "/", "\0", "'; DROP TABLE files;--", "\ud83d\ude00"]
    blob = ctx.put(np.int8(1))
    for name in names:
        store.save(name, {ascii(name): blob})
    store.save("tensors", dict.fromkeys(AWKWARD_NAMES, blob))
    assert store.names() == sorted([*names, "tensors"])
    assert list(store.load(ctx, "tensors")) == AWKWARD_NAMES
    for name in names:
        assert list(store.load(ctx, name)) == [ascii(name)]
        store.remove(name)
    assert (store.names(), os.listdir(folder.parent)) == (["tensors"], ["store"])


def test_saving_again_replaces_and_gc_takes_only_what_was_left(ctx, store):
    store.save("name", {"a": ctx.put(weight(0)), "b": ctx.put(weight(1))})
    store.save("name", {"b": store.load(ctx, "name")["b"]})
    store.save("nothing", {})
    ctx.gc([])
    assert store.gc() == arena.Collection(1, SIZE, 0)
    assert has(store.load(ctx, "name")["b"], weight(1))
    assert store.load(ctx, "nothing") == {}


def test_a_save_that_fails_leaves_the_name_as_it_was(ctx, store):
    store.save("name", {"w": ctx.put(W)})
    with ctx.speculate():
        stale = ctx.put(weight(2))
    with pytest.raises(arena.StaleBlobError):
        store.save("name", {"a": ctx.put(weight(1)), "b": stale})
    with pytest.raises(ValueError, match="negative"):
        store.save("name", {"a": ctx.put(weight(1)), "b": ctx.put([2]) ** ctx.put([-1])})
    assert has(store.load(ctx, "name")["w"], W)
    assert store.gc().freed_blobs == 1


def test_wrong_arguments_are_refused(ctx, store):
    titled = ctx.put(np.zeros(1, [(("title", "a"), "f4")]))
    for call, error in [
        (lambda: store.keep(W), TypeError),
        (lambda: store.save(1, {}), TypeError),
        (lambda: store.save("name", {"w": W}), TypeError),
        (lambda: store.save("name", {"w": titled}), TypeError),
        (lambda: store.load("name", ctx), TypeError),
        (lambda: store.load(ctx, "name"), KeyError),
        (lambda: store.remove("name"), KeyError),
        (lambda: Store(store.folder, "much"), ValueError),
        (lambda: Store(""), ValueError),
        (lambda: pickle.dumps(store), TypeError),
    ]:
        with pytest.raises(error):
            call()
    assert (store.names(), counts(store)) == ([], (0, 0))


def test_many_tensors_need_neither_a_descriptor_nor_a_mapping_each(folder):
    count = 600

    def work():
        most = len(os.listdir("/proc/self/fd")) + 32
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        ctx, store = arena.Context(), Store(folder)
        store.save("name", {str(number): ctx.put(np.int32(number)) for number in range(count)})
        before = mappings()
        views = [blob.numpy() for blob in store.load(ctx, "name").values()]
        assert views == list(range(count)) and mappings() - before < 500
        handles = [Store(folder) for _ in range(100)]
        assert all(handle.keep(ctx.put(W)).numpy().any() for handle in handles)
        store.remove("name")
        assert store.gc().freed_blobs == 0
        del views
        ctx.close()
        return store.gc().freed_blobs

    assert elsewhere(work) == count + 1
    assert files(folder) == []
