"""The parts of a store's folder, as docs/store.md describes them: checking and making them."""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from arena import FormatError
from arena._host.syncing import sync
from arena.store._access import require_private

FORMAT = 1
MARKER = f"arena-store-v{FORMAT}"
READERS = "readers"
FOLDERS = ("files", "names", "holds", "work")

_ANY_MARKER = re.compile(r"arena-store-v([0-9]+)")
_PARTS = {*FOLDERS, "index.sqlite"}
_GUARDED = {*_PARTS, "index.sqlite-journal"}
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
    if not formats and not lost_its_marker and status.st_uid == os.geteuid():
        with suppress(OSError):
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~0o077)
    for part in (path, *(f"{path}/{name}" for name in present & _GUARDED)):
        require_private(part, os.lstat(part))
    if not formats:
        Path(path, MARKER).touch(0o600)
        sync(path)  # Or a power cut could leave the rest without it, as a foreign folder.
    readable = os.stat(path).st_mode & 0o055
    for name in FOLDERS:
        part = f"{path}/{name}"
        if name not in present:
            # Archives and git drop empty folders, and a reader needs none of them.
            with suppress(OSError):
                os.mkdir(part, 0o700 | readable)
        elif not stat.S_ISDIR(os.lstat(part).st_mode):
            raise FormatError(f"{part} is a link or a file, where the store needs a plain folder")
    if READERS not in present:
        with suppress(OSError):
            Path(path, READERS).touch(0o600 | readable & 0o044)
