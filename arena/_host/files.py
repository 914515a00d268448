"""How every host writes: beside the target, streamed, and renamed only when complete."""

from __future__ import annotations

import ctypes
import errno
import os
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, BinaryIO, TypeAlias

from arena._heap.threads import alongside
from arena._host.hidden_files import HiddenNames
from arena._host.syncing import sync

if TYPE_CHECKING:
    from arena import Blob

StrPath: TypeAlias = str | os.PathLike[str]
Progress: TypeAlias = Callable[[int, int], object]
Piece: TypeAlias = "bytes | bytearray | Blob"

# Below this, a piece is mostly Python's work, and two threads would only trade the GIL.
_WORTH_A_THREAD = 256 * 1024
_MOST_LINKS = 41  # Linux gives up after 40.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

# Not os.posix_fallocate, which writes to every block where the file system cannot reserve them.
_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)
_KEEP_SIZE = 1


def protect_inputs(targets: Iterable[StrPath], inputs: Iterable[StrPath]) -> None:
    """Raise `ValueError` if a file that is renamed onto a target would take an input away.

    Any spelling of a path counts, and so does each link on the way to an input. Another link to
    an input may be replaced, since what it points to stays.
    """
    if loss := next(_losses(targets, inputs), None):
        target, source = loss
        what = "part of the input" if target == source else f"the input's file {source}"
        raise ValueError(f"{target} is {what}, and would be lost. Choose another name.")


def is_among(target: StrPath, inputs: Iterable[StrPath]) -> bool:
    """Whether to replace or remove `target` would take one of the inputs away."""
    return any(_losses([target], inputs))


def _losses(targets: Iterable[StrPath], inputs: Iterable[StrPath]) -> Iterator[tuple[str, str]]:
    replaced = {entry: target for target in targets if (entry := _entry(os.fspath(target)))}
    for source in inputs if replaced else ():
        for step in _links_and_end(os.fspath(source)):
            if (entry := _entry(step)) in replaced:
                yield os.fspath(replaced[entry]), os.fspath(source)


def _entry(path: str) -> tuple[int, ...] | None:
    """Which name of which file this is, however the path is spelt."""
    try:
        folder, status = os.stat(os.path.dirname(path) or os.curdir), os.lstat(path)
    except OSError:
        return None
    return folder.st_ino, status.st_dev, status.st_ino


def _links_and_end(path: str) -> Iterator[str]:
    for _ in range(_MOST_LINKS):
        yield path
        if not os.path.islink(path):
            return
        path = os.path.join(os.path.dirname(path), os.readlink(path))


@contextmanager
def replacing(*paths: StrPath) -> Iterator[tuple[BinaryIO, ...]]:
    """Give one new file for each path, and rename them into place, in order, after the block.

    If anything fails, the old files stay whole and nothing is left behind. The new files have
    no name while they are written, where the file system allows it, and what a kill leaves is
    cleared by the next writer in that folder. A symbolic link is replaced, not followed, and an
    old file's permissions carry over. If there is an old file, all new ones are synced first,
    so that a power cut cannot take both.
    """
    targets = [os.fspath(path) for path in paths]
    with ExitStack() as cleanup:
        hidden = {folder: HiddenNames(folder, cleanup) for folder in set(map(_folder, targets))}
        drafts = [_Draft(target, hidden[_folder(target)], cleanup) for target in targets]
        try:
            yield tuple(draft.file for draft in drafts)
            replaces = any(map(os.path.lexists, targets))
            for draft in drafts:
                draft.finish(synced=replaces)
        except OSError as error:
            if error.filename is None and error.errno in _NO_ROOM:
                error.filename = drafts[0].target
            raise
        with ExitStack() as undo:
            for draft in drafts[:-1]:
                draft.publish(undo)
                if replaces:  # Later files may refer to this one, so it reaches the disk first.
                    with _blaming(draft.target), suppress(PermissionError):
                        sync(_folder(draft.target))
            # Nothing can fail after the last rename, so that one needs no way back.
            drafts[-1].publish(None)
            undo.pop_all()
        if replaces:
            _quietly(sync, _folder(targets[-1]))


def _folder(path: str) -> str:
    return os.path.dirname(path) or os.curdir


class _Draft:
    """A file on its way to `target`. `cleanup` closes it."""

    def __init__(self, target: str, hidden: HiddenNames, cleanup: ExitStack) -> None:
        self.target = target
        self._hidden = hidden
        self._name = ""
        old_mode = _permissions(target)
        with _blaming(target):
            descriptor = _open_unnamed(_folder(target))
            if descriptor is None:
                self._name = hidden.new()
                descriptor = os.open(self._name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        self.file: BinaryIO = os.fdopen(descriptor, "r+b")
        cleanup.callback(_quietly, self.file.close)
        if old_mode is not None:
            _quietly(os.fchmod, descriptor, old_mode)  # FAT has no permissions.

    def finish(self, *, synced: bool) -> None:
        """Do all that can fail for lack of room, while the old files are still in place."""
        self.file.flush()
        descriptor = self.file.fileno()
        with _blaming(self.target):
            if synced:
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
    folders = (os.path.realpath(_folder(step)) for step in _links_and_end(path))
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
