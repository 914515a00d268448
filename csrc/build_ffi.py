"""Describes the extension module `arena._core` to cffi, from the header that the C code uses."""

import re
from pathlib import Path

from cffi import FFI

CSRC = Path("csrc")


def files(pattern: str) -> list[str]:
    return sorted(str(path) for part in ("core", "kernels") for path in (CSRC / part).glob(pattern))


ffi = FFI()
ffi.cdef(re.sub(r"(?m)^#.*$", "", (CSRC / "arena.h").read_text()))
ffi.set_source(
    "arena._core",
    '#include "arena.h"',
    sources=files("*.c"),
    depends=[str(CSRC / "arena.h"), *files("*.h")],
    include_dirs=[str(CSRC)],
    extra_compile_args=["-std=gnu11", "-O2", "-fvisibility=hidden", "-D_GNU_SOURCE=1"],
)
