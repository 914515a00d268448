"""The calls into csrc/linear."""

from collections.abc import Callable

from arena._core import ffi, lib
from arena._heap.native import Array, address_of

LAYOUT_VERSION: int = lib.ARENA_LAYOUT_VERSION
PANEL: int = lib.ARENA_PANEL
RUN: int = lib.ARENA_RUN


def available_instructions() -> list[str]:
    """The instruction sets that this CPU can run, the fastest first."""
    names: list[str] = []
    while name := lib.arena_linear_available(len(names)):
        names.append(ffi.string(name).decode())
    return names


def instructions_in_use() -> str:
    """The fastest, unless the environment variable ARENA_INSTRUCTIONS names another."""
    return str(ffi.string(lib.arena_linear_in_use()).decode())


def use_instructions(name: str) -> None:
    """Switch the whole process, so that tests can cover every set."""
    if not lib.arena_linear_use(name.encode()):
        raise ValueError(f"this CPU runs {available_instructions()}, and not {name!r}")


def multiply(
    a: Array, b: Array, out: Array, scratch: Callable[[int], Array], *, adds: bool
) -> None:
    """`a @ b` of contiguous floats or doubles. The rows of `out` lie at equal distances."""
    *_, rows, depth = a.shape
    sizes = a.size // (rows * depth), rows, depth, b.shape[-1], out.strides[-2] // out.itemsize
    matrices = (ffi.cast("void *", address_of(each)) for each in (a, b, out))
    dense = ffi.new("arena_dense *", (a.itemsize, *matrices, *sizes, adds))
    lib.arena_dense_run(dense, ffi.from_buffer(scratch(lib.arena_dense_scratch(dense))))
