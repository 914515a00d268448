"""A private store for when the real one is full or read-only."""

import os
import shutil
import tempfile
import weakref

from arena._host import hidden_files, ownership
from arena.store import _access, _file_systems
from arena.store._entries import Entries
from arena.store._folder import open_folder
from arena.store._limits import Limit

_AMPLE = 1 << 30


def temporary_entries() -> Entries:
    """A scratch store, which goes when this handle and its holds have, in any forked child too."""
    parent = _best_parent()
    hidden_files.clear_hidden(parent)
    stem = hidden_files.new_stem(parent)
    lock = ownership.own(f"{stem}.tmp")
    try:
        os.mkdir(path := f"{stem}-0.tmp", 0o700)
        folder = open_folder(path)
        weakref.finalize(folder.holds, _leave, lock)
    except BaseException:
        _leave(lock)
        raise
    return Entries(folder, Limit(), is_durable=False)


def _leave(lock: ownership.Descriptor) -> None:
    """A child shares the lock, so the folder is abandoned when the last process has left."""
    lock.close()
    hidden_files.clear_hidden(os.path.dirname(lock.path))


def _best_parent() -> str:
    """The user's temporary folder, unless another is safer, roomier, or not in memory."""

    def rank(folder: str) -> tuple[int, bool]:
        try:
            _access.require_private_parents(os.path.join(os.path.realpath(folder), "store"))
            room = min(shutil.disk_usage(folder).free, _AMPLE)
            return room, not _file_systems.is_in_memory(folder)
        except OSError:
            return -1, False

    others = [each for each in ("/var/tmp", "/tmp", "/dev/shm") if os.access(each, os.W_OK)]
    return max([tempfile.gettempdir(), *others], key=rank)
