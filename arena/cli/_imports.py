"""The slow import that most commands need. On a small model it takes longer than the work."""

import gc
import importlib
import importlib.util
import sys
from typing import Any


def import_onnx(part: str = "_model") -> None:
    """Import a part of `arena.onnx` out of the cycle collector's sight.

    It would walk those objects many times as they are made, and again at exit: a quarter of the
    command's time.
    """
    if (name := f"arena.onnx.{part}") not in sys.modules:
        gc.disable()
        try:
            _defer_onnx()
            importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()


def _defer_onnx() -> None:
    """Let `import onnx` load the messages, and any other part only when that is first used.

    The package's `__init__` spends half of its time on archives, JSON and its own version. It
    still runs if any name is asked for that only it defines. A library could not do this to its
    host, but the command owns its process.
    """
    if "onnx" in sys.modules or not (spec := importlib.util.find_spec("onnx")) or not spec.loader:
        return
    package = sys.modules["onnx"] = importlib.util.module_from_spec(spec)
    initialize = spec.loader.exec_module
    messages = importlib.import_module("onnx.onnx_pb")

    def find(name: str) -> Any:
        if name[:1].isupper() and hasattr(messages, name):
            return vars(package).setdefault(name, getattr(messages, name))
        if importlib.util.find_spec(f"onnx.{name}"):
            return importlib.import_module(f"onnx.{name}")
        del vars(package)["__getattr__"]
        initialize(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = find
