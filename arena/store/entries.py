"""Whole files under keys: what `Store` and the loader are built on. Not public.

1. A file gets its name only when it is complete and synced, and never changes after that.
2. A file is looked up and held in one step, under the lock that every removal takes.
3. The index counts a file before it gets its name and until it has lost it, so a kill can make
   the count too high, but never too low.
"""

import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from arena import Blob, BudgetExceededError, FormatError
from arena._host.files import StrPath
from arena._host.syncing import sync, sync_all, syncing
from arena.store import _collector, _locks, _names
from arena.store._digests import (
    FILE_NAME,
    digest_in,
    digest_of_file,
    digest_of_parts,
    identity,
    outwait,
)
from arena.store._folder import Folder, ForeignFolder
from arena.store._holds import Hold
from arena.store._sources import Sources

__all__ = ["Draft", "Entries", "Entry", "ForeignFolder", "Hold", "entries_of"]

_SUFFIX = re.compile(r"(\.[a-z0-9]{1,15})?")
_WORTH_A_THREAD = 1 << 20


@dataclass(frozen=True, slots=True)
class Entry:
    """A file of the store, which stays for as long as the hold that it was found with."""

    folder: Path
    file: str
    status: os.stat_result
    note: Any
    referents: Sequence[str]
    """The files that it refers to, at any depth."""
    cached: bool

    @property
    def path(self) -> Path:
        return self.folder / self.file

    @property
    def size(self) -> int:
        return self.status.st_size

    @property
    def digest(self) -> bytes:
        return digest_in(self.file)


