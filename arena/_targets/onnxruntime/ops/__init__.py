"""arena's operators for onnxruntime: the library that runs them, and the pass that writes them."""

from pathlib import Path

from arena._host.recipes import available_instructions

DOMAIN = "tensor_arena"


def library_path() -> Path:
    """The shared library, for `register_custom_ops_library`."""
    return Path(__file__).with_name("libtensor_arena_ops.so")


def is_measured_here() -> bool:
    """Whether this CPU is of a kind on which the kernels were measured to beat onnxruntime's."""
    return "avx2" in available_instructions()
