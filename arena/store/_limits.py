"""How large a store may grow: without end, up to a hard limit, or as a cache."""

import errno
import os
import shutil
from collections.abc import Mapping, Set
from contextlib import suppress

from arena import BudgetExceededError
from arena.store import _collector
from arena.store._folder import Folder


class Limit:
    """No limit, and the moments at which one acts."""

    size: int | None = None

    def expect(self, folder: Folder, size: int) -> None:
        """Before a draft of at least `size` bytes is written."""

    def admit(self, folder: Folder, sizes: Mapping[str, int], spared: Set[str]) -> None:
        """Before written drafts become entries. Needs the store's lock."""

    def trim(self, folder: Folder) -> None:
        """When all that a call stores is there, and held."""


class HardLimit(Limit):
    """Entries never take more than `size`: what does not fit raises `BudgetExceededError`."""

    size: int

    def __init__(self, size: int) -> None:
        self.size = size

    def expect(self, folder: Folder, size: int) -> None:
        if size > self.size:
            raise BudgetExceededError(
                f"the store {folder.path} has a limit of {self.size:,} bytes, and this "
                f"alone takes {size:,}: raise the limit"
            )

    def admit(self, folder: Folder, sizes: Mapping[str, int], spared: Set[str]) -> None:
        if sizes:
            counted = folder.index.usage(sizes)
            size = sum(size for file, size in sizes.items() if file not in counted)
            _collector.make_room(folder, self.size, size, spared)


class SoftLimit(Limit):
    """Evicts what nothing keeps, above `size` or when the disk runs low.

    It refuses only what would take the disk's last reserve, with `OSError`.
    """

    size: int

    def __init__(self, size: int) -> None:
        self.size = size

    def expect(self, folder: Folder, size: int) -> None:
        if _lacks(folder, size):
            with folder.locked():
                self._free_the_disk(folder, size, frozenset())

    def admit(self, folder: Folder, sizes: Mapping[str, int], spared: Set[str]) -> None:
        if sizes and _lacks(folder, 0):
            self._free_the_disk(folder, 0, spared)

    def trim(self, folder: Folder) -> None:
        # Not sooner: a build may be about to use the very weights that are the oldest.
        with suppress(OSError), folder.locked():
            _collector.evict(folder, folder.index.occupied_bytes() - self.size)

    def _free_the_disk(self, folder: Folder, size: int, spared: Set[str]) -> None:
        total, _, free = shutil.disk_usage(folder.path)
        reserve = min(total // 50, 128 << 20)
        needed = size + reserve - free
        if _collector.evict(folder, _lacks(folder, size), spared, least=needed) < needed:
            cause = f"{os.strerror(errno.ENOSPC)} but the {reserve:,} bytes that a cache leaves"
            raise OSError(errno.ENOSPC, cause, folder.path)


def _lacks(folder: Folder, size: int) -> int:
    """How much must go for the disk to have ample room after `size` more bytes."""
    total, _, free = shutil.disk_usage(folder.path)
    # Some file systems report no size at all.
    return max(size + min(total // 10, 2 << 30) - free, 0) if total else 0
