"""One process's state in a store's folder, and telling which of its files are whole."""

import errno
import os
import shlex
import stat
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from arena._host.files import StrPath
from arena._host.ownership import Descriptor, remove
from arena._host.syncing import sync, sync_all
from arena.store import _access, _layout, _locks
from arena.store._digests import FILE_NAME, digest_in, digest_of_file, wait_for_tick
from arena.store._holds import Hold, Holds
from arena.store._index import Index
from arena.store._names import Names
from arena.store._seals import Seal, plain_copies

_UNREADABLE = (errno.ENOENT, errno.ELOOP, errno.ENXIO, errno.EACCES, errno.EIO)
_CHEAP_TO_READ = 16 << 10

Statuses = dict[str, os.stat_result]


class Folder:
    """All handles of a process to one store share this, and so two descriptors."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.files = files = os.path.join(path, "files")
        self.work = os.path.join(path, "work")
        self.names = Names(os.path.join(path, "names"))
        self.holds = Holds(path)
        self.index = Index(os.path.join(path, "index.sqlite"), files, sizes_in)
        self.unrecorded: dict[str, Seal] = {}
        """Of files that are right, but not yet synced, or that the index could not take."""

    def locked(self) -> AbstractContextManager[None]:
        return self.holds.locked()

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
        if not all(os.path.lexists(f"{self.path}/{name}") for name in _layout.FOLDERS):
            open_folder(self.path)

    def remove_names(self, names: Iterable[str]) -> None:
        """Raises `KeyError`, and removes nothing, if one is not there."""
        paths = {name: self.names.path(name) for name in names}
        with self.locked():
            for name, path in paths.items():
                if not os.path.lexists(path):
                    raise KeyError(name)
            for path in paths.values():
                remove(path)
            sync(self.names.folder)

    def path_of(self, file: str) -> str:
        return f"{self.files}/{file}"

    def status(self, file: str) -> os.stat_result | None:
        """None unless a plain file is there."""
        try:
            status = os.lstat(self.path_of(file))
        except FileNotFoundError:
            return None
        return status if stat.S_ISREG(status.st_mode) else None

    def survey(self, files: Iterable[str]) -> "Survey":
        """Needs the lock."""
        return Survey(self, list(dict.fromkeys(files)))

    def examine(self, file: str) -> os.stat_result | None:
        """Read a file through. Gives its status if its bytes are those that its name stands for."""
        try:
            with Descriptor(self.path_of(file)) as opened:
                status = os.fstat(opened.number)
                if stat.S_ISREG(status.st_mode):
                    wait_for_tick(status)
                    return status if digest_of_file(opened.number) == digest_in(file) else None
        except OSError as error:
            if error.errno not in _UNREADABLE:
                raise
        return None

    def make_durable(self, files: Iterable[str]) -> None:
        """Sync those of these files that the index does not vouch for yet, and then let it."""
        seals = {file: seal for file in files if (seal := self.unrecorded.get(file))}
        if seals:
            sync_all([self.path_of(file) for file in seals if self.status(file)])
            with self.locked():
                self.index.use(seals=seals)
            for file in seals:
                self.unrecorded.pop(file, None)


class Survey:
    """Some files of a store at one moment, and which of them are known to be whole."""

    def __init__(self, folder: Folder, files: Sequence[str]) -> None:
        self._folder = folder
        self.present = {file: status for file in files if (status := folder.status(file))}
        self._seals = folder.index.seals(self.present)
        self.whole = {
            file: status
            for file, status in self.present.items()
            for seal in (self._seals.get(file), folder.unrecorded.get(file))
            if seal and seal.is_unbroken(status)
        }

    def hold(self, hold: Hold, *, writes: bool = True) -> "Survey":
        """Needs the lock that the survey was made under."""
        hold.add(self.present, writes=writes)
        return self

    def check(self, *, may_write: bool = True) -> Statuses:
        """Give the whole files, which must be held. It may take long, so leave the lock first.

        A file that was touched is read through, once. Where the outcome could not be noted, it
        would be at every start, so there a plain copy is taken at its word.
        """
        folder = self._folder
        touched = {
            file: status
            for file, status in self.present.items()
            if file not in self.whole and not _access.why_not_private(folder.path_of(file), status)
        }
        if touched and not (may_write := may_write and folder.index.is_writable()):
            for file in plain_copies(folder.files, self._seals, self.present) & touched.keys():
                if touched[file].st_size > _CHEAP_TO_READ and not file.endswith(".onnx"):
                    self.whole[file] = touched.pop(file)
        examined = {file: status for file in touched if (status := folder.examine(file))}
        with suppress(OSError):
            for file, status in examined.items():
                folder.unrecorded[file] = Seal.of(folder.path_of(file), status)
            if examined and may_write:
                with folder.locked():
                    folder.index.count({file: each.st_size for file, each in examined.items()})
                folder.make_durable(examined)
        return self.whole | examined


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
    _access.require_private_parents(path)
    if create and not os.path.lexists(path):
        new_parents = [parent for parent in Path(path).parents if not parent.exists()]
        for parent in reversed(new_parents):
            parent.mkdir(0o755, exist_ok=True)
        Path(path).mkdir(0o700, exist_ok=True)
        for parent in new_parents:
            with suppress(PermissionError):
                sync(parent.parent)
    if os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK, effective_ids=True):
        way_out = f"its owner can share it with `chmod -R a+rX {shlex.quote(path)}`"
        raise PermissionError(errno.EACCES, f"Is private to another user: {way_out}", path)
    with _locks.locked(path, _layout.MARKER):
        _layout.prepare(path, create)
        folder = _folders.get(path) or _folders.setdefault(path, Folder(path))
        folder.index.open()
        return folder


_folders = weakref.WeakValueDictionary[str, Folder]()
