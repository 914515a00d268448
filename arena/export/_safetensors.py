"""safetensors: the size of a header, the header in JSON, and the tensors' bytes with no gap.

The `safetensors` library wants whole arrays to write, and gives no offsets to map, so the header
is read and written here.
"""

import json
import math
import os
import stat
from collections.abc import Mapping
from importlib import import_module
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from arena import Blob, Context, FormatError
from arena._host.arguments import require_context
from arena._host.files import Progress, StrPath, replacing, write_pieces
from arena._host.impostors import impostor
from arena.export._tensors import checked_tensors

_CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "complex64": "C64",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_DTYPE_NAMES = {code: name for name, code in _CODES.items()}
_METADATA = "__metadata__"
_MAX_HEADER = 100_000_000  # The library reads no longer one.
_MAX_RANK = 64  # NumPy's.
_DATA_ALIGNMENT = 64


def save_safetensors(
    blobs: Mapping[str, Blob], path: StrPath, *, progress: Progress | None = None
) -> None:
    """Write `blobs` as a safetensors file, which may be the one that they are mapped from.

    The bytes are streamed, and `progress(done, total)` counts them. Every tensor is aligned for
    its dtype, and equal inputs give identical files. A failure leaves `path` as it was.
    """
    tensors = checked_tensors(blobs, _CODES, "safetensors")
    if _METADATA in blobs:
        raise ValueError(f"safetensors reserves the name {_METADATA!r}: rename that tensor")
    # The format allows no padding, so wide elements go first to keep them all aligned.
    tensors.sort(key=lambda tensor: -tensor.blob.dtype.itemsize)
    entries, end = {}, 0
    for name, blob, code in tensors:
        start, end = end, end + blob.nbytes
        entries[name] = {"dtype": code, "shape": blob.shape, "data_offsets": [start, end]}
    header = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % _DATA_ALIGNMENT)
    if len(header) > _MAX_HEADER:
        raise ValueError(
            f"the header would have {len(header):,} bytes, and safetensors allows "
            f"{_MAX_HEADER:,}: split the tensors over several files"
        )
    pieces = [len(header).to_bytes(8, "little") + header]
    with replacing(path) as (file,):
        write_pieces(file, [*pieces, *(tensor.blob for tensor in tensors)], progress)


def load_safetensors(ctx: Context, path: StrPath) -> dict[str, Blob]:
    """Map the tensors of a safetensors file. Only its header is read, and its metadata is dropped.

    Raises `FormatError` if the file is damaged or has a dtype that no blob can hold.
    """
    require_context(ctx)
    with _open(path) as file, ctx.speculate() as checkpoint:
        status = os.fstat(file.fileno())
        try:
            entries = _entries(_read_header(file, status.st_size))
            data_start = file.tell()
            _check_ranges(entries, status.st_size - data_start)
            blobs = {
                name: ctx.map_file(path, dtype, shape, data_start + start)
                for name, dtype, shape, start, _ in entries
            }
            if not os.path.samestat(status, os.stat(path)):
                raise FormatError("the file was replaced while it was read: load it again")
        except FormatError as error:
            raise FormatError(f"{os.fspath(path)}: {error}") from None
        ctx.commit(checkpoint)
    return blobs


def is_safetensors(path: StrPath) -> bool:
    """Whether the file is named, or starts, like safetensors."""
    with _open(path) as file:
        # A size far below 2**32, then a JSON object.
        return file.read(9)[4:] == b"\0\0\0\0{" or os.fspath(path).lower().endswith(".safetensors")


def _open(path: StrPath) -> BinaryIO:
    mode = os.stat(path).st_mode
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # Opening a pipe could wait for ever.
        raise FormatError(
            f"{os.fspath(path)}: a pipe or device cannot be mapped: save it to a file"
        )
    return open(path, "rb")


class _Entry(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: list[int]
    start: int
    end: int


def _read_header(file: BinaryIO, file_size: int) -> dict[str, Any]:
    start = file.read(8)
    size = int.from_bytes(start, "little")
    # Only once the size has proved wrong, since a right one may begin like anything.
    if 8 + size > file_size and (mistake := impostor(start + file.read(256))):
        raise FormatError(f"the file {mistake}")
    if size > _MAX_HEADER:
        raise FormatError(
            f"the header claims {size:,} bytes, and safetensors allows {_MAX_HEADER:,}. "
            f"The file starts with {start!r}, and is probably of another kind."
        )
    if 8 + size > file_size:
        raise FormatError(
            f"the header needs {8 + size:,} bytes, and the file has only {file_size:,}. "
            "It looks truncated: download it again."
        )
    try:
        header = json.loads(file.read(size).decode(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the header is damaged, or this is not safetensors: {error}") from None
    if not isinstance(header, dict):
        raise FormatError("the header is no JSON object, so this is not safetensors")
    return header


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    members = {}
    for key, value in pairs:
        key.encode()  # JSON can spell half a surrogate pair, which is no text.
        if key in members:
            raise ValueError(f"{key!r} appears twice")
        members[key] = value
    return members


def _entries(header: dict[str, Any]) -> list[_Entry]:
    header.pop(_METADATA, None)
    return [_entry(name, fields) for name, fields in header.items()]


def _entry(name: str, fields: object) -> _Entry:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if all(
            type(number) is int and 0 <= number < 2**64 for number in (*shape, start, end)
        ):
            dtype = _dtype(name, code)
        case _:
            raise FormatError(
                f"the header is damaged: tensor {name!r} needs a dtype, "
                "and a shape and two data_offsets of whole numbers that are not negative"
            )
    # An empty tensor has no bytes to bound its other dimensions.
    if len(shape) > _MAX_RANK or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise FormatError(f"tensor {name!r} has too many or too large dimensions for an array")
    if end - start != (size := math.prod(shape) * dtype.itemsize):
        raise FormatError(
            f"the header is damaged: tensor {name!r} has bytes {start}..{end}, "
            f"but {code} of shape {shape} takes {size}"
        )
    return _Entry(name, dtype, shape, start, end)


def _dtype(name: str, code: str) -> np.dtype[Any]:
    if code not in _DTYPE_NAMES:
        raise FormatError(
            f"tensor {name!r} has dtype {code!r}. arena maps only {', '.join(_DTYPE_NAMES)}: "
            "store it as one of those, such as U8 for packed values"
        )
    if _DTYPE_NAMES[code] not in np.sctypeDict:
        import_module("ml_dtypes")  # Slow, and teaches NumPy the other names.
    return np.dtype(_DTYPE_NAMES[code])


def _check_ranges(entries: list[_Entry], data_size: int) -> None:
    """The tensors must cover the data exactly: the format allows no overlap and no gap."""
    covered, previous = 0, None
    for entry in sorted(entries, key=lambda entry: (entry.start, entry.end)):
        if entry.start < covered:
            raise FormatError(
                f"the header is damaged: tensors {previous!r} and {entry.name!r} overlap"
            )
        if entry.start > covered:
            raise FormatError(f"the header is damaged: there is a gap before tensor {entry.name!r}")
        if entry.end > data_size:
            raise FormatError(
                f"tensor {entry.name!r} needs bytes {entry.start}..{entry.end} of the data, "
                f"which has only {data_size}. The file looks truncated: download it again."
            )
        covered, previous = entry.end, entry.name
    if covered < data_size:
        raise FormatError(
            f"{data_size - covered:,} bytes after the last tensor belong to none. "
            "The file looks damaged: download it again."
        )
