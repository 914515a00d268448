"""Entries, and the files that are on their way to becoming entries."""

import json
import os
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from arena import Blob
from arena._host import ownership
from arena._host.files import StrPath, write_pieces
from arena.store._digests import digest_in, digest_of_file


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
