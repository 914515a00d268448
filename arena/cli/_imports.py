"""The slow import that most commands need."""

import gc
import importlib
import sys


def import_onnx() -> None:
    """Import `arena.onnx` out of the cycle collector's sight.

    It would walk those objects many times as they are made, and again at exit: a quarter of the
    command's time.
    """
    if "arena.onnx._model" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("arena.onnx._model")
            gc.freeze()
        finally:
            gc.enable()
