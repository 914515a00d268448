"""The digests of what recipes start from, each taken once for as long as it cannot change."""

import errno
import os
import stat
import weakref
from contextlib import suppress

from arena import Blob, FormatError
from arena._host import mapping, recipes
from arena._host.files import StrPath
from arena._host.ownership import Descriptor
from arena.store._digests import (
    digest_in,
    digest_of_chunks,
    digest_of_file,
    identity,
    wait_for_tick,
)
from arena.store._folder import Folder
from arena.store._index import Index
from arena.store._tensors import HeldFile

_CHEAPER_TO_READ = 4096
_MOST_IN_MEMORY = 10_000
_FIRST_REAL_TIME = 1_000_000_000  # 2001. A reproducible image gives all its files an earlier one.

_of_stored_blobs = weakref.WeakKeyDictionary[Blob, bytes]()


class Sources:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._recent: dict[tuple[str, str], bytes] = {}
        """Also all that a read-only store can remember."""
        self._flushed = ""

    def of_blob(self, blob: Blob, adopted: dict[Blob, bytes]) -> bytes:
        """The digest of a blob's bytes.

        Nothing shows a change to adopted memory, so those digests last for one call, in `adopted`.
        """

        def read() -> bytes:
            return digest_of_chunks(chunk.data for chunk in blob.chunks())

        if isinstance(file := mapping.voucher_of(blob), HeldFile):
            return digest_in(file.name)
        if (origin := recipes.origin(blob)) in ("stored", "adopted"):
            known = _of_stored_blobs if origin == "stored" else adopted
            return known.get(blob) or known.setdefault(blob, read())
        if blob.nbytes > _CHEAPER_TO_READ and (place := recipes.file_range(blob)):
            digest = self._of_part(place.descriptor, place.path, place.offset, blob.nbytes)
            recipes.file_range(blob)  # Raises if the file changed while it was read.
            return digest
        return read()

    def key_of(self, blob: Blob, adopted: dict[Blob, bytes]) -> bytes | None:
        """None for a recipe that has no key."""
        return recipes.key(blob, lambda source: self.of_blob(source, adopted))

    def of_file(self, path: StrPath) -> bytes:
        name = os.fspath(path)
        with Descriptor(name, os.O_RDONLY | os.O_NONBLOCK) as file:
            status = os.fstat(file.number)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name)
            if not stat.S_ISREG(status.st_mode):
                raise FormatError(f"{name!r} is a pipe or a device: save it to a file")
            return self._of_part(file.number, name, 0, status.st_size)

    def _of_part(self, descriptor: int, path: str, offset: int, size: int) -> bytes:
        status = os.fstat(descriptor)
        source, part = _identity(status), f"{offset} {size}"
        if digest := self._recent.get((source, part)):
            return digest
        with self._folder.locked():
            digest = self._folder.index.digest(source, part)
        if digest is None:
            is_settled = wait_for_tick(status)
            if self._flushed != source:
                # Writes through a mapping move the file's times only at a page that is clean.
                with suppress(OSError):
                    os.fsync(descriptor)
                self._flushed = source
            digest = digest_of_file(descriptor, offset, offset + size)
            if not is_settled or _identity(os.fstat(descriptor)) != source:
                return digest
            if status.st_ctime >= _FIRST_REAL_TIME:
                with suppress(OSError), self._folder.locked():
                    absolute = os.fsencode(os.path.abspath(path))
                    self._folder.index.remember(absolute, source, part, digest)
        if len(self._recent) >= _MOST_IN_MEMORY:
            self._recent.clear()
        self._recent[source, part] = digest
        return digest


def forget_changed_sources(index: Index) -> None:
    def is_there(path: bytes, source: str) -> bool:
        try:
            return _identity(os.stat(path)) == source
        except (OSError, ValueError):
            return False

    index.forget_sources([path for path, source in index.sources() if not is_there(path, source)])


def _identity(status: os.stat_result) -> str:
    return f"{status.st_dev} {identity(status)}"
