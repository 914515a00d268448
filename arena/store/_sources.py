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
from arena.store import _file_systems
from arena.store._digests import (
    digest_in,
    digest_of_chunks,
    digest_of_file,
    identity,
    sample_of_file,
    wait_for_tick,
)
from arena.store._folder import Folder
from arena.store._index import Index
from arena.store._tensors import HeldFile

_CHEAPER_TO_READ = 4096
_MOST_IN_MEMORY = 10_000

_of_stored_blobs = weakref.WeakKeyDictionary[Blob, bytes]()


class Sources:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._recent: dict[tuple[str, str], bytes] = {}
        """Also all that a read-only store can remember."""

    def of_blob(self, blob: Blob, volatile: dict[Blob, bytes]) -> bytes:
        """The digest of a blob's bytes.

        Nothing shows a change to adopted memory, or to a file on some file systems. Those
        digests last for one call, in `volatile`.
        """

        def read() -> bytes:
            return digest_of_chunks(chunk.data for chunk in blob.chunks())

        if isinstance(file := mapping.voucher_of(blob), HeldFile):
            return digest_in(file.name)
        if (origin := recipes.origin(blob)) in ("stored", "adopted") or blob in volatile:
            known = _of_stored_blobs if origin == "stored" else volatile
            return known.get(blob) or known.setdefault(blob, read())
        if blob.nbytes > _CHEAPER_TO_READ and (place := recipes.file_range(blob)):
            digest, lasts = self.of_part(place.descriptor, place.path, place.offset, blob.nbytes)
            recipes.file_range(blob)  # Raises if the file changed while it was read.
            return digest if lasts else volatile.setdefault(blob, digest)
        return read()

    def key_of(self, blob: Blob, volatile: dict[Blob, bytes]) -> bytes | None:
        """None for a recipe that has no key."""
        return recipes.key(blob, lambda source: self.of_blob(source, volatile))

    def of_file(self, path: StrPath) -> bytes:
        with open_source(path) as file:
            return self.of_part(file.number, file.path, 0, os.fstat(file.number).st_size)[0]

    def of_part(self, descriptor: int, path: str, offset: int, size: int) -> tuple[bytes, bool]:
        """A digest, and whether it holds for as long as the file's identity stays the same."""
        status = os.fstat(descriptor)
        source, part = source_identity(status), f"{offset} {size}"
        if digest := self._recent.get((source, part)):
            return digest, True
        if not (period := _file_systems.trusted_for(descriptor, status)):
            return digest_of_file(descriptor, offset, offset + size), False
        # The sample tells apart two images of a disk that give a file the same made-up times.
        row = f"{source} {period} {sample_of_file(descriptor, status.st_size)}"
        with self._folder.locked():
            digest = self._folder.index.digest(row, part)
        if digest is None:
            wait_for_tick(status)
            _file_systems.flush(descriptor)
            digest = digest_of_file(descriptor, offset, offset + size)
            if source_identity(os.fstat(descriptor)) != source:
                return digest, False
            with suppress(OSError), self._folder.locked():
                self._folder.index.remember(os.fsencode(os.path.abspath(path)), row, part, digest)
        if len(self._recent) >= _MOST_IN_MEMORY:
            self._recent.clear()
        self._recent[source, part] = digest
        return digest, True


def open_source(path: StrPath) -> Descriptor:
    file = Descriptor(os.fspath(path), os.O_RDONLY | os.O_NONBLOCK)
    if not stat.S_ISREG(mode := os.fstat(file.number).st_mode):
        file.close()
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), file.path)
        raise FormatError(f"{file.path!r} is a pipe or a device: save it to a file")
    return file


def forget_changed_sources(index: Index) -> None:
    def is_there(path: bytes, row: str) -> bool:
        try:
            return str(row).startswith(f"{source_identity(os.stat(path))} ")
        except (OSError, ValueError):
            return False

    index.forget_sources([path for path, row in index.sources() if not is_there(path, row)])


def source_identity(status: os.stat_result) -> str:
    return f"{status.st_dev} {identity(status)}"
