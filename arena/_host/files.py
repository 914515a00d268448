"""How every host writes: beside the target, streamed, and renamed only when complete."""

from __future__ import annotations

import errno
import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from arena._heap.threads import alongside

if TYPE_CHECKING:
    from arena import Blob

StrPath: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[int, int], object]
Piece: TypeAlias = "bytes | bytearray | Blob"

# Below this, a piece is mostly Python's work, and two threads would only trade the GIL.
_WORTH_A_THREAD = 256 * 1024
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(*paths: StrPath) -> Iterator[tuple[BinaryIO, ...]]:
    """Give one new file for each path, and rename them into place, in order, after the block.

    If anything fails, the old files stay whole and nothing is left behind. The new files have
    no name while they are written, where the file system allows it, so that holds for SIGKILL
    too. A symbolic link is replaced, not followed, and an old file's permissions carry over.
    Nothing is synced to disk.
    """
    with ExitStack() as cleanup:
        drafts = [_Draft(os.fspath(path), cleanup) for path in paths]
        try:
            yield tuple(draft.file for draft in drafts)
            for draft in drafts:
                draft.finish()
        except OSError as error:
            if error.filename is None and error.errno in _NO_ROOM:
                error.filename = drafts[0].target
            raise
        with ExitStack() as undo:
            for draft in drafts:
                # Nothing can fail after the last rename, so that one needs no way back.
                draft.publish(undo if draft is not drafts[-1] else None)
            undo.pop_all()


class _Draft:
    """A file on its way to `target`. `cleanup` closes it and removes its temporary names."""

    def __init__(self, target: str, cleanup: ExitStack) -> None:
        self.target = target
        self._cleanup = cleanup
        self._folder = os.path.dirname(target) or os.curdir
        old_mode = _permissions(target)
        self._name = self._temporary_name()
        with _blaming(target):
            descriptor = _open_unnamed(self._folder)
            self._named = descriptor is None
            if descriptor is None:
                descriptor = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.file: BinaryIO = os.fdopen(descriptor, "r+b")
        cleanup.callback(_quietly, self.file.close)
        if old_mode is not None:
            _quietly(os.fchmod, descriptor, old_mode)  # FAT has no permissions.

    def finish(self) -> None:
        """Do all that can fail for lack of room, while the old files are still in place."""
        self.file.flush()
        if not self._named:
            # Only with a `dir_fd` does Python ask the kernel to follow the link in /proc.
            descriptor = self.file.fileno()
            with _blaming(self.target):
                os.link(f"/proc/self/fd/{descriptor}", self._name, src_dir_fd=descriptor)
        self.file.close()

    def publish(self, undo: ExitStack | None) -> None:
        """Rename the file into place, and tell `undo` how to bring back what was there."""
        if undo is not None and os.path.lexists(self.target):
            backup = self._temporary_name()
            _quietly(os.link, self.target, backup, follow_symlinks=False)  # FAT has no links.
            undo.callback(_quietly, os.rename, backup, self.target)
        elif undo is not None:
            undo.callback(_quietly, os.unlink, self.target)
        with _blaming(self.target):
            os.replace(self._name, self.target)

    def _temporary_name(self) -> str:
        name = os.path.join(self._folder, f".arena-{os.urandom(8).hex()}.tmp")
        self._cleanup.callback(_quietly, os.unlink, name)
        return name


def _permissions(target: str) -> int | None:
    """The permissions of the file to be replaced, if there is one. Refuses all but plain files."""
    try:
        mode = os.stat(target).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, "Is a folder: name a file to write", target)
    if not stat.S_ISREG(mode) or _leads_to_a_descriptor(target):
        raise OSError(errno.EINVAL, "Is a pipe, socket or device: name a file to write", target)
    return mode & 0o777


def _leads_to_a_descriptor(path: str) -> bool:
    """Such as /dev/stdout when that is redirected to a file. A rename would replace the link."""
    while os.path.islink(path):
        folder = os.path.realpath(os.path.dirname(path))
        if folder.startswith("/proc/"):
            return True
        path = os.path.join(folder, os.readlink(path))
    return False


def _open_unnamed(folder: str) -> int | None:
    """A file that vanishes with the process, or None where it could not be given a name later."""
    if not os.path.isdir("/proc/self/fd"):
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
    # The space is not reserved first, though that is quicker. ext4 would then no longer write
    # the data ahead of the rename, and a power cut could leave zeros in place of the old file.
    file.flush()
    descriptor, start = file.fileno(), file.tell()
    small: deque[tuple[Piece, int]] = deque()
    large: deque[tuple[Piece, int]] = deque()
    total = 0
    for piece in pieces:
        size = _size(piece)
        (large if size >= _WORTH_A_THREAD else small).append((piece, start + total))
        total += size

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
    with alongside(help_out) if len(large) > 1 else nullcontext():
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
