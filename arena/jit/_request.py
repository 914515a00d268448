"""One variant of one model: all that decides its bytes, and the keys that follow from that."""

from __future__ import annotations

import dataclasses
import functools
import platform
from importlib.metadata import version
from pathlib import Path

import numpy as np

from arena import FoldPolicy, FormatError
from arena.onnx.options import Options, adapter_files
from arena.store.entries import Entries


@dataclasses.dataclass(frozen=True)
class Request:
    path: Path
    options: Options
    policy: FoldPolicy
    is_portable: bool = False
    """Whether to leave out onnxruntime's optimiser and packing, which are for this CPU alone."""

    def model_key(self, entries: Entries) -> bytes:
        """Stands for the model's own file, which says what data files there are."""
        return entries.digest("model", _compiler(), entries.file_digest(self.path))

    def weights_key(self, entries: Entries, model_key: bytes, data_files: list[str]) -> bytes:
        """Equal for the variants that differ only in their inputs, and so share their weights."""
        adapter = adapter_files(self.options.adapter) if self.options.adapter else []
        files = [*(self.path.parent / name for name in data_files), *adapter]
        policy = self.policy
        settings = policy.allowance, policy.work, sorted(policy.skip), sorted(policy.force)
        return entries.digest(
            "weights",
            model_key,
            repr((self.options.bits, settings)),
            *map(entries.file_digest, files),
        )

    def key(self, entries: Entries, weights_key: bytes) -> bytes:
        target = "portable" if self.is_portable else runtime()
        return entries.digest("variant", weights_key, self.options.key(), target)

    def check_unchanged(self, entries: Entries, data_files: list[str], weights_key: str) -> None:
        if self.weights_key(entries, self.model_key(entries), data_files).hex() != weights_key:
            raise self.changed()

    def changed(self) -> FormatError:
        return FormatError(
            f"{self.path}, its data or its adapter changed after the compilation began: "
            "compile it again"
        )

    def with_open_shapes(self) -> Request:
        options = dataclasses.replace(self.options, dims={}, shapes={})
        return dataclasses.replace(self, options=options)


@functools.cache
def _compiler() -> str:
    return " ".join(map(version, ("tensor-arena", "onnx", "numpy", "ml_dtypes")))


@functools.cache
def runtime() -> str:
    """What onnxruntime's optimised graphs and packed layouts depend on. Plain weights do not."""
    import onnxruntime

    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    present = sorted(name for name, is_present in features.items() if is_present)
    return " ".join([onnxruntime.__version__, platform.machine(), *present])
