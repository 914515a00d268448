"""The run options that apply an adapter, and the sessions that take them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import onnxruntime

METADATA_KEY = "arena.adapters"


class Fit(NamedTuple):
    """The sessions in which an adapter's tensors mean what they should."""

    slots: str  # The text of their table.
    graphs: tuple[Path, ...]  # Of the one variant whose weights they depend on, if they do.


class AdapterOptions(onnxruntime.RunOptions):  # type: ignore[misc]
    """Applies an adapter to the runs that it is passed to. Threads may share one.

    `holder` keeps the file at `path` there for as long as it lives.
    """

    def __init__(self, path: Path, holder: object, fit: Fit) -> None:
        super().__init__()
        self._path, self._holder, self._fit = os.fspath(path), holder, fit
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
    """Refuses another variant's adapter, and any in the calls where onnxruntime ignores it."""

    def __init__(self, path: Path, *args: Any, **kwargs: Any) -> None:
        super().__init__(path, *args, **kwargs)
        self._graph, self._slots = path, self.get_modelmeta().custom_metadata_map[METADATA_KEY]

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        self._check(run_options)
        return super().run(output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        self._check(run_options)
        return super().run_with_ort_values(output_names, input_dict_ort_values, run_options)

    def _check(self, options: Any) -> None:
        if isinstance(options, AdapterOptions):
            slots, graphs = options._fit
            if slots != self._slots or (graphs and self._graph not in graphs):
                raise ValueError(
                    "the adapter was taken up for another variant: "
                    "call adapter(folder) on the variant that this session is of"
                )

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
