"""Runs a compiled module with IREE's runtime alone, behind onnxruntime's `run`."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import iree.runtime as runtime
import numpy as np
from iree.runtime._binding import create_hal_driver  # The public calls give one for all time.
from numpy.typing import NDArray

from arena import Context
from arena._host import mapping
from arena._targets import Note

_FAILED_CHECK = re.compile(r"(?:FAILED_PRECONDITION|INVALID_ARGUMENT|OUT_OF_RANGE); ([^;]*)")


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
        self._module, index = module.read_bytes(), runtime.ParameterIndex()
        with Context() as ctx:
            for name, file in note["parameters"].items():
                index.add_buffer(name, mapping.map_unchanging(ctx, weights / file).numpy())
        self._provider = index.create_provider(scope="model")
        self._start()

    def _start(self) -> None:
        config = _config(os.getpid())
        instance = config.vm_instance
        model = runtime.VmModule.copy_buffer(instance, self._module)
        modules = [
            runtime.create_io_parameters_module(instance, self._provider),
            runtime.create_hal_module(instance, config.device),
            model,
        ]
        # Unlike load_vm_modules, this makes no reference cycle, so the weights go with the session.
        context = runtime.VmContext(instance, modules)
        self._main = runtime.FunctionInvoker(context, config.device, model.lookup_function("main"))
        self._lock, self._process = threading.Lock(), os.getpid()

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
        if self._process != os.getpid():
            self._start()
        with self._lock:
            results = self._invoke(arrays)
            results = results if len(names) > 1 else [results]
            # IREE's integers have no sign, and its buffers are reused.
            outputs = {
                each.name: np.array(result.to_host()).view(each.dtype)
                for each, result in zip(self._outputs, results, strict=True)
            }
        return [outputs[name] for name in output_names or names]

    def _invoke(self, arrays: list[NDArray[Any]]) -> Any:
        try:
            return self._main(*arrays)
        except (IndexError, RuntimeError, ValueError) as error:
            if not (check := _FAILED_CHECK.search(str(error))):
                raise
            advice = ". IREE does not broadcast an open length of 1: compile with `shapes`"
            raise ValueError(
                f"the model cannot run on these inputs: {check[1]}"
                + advice * any(word in check[1] for word in ("broadcast", "Expand"))
            ) from None


@functools.cache
def _config(process: int) -> Any:
    """One pool of threads for all sessions. A fork leaves the threads behind."""
    return runtime.Config(device=create_hal_driver("local-task").create_default_device())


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
