"""The Python tests, on as little as macOS offers: the plain back end, and no Linux in `os`."""

import os
import shutil
import sys

import pytest

from tests.c.support import PLAIN_POSIX, ROOT, output_of

# The core's, and those of the hosts' that write files, start threads or lend memory.
TESTS = [
    "tests/core",
    "tests/c/test_odd_systems.py",
    "tests/c/without_guard_pages.py",
    "tests/host/test_files.py",
    "tests/store/test_calls.py",
    "tests/store/test_rules.py",
    "tests/jit/test_running.py",
    "tests/export/test_safetensors.py",
    "tests/onnx/test_save.py",
    "tests/onnx/test_fold_file.py",
    "tests/mlir/test_roots.py",
    # That takes nameless files. Without them, the next writer clears what is left.
    "--deselect=tests/host/test_files.py::test_a_killed_process_leaves_nothing_behind",
    "-k=not files_are_mapped_without_a_copy",  # That takes leases.
]
# Python imports this at its start, so the tests' own child processes lack these names too.
SITECUSTOMIZE = """
import fcntl, mmap, os, re
for module, linux_only in {
    os: r"sched_.*affinity|O_(TMPFILE|PATH|DIRECT|NOATIME)|fdatasync|posix_fa.*|copy_file_range"
        r"|memfd_create|pipe2|splice|eventfd.*|pidfd_open|.*xattr|getrandom",
    mmap: r"MAP_POPULATE|MADV_(NO)?HUGEPAGE",
    fcntl: r"F_OFD_.*|F_.ETPIPE_SZ|FICLONE.*",
}.items():
    for name in filter(re.compile(linux_only).fullmatch, dir(module)):
        delattr(module, name)
"""
BUILD = """
import runpy
ffi = runpy.run_path("csrc/build_ffi.py")["ffi"]
ffi.compile(target="_core.abi3.so")
"""
CHECK = """
import importlib, os, pkgutil, arena, arena._core as core
for module in pkgutil.walk_packages(arena.__path__, "arena."):
    if not module.name.endswith(("__main__", "libtensor_arena_ops")):
        importlib.import_module(module.name)
print(core.ffi.string(core.lib.arena_os_name()).decode(), hasattr(os, "O_TMPFILE"))
"""


@pytest.mark.ci
def test_every_module_imports_and_the_tests_pass_without_linux(tmp_path):
    for folder in "arena", "benchmarks", "csrc", "examples", "tests":
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("_core*.so")
        )
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "CFLAGS": f"-g0 {PLAIN_POSIX}"}

    def python(*arguments):
        return output_of(sys.executable, *arguments, cwd=tmp_path, env=environment)

    python("-c", BUILD)
    assert python("-c", CHECK) == "posix False\n"
    python("-m", "pytest", "-q", "-m", "not ci", "--tb=short", f"--basetemp={tmp_path}/tmp", *TESTS)
