"""What kind of file system a file is on, and so whether its times show every change."""

import ctypes
import fcntl
import functools
import os
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

from arena._host.ownership import Descriptor
from arena._host.syncing import sync
from arena.store._digests import is_coarse

_TMPFS, _RAMFS, _OVERLAY = 0x01021994, 0x858458F6, 0x794C7630
# Not among them: tmpfs, which misses writes through a mapping; FAT, whose change time a program
# can set; images, whose times are made up; and NFS and FUSE, which cache or invent theirs.
_KEEP_CHANGE_TIMES = {
    0xEF53,  # ext2, ext3 and ext4
    0x58465342,  # XFS
    0x9123683E,  # Btrfs
    0xF2F52010,  # F2FS
    0x2FC12FC1,  # ZFS
    0xCA451A4E,  # bcachefs
}
_FIEMAP, _FIEMAP_SYNC = 0xC020660B, 1

_libc = ctypes.CDLL(None)


def trusted_for(descriptor: int, status: os.stat_result) -> str | None:
    """For how long any change to this file must change its times: "ever", this boot, or None."""
    # Round times are made up or too coarse, and the clock has yet to come by a later one again.
    if is_coarse(status.st_ctime_ns) or status.st_ctime_ns > time.time_ns():
        return None
    kind = _kind(descriptor)
    if kind not in _KEEP_CHANGE_TIMES and not (kind == _OVERLAY and _has_extents(descriptor)):
        return None
    if kind == _OVERLAY or os.fstatvfs(descriptor).f_flag & os.ST_RDONLY:
        return _boot()  # It may be an image, which an update replaces as a whole.
    return "ever"


def is_in_memory(folder: str) -> bool:
    with Descriptor(folder, os.O_RDONLY) as opened:
        return _kind(opened.number) in (_TMPFS, _RAMFS)


def _kind(descriptor: int) -> int:
    """Linux's number for the file system, or 0."""
    answer = (ctypes.c_ulong * 32)()  # A `struct statfs` begins with it.
    if sys.platform != "linux" or _libc.fstatfs(descriptor, answer):
        return 0
    return int(answer[0]) & 0xFFFFFFFF


def _has_extents(descriptor: int) -> bool:
    """An overlay hides what lies under it, but passes this question on, and only disks answer."""
    try:
        fcntl.ioctl(descriptor, _FIEMAP, struct.pack("QQIIII", 0, 1, 0, 0, 0, 0))
    except OSError:
        return False
    return True


def flush(descriptor: int) -> None:
    """Make the next write through a mapping move the file's times, as it does at a clean page."""
    # This waits for a `write` that is under way, which moved the times when it began.
    with suppress(OSError):
        os.lseek(descriptor, 0, os.SEEK_DATA)
    try:
        # Unlike `fsync`, this works on a volatile overlay, and waits for no journal.
        fcntl.ioctl(descriptor, _FIEMAP, struct.pack("QQIIII", 0, 1, _FIEMAP_SYNC, 0, 0, 0))
    except OSError:
        sync(descriptor)


@functools.cache
def _boot() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
