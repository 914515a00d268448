"""What live processes are using, so that no other removes it.

Each process has one locked file in `holds/`: a table of digests, with zeros where a hold has
ended. What is opened by name, or cannot be written there, is held by locks on `readers` instead.
Where that fails too, the process holds everything, by a shared lock on `files/`.

A file is held for as long as a `_Pin` of it lives. The end of a pin is noted by a callback that
runs no Python, and every other step may be repeated, so no interrupt can leak a hold.
"""

import fcntl
import itertools
import os
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Self

from arena._host import ownership
from arena._host.ownership import Descriptor
from arena.store import _layout, _locks, _readers
from arena.store._digests import DIGEST_SIZE, digest_in

_SPARE_SLOTS = 4096
# Each lock on `readers` takes a descriptor, and the kernel keeps all their tags in one list.
_MOST_LOCKS, _MOST_TAGS = 32, 4096

Holder = tuple[int | None, set[int] | None]
"""A process if it is known, and the tags of what it holds, or None for everything."""


class _Pin:
    __slots__ = ("__weakref__", "digest", "lock")

    def __init__(self, file: str) -> None:
        self.digest = digest_in(file)
        self.lock: Descriptor | None = None
        """Holds it, if the table does not."""


class _Table:
    """A file in `holds/`. A slot is never used twice, so erasing one needs no lock."""

    def __init__(self, folder: str, pins: list[_Pin]) -> None:
        self._slots: dict[weakref.ref[_Pin], int] = {}
        self._ended: set[weakref.ref[_Pin]] = set()
        self._length = 1  # The first slot has the id of the process.
        self.file = ownership.own(os.path.join(folder, os.urandom(16).hex()))
        self.owner = os.getpid()
        self._write(0, self.owner.to_bytes(DIGEST_SIZE, "little"))
        self.append(pins)

    def take_over(self) -> None:
        self.owner = os.getpid()
        with suppress(OSError):
            self._write(0, self.owner.to_bytes(DIGEST_SIZE, "little"))

    def is_usable(self) -> bool:
        return self._length < 2 * len(self._slots) + _SPARE_SLOTS and self.file.has_its_name()

    def append(self, pins: list[_Pin]) -> None:
        first, self._length = self._length, self._length + len(pins)
        for slot, pin in enumerate(pins, first):
            self._slots[weakref.ref(pin, self._ended.add)] = slot
        self._write(first, b"".join(pin.digest for pin in pins))

    def erase_ended(self) -> None:
        if not (ended := list(self._ended)):
            return
        slots = sorted(filter(None, map(self._slots.get, ended)))
        for _, run in itertools.groupby(enumerate(slots), lambda pair: pair[1] - pair[0]):
            neighbours = [slot for _, slot in run]
            self._write(neighbours[0], bytes(DIGEST_SIZE * len(neighbours)))
        for pin in ended:
            self._slots.pop(pin, None)
        self._ended.difference_update(ended)

    def remove(self) -> None:
        with suppress(OSError, AttributeError):  # It may never have been made.
            if self.owner == os.getpid():
                os.unlink(self.file.path)

    def __del__(self) -> None:
        self.remove()

    def _write(self, slot: int, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self.file.number, data[written:], slot * DIGEST_SIZE + written)


