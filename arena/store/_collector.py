"""What keeps each file of a store, and removing the rest: gc, the limit, and verification."""

import os
from collections.abc import Iterable, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from arena import BudgetExceededError, Collection, FormatError
from arena._host import ownership
from arena._host.syncing import sync
from arena.store import _locks
from arena.store._digests import identity
from arena.store._folder import Folder, sizes_in
from arena.store._holds import tag_of
from arena.store._sources import forget_changed_sources

_SHOWN = 5
_THREADS, _WORTH_THREADS = 8, 256


class Keepers:
    """The names and the live processes of one moment. Needs the store's lock."""

    def __init__(self, folder: Folder) -> None:
        self.roots, self.damaged_roots = folder.names.scan()
        self.holders = folder.holds.holders()
        self.named = {file for root in self.roots for file in root.files}
        self._held = set[int]().union(*(tags or () for _, tags in self.holders))
        self._all_are_held = any(tags is None for _, tags in self.holders)

    def keep(self, file: str) -> bool:
        return file in self.named or self._all_are_held or tag_of(file) in self._held


def _remove(folder: Folder, files: Iterable[str]) -> None:
    # The removal of a name must be durable first, or a power cut could bring it back empty.
    sync(folder.names.folder)
    paths = list(map(folder.path_of, files))
    if len(paths) >= _WORTH_THREADS:
        # Where the disk is told of each freed block, every unlink waits for it.
        shares = [paths[first::_THREADS] for first in range(_THREADS)]
        with suppress(RuntimeError), ThreadPoolExecutor(_THREADS) as pool:  # If no thread starts.
            list(pool.map(_remove_each, shares))
            return
    _remove_each(paths)


def _remove_each(paths: list[str]) -> None:
    for path in paths:
        ownership.remove(path)


def collect(folder: Folder, limit: int | None = None) -> Collection:
    _locks.clear_workspaces(folder.work)
    with folder.locked():
        keepers, sizes = Keepers(folder), sizes_in(folder.files)
        garbage = {file: size for file, size in sizes.items() if not keepers.keep(file)}
        if limit is not None:
            folder.index.reconcile(sizes)
            excess = sum(sizes.values()) - limit
            garbage = folder.index.least_used(excess, garbage.__contains__) if excess > 0 else {}
        # The files go before the index is written, which may need the space.
        _remove(folder, garbage)
        for path in keepers.damaged_roots:
            if folder.names.name_in(path) is None:  # No call could remove it.
                ownership.remove(path)
        folder.index.reconcile({file: sizes[file] for file in sizes.keys() - garbage.keys()})
        if len(garbage) == len(sizes):
            folder.index.forget_answers()
        forget_changed_sources(folder.index)
    return Collection(len(garbage), sum(garbage.values()), 0)


def make_room(folder: Folder, limit: int, size: int, spared: Set[str] = frozenset()) -> None:
    """Evict until `size` more bytes fit, or raise and evict nothing. Needs the store's lock."""
    excess = folder.index.stored_bytes() + size - limit
    if evict(folder, excess, spared, least=excess) < excess:
        raise BudgetExceededError(
            f"the store {folder.path} has a limit of {limit:,} bytes, and no room for {size:,} "
            f"more: {_what_holds(Keepers(folder), folder.index.sizes())}. "
            "Remove a name, free blobs, or raise the limit."
        )


def evict(folder: Folder, size: int, spared: Set[str] = frozenset(), least: int = 0) -> int:
    """Evict `size` bytes, or as much of that as nothing keeps, but nothing if that is less than
    `least`. Gives the bytes that went. Needs the store's lock.
    """
    if size <= 0:
        return 0
    keepers = Keepers(folder)
    with suppress(OSError):  # A full disk must not stand in the way of freeing it.
        folder.index.catch_up()
    victims = folder.index.least_used(size, lambda file: not (file in spared or keepers.keep(file)))
    if not victims or sum(victims.values()) < least:
        return 0
    _remove(folder, victims)
    folder.index.forget(victims)
    folder.index.note_counted()
    return sum(victims.values())


def _what_holds(keepers: Keepers, sizes: dict[str, int]) -> str:
    shares = [
        (sum(sizes.get(file, 0) for file in root.files), f"the name {root.name!r} keeps")
        for root in keepers.roots
    ]
    for process, tags in keepers.holders:
        held = (file for file in sizes if tags is None or tag_of(file) in tags)
        who = f"process {process}" if process else "a reader"
        shares.append((sum(map(sizes.__getitem__, held)), f"{who} holds"))
    parts = [f"{who} {size:,}" for size, who in sorted(shares, reverse=True) if size]
    if len(parts) > _SHOWN:
        parts[_SHOWN:] = [f"and `arena store list` shows {len(parts) - _SHOWN:,} more"]
    return ", ".join(parts) or "that is more than all of it"


def verify(folder: Folder) -> dict[str, Any]:
    """Raises if a name is damaged. Otherwise gives what is left, and how much was dropped."""
    # The reading takes long, so others go on meanwhile, and may remove or mend a file.
    before = {file: folder.status(file) for file in sizes_in(folder.files)}
    suspects = {file: status for file, status in before.items() if not folder.examine(file)}
    with folder.locked():
        keepers = Keepers(folder)
        damaged = {
            file
            for file, status in suspects.items()
            if _identity(folder.status(file)) == _identity(status)
            and os.path.lexists(folder.path_of(file))
        }
        if unnamed := damaged - keepers.named:
            _remove(folder, unnamed)
        sizes = sizes_in(folder.files)
        with suppress(OSError):  # A read-only store can be verified too.
            folder.index.check()
            folder.index.reconcile(sizes)
            folder.index.use(seals=dict.fromkeys(damaged))
        for file in damaged:
            folder.unrecorded.pop(file, None)
        problems = [
            f"{folder.names.name_in(path) or path!r} (its record)" for path in keepers.damaged_roots
        ]
    for name, files, _ in keepers.roots:
        if bad := [file for file in files if file in damaged or file not in sizes]:
            more = f" and {len(bad) - 1:,} more" if len(bad) > 1 else ""
            problems.append(f"{name!r} (files/{bad[0]}{more})")
    if problems:
        raise FormatError(
            f"the store {folder.path} has damaged names: {', '.join(sorted(problems))}. "
            "Save them again, or remove them."
        )
    return {"entries": len(sizes), "stored_bytes": sum(sizes.values()), "dropped": len(unnamed)}


def _identity(status: os.stat_result | None) -> str | None:
    return identity(status) if status else None
