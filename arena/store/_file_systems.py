"""What kind of file system a file is on, and so whether its times show every change."""

import ctypes
import os
import sys

_TMPFS, _RAMFS, _OVERLAY = 0x01021994, 0x858458F6, 0x794C7630
_KEEP_CHANGE_TIMES = {
    0xEF53,  # ext2, ext3 and ext4
    0x58465342,  # XFS
    0x9123683E,  # Btrfs
    0xF2F52010,  # F2FS
    0x2FC12FC1,  # ZFS
    0xCA451A4E,  # bcachefs
    0x24051905,  # UBIFS
}


def is_in_memory(folder: str) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return _kind(descriptor) in (_TMPFS, _RAMFS)
    finally:
        os.close(descriptor)


def _kind(descriptor: int) -> int:
    """Linux's number for the file system, or 0."""
    answer = (ctypes.c_ulong * 32)()  # A `struct statfs` begins with it.
    if sys.platform != "linux" or _libc.fstatfs(descriptor, answer):
        return 0
    return int(answer[0]) & 0xFFFFFFFF


_libc = ctypes.CDLL(None)
