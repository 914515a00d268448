"""llama.cpp, compiled from llama-cpp-python's sources and kept beside the models.

Ready-made builds leave out vector instructions, which would make an unfair peer.
`python -m benchmarks.llama_build` compiles it ahead of time, which takes some minutes.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import models

_COMMON = "-DGGML_OPENMP=OFF -DLLAVA_BUILD=OFF"
_AVX2 = ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
BUILDS = {
    "native": "-DGGML_NATIVE=ON",
    "avx2": "-DGGML_NATIVE=OFF " + " ".join(f"-DGGML_{feature}=ON" for feature in _AVX2),
}


def folder(build="native"):
    """The folder that holds the package `llama_cpp`, for one of `BUILDS`."""
    home = models.cache() / "llama.cpp"
    if not (home / build).exists():
        home.mkdir(parents=True, exist_ok=True)
        with open(home / ".lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (home / build).exists():
                _compile(home, build)
    return home / build


def _compile(home, build):
    """The builds share their sources and objects, so the second compiles only the kernels."""
    with tempfile.TemporaryDirectory(dir=home) as scratch:
        if not (home / "sources").exists():
            _pip("download", "--no-binary=llama-cpp-python", "-d", scratch, "llama-cpp-python")
            [archive] = Path(scratch).glob("*.tar.gz")
            shutil.unpack_archive(archive, scratch, filter="data")
            Path(scratch, archive.name.removesuffix(".tar.gz")).rename(home / "sources")
        # The package insists on the library of llama.cpp's programs, which takes longest of all.
        recipe = home / "sources" / "CMakeLists.txt"
        recipe.write_text(recipe.read_text().replace("BUILD_COMMON ON", "BUILD_COMMON OFF"))
        draft, flags = Path(scratch, build), f"{_COMMON} {BUILDS[build]}"
        objects = f"--config-settings=build-dir={home / 'objects'}"
        _pip("install", objects, "--target", draft, home / "sources", CMAKE_ARGS=flags)
        _pip("install", "--target", draft, "diskcache")
        draft.rename(home / build)


def _pip(verb, *arguments, **variables):
    command = [sys.executable, "-m", "pip", verb, "--quiet", "--no-deps", *arguments]
    subprocess.run(command, check=True, env=os.environ | variables, stdout=sys.stderr)


if __name__ == "__main__":
    for name in sys.argv[1:] or BUILDS:
        print(folder(name))
