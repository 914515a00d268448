"""The keys of one compilation, for which each source file is hashed at most once."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from arena import Blob, FormatError
from arena._host import recipes
from arena._host.files import StrPath
from arena.store._digests import digest_of_parts
from arena.store._drafts import Claim, Entry
from arena.store._holds import Hold
from arena.store._sources import open_source, source_identity

if TYPE_CHECKING:
    from arena.store._entries import Entries

_FEW_FILES = 32


class _Source(NamedTuple):
    digest: bytes
    shows_changes: bool


class RecipeKeys:
    """A source may be rewritten after it was hashed, and what is computed from it is then wrong.

    So the store learns a key only when the sources are seen to be unchanged. Until then, what
    was stored through this object is known to it alone. It is for one thread.
    """

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        self._sources: dict[str, _Source] = {}
        self._identities: dict[str, str] = {}
        """Of each path."""
        self._unconfirmed: dict[bytes, Entry] = {}
        self._answers: dict[bytes, str] = {}
        self._volatile: dict[Blob, bytes] = {}

    def file_digest(self, path: StrPath) -> bytes:
        """The digest of a source, which is watched from now on."""
        with open_source(path) as file:
            status = os.fstat(file.number)
            identity = source_identity(status)
            if self._identities.setdefault(os.path.abspath(path), identity) != identity:
                raise _changed(file.path)
            if identity not in self._sources:
                found = self._entries.sources.of_part(file.number, file.path, 0, status.st_size)
                self._sources[identity] = _Source(*found)
        return self._sources[identity].digest

    def blob_key(self, blob: Blob) -> bytes:
        """A key for a blob's dtype, shape and value. Only a recipe without a key is computed."""
        return recipes.key(blob, self._stand_in) or digest_of_parts(
            "bytes", str(blob.dtype), str(blob.shape), self._stand_in(blob)
        )

    def _stand_in(self, blob: Blob) -> bytes:
        """A range of a file that `file_digest` has seen is not hashed again."""
        if place := recipes.file_range(blob):
            identity = source_identity(os.fstat(place.descriptor))
            if source := self._sources.get(identity):
                return digest_of_parts("range", source.digest, f"{place.offset} {place.size}")
            if os.path.abspath(place.path) in self._identities:
                raise _changed(place.path)
        return self._entries.sources.of_blob(blob, self._volatile)

    def find(self, key: bytes, hold: Hold) -> Entry | None:
        return self._own(key, hold) or self._entries.find(key, hold)

    def _own(self, key: bytes, hold: Hold) -> Entry | None:
        entry = self._unconfirmed.get(key)
        return entry if entry and entry.file in hold else None

    @contextmanager
    def claim(self, key: bytes, hold: Hold, suffix: str = "") -> Iterator[Claim]:
        """As `Entries.claim`. The outermost calls `check_unchanged` before it publishes."""
        if entry := self._own(key, hold):
            yield Claim(self._entries, hold, entry)
            return
        is_inner = self._entries.is_building()
        with self._entries.claim(key, hold, suffix) as claim:
            claim.confirm = self._confirm_quickly if is_inner else self._confirm
            yield claim
            if claim.is_unconfirmed:
                self._unconfirmed[key] = claim.entry

    def alias(self, key: bytes, entry: Entry, note: object = None) -> Entry:
        """Give an entry that is held a further key, with a note of its own."""
        self._unconfirmed[key] = entry = replace(entry, note=json.loads(json.dumps(note)))
        if self._confirm_quickly():
            self._record()
        return entry

    def recall(self, key: bytes) -> str | None:
        """What `remember` was told, in any process, unless the index has dropped it since."""
        if key in self._answers:
            return self._answers[key]
        with self._entries.store.locked():
            return self._entries.store.index.answer(key)

    def remember(self, key: bytes, text: str) -> None:
        """Note a short answer about a weight."""
        self._answers[key] = text

    def check_unchanged(self) -> None:
        """Raise `FormatError` if a source has changed. Reads those that would not show it."""
        self._check_identities()
        for path, identity in self._identities.items():
            digest, shows_changes = self._sources[identity]
            if not shows_changes and self._entries.file_digest(path) != digest:
                raise _changed(path)
        self._record()

    def _confirm(self) -> bool:
        self.check_unchanged()
        return True

    def _confirm_quickly(self) -> bool:
        """False where that would take too long to do for each weight."""
        sources = self._sources.values()
        if len(sources) > _FEW_FILES or not all(source.shows_changes for source in sources):
            return False
        self._check_identities()
        return True

    def _check_identities(self) -> None:
        for path, identity in self._identities.items():
            with suppress(FileNotFoundError):
                if source_identity(os.stat(path)) == identity:
                    continue
            raise _changed(path)

    def _record(self) -> None:
        store = self._entries.store
        keys = {k: (e.file, e.referents, json.dumps(e.note)) for k, e in self._unconfirmed.items()}
        if keys or self._answers:
            with suppress(OSError), store.locked():
                store.index.use(keys=keys)
                store.index.add_answers(self._answers)
                self._unconfirmed, self._answers = {}, {}


def _changed(path: str) -> FormatError:
    return FormatError(f"{path} changed after the compilation began: compile it again")
