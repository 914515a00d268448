"""What a caller may ask of a variant, checked and in one spelling. This loads without onnx."""

from __future__ import annotations

import dataclasses
import errno
import json
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray

from arena import FormatError
from arena._host.files import StrPath

_Checked = TypeVar("_Checked")

_NAMES_SHOWN = 12
_CONFIG, _TENSORS, _PICKLED = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """Make one with `of`. The mappings are sorted by name."""

    adapter: Path | None
    dims: dict[str, int]
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, NDArray[Any]]
    bits: int | None

    @classmethod
    def of(
        cls,
        *,
        adapter: StrPath | None = None,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, Iterable[int]] | None = None,
        values: Mapping[str, ArrayLike] | None = None,
        bits: int | None = None,
    ) -> Options:
        """Raises TypeError or ValueError for what no model could accept. Values are copied."""
        return cls(
            None if adapter is None else _folder(adapter),
            _by_name("dims", dims, _length),
            _by_name("shapes", shapes, _shape),
            _by_name("values", values, _array),
            None if bits is None else checked_bits(bits),
        )

    @property
    def fixes_inputs(self) -> bool:
        return bool(self.dims or self.shapes or self.values)

    def key(self) -> str:
        """Equal text for equal options. The adapter counts by its files, and so is left out."""
        values = {name: _digest(array) for name, array in self.values.items()}
        return json.dumps([self.dims, self.shapes, values, self.bits])


def adapter_files(path: StrPath) -> list[Path]:
    """The configuration and the tensors of a PEFT folder: all that decides what it does."""
    folder = _folder(path)
    if not folder.is_dir():
        code = errno.ENOTDIR if folder.exists() else errno.ENOENT
        raise OSError(code, f"{os.strerror(code)}: an adapter is a folder that PEFT saved", path)
    if not (folder / _CONFIG).is_file():
        inner = min((file.parent for file in folder.glob(f"*/{_CONFIG}")), default=None)
        hint = f"Did you mean {str(inner)!r}?" if inner else "Save one with save_pretrained()."
        raise FormatError(f"{folder} has no {_CONFIG}, so it is no PEFT adapter. {hint}")
    if not (folder / _TENSORS).exists():
        why = f": {_PICKLED} is a pickle, which arena does not read" * (folder / _PICKLED).exists()
        raise FormatError(
            f"{folder} has no {_TENSORS}{why}. "
            "Save the adapter with save_pretrained(safe_serialization=True)."
        )
    return [folder / _CONFIG, folder / _TENSORS]


def checked_bits(bits: Any) -> int:
    if whole_number("bits", bits) not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    return operator.index(bits)


def whole_number(what: str, number: Any) -> int:
    if isinstance(number, bool | np.bool_) or not hasattr(number, "__index__"):
        raise TypeError(f"{what} must be a whole number, not {number!r}")
    return operator.index(number)


def some_of(names: Iterable[str]) -> str:
    """Names for a message, of which a long list shows the start."""
    distinct = [*map(repr, dict.fromkeys(names))]
    rest = len(distinct) - _NAMES_SHOWN
    return (", ".join(distinct[:_NAMES_SHOWN]) or "none") + f" and {rest:,} more" * (rest > 0)


def _folder(path: StrPath) -> Path:
    folder = Path(os.fsdecode(path)).expanduser()
    return folder.parent if folder.name in (_CONFIG, _TENSORS) else folder


def _by_name(
    option: str, given: Mapping[str, Any] | None, check: Callable[[str, Any], _Checked]
) -> dict[str, _Checked]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"{option} must be a mapping with names as its keys, not {given!r}")
    return {name: check(f"{option}[{name!r}]", given[name]) for name in sorted(given)}


def _length(what: str, given: Any) -> int:
    length = whole_number(what, given)
    if not 0 <= length < 2**63:
        raise ValueError(f"{what} must be from 0 to 2**63 - 1, not {length}")
    return length


def _shape(what: str, given: Any) -> tuple[int, ...]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise TypeError(f"{what} must be a sequence of lengths, not {given!r}")
    return tuple(_length(f"a length in {what}", length) for length in given)


def _array(what: str, given: Any) -> NDArray[Any]:
    array = np.asarray(given).copy()
    if array.dtype.kind not in "OSU":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError(f"{what} must be an array of numbers or of strings, not {given!r}")
    strings = [item.encode() if isinstance(item, str) else bytes(item) for item in array.flat]
    return np.array(strings, object).reshape(array.shape)


def _digest(array: NDArray[Any]) -> list[object]:
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return [array.dtype.name, array.shape, blake3(content).hexdigest()]
