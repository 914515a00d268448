"""Tensors over a store's files: how a name records them, and how they are mapped."""

import math
import os
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from arena import Blob, Context, FormatError
from arena._host import mapping
from arena.store._digests import identity
from arena.store._folder import Folder
from arena.store._holds import Hold


class HeldFile:
    """Holds a file of the store until its blobs are freed, and vouches for it at each read."""

    __slots__ = ("_folder", "_hold", "_identity", "name", "size")

    def __init__(self, folder: Folder, name: str, status: os.stat_result, hold: Hold) -> None:
        self.name, self.size = name, status.st_size
        self._folder, self._identity = folder, identity(status)
        self._hold = Hold(folder.holds)
        self._hold.share(hold, [name])

    def __call__(self, status: os.stat_result | None) -> None:
        if status and identity(status) == self._identity:
            return
        # It may only have been mended, or have had its permissions changed.
        examined = self._folder.examine(self.name)
        if not status or not examined or identity(status) != identity(examined):
            raise FormatError(
                f"{self._folder.path_of(self.name)!r} was deleted or changed after it was mapped, "
                "so its blobs cannot be read. Keep or save them again, and the store mends it."
            )
        self._identity = identity(status)

    def map(self, ctx: Context, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Blob:
        if math.prod(shape) * dtype.itemsize != self.size:
            raise FormatError(f"files/{self.name} has not the size of {dtype}{list(shape)}")
        return mapping.map_reopened(ctx, self._folder.path_of(self.name), dtype, shape, self)


class Tensor(NamedTuple):
    file: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


def encode(tensors: dict[str, Tensor], files: list[str]) -> object:
    """The content of a name that keeps `files`."""
    place = {file: number for number, file in enumerate(files)}
    return {
        "tensors": {
            text: [place[file], _encode_dtype(dtype), shape]
            for text, (file, dtype, shape) in tensors.items()
        }
    }


def decode(content: Any, files: list[str]) -> dict[str, Tensor]:
    try:
        return {
            text: Tensor(files[place], _decode_dtype(dtype), tuple(map(int, shape)))
            for text, (place, dtype, shape) in content["tensors"].items()
        }
    except (AttributeError, ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        raise FormatError("its record is damaged, or has a dtype that is unknown here") from None


def check_dtype(dtype: np.dtype[Any]) -> None:
    try:
        is_recorded = _decode_dtype(_encode_dtype(dtype)) == dtype
    except TypeError:
        is_recorded = False
    if not is_recorded:
        raise TypeError(f"a store cannot record the dtype {dtype}: view the blob as another")


def _encode_dtype(dtype: np.dtype[Any]) -> object:
    if dtype.fields is not None:
        fields = [[name, _encode_dtype(kind), at] for name, (kind, at, *_) in dtype.fields.items()]
        return {"fields": fields, "size": dtype.itemsize}
    if dtype.subdtype:
        return {"item": _encode_dtype(dtype.base), "shape": dtype.shape}
    # NumPy has no code for the types of ml_dtypes.
    return dtype.str if dtype.type.__module__ == "numpy" else dtype.name


def _decode_dtype(code: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any]
    if isinstance(code, str):
        dtype = np.dtype(getattr(import_module("ml_dtypes"), code) if code[0].isalpha() else code)
    elif "item" in code:
        dtype = np.dtype((_decode_dtype(code["item"]), tuple(code["shape"])))
    else:
        layout: Any = {
            "names": [name for name, _, _ in code["fields"]],
            "formats": [_decode_dtype(kind) for _, kind, _ in code["fields"]],
            "offsets": [offset for _, _, offset in code["fields"]],
            "itemsize": code["size"],
        }
        dtype = np.dtype(layout)
    if dtype.hasobject:
        raise TypeError("bytes from a file must never be taken for pointers")
    return dtype
