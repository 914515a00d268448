"""PREFIX.bin, as docs/export.md describes it.

Programs on devices outlive releases of arena, and must accept a file from a later one. So what
this module writes for given tensors never changes, unless `_VERSION` does.
"""

import hashlib
import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from arena._host.duplicates import originals
from arena._host.files import Piece
from arena.export._tensors import Tensor

MAGIC = b"ARENABIN"
_VERSION = 1
_ALIGNMENT = 64
# Magic, version, number of tensors, size of the file, size of the layout, digest of the layout.
_HEADER = struct.Struct("<8sIIQQ32s")


class DLDataType(NamedTuple):
    """DLPack's name for a dtype."""

    code: int
    bits: int


@dataclass(frozen=True)
class Binary:
    """The file before it is written: its pieces, and what the generated code needs to know."""

    pieces: list[Piece]
    offsets: list[int]
    size: int
    layout_digest: bytes


def lay_out(tensors: Sequence[Tensor[DLDataType]]) -> Binary:
    """Give each tensor an aligned offset, and equal tensors the same one."""
    # The layout leaves the offsets out: which tensors are equal changes with their values, and
    # a program must accept new values.
    entries = [[name, *dtype, blob.shape] for name, blob, dtype in tensors]
    layout = json.dumps(entries, separators=(",", ":")).encode()
    digest = hashlib.sha256(layout).digest()

    pieces: list[Piece] = []
    size = _HEADER.size + 8 * len(tensors) + len(layout)
    duplicates = originals(tensor.blob for tensor in tensors)
    stored = [duplicates.get(tensor.blob, tensor.blob) for tensor in tensors]
    offset_of = {}
    for blob in dict.fromkeys(stored):
        if padding := -size % _ALIGNMENT:
            pieces.append(bytes(padding))
        pieces.append(blob)
        offset_of[blob] = size + padding
        size += padding + blob.nbytes

    offsets = [offset_of[blob] for blob in stored]
    header = _HEADER.pack(MAGIC, _VERSION, len(tensors), size, len(layout), digest)
    index = header + struct.pack(f"<{len(offsets)}Q", *offsets) + layout
    return Binary([index, *pieces], offsets, size, digest)
