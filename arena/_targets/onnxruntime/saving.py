"""Has onnxruntime load a model and save what it made of it."""

from __future__ import annotations

import errno
import os
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from arena._host import one_node

_FATAL = 4


class Rejected(Exception):
    """onnxruntime cannot load the model as it is: it may need a custom operator, say."""


def location_of(path: str | Path) -> str:
    """How a model that goes to `resave` names a file. A location may not be absolute."""
    return os.path.realpath(path).lstrip("/")


def resave(
    model: onnx.ModelProto, target: Path, *, optimize: bool, settings: dict[str, str]
) -> onnx.ModelProto:
    """What onnxruntime wrote to `target`. The locations in `model` come from `location_of`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "/")
    for key, value in settings.items():
        options.add_session_config_entry(key, value)

    def load() -> None:
        message, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        onnxruntime.InferenceSession(message, options, providers, enable_fallback=False)

    failures: tuple[type[Exception], ...] = (*one_node.errors(), DecodeError)
    try:
        options.optimized_model_filepath = str(target)
        load()
        return onnx.ModelProto.FromString(target.read_bytes())
    except failures as failure:
        # Its errors do not tell a full disk from a bad model, but a try without saving does.
        options.optimized_model_filepath = ""
        try:
            load()
        except one_node.errors() as error:
            raise Rejected(str(error)) from None
        raise OSError(errno.EIO, f"onnxruntime could not write ({failure})", str(target)) from None
    finally:
        target.unlink(missing_ok=True)
