"""A store's folder, as docs/store.md describes it, and one process's state in it."""

import errno
import os
import re
import stat
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from arena import FormatError
from arena._host.files import StrPath
from arena._host.syncing import sync
from arena.store import _locks
from arena.store._digests import FILE_NAME, digest_in, digest_of_file, identity, settle
from arena.store._holds import Holds
from arena.store._index import Index
from arena.store._names import Names

FORMAT = 1

_MARKER = re.compile(r"arena-store-v([0-9]+)")
_FOLDERS = ("files", "names", "holds", "work")
_PARTS = {*_FOLDERS, "index.sqlite"}
_HARMLESS = {"lost+found", ".DS_Store", ".gitkeep", ".gitignore", "index.sqlite-journal"}
_UNREADABLE = (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EACCES, errno.EIO)


class ForeignFolder(FormatError):
    """The folder holds something else than a store."""


class Folder:
    """All handles of a process to one store share this, and so two descriptors."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.files = files = os.path.join(path, "files")
        self.work = os.path.join(path, "work")
        self.names = Names(os.path.join(path, "names"))
        self.holds = Holds(path, os.path.join(path, "holds"), files)
        self.index = Index(os.path.join(path, "index.sqlite"), lambda: sizes_in(files))
        self.unrecorded: dict[str, str] = {}
        """Identities of files that were found right, but which the index could not take."""

    def locked(self) -> AbstractContextManager[None]:
        return _locks.locked(self.path)

    @contextmanager
    def workspace(self, name: str | None = None) -> Iterator[Path]:
        """A folder for drafts. An error that names no file, as from a full disk, gets the store."""
        if not os.path.lexists(self.work):
            os.mkdir(self.work, 0o700)  # For the error: this is a read-only copy without it.
        try:
            with _locks.workspace(self.work, name) as folder:
                yield folder
        except OSError as error:
            if error.errno and error.filename is None:
                error.filename = self.path
            raise

    def restore(self) -> None:
        """Make the folders again if someone has emptied the cache while it was open."""
        if not all(os.path.lexists(f"{self.path}/{name}") for name in _FOLDERS):
            open_folder(self.path)

    def path_of(self, file: str) -> str:
        return f"{self.files}/{file}"

    def status(self, file: str) -> os.stat_result | None:
        """None unless a plain file is there."""
        try:
            status = os.lstat(self.path_of(file))
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) else None

    def unchanged(self, files: Iterable[str]) -> dict[str, os.stat_result]:
        """Those files that are as they were when last known right. Needs the lock."""
        known, found = self.index.identities(files := list(files)), {}
        for file in files:
            right = known.get(file), self.unrecorded.get(file)
            if any(right) and (status := self.status(file)) and identity(status) in right:
                found[file] = status
        return found

    def examine(self, file: str) -> os.stat_result | None:
        """Read a file through. Gives its status if its bytes are those that its name stands for."""
        try:
            with _locks.opened(self.path_of(file)) as descriptor:
                status = os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode):
                    settle(status)
                    return status if digest_of_file(descriptor) == digest_in(file) else None
        except OSError as error:
            if error.errno not in _UNREADABLE:
                raise
        return None


def sizes_in(files: str) -> dict[str, int]:
    """The size of each file of a store. Strays are no part of it."""
    sizes = {}
    with os.scandir(files) as listing:
        for item in listing:
            if FILE_NAME.fullmatch(item.name):
                with suppress(FileNotFoundError):
                    is_file = item.is_file(follow_symlinks=False)
                    sizes[item.name] = item.stat().st_size if is_file else 0
    return sizes


def open_folder(where: StrPath, *, create: bool = True) -> Folder:
    if not os.fspath(where):
        raise ValueError("a store needs a folder, and the path is empty")
    path = os.path.realpath(os.path.expanduser(os.fsdecode(where)))
    if create and not os.path.lexists(path):
        new_parents = [parent for parent in Path(path).parents if not parent.exists()]
        os.makedirs(path, 0o700, exist_ok=True)
        for parent in new_parents:
            with suppress(PermissionError):
                sync(parent.parent)
    with _locks.locked(path):
        _prepare(path, create)
        folder = _folders.get(path) or _folders.setdefault(path, Folder(path))
        folder.index.stored_bytes()  # Finds an index of a newer format.
        return folder


def _prepare(path: str, create: bool) -> None:
    status, present = os.stat(path), set(os.listdir(path))
    formats = [int(match[1]) for match in map(_MARKER.fullmatch, present) if match]
    if max(formats, default=0) > FORMAT:
        raise FormatError(
            f"{path} is a store of format {max(formats)}, and this release of arena reads only "
            f"format {FORMAT}: upgrade arena, or name another folder"
        )
    # Less could be chance, and a gc would then empty the user's own `work`.
    lost_its_marker = len(present & _PARTS) >= len(_PARTS) - 1 and present <= _PARTS | _HARMLESS
    if not formats and not lost_its_marker and (others := present - _HARMLESS):
        raise ForeignFolder(
            f"{path} is no store, and holds {min(others)!r}: name a new or empty folder"
        )
    if not formats and not lost_its_marker and not create:
        raise FormatError(f"{path} is empty, and no store")
    # Whoever can write to a store decides which weights its users get.
    if status.st_uid not in (os.geteuid(), 0):
        raise PermissionError(errno.EACCES, "Belongs to another user: name your own folder", path)
    if (forbidden := 0o022 if formats else 0o077) & status.st_mode:
        with suppress(OSError):  # The folder may be read-only, or root's.
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~forbidden)
    if not formats:
        Path(path, f"arena-store-v{FORMAT}").touch(0o600)
        sync(path)  # Or a power cut could leave the rest without it, as a foreign folder.
    for name in _FOLDERS:
        part = os.path.join(path, name)
        if name not in present:
            try:
                os.mkdir(part, 0o700)
            except OSError:
                # Archives and git drop empty folders, and a reader needs none of these two.
                if name in ("files", "names"):
                    raise
        elif not stat.S_ISDIR(os.lstat(part).st_mode):
            raise FormatError(f"{part} is a link or a file, where the store needs a plain folder")


_folders = weakref.WeakValueDictionary[str, Folder]()
