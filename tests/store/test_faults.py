"""Every write, sync, rename and unlink fails in turn, and the process is killed at each."""

import ctypes
import mmap
import os
import shutil
import signal
import subprocess
import traceback
from pathlib import Path

import pytest

import arena
from arena.store import Store
from tests.core.support import run_python
from tests.store.support import SIZE, files, has, mapped, weight

FAULTS = ["an error", "a full disk", "a kill"]
# The first call to strike, and the stride to the next.
SOME_CALLS = (20, 41)
ALL_CALLS = [pytest.param((first, 6), marks=pytest.mark.ci) for first in range(6)]
LIMIT = 3 * SIZE
# What is called, and the names that the store has after it.
STEPS = [
    ("open", {}),
    ("save", {"a": [0, 1]}),
    ("keep", {"a": [0, 1]}),
    ("save", {"a": [0, 3]}),  # evicts
    ("save", {"a": [0, 3], "b": [3]}),
    ("remove", {"b": [3]}),
    ("gc", {"b": [3]}),
    ("verify", {"b": [3]}),
]


def take_steps(folder, ctx, blobs, done):
    for action, names in STEPS:
        if action == "open":
            store = Store(folder, LIMIT)
        elif action == "save":
            name = max(names)
            store.save(name, {str(number): blobs[number].T for number in names[name]})
        elif action == "keep":
            assert has(store.keep(blobs[2].T), weight(2).T)
        else:
            getattr(store, action)(*["a"] * (action == "remove"))
        ctx.gc(blobs)
        done[0] += 1


def check(folder, ctx, blobs, done):
    """The step that was under way has happened wholly or not at all."""
    store = Store(folder)
    on_disk = sum(path.stat().st_size for path in files(folder))
    assert on_disk <= store.stats().stored_bytes <= LIMIT
    loaded = {name: store.load(ctx, name) for name in store.names()}
    names = {name: list(map(int, tensors)) for name, tensors in loaded.items()}
    assert names in [names for _, names in STEPS[max(done - 1, 0) : done + 1]]
    assert all(has(b, weight(int(n)).T) for tensors in loaded.values() for n, b in tensors.items())
    assert has(store.keep(blobs[2].T), weight(2).T)
    store.verify()
    ctx.gc(blobs)
    store.gc()
    named = {number for numbers in names.values() for number in numbers}
    assert len(files(folder)) * SIZE == store.stats().stored_bytes == len(named) * SIZE
    assert os.listdir(folder / "work") == []


def try_each_call(fault, first, stride):
    """Runs in a process that has preloaded faults.c."""
    arm, ctx, folder = ctypes.CDLL(None).arm, arena.Context(), Path("store")
    blobs = [mapped(ctx, f"w{number}", weight(number)) for number in range(4)]
    done = mmap.mmap(-1, 1)
    arm(-1, 0)
    take_steps(Path("undisturbed"), ctx, blobs, done)
    calls, cut_short = arm(-1, 0), 0
    for call in range(first, calls, stride):
        done[0] = 0
        if not (pid := os.fork()):
            status = 0
            try:
                arm(call, fault)
                try:
                    take_steps(folder, ctx, blobs, done)
                except OSError:
                    arm(-1, 0)
                    check(folder, ctx, blobs, done[0])  # In the process that saw the error too.
            except BaseException:
                arm(-1, 0)
                traceback.print_exc()
                status = 1
            os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status == 0 or (status, FAULTS[fault]) == (-signal.SIGKILL, "a kill"), call
        cut_short += done[0] < len(STEPS)
        check(folder, ctx, blobs, done[0])
        shutil.rmtree(folder)
    assert calls > 100 and cut_short


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "faults.so"
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    source = Path(__file__).with_name("faults.c")
    subprocess.run(["cc", *flags, source, "-ldl", "-o", path], check=True)
    return path


@pytest.mark.ci
@pytest.mark.parametrize("calls", [SOME_CALLS, *ALL_CALLS], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_store_opens_verifies_and_has_every_name_after(library, tmp_path, fault, calls):
    code = f"from {__name__} import *; try_each_call({FAULTS.index(fault)}, *{calls})"
    result = run_python(code, cwd=tmp_path, env=os.environ | {"LD_PRELOAD": str(library)})
    assert result.returncode == 0, result.stderr
