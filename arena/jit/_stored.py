"""The files of a variant that lies in a store."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from arena._targets import Note
from arena.store import Store
from arena.store.entries import Entries, Entry, Hold, entries_of


@dataclasses.dataclass(frozen=True)
class InStore:
    entries: Entries
    entry: Entry
    hold: Hold

    @property
    def path(self) -> Path:
        return self.entry.path

    @functools.cached_property
    def note(self) -> Note:
        note: Note = self.entry.note
        if "target" in note:
            return note
        from arena._targets.onnxruntime.older import migrate

        return migrate(self.path)

    def check(self) -> None:
        """The hold keeps them."""

    def __reduce__(self) -> tuple[Any, ...]:
        entry = self.entry
        return _reopen, (entry.folder.parent, entry.file, entry.referents, entry.note)


def _reopen(folder: Path, file: str, referents: Sequence[str], note: Note) -> InStore:
    entries = entries_of(Store(folder))
    hold = entries.hold()
    return InStore(entries, entries.open_file(file, referents, note, hold), hold)
