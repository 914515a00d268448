"""The parts of a store's folder, as docs/store.md describes them: checking and making them."""

import errno
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from arena import FormatError
from arena._host.syncing import sync

FORMAT = 1
MARKER = f"arena-store-v{FORMAT}"
READERS = "readers"
FOLDERS = ("files", "names", "holds", "work")

_ANY_MARKER = re.compile(r"arena-store-v([0-9]+)")
_PARTS = {*FOLDERS, "index.sqlite"}
_HARMLESS = {"lost+found", ".DS_Store", ".gitkeep", ".gitignore", "index.sqlite-journal", READERS}


class ForeignFolder(FormatError):
    """The folder holds something else than a store."""


def prepare(path: str, create: bool) -> None:
    """Check that `path` is a store, or an empty folder, and make what it lacks."""
    status, present = os.stat(path), set(os.listdir(path))
    formats = [int(match[1]) for match in map(_ANY_MARKER.fullmatch, present) if match]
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
        Path(path, MARKER).touch(0o600)
        sync(path)  # Or a power cut could leave the rest without it, as a foreign folder.
    for name in FOLDERS:
        part = os.path.join(path, name)
        if name not in present:
            # Archives and git drop empty folders, and a reader needs none of them.
            with suppress(OSError if name in ("holds", "work") else ()):
                os.mkdir(part, 0o700)
        elif not stat.S_ISDIR(os.lstat(part).st_mode):
            raise FormatError(f"{part} is a link or a file, where the store needs a plain folder")
    if READERS not in present:
        with suppress(OSError):
            Path(path, READERS).touch(0o644)
