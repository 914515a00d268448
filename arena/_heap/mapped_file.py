"""Files that blobs are mapped from: one descriptor each, and one mapping while there are views."""

import errno
import os
import stat
import weakref

from arena._heap import native
from arena._heap.errors import FormatError
from arena._heap.native import LARGE, Bytes, Heap, Lease, Selection

WORTH_A_MAPPING = 16 << 10  # A process may have only 65,530 of them.


def _version(status: os.stat_result) -> tuple[int, ...]:
    # Not the change time: renaming or deleting a file moves that too.
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class MappedFile:
    """One version of an open file. Once the file is written, reads raise and views stay right.

    `keeper` answers for a file that nobody writes, and lives as long as any view of it.
    """

    def __init__(self, heap: Heap, path: str, keeper: object = None) -> None:
        self.path = path
        self._heap, self.keeper = heap, keeper
        self._options = native.MAP_TRUSTED if keeper else 0
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._watches: list[native.Watch] = []
        weakref.finalize(self, _close, self.descriptor, self._watches).atexit = False
        if not keeper:
            self._watches.append(native.Watch(self.descriptor, os.path.abspath(path)))
        status = os.fstat(self.descriptor)
        self.size = status.st_size
        self.version = _version(status)
        self._mappings = weakref.WeakValueDictionary[tuple[int, int], Lease]()

    def read(self, offset: int, to: int, selection: Selection) -> None:
        # The check comes last, since only then does it cover a change during the read.
        self._check(is_whole=native.read_file(self.descriptor, offset, to, selection))

    def view(self, offset: int, size: int) -> Bytes | None:
        """None if the bytes cannot be mapped, as for `map_alone`. Reads still work."""
        start, mapping = 0, self._mappings.get((0, self.size))
        mapping = mapping or self._heap.draft_file(self.descriptor, 0, self.size, self._options)
        self._check()
        if mapping:
            self._mappings[0, self.size] = mapping
        elif mapping := self._mappings.get((offset, size)) or self.map_alone(offset, size):
            start, self._mappings[offset, size] = offset, mapping
        else:
            return None
        address = mapping.address + offset - start
        return native.expose(address, size, (_TouchedPages(mapping, address, size), self.keeper))

    def map_alone(self, offset: int, size: int, writable: bool = False) -> Lease | None:
        """A mapping of just this range, which can be lent and taken away on its own."""
        options = self._options | native.MAP_WRITABLE * writable
        options |= native.MAP_MAY_COPY * (size >= LARGE)
        mapping = self._heap.draft_file(self.descriptor, offset, size, options)
        self._check()
        return mapping

    def checked_descriptor(self) -> int:
        self._check()
        return self.descriptor

    def has_changed(self) -> bool:
        if self._watches:
            return self._watches[0].has_changed()
        return _version(os.fstat(self.descriptor)) != self.version

    def _check(self, *, is_whole: bool = True) -> None:
        if not is_whole or self.has_changed():
            how = "cut short" if os.fstat(self.descriptor).st_size < self.size else "rewritten"
            raise FormatError(
                f"{self.path!r} was {how} after it was mapped, so its blobs cannot be read. "
                "Load it again. To replace a mapped file safely, rename a new one over it."
            )


def _close(descriptor: int, watches: list[native.Watch]) -> None:
    while watches:
        watches.pop().close()
    os.close(descriptor)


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
        file = self._open.get(_version(status))
        if file is None or file.has_changed():
            file = MappedFile(self._heap, path)
            self._open[file.version] = file
        return file
