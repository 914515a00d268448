"""Describes the extension `arena.plan._native` to cffi."""

import re
from pathlib import Path

from cffi import FFI

FOLDER = Path("csrc/pack")

ffi = FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", (FOLDER / "pack.h").read_text()))
ffi.set_source(
    "arena.plan._native",
    '#include "pack.h"',
    sources=sorted(map(str, FOLDER.glob("*.c"))),
    depends=sorted(map(str, FOLDER.glob("*.h"))),
    include_dirs=[str(FOLDER)],
    extra_compile_args=["-O3", "-std=gnu11"],
    py_limited_api=True,
)
