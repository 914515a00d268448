"""The hidden names that files have on their way into place."""

import itertools
import os
import re
from contextlib import ExitStack, suppress

from arena._host import ownership

_HIDDEN = re.compile(r"(\.arena-[0-9a-f]{16})(-[0-9]+)?\.tmp")


class HiddenNames:
    """One writer's temporary names in one folder. `cleanup` removes them.

    A kill cannot. So they share a stem with a file that the writer keeps locked, and the next
    writer in that folder removes the names whose lock has ended.
    """

    def __init__(self, folder: str, cleanup: ExitStack) -> None:
        self._folder, self._cleanup = folder, cleanup
        self._stem = ""
        self._numbers = itertools.count()
        clear_hidden(folder)

    def new(self) -> str:
        if not self._stem:
            self._stem = new_stem(self._folder)
            self._cleanup.callback(_unlink, lock := f"{self._stem}.tmp")
            with suppress(OSError):  # Where there are no locks, nothing is cleared either.
                self._cleanup.enter_context(ownership.own(lock))
        name = f"{self._stem}-{next(self._numbers)}.tmp"
        self._cleanup.callback(_unlink, name)
        return name


def new_stem(folder: str) -> str:
    """The owner of `STEM.tmp` owns each `STEM-NUMBER.tmp`."""
    return os.path.join(folder, f".arena-{os.urandom(8).hex()}")


def clear_hidden(folder: str) -> None:
    """Remove the hidden names of dead writers."""
    with suppress(OSError):
        ownership.clear_abandoned(folder, _lock_of)


def _lock_of(name: str) -> str | None:
    return f"{match[1]}.tmp" if (match := _HIDDEN.fullmatch(name)) else None


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
