"""Whole files under keys: finding them, making them once, and naming them.

1. A file gets its name only when it is complete, and never changes after that.
2. The index vouches for a file only when it is synced. Any other is read before it is used.
3. A file is looked up and held in one step, under the lock that every removal takes.
4. The index counts a file before it gets its name and until it has lost it, so a kill can make
   the count too high, but never too low.
"""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from arena import Blob, Context, FormatError
from arena._host.files import StrPath
from arena._host.syncing import sync, sync_all
from arena.store import _access, _listing, _locks, _names
from arena.store._digests import FILE_NAME, digest_of_parts, wait_for_probe
from arena.store._drafts import Claim, Draft, Entry, Wanted, make_read_only, rename
from arena.store._folder import Folder, Statuses, Survey
from arena.store._holds import Hold
from arena.store._index import Record
from arena.store._keeping import keep_all
from arena.store._limits import Limit
from arena.store._recipe_keys import RecipeKeys
from arena.store._seals import Seal
from arena.store._sources import Sources
from arena.store._tensors import HeldFile

_SUFFIX = re.compile(r"(\.[a-z0-9]{1,15})?")


class _Build(threading.local):
    unsynced: list[str] | None = None
    """What this thread has published inside a claim that is still open."""


class Entries:
    """One handle to a store, with its limit and its counts."""

    digest = staticmethod(digest_of_parts)

    def __init__(self, store: Folder, limit: Limit, *, is_durable: bool = True) -> None:
        self.store, self.limit, self._is_durable = store, limit, is_durable
        self.folder = Path(store.files)
        self.sources = Sources(store)
        self.hits = self.misses = 0
        self._build = _Build()

    def hold(self) -> Hold:
        """Every use of entries starts with one."""
        self.store.restore()
        return Hold(self.store.holds)

    def file_digest(self, path: StrPath) -> bytes:
        """The digest of any file, which is read unless it is known not to have changed."""
        return self.sources.of_file(path)

    def recipe_keys(self) -> RecipeKeys:
        """For one compilation."""
        return RecipeKeys(self)

    def keep(self, blob: Blob, hold: Hold) -> Entry:
        """The entry with a blob's bytes, which are computed only if the store lacks them."""
        return keep_all(self, [blob], hold)[0]

    def map(
        self, entry: Entry, ctx: Context, dtype: np.dtype[Any], shape: tuple[int, ...], hold: Hold
    ) -> Blob:
        """A blob over an entry that `hold` has. It holds the entry itself, and no descriptor."""
        return HeldFile(self.store, entry.file, entry.status, hold).map(ctx, dtype, shape)

    def find(self, key: bytes, hold: Hold) -> Entry | None:
        """The entry of a key, if it and all that it refers to are whole. `hold` then has them."""
        return self.find_all([Wanted(key)], hold)[0]

    def find_all(self, wanted: Sequence[Wanted], hold: Hold) -> list[Entry | None]:
        """As `find`, in one step for any number."""
        store = self.store
        with Hold(store.holds) as found:
            with store.locked():
                known = store.index.records(each.key for each in wanted if each.key)
                records = [
                    Record([each.file], None) if each.file else known.get(each.key or b"")
                    for each in wanted
                ]
                files = [file for record in records if record for file in record.files]
                survey = store.survey(files).hold(found)
                with suppress(OSError):
                    store.index.use(survey.present)
            whole = survey.check()
            entries = [record and self._entry(record, whole, found, hold) for record in records]
        with _locks.no_fork:
            self.hits += len(entries) - entries.count(None)
        return entries

    def _entry(self, record: Record, whole: Statuses, found: Hold, hold: Hold) -> Entry | None:
        if not all(file in whole for file in record.files):
            return None
        hold.share(found, record.files)
        file, *referents = record.files
        return Entry(self.folder, file, whole[file], record.note, referents, True)

    @contextmanager
    def claim(
        self, key: bytes, hold: Hold, suffix: str = "", *, syncs: bool = True
    ) -> Iterator["Claim"]:
        """Find a key's entry, or be the one among all threads and processes who may publish it.

        The others wait for the end of the block. Claims nest under other keys, and all that the
        inner ones publish is synced at once, at the end of the outermost. Without `syncs` it is
        not, and so is read through when it is found: that suits a small file that is soon made.
        """
        if not _SUFFIX.fullmatch(suffix):
            raise ValueError(f"{suffix!r} is no suffix: give a dot, then small letters and digits")
        if entry := self.find(key, hold):
            yield Claim(self, hold, entry)
            return
        with self.workspace([Wanted(key)]) as folder:
            if entry := self.find(key, hold):
                yield Claim(self, hold, entry)
            else:
                self.limit.expect(self.store, 0)
                with self._syncing_together(folder, syncs):
                    yield Claim(self, hold, Draft(folder, key, suffix))

    def is_building(self) -> bool:
        """Whether this thread is inside a claim that found nothing."""
        return self._build.unsynced is not None

    @contextmanager
    def _syncing_together(self, probe: Path, syncs: bool) -> Iterator[None]:
        if self.is_building():
            yield
            return
        unsynced: list[str] = []
        try:
            self._build.unsynced = unsynced
            yield
        finally:
            self._build.unsynced = None
            # If this fails, the files are only read once more.
            with suppress(OSError):
                if unsynced and syncs and self._is_durable:
                    self.store.make_durable(unsynced)
                    wait_for_probe(os.stat(self.store.files).st_ctime_ns, probe)
                self.limit.trim(self.store)

    @contextmanager
    def workspace(self, wanted: Sequence[Wanted]) -> Iterator[Path]:
        """A folder for drafts. Waits for whoever is making just these entries."""
        known_as = sorted(filter(None, (each.key or each.file.encode() for each in wanted)))
        with self.store.workspace(digest_of_parts(*known_as).hex() if known_as else None) as folder:
            if not self.is_building():
                _locks.clear_workspaces(self.store.work)
            yield folder

    def publish(self, drafts: Sequence[Draft], notes: Iterable[object], hold: Hold) -> list[Entry]:
        """Make entries of written drafts, in one step."""
        store, unsynced = self.store, self._build.unsynced
        with _locks.no_fork:
            self.misses += len(drafts)
        mode = self._file_mode()
        for draft, note in zip(drafts, notes, strict=True):
            draft.finish(note, mode)
        distinct = {draft.file: draft for draft in reversed(drafts)}
        if unsynced is None:
            sync_all([str(draft.path) for draft in distinct.values()])
        with store.locked():
            statuses = self._move_in(drafts, distinct, is_synced=unsynced is None)
            hold.add(file for draft in drafts for file in (draft.file, *draft.referents))
        if unsynced is None:
            wait_for_probe(max(each.st_ctime_ns for each in statuses.values()), drafts[0].folder)
            self.limit.trim(store)
        else:
            unsynced += distinct
        return [
            Entry(self.folder, d.file, statuses[d.file], json.loads(d.note), [*d.referents], False)
            for d in drafts
        ]

    def _move_in(
        self, drafts: Sequence[Draft], distinct: dict[str, Draft], *, is_synced: bool
    ) -> Statuses:
        store, index = self.store, self.store.index
        index.catch_up()
        statuses = store.survey(distinct).whole
        new = {file: draft.size for file, draft in distinct.items() if file not in statuses}
        self.limit.admit(store, new, distinct.keys())
        index.count(new)
        used = [file for draft in drafts for file in (draft.file, *draft.referents)]
        keys = {d.key: (d.file, [*d.referents], d.note) for d in drafts if d.key}
        seals = {}
        try:
            for file in new:
                rename(distinct[file].path, path := store.path_of(file))
                statuses[file] = os.lstat(path)
                seals[file] = Seal.of(path, statuses[file])
            index.use(used, seals if is_synced else dict.fromkeys(new), keys)
        except OSError:
            with suppress(OSError):
                index.forget([file for file in new if not store.status(file)])
            raise
        index.note_counted()
        if not is_synced:
            store.unrecorded |= seals
        return statuses

    def _file_mode(self) -> int:
        """Whoever may read the folder of files may read a new one."""
        return 0o400 | os.stat(self.store.files).st_mode & 0o044

    def variants(self) -> list[_listing.StoredVariant]:
        """The entries whose note has a label, the last used first. Reads no other entry's row."""
        with self.store.locked():
            return _listing.variants(self.store, self.store.names.scan()[0])

    def open_name(self, name: str, hold: Hold) -> Entry:
        """The entry that `set_name` named. Raises `KeyError`, or `FormatError` if it is damaged."""
        try:
            with Hold(self.store.holds) as found:
                root, survey = self.hold_name(name, found, writes=False)
                if (record := _names.entry_in(root)) is None:
                    raise FormatError("it names tensors, and no variant: use `Store.load`")
                return self._open(record, survey, found, hold)
        except FormatError as error:
            raise FormatError(f"{name!r} in the store {self.store.path}: {error}") from None

    def open_file(self, file: str, referents: Sequence[str], note: Any, hold: Hold) -> Entry:
        """An entry that another process found. Raises `FormatError` if it is gone or damaged."""
        record = Record([file, *referents], note)
        if not all(map(FILE_NAME.fullmatch, record.files)):
            raise ValueError(f"{record.files} are not the files of an entry")
        with Hold(self.store.holds) as found:
            with self.store.locked():
                survey = self.store.survey(record.files).hold(found, writes=False)
            return self._open(record, survey, found, hold)

    def _open(self, record: Record, survey: Survey, found: Hold, hold: Hold) -> Entry:
        whole = survey.check(may_write=False)
        if entry := self._entry(record, whole, found, hold):
            return entry
        path = self.store.path_of(next(file for file in record.files if file not in whole))
        if os.path.isfile(path):
            _access.require_private(path, os.lstat(path))
            os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # It may only be unreadable.
        raise FormatError(f"{path} is damaged or missing: compile the variant again")

    def hold_name(
        self, name: str, hold: Hold, *, writes: bool = True
    ) -> tuple[_names.Root, Survey]:
        names = self.store.names
        with self.store.locked():
            try:
                root = names.read(path := names.path(name))
                _access.require_private(path, os.lstat(path))
            except FileNotFoundError:
                raise KeyError(name) from None
            return root, self.store.survey(root.files).hold(hold, writes=writes)

    def set_name(self, name: str, entry: Entry) -> None:
        """Make an entry that is held a root, durably."""
        self.set_root(name, [entry.file, *entry.referents], {"entry": 0, "note": entry.note})

    def set_root(self, name: str, files: Iterable[str], content: object) -> None:
        """Writes nothing if the name has just this already."""
        store, target = self.store, self.store.names.path(name)
        files = list(dict.fromkeys(files))
        text = _names.encode(name, files, content)
        with store.locked():
            is_there = store.names.has(target, text)
        if is_there and not store.index.is_writable():
            return
        store.make_durable(files)
        if is_there:
            sync(store.names.folder)  # Its writer may have been killed before that.
            return
        with store.workspace() as workspace:
            (record := workspace / "name").write_bytes(text)
            make_read_only(record, self._file_mode())
            for path in (record, store.files, store.path):
                sync(path)
            with suppress(PermissionError):
                sync(os.path.dirname(store.path))
            with store.locked():
                if missing := [file for file in files if not store.status(file)]:
                    raise FormatError(f"{store.path_of(missing[0])} was deleted: try again")
                rename(record, target)
                sync(store.names.folder)
