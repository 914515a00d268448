"""Holds that write nothing: shared locks on bytes of the empty file `readers`.

A digest's tag is the offset of its byte. The locks belong to the open file, so they end with its
last descriptor, in whichever process.
"""

import errno
import fcntl
import os
import struct
from collections.abc import Iterable

from arena._host.ownership import Descriptor

_FLOCK = struct.Struct("@hhqqi0q")
_TAG_SIZE = 7


def tag(digest: bytes) -> int:
    """Two files with one tag are both kept while either is held, which does no harm."""
    return int.from_bytes(digest[:_TAG_SIZE])


def lock(path: str, tags: Iterable[int]) -> Descriptor:
    if not hasattr(fcntl, "F_OFD_SETLK"):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
    file = Descriptor(path)
    for offset in sorted(tags, reverse=True):
        request = _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
        fcntl.fcntl(file.number, fcntl.F_OFD_SETLK, request)
    return file


def locked_tags(path: str) -> set[int] | None:
    """None if another program has locked more than tags."""
    tags: set[int] = set()
    if not os.path.isfile(path) or not hasattr(fcntl, "F_OFD_GETLK"):
        return tags
    with Descriptor(path) as file:
        # The kernel tells of one lock in a range, so look on either side of each.
        ranges = [(0, 1 << 8 * _TAG_SIZE)]
        while ranges:
            start, end = ranges.pop()
            request = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, end - start, 0)
            answer = fcntl.fcntl(file.number, fcntl.F_OFD_GETLK, request)
            kind, _, first, length, _ = _FLOCK.unpack(answer)
            if kind != fcntl.F_UNLCK:
                if not 0 < length <= 16:
                    return None
                tags.update(range(first, first + length))
                ranges += [(a, b) for a, b in ((start, first), (first + length, end)) if a < b]
    return tags
