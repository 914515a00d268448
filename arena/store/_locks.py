"""The lock on a store, and the lock on a key that is being built."""

import fcntl
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from arena._host import ownership
from arena._host.ownership import Descriptor

no_fork = threading.RLock()
"""While a thread has this, no other forks. It also lets one thread at a time lock a store."""

_locked: dict[str, weakref.ref[Descriptor]] = {}
_of_workspaces = set[weakref.ref[Descriptor]]()


@contextmanager
def locked(folder: str, marker: str) -> Iterator[None]:
    """Have a store to oneself. The block must be short, and call nothing of the user's.

    NFS keeps a folder's lock to one machine, so the marker is locked too.
    """
    with no_fork, Descriptor(folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor:
        if folder in _locked and _locked[folder]():  # To wait would be to wait for oneself.
            raise RuntimeError(
                f"a signal handler or a finalizer used the store {folder} amid another call on it"
            )
        shared = None
        try:
            _locked[folder] = weakref.ref(descriptor)
            fcntl.flock(descriptor.number, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                shared, kind = ownership.open_lock(f"{folder}/{marker}")
                fcntl.flock(shared.number, kind)
            yield
        finally:
            _locked.pop(folder, None)
            if shared:
                shared.close()


@contextmanager
def workspace(parent: str, name: str | None = None) -> Iterator[Path]:
    """An empty folder of the caller's own, for one block. Waits while another has that name."""
    lock_path, owner = os.path.join(parent, name or os.urandom(16).hex()), os.getpid()
    path = f"{lock_path}-drafts"
    with ownership.own(lock_path, _close_in_children) as lock:
        try:
            ownership.remove(path)  # The last owner may have died.
            os.mkdir(path, 0o700)
            yield Path(path)
        finally:
            if os.getpid() == owner:
                with suppress(OSError):
                    _remove_folder(path)
                with suppress(OSError):
                    os.unlink(lock_path)
                fcntl.flock(lock.number, fcntl.LOCK_UN)  # A child may share the descriptor.


def _close_in_children(lock: Descriptor) -> None:
    _of_workspaces.add(weakref.ref(lock, _of_workspaces.discard))


def _remove_folder(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError:
        ownership.remove(path)


def clear_workspaces(parent: str) -> None:
    """Remove what dead writers left."""
    ownership.clear_abandoned(parent, lambda name: name.removesuffix("-drafts"))


def _after_fork_in_child() -> None:
    # A child that kept these would keep its parent's locks, even after the parent's death.
    for reference in list(_of_workspaces):
        if lock := reference():
            lock.close()
    no_fork.release()


os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_after_fork_in_child
)
