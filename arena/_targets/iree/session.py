"""Runs a compiled module with IREE's runtime alone, behind onnxruntime's `run`."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as runtime
import numpy as np
from numpy.typing import NDArray

from arena import Context
from arena._host import mapping
from arena._targets import Note


class Argument(NamedTuple):
    """An input or an output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]
    dtype: str


class Session:
    """Its parameters are the store's own pages. Runs from several threads take turns."""

    def __init__(self, module: Path, weights: Path, note: Note) -> None:
        self._inputs = [Argument(**each) for each in note["inputs"]]
        self._outputs = [Argument(**each) for each in note["outputs"]]
        config, index = _config(), runtime.ParameterIndex()
        with Context() as ctx:
            for name, file in note["parameters"].items():
                index.add_buffer(name, mapping.map_unchanging(ctx, weights / file).numpy())
        instance, provider = config.vm_instance, index.create_provider(scope="model")
        model = runtime.VmModule.copy_buffer(instance, module.read_bytes())
        modules = [
            runtime.create_io_parameters_module(instance, provider),
            runtime.create_hal_module(instance, config.device),
            model,
        ]
        # Unlike load_vm_modules, this makes no reference cycle, so the weights go with the session.
        context = runtime.VmContext(instance, modules)
        self._main = runtime.FunctionInvoker(context, config.device, model.lookup_function("main"))
        self._lock = threading.Lock()

    def get_inputs(self) -> list[Argument]:
        return list(self._inputs)

    def get_outputs(self) -> list[Argument]:
        return list(self._outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[NDArray[Any]]:
        """The outputs of these names, or all of them. Raises ValueError for a wrong feed."""
        names = [each.name for each in self._outputs]
        _require_known("output", output_names or (), names)
        _require_known("input", input_feed, [each.name for each in self._inputs])
        arrays = [_checked(each, input_feed) for each in self._inputs]
        with self._lock:
            results = self._main(*arrays)
            results = results if len(names) > 1 else [results]
            # IREE's integers have no sign, and its buffers are reused.
            outputs = {
                each.name: np.array(result.to_host()).view(each.dtype)
                for each, result in zip(self._outputs, results, strict=True)
            }
        return [outputs[name] for name in output_names or names]


@functools.cache
def _config() -> Any:
    """One pool of threads for all sessions."""
    return runtime.Config("local-task")


def _require_known(kind: str, given: Any, known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"the variant has no {kind} {unknown[0]!r}, only {known}")


def _checked(wanted: Argument, feeds: Mapping[str, Any]) -> NDArray[Any]:
    if wanted.name not in feeds:
        raise ValueError(f"the input {wanted.name!r} is missing")
    feed = feeds[wanted.name]
    array = np.asarray(feed, None if hasattr(feed, "dtype") else wanted.dtype, order="C")
    pairs = zip(wanted.shape, array.shape, strict=False)
    fits = array.ndim == len(wanted.shape) and all(n == m for n, m in pairs if isinstance(n, int))
    if array.dtype != wanted.dtype or not fits:
        raise ValueError(
            f"the input {wanted.name!r} must be {wanted.dtype}{wanted.shape}, "
            f"not {array.dtype}{list(array.shape)}"
        )
    return array