class Draft:
    """An entry that is being made. The writer creates `path`, and may use `folder` meanwhile."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.path = folder, folder / name
        self.referents: dict[str, None] = {}

    def refer(self, *entries: Entry) -> None:
        """The new entry needs these, which must be held: it keeps them, and misses without them."""
        for entry in entries:
            self.referents |= dict.fromkeys([entry.file, *entry.referents])


class Wanted(NamedTuple):
    """An entry to find or make. With neither `key` nor `file` it is always written."""

    write: Callable[[Draft], object]
    key: bytes | None = None
    file: str = ""
    """Its name, where the digest of its bytes is known beforehand."""
    suffix: str = ""


class _Written(NamedTuple):
    wanted: Wanted
    path: str
    file: str
    size: int
    referents: list[str]
    note: str


class Entries:
    """One handle to a store, with its limit and its counts."""

    digest = staticmethod(digest_of_parts)

    def __init__(self, folder: Folder, limit: int | None) -> None:
        self.store, self.limit = folder, limit
        self.folder = Path(folder.files)
        self.sources = Sources(folder)
        self.hits = self.misses = 0

    def hold(self) -> Hold:
        """Every use of entries starts with one."""
        self.store.restore()
        return Hold(self.store.holds)

    def file_digest(self, path: StrPath) -> bytes:
        """The digest of any file, which is read only if it is new or has changed."""
        return self.sources.of_file(path)

    def blob_key(self, blob: Blob) -> bytes:
        """A key for a blob's dtype, shape and value. Only a recipe without a key is computed."""
        return self.sources.key_of(blob, {}) or digest_of_parts(
            "bytes", str(blob.dtype), str(blob.shape), self.sources.of_blob(blob, {})
        )

    def find(self, key: bytes, hold: Hold) -> Entry | None:
        """The entry of a key, if it and all that it refers to are whole. `hold` then has them."""
        return self.find_all([Wanted(bool, key)], hold)[0]

    def obtain(
        self, key: bytes, write: Callable[[Draft], object], hold: Hold, *, suffix: str = ""
    ) -> Entry:
        """Find an entry, or make it once among all threads and processes.

        `write(draft)` creates the file and gives a note that JSON can spell. It may obtain the
        entries of other keys.
        """
        if not _SUFFIX.fullmatch(suffix):
            raise ValueError(f"{suffix!r} is no suffix: give a dot, then small letters and digits")
        return self.find(key, hold) or self.make_once([Wanted(write, key, suffix=suffix)], hold)[0]

    def alias(self, key: bytes, entry: Entry, note: object = None) -> Entry:
        """Give an entry that is held a further key, with a note of its own."""
        text = json.dumps(note)
        with self.store.locked():
            self.store.index.use(records={key: _record(entry.file, entry.referents, text)})
        return replace(entry, note=json.loads(text))

    def find_all(self, wanted: Sequence[Wanted], hold: Hold) -> list[Entry | None]:
        """As `find`, in one step for any number."""
        with Hold(self.store.holds) as found:
            with self.store.locked():
                records = self.store.index.records(each.key for each in wanted if each.key)
                candidates = [_candidate(each, records) for each in wanted]
                files = [file for files, _ in candidates for file in files]
                whole = self.hold_unchanged(files, found)
            whole |= self.examine_changed(files, whole, found)
            entries: list[Entry | None] = []
            for files, note in candidates:
                if files and all(file in whole for file in files):
                    hold.take(found, files)
                    file, *referents = files
                    entries.append(Entry(self.folder, file, whole[file], note, referents, True))
                else:
                    entries.append(None)
        with _locks.no_fork:
            self.hits += len(entries) - entries.count(None)
        return entries

    def hold_unchanged(self, files: list[str], hold: Hold) -> dict[str, os.stat_result]:
        """Hold those files that exist, and give those that need no reading. Needs the lock."""
        files = list(dict.fromkeys(files))
        unchanged = self.store.unchanged(files)
        hold.add(file for file in files if file in unchanged or self.store.status(file))
        with suppress(OSError):
            self.store.index.use(file for file in files if file in hold)
        return unchanged

    def examine_changed(
        self, files: list[str], unchanged: Mapping[str, object], hold: Hold
    ) -> dict[str, os.stat_result]:
        """Read the other files that are held, and give the whole ones: they were only copied."""
        changed = (file for file in dict.fromkeys(files) if file not in unchanged and file in hold)
        whole = {file: status for file in changed if (status := self.store.examine(file))}
        if whole:
            identities = {file: identity(status) for file, status in whole.items()}
            try:
                sync_all([self.store.path_of(file) for file in whole])
                with self.store.locked():
                    self.store.index.count({file: whole[file].st_size for file in whole})
                    self.store.index.use(identities=identities)
            except OSError:
                self.store.unrecorded |= identities
        return whole

    def make_once(self, wanted: Sequence[Wanted], hold: Hold) -> list[Entry]:
        """Make entries that were not found, or wait for whoever is making just these."""
        known_as = sorted(filter(None, (each.key or each.file.encode() for each in wanted)))
        with self.store.workspace(digest_of_parts(*known_as).hex() if known_as else None) as folder:
            found = self.find_all(wanted, hold)
            missing = [each for each, entry in zip(wanted, found, strict=True) if entry is None]
            made = iter(self._make(missing, folder, hold) if missing else ())
        return [entry or next(made) for entry in found]

    def _make(self, wanted: Sequence[Wanted], workspace: Path, hold: Hold) -> list[Entry]:
        """Write entries, sync them together, and give them their names in one step."""
        with _locks.no_fork:
            self.misses += len(wanted)
        _locks.clear_ownerless(self.store.work)
        unsynced: dict[str, str] = {}
        written = [
            _write(each, Draft(workspace, f"draft-{number}{each.suffix}"), unsynced)
            for number, each in enumerate(wanted)
        ]
        sync_all(list(unsynced.values()))
        with self.store.locked():
            statuses = self._publish(written, hold)
        outwait(max(status.st_ctime_ns for status in statuses.values()), workspace)
        return [
            Entry(self.folder, file, statuses[file], json.loads(note), referents, False)
            for _, _, file, _, referents, note in written
        ]

    def _publish(self, written: list[_Written], hold: Hold) -> dict[str, os.stat_result]:
        store, index = self.store, self.store.index
        first = {each.file: each for each in reversed(written)}
        statuses = store.unchanged(first)
        new = {file: each.size for file, each in first.items() if file not in statuses}
        counted = index.identities(new)
        if new and self.limit is not None:
            size = sum(size for file, size in new.items() if file not in counted)
            _collector.make_room(store, self.limit, size, first.keys())
        index.count(new)
        used = [file for each in written for file in (each.file, *each.referents)]
        records = {
            each.wanted.key: _record(each.file, each.referents, each.note)
            for each in written
            if each.wanted.key
        }
        try:
            for file in new:
                _rename(first[file].path, store.path_of(file))
                statuses[file] = os.lstat(store.path_of(file))
            index.use(used, {file: identity(statuses[file]) for file in new}, records)
        except OSError:
            with suppress(OSError):
                index.forget([file for file in new if not store.status(file)])
            raise
        hold.add(used)
        return statuses

    def require_fit(self, size: int) -> None:
        """Refuse at once what no eviction could make room for."""
        if self.limit is not None and size > self.limit:
            raise BudgetExceededError(
                f"the store {self.store.path} has a limit of {self.limit:,} bytes, and this "
                f"alone takes {size:,}: raise the limit"
            )

    def set_name(self, name: str, entry: Entry) -> None:
        """Make an entry that is held a root, durably."""
        self.set_root(name, [entry.file, *entry.referents], {"entry": 0, "note": entry.note})

    def set_root(self, name: str, files: Iterable[str], content: object) -> None:
        store, target = self.store, self.store.names.path(name)
        files = list(dict.fromkeys(files))
        with store.workspace() as workspace:
            (record := workspace / "name").write_bytes(_names.encode(name, files, content))
            _seal(record)
            for path in (record, store.files, store.path):
                sync(path)
            with suppress(PermissionError):
                sync(os.path.dirname(store.path))
            with store.locked():
                if missing := [file for file in files if not store.status(file)]:
                    raise FormatError(f"{store.path_of(missing[0])} was deleted: try again")
                _rename(record, target)
                sync(store.names.folder)


