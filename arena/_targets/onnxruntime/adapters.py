"""onnxruntime's adapter files, and the run options that apply one."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from pathlib import Path

import onnxruntime

from arena.onnx.adapters.table import Array


class AdapterOptions(onnxruntime.RunOptions):  # type: ignore[misc]
    """Applies an adapter to the runs that it is passed to. Threads may share one."""

    def __init__(self, path: Path, holder: object = None) -> None:
        super().__init__()
        # onnxruntime keeps only a pointer to the adapter, which maps the file.
        self._adapter, self._holder = onnxruntime.LoraAdapter(), holder
        self._adapter.Load(os.fspath(path))
        self.add_active_adapter(self._adapter)


def write(feeds: Mapping[str, Array], path: Path) -> None:
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    file = onnxruntime.AdapterFormat()
    file.set_parameters(values)
    try:
        file.export_adapter(os.fspath(path))
        onnxruntime.LoraAdapter().Load(os.fspath(path))  # A full disk cuts the file in silence.
    except RuntimeError as error:
        raise OSError(errno.EIO, f"the adapter could not be written: {error}", path) from None
