"""The slow import that most commands need."""

import gc
import importlib
import sys


def import_onnx(part: str = "_model") -> None:
    """Import a part of `arena.onnx` out of the cycle collector's sight.

    It would walk those objects many times as they are made, and again at exit: a quarter of the
    command's time.
    """
    if (name := f"arena.onnx.{part}") not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()
