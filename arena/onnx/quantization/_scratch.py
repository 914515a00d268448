"""Keeps arrays that would pile up with the model's size out of memory."""

from __future__ import annotations

import os
import tempfile
from typing import Any, NamedTuple

import numpy as np

import arena
from arena._graph.data import Array
from arena._host.recipes import spill_dir


class Place(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int


class Scratch:
    """A nameless file in the context's `spill_dir`, or else in the temporary folder."""

    def __init__(self, ctx: arena.Context) -> None:
        self._ctx = ctx
        self._file = tempfile.TemporaryFile(dir=spill_dir(ctx))  # noqa: SIM115 (see `close`)

    def append(self, array: Array) -> Place:
        end = self._file.tell()
        self._file.write(bytes(-end % 64))
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return Place(array.dtype, array.shape, end + -end % 64)

    def finish(self) -> None:
        """End the writing. A file that has a writer counts as one that may change."""
        with self._file:
            reader = os.fdopen(os.open(self._path, os.O_RDONLY), "rb")
        self._file = reader  # type: ignore[assignment]

    def blob(self, place: Place) -> arena.Blob:
        """After `finish`. The file lasts as long as its blobs do."""
        return self._ctx.map_file(self._path, *place)

    def close(self) -> None:
        self._file.close()

    @property
    def _path(self) -> str:
        return f"/proc/self/fd/{self._file.fileno()}"
