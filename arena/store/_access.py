"""Whoever can write to a store decides which weights its users get, so only they and root may."""

import errno
import grp
import os
import pwd
import shlex
import stat
from collections.abc import Container
from contextlib import suppress


def require_private(path: str, status: os.stat_result) -> None:
    """Raise `PermissionError` if another user may write to this part of a store."""
    if cause := why_not_private(path, status):
        raise PermissionError(errno.EACCES, cause, path)


def why_not_private(path: str, status: os.stat_result) -> str | None:
    if status.st_uid not in (os.geteuid(), 0):
        return "Belongs to another user: name your own folder, or give the store to root"
    if _others_may_write(path, status):
        return (
            "Other users may write to it, and so choose the weights: name a private folder, "
            f"or if you trust what is there, run `chmod -R go-w {shlex.quote(path)}`"
        )
    return None


def require_private_parents(path: str) -> None:
    """Raise `PermissionError` if another user could put a folder of theirs in place of `path`."""
    # A process relies on the owners of these anyway. In a container they are often not root.
    owners = {os.geteuid(), 0}
    for folder in ("/", "."):
        with suppress(OSError):
            owners.add(os.stat(folder).st_uid)
    while path != (path := os.path.dirname(path)):
        with suppress(FileNotFoundError):
            _require_private_parent(path, os.stat(path), owners)


def _require_private_parent(path: str, status: os.stat_result, owners: Container[int]) -> None:
    if status.st_uid not in owners:
        cause = "Belongs to another user, who could replace a store in it: name another folder"
    elif _others_may_write(path, status) and not status.st_mode & stat.S_ISVTX:
        cause = (
            "Other users may write to it, and so replace a store in it: name another folder, "
            f"or run `chmod +t {shlex.quote(path)}`"
        )
    else:
        return
    raise PermissionError(errno.EACCES, cause, path)


def _others_may_write(path: str, status: os.stat_result) -> bool:
    if stat.S_ISLNK(status.st_mode):  # Its mode means nothing, and it is never followed.
        return False
    if status.st_mode & stat.S_IWOTH:
        return True
    return bool(status.st_mode & stat.S_IWGRP) and not _group_is_only_the_owner(path, status)


def _group_is_only_the_owner(path: str, status: os.stat_result) -> bool:
    """Many systems give each user a group, and then make new files writable for it."""
    with suppress(OSError):
        if "system.posix_acl_access" in os.listxattr(path):  # The group's bits are then a mask.
            return False
    try:
        user, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and {*group.gr_mem} <= {user.pw_name}