class Holds:
    """One process's holds in one store. All but `release_ended` need the store's lock."""

    def __init__(self, store: str) -> None:
        self._store, self._tables = store, os.path.join(store, "holds")
        self._readers = os.path.join(store, _layout.READERS)
        self._pins: set[weakref.ref[_Pin]] = set()
        self._locks: set[weakref.ref[Descriptor]] = set()
        self._table: _Table | None = None
        self._for_child: _Table | None = None
        self._everything: weakref.ref[Descriptor] | None = None
        with _locks.no_fork:
            _all.add(self)

    def add(self, pins: list[_Pin], *, writes: bool) -> None:
        ways = (self._write_down, self._lock) if writes else (self._lock, self._write_down)
        if not any(way(pins) for way in ways):
            self._hold_everything(pins)

    def _lock(self, pins: list[_Pin]) -> bool:
        if len(self._locks) >= _MOST_LOCKS or len(pins) > _MOST_TAGS:
            return False
        try:
            lock = _readers.lock(self._readers, (_readers.tag(pin.digest) for pin in pins))
        except OSError:
            return False
        self._locks.add(weakref.ref(lock, self._locks.discard))
        for pin in pins:
            pin.lock = lock
        return True

    def _write_down(self, pins: list[_Pin]) -> bool:
        try:
            if self._table and self._table.is_usable():
                self._table.append(pins)
            else:
                old, self._table = self._table, self._new_table(pins)
                if old:
                    old.remove()
        except OSError:
            return False
        self._pins.update(weakref.ref(pin, self._pins.discard) for pin in pins)
        return True

    def release_ended(self) -> None:
        """Takes no lock, since finalizers call it."""
        if (table := self._table) and table.owner == os.getpid():
            with suppress(OSError):  # To hold too much until the next call is safe.
                table.erase_ended()

    def holders(self) -> list[Holder]:
        self.release_ended()
        held: list[Holder] = [
            (os.getpid(), {_readers.tag(pin.digest) for pin in self._live_pins()}),
            (None, _readers.locked_tags(self._readers)),
        ]
        for path in ownership.clear_abandoned(self._tables, str):
            if not self._table or path != self._table.file.path:
                with suppress(FileNotFoundError, IsADirectoryError):
                    table = Path(path).read_bytes()
                    starts = range(DIGEST_SIZE, len(table), DIGEST_SIZE)
                    tags = {_readers.tag(table[start : start + DIGEST_SIZE]) for start in starts}
                    held.append((int.from_bytes(table[:DIGEST_SIZE], "little"), tags))
        with Descriptor(os.path.join(self._store, "files")) as files:
            return held if files.try_lock() else [*held, (None, None)]

    def _live_pins(self) -> list[_Pin]:
        return [pin for reference in list(self._pins) if (pin := reference())]

    def _new_table(self, more: Iterable[_Pin] = ()) -> _Table:
        ownership.clear_abandoned(self._tables, str)
        return _Table(self._tables, [*self._live_pins(), *more])

    def _hold_everything(self, pins: list[_Pin]) -> None:
        if not (lock := self._everything and self._everything()):
            lock = Descriptor(os.path.join(self._store, "files"))
            fcntl.flock(lock.number, fcntl.LOCK_SH)
            self._everything = weakref.ref(lock)
        for pin in pins:
            pin.lock = lock

    def locked(self) -> AbstractContextManager[None]:
        return _locks.locked(self._store, _layout.MARKER)

    def before_fork(self) -> None:
        """The child's table must exist first: the parent may release and collect at once."""
        if self._table and self._pins:
            with suppress(OSError), self.locked():
                try:
                    self._for_child = self._new_table()
                    self._for_child.owner = 0
                except OSError:
                    self._hold_everything(self._live_pins())

    def after_fork(self, *, in_child: bool) -> None:
        table, self._for_child = self._for_child, None
        if in_child:
            self._table = table
            if table:
                table.take_over()


class Hold:
    """Keeps files in the store until it is closed or dropped, or the process dies."""

    __slots__ = ("__weakref__", "_holds", "_pins")

    def __init__(self, holds: Holds) -> None:
        self._pins: dict[str, _Pin] = {}
        self._holds = holds

    def __contains__(self, file: str) -> bool:
        return file in self._pins

    def add(self, files: Iterable[str], *, writes: bool = True) -> None:
        """Needs the store's lock."""
        if new := {file: _Pin(file) for file in files if file not in self._pins}:
            self._holds.add(list(new.values()), writes=writes)
            self._pins |= new

    def share(self, other: "Hold", files: Iterable[str]) -> None:
        """Hold files that `other` holds."""
        for file in files:
            self._pins.setdefault(file, other._pins[file])

    def close(self) -> None:
        self._pins.clear()
        self._holds.release_ended()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        with suppress(AttributeError):  # It was interrupted while it was made.
            self.close()


def tag_of(file: str) -> int:
    return _readers.tag(digest_in(file))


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
