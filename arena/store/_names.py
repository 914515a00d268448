"""The store's roots: one file for each name, which lists all that the name keeps.

The file has four lines: a checksum of the others, then as JSON the name, the files that it
keeps, and its content. The name of the file is a digest, so a name never becomes a path.
"""

import json
import os
import stat
from typing import Any, BinaryIO, NamedTuple

from arena import FormatError
from arena._host import ownership
from arena.store._digests import FILE_NAME, digest_of_chunks
from arena.store._index import Record


class Root(NamedTuple):
    name: str
    files: list[str]
    content: bytes
    """As JSON, which most callers need not parse."""


def encode(name: str, files: list[str], content: object) -> bytes:
    body = b"".join(map(_line, (name, files, content)))
    return _checksum(body) + body


def file_of(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be a str, not {type(name).__name__}")
    return digest_of_chunks([name.encode(errors="surrogatepass")]).hex()


class Names:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, name: str) -> str:
        return os.path.join(self.folder, file_of(name))

    def paths(self) -> list[str]:
        files = filter(
            FILE_NAME.fullmatch, os.listdir(self.folder) if os.path.lexists(self.folder) else ()
        )
        return [os.path.join(self.folder, file) for file in sorted(files)]

    def name_in(self, path: str) -> str | None:
        """The name that a file is for, even if the rest of it is damaged. None if unreadable."""
        try:
            with _open(path) as file:
                file.readline()
                name = _parse(file.readline())
        except (FormatError, FileNotFoundError):
            return None
        return name if isinstance(name, str) and self.path(name) == path else None

    def read(self, path: str) -> Root:
        """Raises `FormatError` if the file is damaged."""
        with _open(path) as file:
            checksum, body = file.readline(), file.read()
        if checksum == _checksum(body) and len(lines := body.split(b"\n")) == 4:
            name, files = _parse(lines[0]), _parse(lines[1])
            if isinstance(name, str) and self.path(name) == path and _are_files(files):
                return Root(name, files, lines[2])
        raise FormatError("its record is damaged")

    def has(self, path: str, text: bytes) -> bool:
        try:
            with _open(path) as file:
                return file.read(len(text) + 1) == text
        except (FormatError, OSError):
            return False

    def scan(self) -> tuple[list[Root], list[str]]:
        """Every root, and the paths of the damaged ones."""
        roots, damaged = [], []
        for path in self.paths():
            try:
                roots.append(self.read(path))
            except FormatError:
                damaged.append(path)
        return roots, damaged


def content_of(root: Root) -> Any:
    return _parse(root.content)


def entry_in(root: Root) -> Record | None:
    """What the loader named, or None for tensors."""
    if not root.content.startswith(b'{"entry"') or not root.files:
        return None
    return Record(root.files, content_of(root).get("note"))


def _open(path: str) -> BinaryIO:
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise FormatError("its record is no file")
    return open(os.open(path, ownership.READ), "rb")


def _are_files(files: object) -> bool:
    return isinstance(files, list) and all(
        isinstance(file, str) and FILE_NAME.fullmatch(file) for file in files
    )


def _checksum(body: bytes) -> bytes:
    return digest_of_chunks([body]).hex().encode() + b"\n"


def _line(value: object) -> bytes:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="surrogatepass") + b"\n"


def _parse(line: bytes) -> Any:
    try:
        return json.loads(line.decode(errors="surrogatepass"))
    except (ValueError, RecursionError):
        raise FormatError("its record is damaged") from None
