"""Files that blobs are mapped from: one descriptor each, and one mapping while there are views."""

import errno
import os
import stat
import weakref

from arena._heap import native
from arena._heap.errors import FormatError
from arena._heap.native import Bytes, Heap, Lease, Selection

WORTH_A_MAPPING = 16 << 10  # A process may have only 65,530 of them.


def _version(status: os.stat_result) -> tuple[int, ...]:
    # Not the change time: renaming or deleting a file moves that too.
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class MappedFile:
    """One version of an open file. Reads raise once the file is no longer that version."""

    def __init__(self, heap: Heap, path: str) -> None:
        self.path = path
        self._heap = heap
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        status = os.fstat(self._descriptor)
        self.size = status.st_size
        self.version = _version(status)
        self._mapping: weakref.ref[Lease] | None = None

    def read(self, offset: int, to: int, selection: Selection) -> None:
        # The check comes last, since only then does it cover a change during the read.
        self._check(is_whole=native.read_file(self._descriptor, offset, to, selection))

    def view(self, offset: int, size: int) -> Bytes | None:
        """None if the file system cannot map files, as for `map_alone`. Reads still work."""
        self._check()
        mapping = self._mapping() if self._mapping else None
        if mapping is None:
            mapping = self._heap.draft_file(self._descriptor, 0, self.size)
            if mapping is None:
                return None
            self._mapping = weakref.ref(mapping)
        address = mapping.address + offset
        return native.expose(address, size, _TouchedPages(mapping, address, size))

    def map_alone(self, offset: int, size: int, private: bool = False) -> Lease | None:
        """A mapping of just this range, which can be lent and taken away on its own."""
        self._check()
        return self._heap.draft_file(self._descriptor, offset, size, private)

    def checked_descriptor(self) -> int:
        self._check()
        return self._descriptor

    def _check(self, *, is_whole: bool = True) -> None:
        status = os.fstat(self._descriptor)
        if not is_whole or _version(status) != self.version:
            how = "cut short" if status.st_size < self.size else "rewritten"
            raise FormatError(
                f"{self.path!r} was {how} after it was mapped, so its blobs cannot be read. "
                "Load it again. To replace a mapped file safely, rename a new one over it."
            )


class _TouchedPages:
    """Owns one view of a shared mapping, whose pages would otherwise stay resident after it."""

    __slots__ = ("address", "mapping", "size")

    def __init__(self, mapping: Lease, address: int, size: int) -> None:
        self.mapping, self.address, self.size = mapping, address, size

    def __del__(self) -> None:
        native.drop_file_pages(self.address, self.size)


class MappedFiles:
    """The files of one context. Each closes with its last blob."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._open = weakref.WeakValueDictionary[tuple[int, ...], MappedFile]()

    def open(self, path: str) -> MappedFile:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"{path!r} is a pipe or a device: only regular files can be mapped")
        file = self._open.get(_version(status)) or MappedFile(self._heap, path)
        return self._open.setdefault(file.version, file)
