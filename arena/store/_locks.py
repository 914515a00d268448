"""Files and folders that belong to a process for as long as it lives.

The owner keeps an `flock` on the thing, and the kernel ends that lock with the process. So
whatever can be locked has no owner any more, and may be removed.
"""

import errno
import fcntl
import os
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A stray may be a link or a pipe, which must be neither followed nor waited for.
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK

no_fork = threading.RLock()
"""While a thread has this, no other forks. It also lets one thread at a time lock a store."""

_locked: set[str] = set()
_workspaces: set[int] = set()


@contextmanager
def locked(folder: str) -> Iterator[None]:
    """Have a store to oneself. The block must be short, and call nothing of the user's."""
    with no_fork, opened(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        if folder in _locked:  # To wait would be to wait for oneself.
            raise RuntimeError(
                f"a signal handler or a finalizer used the store {folder} amid another call on it"
            )
        try:
            _locked.add(folder)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            _locked.discard(folder)


@contextmanager
def opened(path: str, flags: int = READ) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_at(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except FileNotFoundError:
        return False


def remove(path: str) -> None:
    """Remove whatever is at `path`, and follow no link."""
    with suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def clear_ownerless(folder: str) -> list[str]:
    """Remove what dead processes left in `folder`, if possible. Gives the paths of the rest."""
    owned = []
    for name in os.listdir(folder) if os.path.lexists(folder) else ():  # A copy may lack it.
        path = os.path.join(folder, name)
        try:
            with no_fork, opened(path) as descriptor:
                if not try_lock(descriptor):
                    owned.append(path)
                elif is_at(descriptor, path):
                    with suppress(OSError):
                        remove(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EACCES):
                raise
    return owned


@contextmanager
def workspace(parent: str, name: str | None = None) -> Iterator[Path]:
    """An empty folder of the caller's own, for one block. Waits while another has that name."""
    path = os.path.join(parent, name or os.urandom(16).hex())
    while True:
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
        try:
            with no_fork:
                descriptor = os.open(path, READ | os.O_DIRECTORY)
                _workspaces.add(descriptor)
        except FileNotFoundError:
            continue
        except NotADirectoryError:
            remove(path)
            continue
        owner = os.getpid()
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if not is_at(descriptor, path):
                continue  # The one that we waited for has removed it.
            if os.listdir(path):
                remove(path)  # That one died.
                continue
            try:
                yield Path(path)
            finally:
                if os.getpid() == owner:
                    shutil.rmtree(path, ignore_errors=True)
            return
        finally:
            if os.getpid() == owner:
                with no_fork:
                    _workspaces.remove(descriptor)
                    os.close(descriptor)


def _after_fork_in_child() -> None:
    # A child that kept these would keep its parent's locks, even after the parent's death.
    while _workspaces:
        os.close(_workspaces.pop())
    no_fork.release()


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_after_fork_in_child
)
