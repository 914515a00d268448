"""Describes the extension `arena.onnx.quantization._native` to cffi."""

import re
from pathlib import Path

from cffi import FFI

FOLDER = Path("csrc/quantize")

ffi = FFI()
ffi.cdef(re.sub(r"(?m)^#.*", "", (FOLDER / "quantize.h").read_text()))
ffi.set_source(
    "arena.onnx.quantization._native",
    '#include "quantize.h"',
    sources=sorted(map(str, FOLDER.glob("*.c"))),
    depends=sorted(map(str, FOLDER.glob("*.h"))),
    include_dirs=[str(FOLDER)],
    # A fused multiply-add rounds once, and so gives other codes than onnxruntime's.
    extra_compile_args=["-O3", "-std=gnu11", "-fvisibility=hidden", "-ffp-contract=off"],
    py_limited_api=True,
)
