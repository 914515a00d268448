"""How every host writes: beside the target, streamed, and renamed only when complete."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
import threading
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from arena._heap.threads import alongside
from arena._host import ownership, permissions
from arena._host.hidden_files import HiddenNames
from arena._host.paths import StrPath as StrPath
from arena._host.paths import links_and_end
from arena._host.paths import protect_inputs as protect_inputs
from arena._host.syncing import sync

if TYPE_CHECKING:
    from arena import Blob

Progress: TypeAlias = Callable[[int, int], object]
Piece: TypeAlias = "bytes | bytearray | Blob"

# Below this, a piece is mostly Python's work, and two threads would only trade the GIL.
_WORTH_A_THREAD = 256 * 1024
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Not os.posix_fallocate, which writes to every block where the file system cannot reserve them.
_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)
_KEEP_SIZE = 1
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)
_START_WRITING, _SECONDS_BETWEEN_STARTS, _WORTH_WRITING_EARLY = 2, 0.01, 8 << 20


@contextmanager
def replacing(
    *paths: StrPath, sources: Collection[permissions.File] = (), unless_all_exist: bool = False
) -> Iterator[tuple[BinaryIO, ...]]:
    """Give one new file for each path. After the block, sync them and rename them, in order.

    If anything fails, the old files stay whole and nothing is left behind. The new files have
    no name while they are written, where the file system allows it, and what a kill leaves is
    cleared by the next writer in that folder. Writers of the same paths rename one after the
    other. A symbolic link is replaced, not followed. An old file's owner and permissions carry
    over, also to new files beside it, and only those who can read `sources` can read any.

    `unless_all_exist` raises `FileExistsError` if they all do when their turn comes.
    """
    targets = [os.fspath(path) for path in paths]
    old = list(filter(_is_replaceable_file, targets))
    with ExitStack() as cleanup:
        hidden = {folder: HiddenNames(folder, cleanup) for folder in set(map(_folder, targets))}
        drafts = []
        for target in targets:
            like = target if target in old else old[-1] if old else None
            drafts.append(_Draft(target, hidden[_folder(target)], cleanup, like, sources))
        try:
            yield tuple(draft.file for draft in drafts)
            for draft in drafts:
                draft.finish()
        except OSError as error:
            if error.filename is None and error.errno in _NO_ROOM:
                error.filename = drafts[0].target
            raise
        with naming_lock(*targets), ExitStack() as undo:
            if unless_all_exist and all(map(os.path.exists, targets)):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), targets[-1])
            for draft in drafts[:-1]:
                draft.publish(undo)
                # Later files may refer to this one, so its name reaches the disk first.
                with _blaming(draft.target), suppress(PermissionError):
                    sync(_folder(draft.target))
            # Nothing can fail after the last rename, so that one needs no way back.
            drafts[-1].publish(None)
            undo.pop_all()
        _quietly(sync, _folder(targets[-1]))


@contextmanager
def naming_lock(*paths: str) -> Iterator[None]:
    """Keep other writers from renaming files onto these paths."""
    locks = {}
    for path in paths:
        # Named as hidden files are, so that any writer clears it after a kill.
        stem = zlib.crc32(os.fsencode(os.path.basename(path).casefold()))
        locks[os.path.join(os.path.realpath(_folder(path)), f".arena-{stem:016x}.tmp")] = path
    with ExitStack() as held:
        for lock in sorted(locks):
            with _blaming(locks[lock]):
                try:
                    held.enter_context(ownership.own(lock, _share))
                except OSError as error:
                    if error.errno not in _NO_LOCKS:
                        raise
            held.callback(_quietly, os.unlink, lock)
        yield


def _share(lock: ownership.Descriptor) -> None:
    """The next writer may be another user."""
    if os.fstat(lock.number).st_nlink == 1:
        _quietly(os.fchmod, lock.number, 0o666)


def _folder(path: str) -> str:
    return os.path.dirname(path) or os.curdir


class _Draft:
    """A file on its way to `target`. `cleanup` closes it."""

    def __init__(
        self,
        target: str,
        hidden: HiddenNames,
        cleanup: ExitStack,
        like: str | None,
        sources: Collection[permissions.File],
    ) -> None:
        self.target = target
        self._hidden = hidden
        self._name = ""
        with _blaming(target):
            descriptor = _open_unnamed(_folder(target))
            if descriptor is None:
                self._name = hidden.new()
                descriptor = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            self.file: BinaryIO = os.fdopen(descriptor, "r+b")
            cleanup.callback(_quietly, self.file.close)
            if like is not None:
                permissions.inherit(descriptor, like)
            permissions.restrict(descriptor, sources, like)

    def finish(self) -> None:
        """Do all that can fail for lack of room, while the old files are still in place."""
        self.file.flush()
        descriptor = self.file.fileno()
        with _blaming(self.target):
            sync(descriptor)
            if not self._name:
                self._name = self._hidden.new()
                # Only with a `dir_fd` does Python ask the kernel to follow the link in /proc.
                os.link(f"/proc/self/fd/{descriptor}", self._name, src_dir_fd=descriptor)
        self.file.close()

    def publish(self, undo: ExitStack | None) -> None:
        """Rename the file into place, and tell `undo` how to bring back what was there."""
        if undo is not None and os.path.lexists(self.target):
            backup = self._hidden.new()
            _quietly(os.link, self.target, backup, follow_symlinks=False)  # FAT has no links.
            undo.callback(_quietly, os.rename, backup, self.target)
        elif undo is not None:
            undo.callback(_quietly, os.unlink, self.target)
        with _blaming(self.target):
            os.replace(self._name, self.target)


def _is_replaceable_file(target: str) -> bool:
    """False if there is nothing. Raises for all but plain files."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return False
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Is a folder: name a file to write", target)
    if not stat.S_ISREG(mode) or _leads_to_a_descriptor(target):
        raise OSError(errno.EINVAL, "Is a pipe, socket or device: name a file to write", target)
    return True


