"""Files that belong to a process for as long as it lives, and clearing those of dead processes.

The owner keeps an `flock` on a lock file, and the kernel ends that with the process. So where
the lock can be had, the files that go with it are abandoned. A lock file is a plain file that is
open for writing, since NFS shares no other exclusive lock between machines.
"""

import errno
import fcntl
import os
import shutil
import stat
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Self

# A stray may be a link or a pipe, which must be neither followed nor waited for.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
WRITE = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK

_NO_LOCK_FILE = (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EACCES, errno.EROFS)

_open: dict[int, object] = {}


class Descriptor:
    """An open file or folder. Dropping it closes it too, so an interrupt leaves no lock behind."""

    def __init__(self, path: str, flags: int = READ, mode: int = 0o600) -> None:
        self.path, self.number = path, os.open(path, flags, mode)
        # Closing is one step that runs no Python, unlike `__del__`: an interrupt can neither cut
        # it short nor get lost in it.
        self._closing = zip(map(_open.pop, [id(self)]), map(os.close, [self.number]), strict=False)
        _open[id(self)] = weakref.ref(self, partial(next, self._closing))

    def close(self) -> None:
        next(self._closing, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def has_its_name(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), os.lstat(self.path))
        except FileNotFoundError:
            return False

    def try_lock(self, kind: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.flock(self.number, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def open_lock(path: str, flags: int = 0) -> tuple[Descriptor, int]:
    """Open a lock file, and give the strongest kind of lock that NFS grants on it."""
    try:
        return Descriptor(path, WRITE | flags), fcntl.LOCK_EX
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.EISDIR):
            raise
        return Descriptor(path), fcntl.LOCK_SH


def own(path: str, opened: Callable[[Descriptor], object] = bool) -> Descriptor:
    """Create a lock file and lock it. Waits while it has another owner, after calling `opened`."""
    while True:
        lock = Descriptor(path, WRITE | os.O_CREAT)
        opened(lock)
        fcntl.flock(lock.number, fcntl.LOCK_EX)
        if lock.has_its_name():  # The last owner, or whoever cleared up, may have removed it.
            return lock
        lock.close()


def clear_abandoned(folder: str, lock_of: Callable[[str], str | None]) -> list[str]:
    """Remove what dead processes left in `folder`, if possible. Gives the locks that are owned.

    `lock_of` gives the name of the lock file that a name goes with, or None to leave it alone.
    """
    groups: dict[str, list[str]] = {}
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        for name in os.listdir(folder):
            if lock_name := lock_of(name):
                groups.setdefault(lock_name, []).append(name)
    owned = []
    for lock_name, names in groups.items():
        try:
            path = os.path.join(folder, lock_name)
            lock, kind = open_lock(path, 0 if lock_name in names else os.O_CREAT)
        except OSError as error:
            if error.errno in _NO_LOCK_FILE:
                continue
            raise
        with lock:
            if not lock.try_lock(kind):
                owned.append(path)
            elif lock.has_its_name():
                with suppress(OSError):
                    for name in [*{*names} - {lock_name}, lock_name]:
                        remove(os.path.join(folder, name))
    return owned


def remove(path: str) -> None:
    """Remove whatever is at `path`, and follow no link."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)
