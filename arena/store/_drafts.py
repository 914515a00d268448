"""Entries, and the files that are on their way to becoming entries."""

from __future__ import annotations

import json
import os
import stat
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from arena import Blob
from arena._host import ownership
from arena._host.files import StrPath, write_pieces
from arena.store._digests import digest_in, digest_of_file, digest_of_parts
from arena.store._holds import Hold

if TYPE_CHECKING:
    from arena.store._entries import Entries


class Wanted(NamedTuple):
    """An entry to look for: by its key, or by its file where the digest is known beforehand."""

    key: bytes | None = None
    file: str = ""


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

    def __init__(self, folder: Path, key: bytes | None, suffix: str = "", number: int = 0) -> None:
        self.folder, self.path = folder, folder / f"draft-{number}{suffix}"
        self.key, self._suffix = key, suffix
        self.referents: dict[str, None] = {}
        self.file, self.size, self.note = "", 0, "null"
        """Known once it is finished. The note is JSON."""

    def refer(self, *entries: Entry) -> None:
        """The new entry needs these, which must be held: it keeps them, and misses without them."""
        for entry in entries:
            self.referents |= dict.fromkeys([entry.file, *entry.referents])

    def write(self, *pieces: Blob | bytes) -> None:
        """Create the file from these pieces, back to back."""
        with open(self.path, "xb", buffering=0) as file:
            write_pieces(file, pieces)

    def finish(self, note: object, mode: int) -> None:
        self.note = json.dumps(note)
        with ownership.Descriptor(str(self.path)) as opened:
            status = os.fstat(opened.number)
            if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
                raise ValueError(f"{self.path} must be a plain file with no other name")
            make_read_only(self.path, mode)
            self.file = digest_of_file(opened.number).hex() + self._suffix
            self.size = status.st_size


class Claim:
    """A key's entry if it was `found`, and otherwise the sole right to publish it."""

    def __init__(self, entries: Entries, hold: Hold, state: Entry | Draft) -> None:
        self._entries, self._hold, self._state = entries, hold, state
        self.found = isinstance(state, Entry)
        self.confirm: Callable[[], bool] = lambda: True
        """Says, just before publishing, whether the store may learn the key."""
        self.is_unconfirmed = False

    @property
    def entry(self) -> Entry:
        """What was found or published."""
        if not isinstance(self._state, Entry):
            raise RuntimeError("this claim has published nothing yet")
        return self._state

    @property
    def _draft(self) -> Draft:
        if not isinstance(self._state, Draft):
            raise RuntimeError("this claim has its entry already")
        return self._state

    @property
    def path(self) -> Path:
        """The file to create. An entry that is only a note needs none."""
        return self._draft.path

    @property
    def folder(self) -> Path:
        """For any other files, until the end of the block."""
        return self._draft.folder

    def write(self, *pieces: Blob | bytes) -> None:
        """Create the file from these pieces. A cache makes room on the disk first."""
        size = sum(each.nbytes if isinstance(each, Blob) else len(each) for each in pieces)
        self._entries.limit.expect(self._entries.store, size)
        self._draft.write(*pieces)

    def refer(self, *entries: Entry) -> None:
        """The new entry needs these, which must be held: it keeps them, and misses without them."""
        self._draft.refer(*entries)

    def publish(self, note: object = None) -> Entry:
        """Store the file, with a note that JSON can spell."""
        draft = self._draft
        if not os.path.lexists(draft.path):
            # With a file of its own, the key is evicted like any other.
            draft.path.write_bytes(digest_of_parts("note", draft.key or b""))
        if is_unconfirmed := not self.confirm():
            draft.key = None
        (self._state,) = self._entries.publish([draft], [note], self._hold)
        self.is_unconfirmed = is_unconfirmed
        return self.entry


def make_read_only(path: StrPath, mode: int) -> None:
    # With its time set back, even a write within the same tick of the clock shows.
    earlier = time.time_ns() - 2_000_000_000
    os.utime(path, ns=(earlier, earlier))
    os.chmod(path, mode)


def rename(source: StrPath, target: str) -> None:
    try:
        os.rename(source, target)
    except IsADirectoryError:
        ownership.remove(target)
        os.rename(source, target)
