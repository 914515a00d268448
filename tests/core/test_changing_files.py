"""A blob and its views never change, whatever is done to the file under them."""

import os
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest

import arena
from arena._core import ffi, lib
from arena._host import mapping

COUNT = 1 << 17
needs_linux = pytest.mark.skipif(
    ffi.string(lib.arena_os_name()) != b"linux", reason="takes inotify and leases"
)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "weights", 1)


def write(path, value):
    np.full(COUNT, value, "f4").tofile(path)
    os.utime(path, (1_700_000_000, 1_700_000_000))
    return path


def rename_and_back(path):
    path.rename(path.with_name("away")).rename(path)


def link_and_unlink(path):
    os.link(path, path.with_name("twin"))
    path.with_name("twin").unlink()


HARMLESS = {
    "nothing": lambda path: None,
    "rename": lambda path: path.rename(path.with_name("moved")),
    "rename and back": rename_and_back,
    "chmod": lambda path: path.chmod(0o600),
    "chmod to the same": lambda path: path.chmod(path.stat().st_mode),
    "link and unlink": link_and_unlink,
    "unlink": lambda path: path.unlink(),
    "replace": lambda path: write(path.with_name("new"), 3).replace(path),
}
VIEWS = {
    "numpy": lambda blob: blob.numpy(),
    "part": lambda blob: blob[1001:2000].numpy(),
    "dlpack": np.from_dlpack,
    "loan": lambda blob: np.frombuffer(blob.lend(), "f4"),
}


@needs_linux
@pytest.mark.parametrize("change", HARMLESS)
def test_what_leaves_the_bytes_alone_is_harmless(ctx, path, change):
    blob = ctx.map_file(path, "f4", COUNT)
    HARMLESS[change](path)
    assert blob.numpy()[0] == 1 and blob.sum().numpy() == COUNT


@needs_linux
@pytest.mark.parametrize("disguise", HARMLESS)
def test_a_rewrite_that_keeps_the_date_is_refused_whatever_follows(ctx, path, disguise):
    blob = ctx.map_file(path, "f4", COUNT)
    shutil.copy2(write(path.with_name("update"), 2), path)
    assert ctx.map_file(path, "f4", COUNT).numpy()[0] == 2
    HARMLESS[disguise](path)
    for read in blob.numpy, (blob * 2).numpy, blob.lend, lambda: next(blob.chunks()):
        with pytest.raises(arena.FormatError, match="rewritten"):
            read()


def test_a_rewrite_through_a_mapping_is_refused(ctx, path):
    blob = ctx.map_file(path, "f4", COUNT)
    np.memmap(path, "f4", "r+")[:] = 2
    os.utime(path, (1_700_000_000, 1_700_000_000))
    with pytest.raises(arena.FormatError, match="rewritten"):
        blob.numpy()


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("can_lease", [True, False])
def test_a_view_keeps_its_bytes_when_the_file_is_rewritten_or_cut(ctx, path, kind, can_lease):
    with open(path, "rb" if can_lease else "r+b"):
        view = VIEWS[kind](ctx.map_file(path, "f4", COUNT))
        assert ctx.stats().resident_bytes < COUNT
    write(path, 2)
    assert (view == 1).all()
    os.truncate(path, 0)
    assert (view == 1).all()


@needs_linux
def test_a_view_is_the_files_own_pages_until_a_writer_comes(ctx, path):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(path) in maps.read()

    view = ctx.map_file(path, "f4", COUNT).numpy()
    ctx.close()
    assert is_mapped()
    subprocess.run(["cp", write(path.with_name("update"), 2), path], check=True)
    assert not is_mapped() and (view == 1).all()


FORKING = """
import os, sys, numpy as np, arena
blob = arena.Context().map_file(sys.argv[1], "f4", 1 << 17)
view, (wait, wake) = blob.numpy(), os.pipe()
if os.fork():
    np.full(1 << 17, 2, "f4").tofile(sys.argv[1])
    os.utime(sys.argv[1], (1_700_000_000, 1_700_000_000))
    os.write(wake, b".")
    os.wait()
else:
    os.read(wait, 1)
try:
    blob.numpy()
except arena.FormatError:
    print(view.max(), flush=True)
"""


def test_both_sides_of_a_fork_keep_their_views_and_notice_a_rewrite(path):
    output = subprocess.check_output([sys.executable, "-c", FORKING, path], text=True, timeout=30)
    assert output.split() == ["1.0", "1.0"]


@pytest.mark.parametrize("kind", ["numpy", "part", "dlpack"])
@pytest.mark.parametrize("count", [2000, COUNT])
def test_a_view_of_a_stores_file_keeps_its_hold_after_the_blob_is_freed(ctx, path, kind, count):
    def vouch(status):
        assert status is not None

    view = VIEWS[kind](mapping.map_reopened(ctx, str(path), np.dtype("f4"), (count,), vouch))
    hold = weakref.ref(vouch)
    del vouch
    ctx.close()
    assert hold() is not None and (view == 1).all()
    del view
    assert hold() is None


@pytest.mark.parametrize("options", [{}, {"copy": None}, {"copy": None, "stream": None}])
def test_a_consumer_of_dlpack_that_may_write_gets_a_copy(ctx, options):
    class Consumer:
        def __dlpack__(self, **numpys):
            return blob.__dlpack__(max_version=(1, 0), **options)

    blob = ctx.put(np.ones(8))
    assert not np.shares_memory(np.from_dlpack(Consumer()), blob.numpy())
    assert np.shares_memory(np.from_dlpack(blob), blob.numpy())
