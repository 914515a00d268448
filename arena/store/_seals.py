"""What the index notes of an entry's file while its bytes are known to be right.

With that, a file need not be read again: neither where it was written, nor in a copy of the store.
"""

import os
import stat
from collections.abc import Mapping
from typing import NamedTuple, Self

from arena._host.ownership import Descriptor
from arena.store._digests import sample_of_file

_SECOND = 10**9


class Seal(NamedTuple):
    inode: int
    size: int
    modified: int
    changed: int
    access: str = ""
    """The mode, owner and group."""
    sample: str = ""
    """Both are empty in a store that the first release wrote."""

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Self:
        return cls(*_identity(status), _access(status), _sample(path, status.st_size))

    @classmethod
    def parse(cls, text: object) -> Self | None:
        try:
            inode, size, modified, changed, *rest = str(text).split()
            return cls(int(inode), int(size), int(modified), int(changed), *rest)
        except (TypeError, ValueError):
            return None

    def __str__(self) -> str:
        return " ".join(map(str, self))

    def is_unbroken(self, status: os.stat_result) -> bool:
        """Whether this is the very file, and nothing has touched it."""
        return self[:4] == _identity(status)


def plain_copies(
    folder: str, seals: Mapping[str, Seal], statuses: Mapping[str, os.stat_result]
) -> set[str]:
    """The files that show no sign of anything but a copy, `chmod` or `chown`. Reads samples."""
    known = {file: (seals[file], status) for file, status in statuses.items() if file in seals}
    dated = {  # To the second, which is all that tar keeps.
        file
        for file, (seal, status) in known.items()
        if seal.modified // _SECOND == status.st_mtime_ns // _SECOND
    }

    def is_plain_copy(file: str, seal: Seal, status: os.stat_result) -> bool:
        if status.st_size != seal.size or (dated and file not in dated):
            return False  # A copy keeps the dates of all files, or of none.
        if status.st_ino == seal.inode and (
            status.st_mtime_ns != seal.modified
            or status.st_mode & stat.S_IWUSR
            or _access(status) == seal.access
        ):
            return False
        if not seal.sample:
            return status.st_mtime_ns == seal.modified
        try:
            return _sample(f"{folder}/{file}", seal.size) == seal.sample
        except OSError:
            return False

    return {file for file, facts in known.items() if is_plain_copy(file, *facts)}


def _identity(status: os.stat_result) -> tuple[int, int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _access(status: os.stat_result) -> str:
    return f"{status.st_mode:o}:{status.st_uid}:{status.st_gid}"


def _sample(path: str, size: int) -> str:
    with Descriptor(path) as file:
        return sample_of_file(file.number, size)