class _HasEntries(Protocol):
    _entries: Entries


def entries_of(store: _HasEntries) -> Entries:
    return store._entries


def _record(file: str, referents: Sequence[str], note: str) -> tuple[str, str]:
    return file, f"[{json.dumps(referents)},{note}]"


def _candidate(wanted: Wanted, records: Mapping[bytes, tuple[str, str]]) -> tuple[list[str], Any]:
    """The files that an entry would need, its own first, and its note."""
    if wanted.file:
        return [wanted.file], None
    if wanted.key and wanted.key in records:
        file, record = records[wanted.key]
        with suppress(ValueError, TypeError, RecursionError):
            referents, note = json.loads(record)
            if all(map(FILE_NAME.fullmatch, files := [file, *referents])):
                return files, note
    return [], None


def _write(wanted: Wanted, draft: Draft, unsynced: dict[str, str]) -> _Written:
    note, path = json.dumps(wanted.write(draft)), str(draft.path)
    with _locks.opened(path) as descriptor:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            raise ValueError(f"{path} must be a plain file with no other name")
        _seal(path)
        if status.st_size < _WORTH_A_THREAD:
            file = digest_of_file(descriptor).hex() + wanted.suffix
            unsynced.setdefault(file, path)
        else:
            with syncing(descriptor):
                file = digest_of_file(descriptor).hex() + wanted.suffix
    return _Written(wanted, path, file, status.st_size, list(draft.referents), note)


def _rename(source: StrPath, target: str) -> None:
    try:
        os.rename(source, target)
    except IsADirectoryError:
        _locks.remove(target)
        os.rename(source, target)


def _seal(path: StrPath) -> None:
    # With its time set back, even a write within the same tick of the clock shows.
    earlier = time.time_ns() - 2_000_000_000
    os.utime(path, ns=(earlier, earlier))
    os.chmod(path, 0o400)
