"""Files that blobs are mapped from, and that keep no descriptor: there may be 100,000."""

import os
from collections.abc import Callable

import numpy as np

from arena._heap import native
from arena._heap.mapped_file import WORTH_A_MAPPING, MappedFile
from arena._heap.native import Bytes, Heap, Lease, Selection

_ALIGNMENT = 64


class ReopenedFile(MappedFile):
    """Opens its path for each use. `vouch(status)` raises unless that file has the right bytes.

    Each view keeps `vouch` alive.
    """

    def __init__(
        self, heap: Heap, path: str, size: int, vouch: Callable[[os.stat_result | None], object]
    ) -> None:
        self.path, self.size, self.vouch = path, size, vouch
        self._heap, self.keeper = heap, vouch
        self._mapped_version: tuple[int, ...] = ()

    def read(self, offset: int, to: int, selection: Selection) -> None:
        self._open().read(offset, to, selection)

    def view(self, offset: int, size: int) -> Bytes | None:
        if self.size < WORTH_A_MAPPING:
            return self._copy(offset, size)
        file = self._open()
        if file.version != self._mapped_version:
            self._mappings, self._mapped_version = file._mappings, file.version
        file._mappings = self._mappings
        return file.view(offset, size)

    def map_alone(self, offset: int, size: int, writable: bool = False) -> Lease | None:
        return self._open().map_alone(offset, size, writable)

    def check(self) -> None:
        self._open()

    def _copy(self, offset: int, size: int) -> Bytes:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        address = native.address_of(memory) + -native.address_of(memory) % _ALIGNMENT
        self.read(offset, address, native.select_run(size))
        return native.expose(address, size, (memory, self.vouch))

    def _open(self) -> MappedFile:
        """It closes with its last reference."""
        try:
            file = MappedFile(self._heap, self.path, self.vouch)
        except FileNotFoundError:
            self.vouch(None)
            raise
        self.vouch(os.fstat(file.descriptor))
        return file
