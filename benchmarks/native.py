"""Programs from conda-forge, through micromamba, and examples/bundle_cpp built against one."""

import fcntl
import subprocess
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.harness import ROOT


def from_conda_forge(package, constraint=""):
    """The folder that a package is installed in, once, beside the models."""
    prefix = models.cache() / package
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(prefix.with_name(f".{package}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            channel = "--channel", "conda-forge", "--override-channels"
            _run("micromamba", "create", "-qy", "-p", prefix, *channel, package + constraint)
            (prefix / "complete").touch()
    return prefix


def onnxruntime_prefix():
    """onnxruntime's library for C and C++, with the headers that its wheel lacks."""
    return from_conda_forge("onnxruntime-cpp", ">=1.24=*cpu")


def build_embed(folder, *settings):
    """The program, built in `folder` with further settings for CMake."""
    settings += (
        f"-DCMAKE_PREFIX_PATH={onnxruntime_prefix()}",
        "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror",
    )
    _run("cmake", "-S", ROOT / "examples" / "bundle_cpp", "-B", folder, *settings)
    _run("cmake", "--build", folder)
    return Path(folder, "embed")


def _run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)
