"""The hidden names that files have on their way into place, and clearing those of dead writers."""

import fcntl
import itertools
import os
import re
from contextlib import ExitStack, suppress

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
        _clear_abandoned(folder)

    def new(self) -> str:
        while not self._stem:
            self._stem = self._claim_a_stem()
        name = f"{self._stem}-{next(self._numbers)}.tmp"
        self._cleanup.callback(_unlink, name)
        return name

    def _claim_a_stem(self) -> str:
        stem = os.path.join(self._folder, f".arena-{os.urandom(8).hex()}")
        self._cleanup.callback(_unlink, lock := f"{stem}.tmp")
        descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self._cleanup.callback(os.close, descriptor)
        with suppress(OSError):  # Where there are no locks, nothing is cleared either.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return stem if os.path.lexists(lock) else ""  # It may have been cleared before the lock.


def _clear_abandoned(folder: str) -> None:
    names_of: dict[str, list[str]] = {}
    with suppress(OSError):
        for match in filter(None, map(_HIDDEN.fullmatch, os.listdir(folder))):
            names_of.setdefault(match[1], []).append(match[0])
    for stem, names in names_of.items():
        with suppress(OSError), ExitStack() as unlock:
            with suppress(FileNotFoundError):
                lock = os.path.join(folder, f"{stem}.tmp")
                descriptor = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                unlock.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            for name in names:
                _unlink(os.path.join(folder, name))


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
