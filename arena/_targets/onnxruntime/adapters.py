"""The run options that apply an adapter, and the sessions that take them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import onnxruntime


class AdapterOptions(onnxruntime.RunOptions):  # type: ignore[misc]
    """Applies an adapter to the runs that it is passed to. Threads may share one.

    `holder` keeps the file at `path` there for as long as it lives.
    """

    def __init__(self, path: Path, holder: object) -> None:
        super().__init__()
        self._path, self._holder = os.fspath(path), holder
        self._adapter = onnxruntime.LoraAdapter()  # The options keep only a pointer to it.
        self._adapter.Load(self._path)
        self.add_active_adapter(self._adapter)

    def inputs(self) -> dict[str, onnxruntime.OrtValue]:
        """A private copy of the adapter's tensors by their inputs' names, for an I/O binding."""
        stored = onnxruntime.AdapterFormat.read_adapter(self._path)
        values = stored.get_parameters().items()
        wrap = onnxruntime.OrtValue.ortvalue_from_numpy
        return {name: wrap(value.numpy().copy()) for name, value in values}


class SessionWithSlots(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Refuses an adapter in the calls where onnxruntime would run the base model instead."""

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        _refuse(run_options, "run_with_iobinding")
        super().run_with_iobinding(iobinding, run_options)

    def run_with_ortvaluevector(self, run_options: Any, *args: Any, **kwargs: Any) -> None:
        _refuse(run_options, "run_with_ortvaluevector")
        super().run_with_ortvaluevector(run_options, *args, **kwargs)

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Any,
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        _refuse(run_options, "run_async")
        return super().run_async(output_names, input_feed, callback, user_data, run_options)


def _refuse(options: Any, call: str) -> None:
    if isinstance(options, AdapterOptions):
        raise ValueError(
            f"onnxruntime ignores an adapter in {call}. Use run, or pass the tensors of the "
            "options' inputs() as further inputs."
        )
