"""Real inputs for a model: read, keyed by their content, and checked against its inputs."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from blake3 import blake3
from numpy.typing import ArrayLike, NDArray

from arena import FormatError
from arena._host.files import StrPath

Feed: TypeAlias = dict[str, NDArray[Any]]
SamplesLike: TypeAlias = Iterable[Mapping[str, ArrayLike]] | Mapping[str, ArrayLike] | StrPath

_MOST = 1 << 16  # Of feeds, so that an endless generator is refused.


class Input(NamedTuple):
    """What a model declares. A length that is not fixed is a name, or None."""

    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None
    has_default: bool


@dataclasses.dataclass(frozen=True)
class Samples:
    """Copies of the caller's feeds. Make one with `of`."""

    feeds: tuple[Feed, ...] = dataclasses.field(compare=False, repr=False)
    is_archive: bool  # There is one feed, whose arrays may be stacks of samples.
    digest: str

    @classmethod
    def of(cls, given: SamplesLike) -> Samples:
        """From an iterable of feeds, or from the arrays of an .npz file or of a mapping."""
        if isinstance(given, str | os.PathLike):
            given = _load(Path(os.fsdecode(given)).expanduser())
        if not isinstance(given, Iterable):
            raise TypeError(f"samples must be an iterable of feeds or an .npz file, not {given!r}")
        is_archive = isinstance(given, Mapping)
        feeds = [*map(_copied, itertools.islice([given] if is_archive else given, _MOST + 1))]
        if not feeds:
            raise ValueError("samples is empty. If it is a generator, it may have been used up.")
        if len(feeds) > _MOST:
            raise ValueError(f"samples has over {_MOST:,} feeds: give fewer, or larger batches")
        return cls(tuple(feeds), is_archive, _digest(feeds, is_archive))

    def without(self, names: Collection[str]) -> Samples:
        """For the model in which these inputs have become constants."""
        feeds = [{k: x for k, x in feed.items() if k not in names} for feed in self.feeds]
        return Samples(tuple(feeds), self.is_archive, _digest(feeds, self.is_archive))

    def fitted(self, inputs: Mapping[str, Input]) -> list[Feed]:
        """Feeds of the inputs' types. Raises ValueError, which names what does not fit."""
        feeds = _unpacked(self.feeds[0], inputs) if self.is_archive else self.feeds
        fitted = []
        for index, feed in enumerate(feeds):
            try:
                fitted.append(_fitted(feed, inputs))
            except ValueError as error:
                raise ValueError(f"samples[{index}] does not fit the model: {error}") from None
        return fitted


def _load(path: Path) -> Feed:
    import zipfile  # A loader's hit does without it.

    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return {"arr_0": loaded}
        with loaded:
            return dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise FormatError(
            f"{path} is no .npz file of plain arrays, or is damaged. Save the samples with "
            "np.savez(path, NAME=array, ...), with an array of one shape for each input."
        ) from None


def _copied(feed: object) -> Feed:
    if not isinstance(feed, Mapping) or not all(isinstance(name, str) for name in feed):
        kind = type(feed).__name__
        raise TypeError(f"samples must hold feeds, which map input names to arrays, not {kind}")
    arrays = {name: np.asarray(value) for name, value in feed.items()}
    for name, array in arrays.items():
        if array.dtype == object and not all(isinstance(item, str) for item in array.flat):
            raise TypeError(f"samples: {name!r} must be an array of numbers or of strings")
    return {name: x.astype(x.dtype.newbyteorder("="), order="C") for name, x in arrays.items()}


def _digest(feeds: Iterable[Feed], is_archive: bool) -> str:
    digest = blake3(bytes([is_archive]))
    for index, feed in enumerate(feeds):
        for name, array in sorted(feed.items()):
            digest.update(repr((index, name, array.dtype.name, array.shape)).encode())
            digest.update((array.astype(str) if array.dtype == object else array).tobytes())
    return digest.hexdigest()[:32]


def _unpacked(arrays: Feed, inputs: Mapping[str, Input]) -> list[Feed]:
    """An archive may name its arrays by position, and may stack samples along their first axis."""
    needed = [name for name, each in inputs.items() if not each.has_default]
    by_position = [f"arr_{index}" for index in range(len(arrays))]
    if arrays.keys() == set(by_position) and not arrays.keys() & inputs.keys():
        if len(needed) == 1:
            return [f for key in by_position for f in _unpacked({needed[0]: arrays[key]}, inputs)]
        if len(needed) == len(arrays):
            arrays = {name: arrays[key] for name, key in zip(needed, by_position, strict=True)}
    stacks = {}
    for name, array in arrays.items():
        shape = inputs[name].shape if name in inputs else None
        if shape is None or not array.shape or not len(array):
            continue
        rows = shape[0] if shape and isinstance(shape[0], int) else 0
        if array.ndim == len(shape) + 1:
            stacks[name] = array
        elif 0 < rows < len(array) and len(array) % rows == 0:
            stacks[name] = array.reshape(-1, rows, *array.shape[1:])
    counts = {len(stack) for stack in stacks.values()}
    if len(counts) != 1:
        return [arrays]
    return [arrays | {k: x[at, ...] for k, x in stacks.items()} for at in range(counts.pop())]


def _fitted(feed: Feed, inputs: Mapping[str, Input]) -> Feed:
    if unknown := feed.keys() - inputs.keys():
        known = ", ".join(map(repr, itertools.islice(inputs, 12))) + ", ..." * (len(inputs) > 12)
        raise ValueError(f"it has {min(unknown)!r}, but the model's inputs are {known}")
    for name, (_, shape, has_default) in inputs.items():
        if name not in feed:
            if not has_default:
                raise ValueError(f"it lacks the input {name!r}")
        elif shape is not None and not _has_shape(feed[name], shape):
            raise ValueError(f"{name!r} has the shape {[*feed[name].shape]}, not {[*shape]}")
    return {name: _converted(name, array, inputs[name].dtype) for name, array in feed.items()}


def _has_shape(array: NDArray[Any], shape: tuple[int | str | None, ...]) -> bool:
    pairs = zip(array.shape, shape, strict=False)
    fixed = ((found, wanted) for found, wanted in pairs if isinstance(wanted, int) and wanted >= 0)
    return array.ndim == len(shape) and all(found == wanted for found, wanted in fixed)


def _converted(name: str, array: NDArray[Any], dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """Floats may lose precision, as NumPy's default float64 must. Whole numbers may not change."""
    if dtype is None:
        raise ValueError(f"the input {name!r} is no tensor, and samples can only give those")
    is_text, is_whole = dtype.kind == "O", dtype.kind in "biu"
    if is_text == (array.dtype.kind in "OSU") and array.dtype.kind not in "cMm":
        with np.errstate(all="ignore"):
            converted = (array.astype(str) if is_text else array).astype(dtype, copy=False)
        if not (is_text or is_whole) and np.isnan(converted).any():
            raise ValueError(f"{name!r} holds NaN")
        if not is_whole or np.array_equal(converted, array):
            return converted
    raise ValueError(f"{name!r} is {array.dtype}, and its values are not those of {dtype}")
