"""Has onnxruntime load a model, to see that it can, or to save what it made of it."""

from __future__ import annotations

import errno
import os
import re
from pathlib import Path

import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from arena._host import one_node
from arena._targets.onnxruntime import ops
from arena._targets.onnxruntime.sessions import CPU

NO_PACKING = {"session.disable_prepacking": "1"}

_FATAL = 4
# onnxruntime has one type of error for these and for a bad model.
_OUT_OF_MEMORY = re.compile(
    r"bad_alloc|(failed to|cannot) allocate|out of memory|mmap failed", re.IGNORECASE
)
_OUT_OF_HANDLES = re.compile(r"too many open files|temporarily unavailable", re.IGNORECASE)
_UNKNOWN_OPERATOR = re.compile(r"is not a registered function/op|NOT_IMPLEMENTED")


class Rejected(Exception):
    """onnxruntime cannot load the model, and would not on another try either."""

    @property
    def is_for_lack_of_a_kernel(self) -> bool:
        """If so, a session with a library of custom operators or another provider may run it."""
        return bool(_UNKNOWN_OPERATOR.search(str(self)))


def location_of(path: str | Path) -> str:
    """How a model that is loaded here names a file. A location may not be absolute."""
    return os.path.realpath(path).lstrip("/")


def load(
    model: onnx.ModelProto,
    *,
    optimize: bool,
    settings: dict[str, str] = NO_PACKING,
    folder: str | Path = "/",
    save_to: str | Path = "",
) -> onnxruntime.InferenceSession:
    """A session over files in `folder`. Raises `Rejected`, unless the failure may pass."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = False
    options.optimized_model_filepath = str(save_to)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if any(opset.domain == ops.DOMAIN for opset in model.opset_import):
        options.register_custom_ops_library(str(ops.library_path()))
    place = {"session.model_external_initializers_file_folder_path": str(folder)}
    for key, value in (settings | place).items():
        options.add_session_config_entry(key, value)
    try:
        message = model.SerializeToString()
        return onnxruntime.InferenceSession(message, options, [CPU], enable_fallback=False)
    except one_node.errors() as error:
        if _OUT_OF_MEMORY.search(reason := str(error)):
            raise MemoryError(f"onnxruntime ran out of memory: {reason}") from None
        if _OUT_OF_HANDLES.search(reason):
            raise OSError(errno.EAGAIN, f"onnxruntime ran out of resources: {reason}") from None
        raise Rejected(reason) from None


def resave(
    model: onnx.ModelProto, target: Path, *, optimize: bool, settings: dict[str, str] = NO_PACKING
) -> onnx.ModelProto:
    """What onnxruntime wrote to `target`. The locations in `model` come from `location_of`."""
    try:
        load(model, optimize=optimize, settings=settings, save_to=target)
        return onnx.ModelProto.FromString(target.read_bytes())
    except (Rejected, DecodeError) as failure:
        # Its errors do not tell a full disk from a bad model, but a try without saving does.
        load(model, optimize=optimize)
        raise OSError(errno.EIO, f"onnxruntime could not write ({failure})", str(target)) from None
    finally:
        target.unlink(missing_ok=True)
