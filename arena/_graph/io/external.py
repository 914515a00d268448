"""Finds and checks the data files that a model refers to."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import onnx

from arena import FormatError
from arena._host.file_kinds import HEAD_BYTES, wrong_kind
from arena._host.paths import stays_with

Fetch: TypeAlias = Callable[[str], None]  # Downloads a data file, where it can.


class DataFiles:
    """The data files of the model at `path`. Each is looked up once."""

    def __init__(self, path: Path | None, fetch: Fetch | None) -> None:
        self._model, self._fetch = path, fetch
        self._found: dict[str, tuple[Path, int]] = {}

    def __len__(self) -> int:
        return len(self._found)

    @property
    def paths(self) -> list[Path]:
        """As the model names them: a link is not followed."""
        return sorted({path.absolute() for path, _ in self._found.values()})

    def locate(self, tensor: onnx.TensorProto, nbytes: int) -> tuple[Path, int]:
        """The file and offset of an external tensor's bytes. Errors go on from its name."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        offset, length = (_count(entries, key) for key in ("offset", "length"))
        if location not in self._found:
            self._found[location] = self._find(location)
        path, size = self._found[location]
        if length not in (0, nbytes):
            raise FormatError(f"needs {nbytes} bytes, but is given {length} of {location!r}")
        if offset + nbytes > size:
            with path.open("rb") as file:
                cause = wrong_kind(file.read(HEAD_BYTES)) or "looks truncated: download it again."
            raise FormatError(
                f"needs bytes {offset}..{offset + nbytes} of {location!r}, "
                f"which has only {size}. The file {cause}"
            )
        return path, offset

    def _find(self, location: str) -> tuple[Path, int]:
        if not isinstance(location, str) or not location or "\0" in location:
            raise FormatError(f"is external, but its location {location!r} is no file name")
        if self._model is None:
            raise FormatError(
                f"is stored in {location!r}, and only a path tells where that is. Load the file."
            )
        if self._fetch:
            self._fetch(location)
        path = self._model.parent / os.path.normpath(location)
        if not stays_with(self._model, location):
            raise FormatError(
                f"is stored in {location!r}, which is outside the model's folder. "
                "Data files must be beside the model or below it."
            )
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            raise FormatError(
                f"is stored in {location!r}, which is missing. Put that file beside the model."
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(f"is stored in {location!r}, which is not a regular file")
        return path, status.st_size


def _count(entries: dict[str, str], key: str) -> int:
    text = entries.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise FormatError(f"has the {key} {text[:40]!r}, which is no count of bytes")
    return int(text)