def _leads_to_a_descriptor(path: str) -> bool:
    """Such as /dev/stdout when that is redirected to a file. A rename would replace the link."""
    folders = (os.path.realpath(_folder(step)) for step in links_and_end(path))
    return any(folder.startswith(("/proc/", "/dev/fd")) for folder in folders)


def _open_unnamed(folder: str) -> int | None:
    """A file that vanishes with the process, or None where it could not be given a name later."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir("/proc/self/fd"):
        return None
    try:
        return os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR):
            return None
        raise


@contextmanager
def _blaming(target: str) -> Iterator[None]:
    """Make errors name the path that the user gave instead of a temporary one."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(error.errno, "Its folder does not exist", target) from None
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), target) from None


def _quietly(action: Callable[..., object], *args: object, **options: object) -> None:
    with suppress(OSError):
        action(*args, **options)


def write_pieces(file: BinaryIO, pieces: Iterable[Piece], progress: Progress | None = None) -> int:
    """Write `pieces` back to back from the file's position, move past them, and return their size.

    Blobs are streamed, so memory does not grow with them. Large ones are shared with a second
    thread, which has ended when this returns or raises. `progress(done, total)` counts bytes,
    and is called on the caller's thread only.
    """
    file.flush()
    descriptor, start = file.fileno(), file.tell()
    small: deque[tuple[Piece, int]] = deque()
    large: deque[tuple[Piece, int]] = deque()
    total = 0
    for piece in pieces:
        size = _size(piece)
        (large if size >= _WORTH_A_THREAD else small).append((piece, start + total))
        total += size

    if large and _fallocate:
        # ext4 then takes the bytes in two thirds of the time. If it fails, the writes will tell.
        _fallocate(descriptor, _KEEP_SIZE, ctypes.c_int64(start), ctypes.c_int64(total))
    done_by_helper = done_here = 0

    def help_out() -> None:
        nonlocal done_by_helper
        try:
            for size in _drain(large, descriptor):
                done_by_helper += size
        except BaseException:
            small.clear()
            large.clear()
            raise

    if progress:
        progress(0, total)
    with (
        _writing_back(descriptor) if total >= _WORTH_WRITING_EARLY else nullcontext(),
        alongside(help_out) if len(large) > 1 else nullcontext(),
    ):
        try:
            for queue in (small, large):
                for size in _drain(queue, descriptor):
                    done_here += size
                    if progress:
                        progress(done_here + done_by_helper, total)
        finally:
            large.clear()
    if progress:
        progress(total, total)
    file.seek(start + total)
    return total


@contextmanager
def _writing_back(descriptor: int) -> Iterator[None]:
    """Keep the disk busy during the block, so that the sync after it has little left to do."""
    done = threading.Event()

    def start_writes() -> None:
        while _sync_file_range and not done.wait(_SECONDS_BETWEEN_STARTS):
            _sync_file_range(descriptor, ctypes.c_int64(0), ctypes.c_int64(0), _START_WRITING)

    with alongside(start_writes):
        try:
            yield
        finally:
            done.set()


def _size(piece: Piece) -> int:
    return len(piece) if isinstance(piece, bytes | bytearray) else piece.nbytes


def _drain(queue: deque[tuple[Piece, int]], descriptor: int) -> Iterator[int]:
    """Write pieces from a queue that another thread may also take from, and yield their sizes."""
    while True:
        try:
            piece, offset = queue.popleft()
        except IndexError:
            return
        if isinstance(piece, bytes | bytearray):
            written = 0
            while written < len(piece):
                written += os.pwrite(descriptor, memoryview(piece)[written:], offset + written)
        else:
            piece.write_to(descriptor, offset)
        yield _size(piece)
