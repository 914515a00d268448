"""The calls into csrc/linear."""

from arena._core import ffi, lib

LAYOUT_VERSION: int = lib.ARENA_LAYOUT_VERSION
PANEL: int = lib.ARENA_PANEL


def available_instructions() -> list[str]:
    """The instruction sets that this CPU can run, the fastest first."""
    names: list[str] = []
    while name := lib.arena_linear_available(len(names)):
        names.append(ffi.string(name).decode())
    return names


def instructions_in_use() -> str:
    """The fastest, unless the environment variable ARENA_INSTRUCTIONS names another."""
    return str(ffi.string(lib.arena_linear_in_use()).decode())
