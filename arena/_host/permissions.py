"""Who may read an output: whoever could read the file that it replaces, and its sources."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

File: TypeAlias = str | os.PathLike[str] | int

_ACL = "system.posix_acl_access"


def inherit(descriptor: int, old: str) -> None:
    """Give a new file the owner, mode and extended attributes of an old one, as far as allowed."""
    status = os.stat(old)
    if _ACL in _attributes(descriptor):  # From the folder's default, which the old file may lack.
        os.removexattr(descriptor, _ACL)
    for name in _attributes(old):
        if name.startswith(("user.", _ACL, "security.selinux")):
            with suppress(OSError):
                os.setxattr(descriptor, name, os.getxattr(old, name))
    mode = status.st_mode & 0o777
    if not _set_group(descriptor, status.st_gid):
        mode &= ~stat.S_IRWXG | mode << 3  # Another group gets no more than everybody.
    with suppress(OSError):  # FAT has no permissions, and only root gives files away.
        os.fchmod(descriptor, mode)
        os.fchown(descriptor, status.st_uid, -1)


def restrict(descriptor: int, sources: Iterable[File], replaced: str | None) -> None:
    """Shut out the group and the others, unless they can read all of the sources."""
    before = mode = os.fstat(descriptor).st_mode & 0o777
    groups = set()
    for source in sources:
        with suppress(OSError):
            status = os.stat(source)
            is_replaced = replaced is not None and os.path.samestat(status, os.stat(replaced))
            if status.st_mode & stat.S_IROTH or is_replaced:
                continue
            mode &= ~stat.S_IRWXO
            groups.add(status.st_gid)
            # Under an ACL, the group's bits are not what the group may do.
            if not status.st_mode & stat.S_IRGRP or _ACL in _attributes(source):
                mode &= ~stat.S_IRWXG
    if groups and mode & stat.S_IRWXG and (len(groups) > 1 or not _set_group(descriptor, *groups)):
        mode &= ~stat.S_IRWXG
    if mode != before:
        with suppress(OSError):
            os.fchmod(descriptor, mode)


def _set_group(descriptor: int, group: int) -> bool:
    with suppress(OSError):
        os.fchown(descriptor, -1, group)
    return os.fstat(descriptor).st_gid == group


def _attributes(file: File) -> list[str]:
    try:
        return os.listxattr(file) if hasattr(os, "listxattr") else []
    except OSError:
        return []
