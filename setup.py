"""Builds the C extensions. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

setup(
    cffi_modules=[f"{script}:ffi" for script in sorted(Path("csrc").rglob("build_ffi.py"))],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
