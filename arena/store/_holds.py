"""What live processes are using, so that no other removes it.

Each process has one locked file in `holds/`: a table of digests, with zeros in the free slots.
A process that cannot write its table, on a full or read-only disk, holds everything instead, by
a shared lock on the folder of files.
"""

import fcntl
import itertools
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from arena.store import _locks
from arena.store._digests import DIGEST_SIZE, digest_in

_FREE = bytes(DIGEST_SIZE)
_HEADER = -1  # The slot before the first has the id of the process.

Holder = tuple[int | None, set[bytes] | None]
"""A process, and the digests that it holds. One that holds everything is `(None, None)`."""


class _Lock:
    """A descriptor that stays open for as long as any thread refers to it."""

    def __init__(self, path: str, flags: int, kind: int) -> None:
        self.path, self.owner = path, os.getpid()
        self.descriptor = os.open(path, flags, 0o600)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        fcntl.flock(self.descriptor, kind)


class Holds:
    """One process's holds in one store. All but `release` need the store's lock."""

    def __init__(self, store: str, tables: str, files: str) -> None:
        self._store, self._tables, self._files = store, tables, files
        self._slots: list[bytes] = []
        self._free: list[int] = []
        self._table: _Lock | None = None
        self._unwritten: list[int] = []
        """Slots whose release the table could not take. The next write tries them again."""
        self._everything: _Lock | None = None
        self._for_child: _Lock | None = None
        with _locks.no_fork:
            _all.add(self)

    def add(self, digests: Iterable[bytes]) -> list[int]:
        """Hold each digest in a slot of its own, and give the slots."""
        added = []
        for digest in digests:
            if not self._free:
                self._slots.append(_FREE)
                self._free.append(len(self._slots) - 1)
            added.append(self._free.pop())
            self._slots[added[-1]] = digest
        try:
            if self._table and _locks.is_at(self._table.descriptor, self._table.path):
                self._record(self._table, [*added, *self._take_unwritten()])
            else:
                self._adopt(self._copy())
        except OSError:
            try:
                self._hold_everything()
            except OSError:
                self.release(added)
                raise
        return added

    def release(self, slots: list[int]) -> None:
        """Takes no lock, since finalizers call it."""
        for slot in slots:
            self._slots[slot] = _FREE
        if (table := self._table) and table.owner == os.getpid():
            try:
                self._record(table, slots)
            except OSError:  # To hold too much for a while is safe.
                self._unwritten += slots
        self._free += slots
        if len(self._free) == len(self._slots):
            self._everything = None

    def holders(self) -> list[Holder]:
        held: list[Holder] = []
        for path in _locks.clear_ownerless(self._tables):
            if self._table and path == self._table.path:
                held.append((os.getpid(), set(self._slots)))
                continue
            with suppress(FileNotFoundError, IsADirectoryError):
                table = Path(path).read_bytes()
                starts = range(DIGEST_SIZE, len(table), DIGEST_SIZE)
                digests = {table[start : start + DIGEST_SIZE] for start in starts}
                held.append((int.from_bytes(table[:DIGEST_SIZE], "little"), digests))
        if holds_everything := self._everything is not None:
            held.append((os.getpid(), set(self._slots)))
            self._everything = None  # So that only the locks of others are found.
        try:
            with _locks.opened(self._files) as descriptor:
                if not _locks.try_lock(descriptor):
                    held.append((None, None))
        finally:
            if holds_everything:
                self._hold_everything()
        return held

    def _take_unwritten(self) -> list[int]:
        return [self._unwritten.pop() for _ in range(len(self._unwritten))]

    def _record(self, table: _Lock, slots: list[int]) -> None:
        """Write each run of neighbours at once. The slots in between are other threads'."""
        for _, run in itertools.groupby(
            enumerate(sorted({*slots})), lambda pair: pair[1] - pair[0]
        ):
            neighbours = [slot for _, slot in run]
            _write(table, b"".join(map(self._slots.__getitem__, neighbours)), neighbours[0])

    def _copy(self) -> _Lock:
        """A new table with all that is held now."""
        _locks.clear_ownerless(self._tables)
        path = os.path.join(self._tables, os.urandom(16).hex())
        table = _Lock(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, fcntl.LOCK_EX)
        _write(table, _signature() + b"".join(self._slots), _HEADER)
        return table

    def _adopt(self, table: _Lock) -> None:
        table.owner = os.getpid()
        weakref.finalize(table, _remove_own, table.path, table.owner)
        self._table, self._everything = table, None
        with suppress(OSError):
            _write(table, _signature(), _HEADER)

    def _hold_everything(self) -> None:
        self._everything = self._everything or _Lock(self._files, _locks.READ, fcntl.LOCK_SH)
        self._table = None

    def before_fork(self) -> None:
        """The child's table must exist first: the parent may release and collect at once."""
        if self._table and len(self._free) < len(self._slots):
            with suppress(OSError), _locks.locked(self._store):
                try:
                    self._for_child = self._copy()
                except OSError:
                    self._hold_everything()

    def after_fork(self, *, in_child: bool) -> None:
        table, self._for_child = self._for_child, None
        if in_child:
            self._table = None
            if table:
                self._adopt(table)


class Hold:
    """Keeps files in the store until it is closed or dropped, or the process dies."""

    __slots__ = ("__weakref__", "_holds", "_slots")

    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        self._slots: dict[str, int] = {}

    def __contains__(self, file: str) -> bool:
        return file in self._slots

    def add(self, files: Iterable[str]) -> None:
        """Needs the store's lock."""
        if new := [file for file in dict.fromkeys(files) if file not in self._slots]:
            self._slots.update(zip(new, self._holds.add(map(digest_in, new)), strict=True))

    def take(self, other: "Hold", files: Iterable[str]) -> None:
        """Take over `other`'s holds on those files that are not held here already."""
        with _locks.no_fork:
            for file in files:
                if file not in self._slots:
                    self._slots[file] = other._slots.pop(file)

    def close(self) -> None:
        slots = []
        with suppress(KeyError):  # Another thread may be closing it too.
            while self._slots:
                slots.append(self._slots.popitem()[1])
        if slots:
            self._holds.release(slots)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


def _write(table: _Lock, data: bytes, slot: int) -> None:
    start, written = (slot - _HEADER) * DIGEST_SIZE, 0
    while written < len(data):
        written += os.pwrite(table.descriptor, data[written:], start + written)


def _signature() -> bytes:
    return os.getpid().to_bytes(DIGEST_SIZE, "little")


def _remove_own(path: str, owner: int) -> None:
    if owner == os.getpid():
        with suppress(OSError):
            os.unlink(path)


def _before_fork() -> None:
    _locks.no_fork.acquire()
    for holds in list(_all):
        holds.before_fork()


def _after_fork(*, in_child: bool) -> None:
    try:
        for holds in list(_all):
            holds.after_fork(in_child=in_child)
    finally:
        _locks.no_fork.release()


_all = weakref.WeakSet[Holds]()
os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
