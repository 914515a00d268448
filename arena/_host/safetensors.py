"""safetensors: the size of a header, the header in JSON, and the tensors' bytes with no gap.

The `safetensors` library gives no offsets to map, so the header is read here.
"""

import functools
import io
import json
import math
import os
import re
import stat
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from arena import Blob, Context, FormatError
from arena._host.arguments import require_context
from arena._host.file_kinds import HEAD_BYTES, wrong_kind
from arena._host.paths import StrPath, stays_with

CODES = {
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
_DTYPE_NAMES = {code: name for name, code in CODES.items()}
METADATA = "__metadata__"
MAX_HEADER = 100_000_000  # The library reads no longer one.
START = rb"....\0\0\0\0{"  # A size far below 2**32, then a JSON object.
_MAX_RANK = 64  # NumPy's.
_SHARD = re.compile(r".*-[0-9]+-of-[0-9]+\.safetensors")


def load_safetensors(ctx: Context, path: StrPath) -> dict[str, Blob]:
    """Map the tensors of a safetensors file, or of a checkpoint in shards by its index or folder.

    Only headers are read. Raises `FormatError` if a file is
    damaged, disagrees with the index, or has a dtype that no blob can hold.
    """
    require_context(ctx)
    main = _main_file(path)
    with ctx.speculate() as checkpoint:
        blobs = _map_shards(ctx, main) if _is_index(main) else _map(ctx, main)
        ctx.commit(checkpoint)
    return blobs


def arrays_in(content: bytes, path: StrPath) -> dict[str, NDArray[Any]]:
    """Views of the tensors of a file that has been read: far sooner than mapping each of many."""
    data = 8 + int.from_bytes(content[:8], "little")
    try:
        entries = _checked_entries(content[:data], len(content))
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None
    return {x.name: np.ndarray(x.shape, x.dtype, content, data + x.start) for x in entries}


@functools.lru_cache(maxsize=4)  # Adapters that were trained alike have the same header.
def _checked_entries(header: bytes, file_size: int) -> "list[_Entry]":
    entries = _entries(_read_header(io.BytesIO(header), file_size))
    _check_ranges(entries, file_size - len(header))
    return entries


def files_of(path: StrPath) -> list[StrPath]:
    """Every file that `load_safetensors` reads."""
    main = _main_file(path)
    return [main, *(dict.fromkeys(_shard_of(main).values()) if _is_index(main) else ())]


def metadata_of(descriptor: int) -> dict[str, str]:
    """The `__metadata__` of an open file, or nothing if that is not safetensors."""
    start = os.pread(descriptor, 9, 0)
    size = int.from_bytes(start[:8], "little")
    if re.match(START, start, re.DOTALL) and size <= MAX_HEADER:
        with suppress(ValueError, RecursionError, AttributeError):
            header = os.pread(descriptor, size, 8)
            found = json.loads(header).get(METADATA, {})
            return {key: value for key, value in found.items() if isinstance(value, str)}
    return {}


def is_safetensors(path: StrPath) -> bool:
    """Whether `path` is a folder or an index, or is named or starts like safetensors."""
    if os.path.isdir(path) or _is_index(path):
        return True
    with _open(path) as file:
        starts_so = re.match(START, file.read(9), re.DOTALL)
    return bool(starts_so) or os.fspath(path).lower().endswith(".safetensors")


def _is_index(path: StrPath) -> bool:
    with _open(path) as file:
        # The size of a header has zero bytes, which JSON never has.
        return os.fsdecode(path).lower().endswith(".json") and b"\0" not in file.read(8)


def _main_file(path: StrPath) -> StrPath:
    """A folder's index, or else its only safetensors file."""
    if not os.path.isdir(path):
        return path
    names = sorted(name for name in os.listdir(os.fsdecode(path)) if not name.startswith("."))
    indexes = [name for name in names if re.search(r"safetensors\.index.*\.json$", name.lower())]
    weights = [name for name in names if name.lower().endswith(".safetensors")]
    shards = [name for name in weights if _SHARD.fullmatch(name)]
    if shards and not indexes:
        raise FormatError(
            f"{os.fsdecode(path)}: {shards[0]} is a shard, but the folder has no index of the "
            "shards, such as model.safetensors.index.json: download that too"
        )
    # An index with a whole file of the same name is what an earlier save in shards leaves.
    stems = {name.lower().partition(".index")[0] for name in indexes}
    found = indexes + [name for name in weights if not indexes or name.lower() in stems]
    if len(found) != 1:
        what = f"several checkpoints: name one of {', '.join(found)}" if found else ""
        raise FormatError(f"{os.fsdecode(path)}: the folder has {what or 'no safetensors file'}")
    return Path(os.fsdecode(path), found[0])


def _shard_of(index: StrPath) -> dict[str, Path]:
    """The file that an index gives for each tensor."""
    where = os.fsdecode(index)
    with _open(index) as file:
        text = file.read(MAX_HEADER)
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        mistake = None if text.lstrip().startswith(b"{") else wrong_kind(text)
        raise FormatError(f"{where}: the file {mistake or f'is damaged: {error}'}") from None
    shards = content.get("weight_map") if isinstance(content, dict) else None
    if not shards or not isinstance(shards, dict):
        raise FormatError(f"{where}: this JSON is not an index of shards: it has no 'weight_map'")
    paths: dict[str, Path] = {}
    for name, shard in shards.items():
        if isinstance(shard, str) and shard in paths:
            continue
        if not (
            isinstance(shard, str) and shard and "\0" not in shard and stays_with(where, shard)
        ):
            raise FormatError(
                f"{where}: {shard!r}, of tensor {name!r}, is no file of its folder. "
                "Shards must be beside the index or below it, also after links."
            )
        paths[shard] = Path(where).parent / os.path.normpath(shard)
    return {name: paths[shard] for name, shard in shards.items()}


def _map_shards(ctx: Context, index: StrPath) -> dict[str, Blob]:
    shard_of, where = _shard_of(index), os.fsdecode(index)
    paths = list(dict.fromkeys(shard_of.values()))
    if missing := [path for path in paths if not path.exists()]:
        raise FormatError(
            f"{where}: the shard {missing[0].name} is missing "
            f"({len(missing)} of {len(paths)} are): download it"
        )
    shards = {path: _map(ctx, path) for path in paths}
    blobs = {}
    for name, path in shard_of.items():
        if name not in shards[path]:
            raise FormatError(
                f"{where}: tensor {name!r} is not in {path.name}, where the index has it. "
                "The files look to be of different checkpoints: download them again."
            )
        blobs[name] = shards[path][name]
    # As in transformers, a tensor that the index leaves out is loaded too.
    for path, tensors in shards.items():
        for name, blob in tensors.items():
            if name not in shard_of and blobs.setdefault(name, blob) is not blob:
                raise FormatError(
                    f"{where}: tensor {name!r} is in {path.name} and in another shard, "
                    "and the index does not say which counts"
                )
    return blobs


def _map(ctx: Context, path: StrPath) -> dict[str, Blob]:
    with _open(path) as file:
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
    return blobs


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
    if 8 + size > file_size and (mistake := wrong_kind(start + file.read(HEAD_BYTES))):
        raise FormatError(f"the file {mistake}")
    if size > MAX_HEADER:
        raise FormatError(
            f"the header claims {size:,} bytes, and safetensors allows {MAX_HEADER:,}. "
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
    header.pop(METADATA, None)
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
