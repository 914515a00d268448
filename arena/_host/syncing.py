"""Getting files onto the disk, so that they outlast a power cut."""

import errno
import fcntl
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

from arena._heap.threads import alongside

_MANY = 64


def sync(file: str | os.PathLike[str] | int) -> None:
    """Sync a file's bytes, or the names in a folder."""
    descriptor = file if isinstance(file, int) else os.open(file, os.O_RDONLY)
    try:
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync promises less.
            with suppress(OSError):
                fcntl.fcntl(descriptor, full_sync)
                return
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # This file system cannot.
            raise
    finally:
        if descriptor is not file:
            os.close(descriptor)


def syncing(descriptor: int) -> AbstractContextManager[None]:
    """Sync a file while the block does something else."""
    return alongside(lambda: sync(descriptor))


def sync_all(paths: Sequence[str]) -> None:
    """Sync files of one file system. For many, one sync of all of it is far quicker."""
    if len(paths) < _MANY or not _sync_file_system(paths[0]):
        for path in paths:
            sync(path)


def _sync_file_system(path: str) -> bool:
    import ctypes

    syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
    if syncfs is None:
        return False
    with open(path, "rb") as file:
        if syncfs(file.fileno()) == 0:
            return True
    if (code := ctypes.get_errno()) == errno.ENOSYS:
        return False
    raise OSError(code, os.strerror(code))
