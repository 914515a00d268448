"""What a caller may ask of a variant, checked and in one spelling. This loads without onnx."""

from __future__ import annotations

import dataclasses
import errno
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray

from arena import FormatError
from arena._host.files import StrPath
from arena._host.hub import hub_name, local_path
from arena.onnx.binding import Checkpoint
from arena.onnx.quantization import SamplesLike, Settings

if TYPE_CHECKING:
    from arena.onnx.adapters.peft import Need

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

    weights: Checkpoint | None
    adapter: Path | None
    slots: list[Need]
    adapter_root: str | None
    dims: dict[str, int]
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, NDArray[Any]]
    quantization: Settings | None

    @classmethod
    def of(
        cls,
        *,
        weights: StrPath | None = None,
        adapter: StrPath | None = None,
        adapters: Iterable[StrPath] = (),
        adapter_root: str | None = None,
        dims: Mapping[str, int] | None = None,
        shapes: Mapping[str, Iterable[int]] | None = None,
        values: Mapping[str, ArrayLike] | None = None,
        bits: int | None = None,
        skip: Iterable[str] = (),
        samples: SamplesLike | None = None,
        tolerance: float | None = None,
    ) -> Options:
        """Raises TypeError or ValueError for what no model could accept. Values are copied."""
        fixed, quantization = _by_name("values", values, _array), None
        if bits is not None:
            settings = Settings.of(bits, skip=skip, samples=samples, tolerance=tolerance)
            quantization = settings.without_inputs(fixed)
        elif skip or samples is not None or tolerance is not None:
            raise ValueError("skip, samples and tolerance are for quantisation, and need bits")
        if not isinstance(adapter_root, str | None):
            raise TypeError(f"adapter_root must be a module's path, not {adapter_root!r}")
        slots = _slots(adapters)
        if adapter_root is not None and adapter is None and not slots:
            raise ValueError("adapter_root is a path in an adapter, and needs adapter or adapters")
        return cls(
            None if weights is None else Checkpoint.locate(weights),
            None if adapter is None else _folder(adapter),
            slots,
            adapter_root,
            _by_name("dims", dims, _length),
            _by_name("shapes", shapes, _shape),
            fixed,
            quantization,
        )

    @property
    def fixes_inputs(self) -> bool:
        return bool(self.dims or self.shapes or self.values)

    def described(self) -> dict[str, str]:
        """The options that were given, as text that is equal for equal ones. Files are apart."""
        slots = blake3(repr(self.slots).encode()).hexdigest()[:32]
        texts = {
            "adapters": f"{len(self.slots)} slots ({slots})" if self.slots else "",
            "adapter_root": "" if self.adapter_root is None else repr(self.adapter_root),
            "dims": _listed(self.dims),
            "shapes": _listed({name: list(shape) for name, shape in self.shapes.items()}),
            "values": _listed({name: _described(array) for name, array in self.values.items()}),
        }
        if self.quantization:
            plain = Settings.of(self.quantization.bits).key() | {"bits": None}
            given = self.quantization.key().items()
            texts |= {name: str(value) for name, value in given if value != plain.get(name)}
        return {name: text for name, text in texts.items() if text}

    def sources(self) -> dict[str, Path]:
        """The options that name a file or a folder, which count by their content."""
        given = {"weights": self.weights.path if self.weights else None, "adapter": self.adapter}
        return {name: path for name, path in given.items() if path}

    def files(self) -> dict[str, Path]:
        """Their files, each under a name that does not depend on where it lies."""
        adapter = adapter_files(self.adapter) if self.adapter else []
        weights = self.weights.files() if self.weights else {}
        return weights | {f"the adapter's {file.name}": file for file in adapter}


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


def whole_number(what: str, number: Any) -> int:
    if isinstance(number, bool | np.bool_) or not hasattr(number, "__index__"):
        raise TypeError(f"{what} must be a whole number, not {number!r}")
    return operator.index(number)


def some_of(names: Iterable[str]) -> str:
    """Names for a message, of which a long list shows the start."""
    distinct = [*map(repr, dict.fromkeys(names))]
    rest = len(distinct) - _NAMES_SHOWN
    return (", ".join(distinct[:_NAMES_SHOWN]) or "none") + f" and {rest:,} more" * (rest > 0)


def _slots(adapters: Iterable[StrPath] | None) -> list[Need]:
    if not adapters:
        return []
    from arena.onnx.adapters import wanted_slots

    return wanted_slots([adapters] if isinstance(adapters, str | os.PathLike) else adapters)


def _folder(path: StrPath) -> Path:
    if name := hub_name(path):
        if name.path.endswith((_CONFIG, _TENSORS)):
            name = name.child("..")
        config = (name := name.child(_CONFIG)).fetch()
        with suppress(FileNotFoundError):  # `adapter_files` says what to do.
            name.pinned_to(config).child(_TENSORS).fetch()
        return config.parent
    folder = local_path(path).absolute()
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


def _listed(given: Mapping[str, object]) -> str:
    pairs = ((name if name.isidentifier() else repr(name), value) for name, value in given.items())
    return ", ".join(f"{name}={value}" for name, value in pairs)


def _described(array: NDArray[Any]) -> str:
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    is_plain = array.size == 1 and array.dtype.kind in "biu"
    value = array.item() if is_plain else blake3(content).hexdigest(16)
    return f"{array.dtype.name}{list(array.shape)} {value}"
