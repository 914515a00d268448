"""Builds the C parts. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def files(pattern):
    return sorted(
        str(path) for part in ("ort", "linear") for path in Path("csrc", part).glob(pattern)
    )


# A plain shared library, which onnxruntime loads and Python never imports.
OPERATORS = Extension(
    "arena._targets.onnxruntime.ops.libtensor_arena_ops",
    sources=files("*.c"),
    depends=files("*.h"),
    include_dirs=["csrc"],
    libraries=["m"],
    extra_compile_args=["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
    extra_link_args=["-pthread", *(["-Wl,-z,nodelete"] if sys.platform == "linux" else [])],
)


class BuildExtensions(build_ext):
    def get_ext_filename(self, fullname):
        """The library's name has no version of Python in it, as other languages load it too."""
        if OPERATORS.name.endswith(fullname):
            return str(Path(*fullname.split("."))) + ".so"
        return super().get_ext_filename(fullname)


setup(
    ext_modules=[OPERATORS],
    cffi_modules=[f"{script}:ffi" for script in sorted(Path("csrc").rglob("build_ffi.py"))],
    cmdclass={"build_ext": BuildExtensions},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
