"""Writes onnxruntime's `.onnx_adapter` files.

`onnxruntime.AdapterFormat` takes 5 ms for each MiB, which would be most of taking up an adapter,
and does not notice a full disk. The format is a FlatBuffer of two tables:

    Adapter   { format_version, adapter_version, model_version: int32, parameters: [Parameter] }
    Parameter { name: string, dims: [int64], data_type: int32, raw_data: [uint8] }

Each has four fields of four bytes, so one vtable serves both. A reference is the distance from
itself to its target, and a vector or string begins with its length.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

TYPE_CODES = {np.dtype("f4"): 1, np.dtype("i8"): 7, np.dtype("f2"): 10, np.dtype("f8"): 11}
"""ONNX's numbers for the types that a slot may have."""

_FORMAT_VERSION = 1
_VTABLE, _ROOT, _LIST = 8, 20, 40  # Where these begin.
_TABLE = struct.Struct("<5i")  # The distance back to the vtable, and the fields.
_ALIGNMENT = 64
_LARGEST = 2**31 - 1


def write(tensors: Iterable[tuple[str, NDArray[Any]]], most: int, file: BinaryIO) -> None:
    """Write up to `most` contiguous tensors as they come, so that each may reuse the last's memory.

    Raises ValueError if they are too large for the format.
    """
    file.write(struct.pack("<i4s6H", _ROOT, b"TORT", 12, _TABLE.size, 4, 8, 12, 16))
    file.write(_TABLE.pack(_ROOT - _VTABLE, _FORMAT_VERSION, 0, 0, 4))
    end = _LIST + file.write(bytes(4 + 4 * most))
    references: list[int] = []
    for name, tensor in tensors:
        label, table = name.encode(), _aligned(end, 8)
        text = table + _TABLE.size + 4 + 8 * tensor.ndim
        data = _aligned(text + 4 + len(label) + 1 + 4, _ALIGNMENT) - 4
        layout = f"<{table - end}x5i i{tensor.ndim}q i{data - text - 4}s i"
        if (end := data + 4 + tensor.nbytes) > _LARGEST:
            raise ValueError("onnxruntime takes no adapter of 2 GiB or more at run time: merge it")
        fields = text - (table + 4), 12, TYPE_CODES[tensor.dtype], data - (table + 16)
        parts = *fields, tensor.ndim, *tensor.shape, len(label), label, tensor.nbytes
        file.write(struct.pack(layout, table - _VTABLE, *parts))
        file.write(tensor.data)
        references.append(table - (_LIST + 4 + 4 * len(references)))
    assert len(references) <= most
    file.seek(_LIST)
    file.write(struct.pack(f"<{len(references) + 1}i", len(references), *references))


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
