"""Exports a blob through DLPack, to consumers that may write whatever the read-only flag says.

NumPy makes the capsule, so it also keeps the memory and checks the options.
"""

import ctypes
from typing import Any

import numpy as np

from arena._heap import native
from arena._heap.capsules import open_capsule
from arena._heap.mapped_file import WORTH_A_MAPPING
from arena._heap.native import Array, Heap, Lease
from arena._heap.sources import Handle, Mapped
from arena._lazy import reading
from arena._lazy.runs import existing_run, size_of

CPU = 1

# NumPy obeys the flag. Should it ever call otherwise, it gets a copy like the others.
_NUMPYS_CALL = {"dl_device": None, "copy": None, "max_version": (1, 0)}

# The type codes that DLPack has and NumPy lacks, by their names in ml_dtypes.
_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}


class _Tensor(ctypes.Structure):
    """The start of `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of `DLManagedTensorVersioned`."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def export(heap: Heap, blob: Handle, options: dict[str, Any]) -> Any:
    """The capsule for `__dlpack__(**options)`."""
    dtype = blob._dtype
    code = _CODES.get(dtype.name) if dtype.isnative else None
    carrier = dtype if code is None else np.dtype(f"u{dtype.itemsize}")
    # What NumPy refuses, it refuses here, before any byte is computed.
    _read_only(np.empty(0, carrier)).__dlpack__(**options)

    capsule = _read_only(_memory_for(heap, blob, options).view(carrier)).__dlpack__(**options)
    if code is not None:
        _set_type_code(capsule, code)
    return capsule


def _memory_for(heap: Heap, blob: Handle, options: dict[str, Any]) -> Array:
    run = existing_run(blob)
    if run is None or options.get("copy"):
        return reading.view(heap, blob)  # it is computed anew, or NumPy copies it
    if not isinstance(run.source, Mapped):
        view = reading.view(heap, blob)
        return view if options.get("copy") is not None or options == _NUMPYS_CALL else view.copy()
    file, size, offset = run.source.file, size_of(blob), run.source.offset + run.offset
    least = WORTH_A_MAPPING if options.get("copy") is None else 1
    is_mappable = size >= least and offset % blob._dtype.alignment == 0
    # A write to a private mapping copies one page, and reaches neither file nor blob.
    mapping = file.map_alone(offset, size, writable=True) if is_mappable else None
    owner = mapping or reading.view(heap, blob).copy()
    address = owner.address if isinstance(owner, Lease) else native.address_of(owner)
    memory = native.expose(address, size, (owner, file.keeper))
    return np.ndarray(blob._shape, blob._dtype, memory)


def _read_only(array: Array) -> Array:
    array.flags.writeable = False
    return array


def _set_type_code(capsule: object, code: int) -> None:
    name, address = open_capsule(capsule)
    if name == b"dltensor":
        _Tensor.from_address(address).code = code
        return
    managed = _Versioned.from_address(address)
    managed.tensor.code = code
    if code > _CODES["bfloat16"]:
        managed.minor = max(managed.minor, 1)  # the version that has float8
