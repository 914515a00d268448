"""Describes the extension module `arena._core` to cffi, from the headers that the C code uses."""

import re
from pathlib import Path

from cffi import FFI

CSRC = Path("csrc")
INTERFACES = ["base.h", "api/python.h", "api/features.h", "linear/linear.h", "linear/dense.h"]
HEADERS = [CSRC / name for name in INTERFACES]


def files(pattern: str) -> list[str]:
    layers = ("os", "kernels", "heap", "linear")
    return sorted(str(path) for layer in layers for path in (CSRC / layer).glob(pattern))


ffi = FFI()
ffi.cdef(re.sub(r"(?m)^#.*$", "", "".join(header.read_text() for header in HEADERS)))
ffi.set_source(
    "arena._core",
    "".join(f'#include "{name}"\n' for name in INTERFACES),
    sources=[*files("*.c"), *(str(CSRC / "api" / name) for name in ("python.c", "features.c"))],
    depends=[*map(str, HEADERS), *files("*.h")],
    libraries=["m"],
    include_dirs=[str(CSRC)],
    extra_compile_args=[
        "-std=gnu11",
        "-O2",
        "-fvisibility=hidden",
        "-D_GNU_SOURCE=1",
        "-ffp-contract=off",
    ],
)
