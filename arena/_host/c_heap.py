"""Returns to the system what libraries have freed, and glibc's `malloc` would keep.

A freed block that was allocated with an alignment is a few bytes too short for the next request of
its size, so a kernel's scratch memory piles up, one copy for each call.
"""

import ctypes
import mmap
from pathlib import Path

_MOST_GROWTH = 16 << 20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_STATM = Path("/proc/self/statm")


def trim() -> None:
    """Takes time in proportion to the free blocks of the whole process."""
    if _malloc_trim:
        _malloc_trim(0)


class Trimmer:
    """Trims whenever the process has grown by 16 MiB, and so costs little while it does not."""

    def __init__(self) -> None:
        self._least = _private_bytes()

    def check(self) -> None:
        now = _private_bytes()
        if now - self._least > _MOST_GROWTH:
            trim()
            self._least = _private_bytes()
        else:
            self._least = min(self._least, now)


def _private_bytes() -> int:
    try:
        _, resident, shared, *_ = _STATM.read_bytes().split()
    except OSError:  # Not Linux, and so not glibc.
        return 0
    return (int(resident) - int(shared)) * mmap.PAGESIZE
