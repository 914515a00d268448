"""The ONNX host: load, fold, save and run models whose weights are blobs.

Each name is imported when it is first used, so that a program pays only for the libraries that
its own calls need.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from arena._graph.model import BlobTensor, constants, load, save
    from arena.onnx._fold import fold, fold_file
    from arena.onnx._session import session
    from arena.onnx._transforms.api import QuantizeReport, merge_adapter, quantize, specialize
    from arena.onnx._verify import verify

__all__ = [
    "BlobTensor",
    "QuantizeReport",
    "constants",
    "fold",
    "fold_file",
    "load",
    "merge_adapter",
    "quantize",
    "save",
    "session",
    "specialize",
    "verify",
]

_MODULES = {
    "BlobTensor": "_graph.model",
    "QuantizeReport": "onnx._transforms.api",
    "constants": "_graph.model",
    "fold": "onnx._fold",
    "fold_file": "onnx._fold",
    "load": "_graph.model",
    "merge_adapter": "onnx._transforms.api",
    "quantize": "onnx._transforms.api",
    "save": "_graph.model",
    "session": "onnx._session",
    "specialize": "onnx._transforms.api",
    "verify": "onnx._verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f"arena.{_MODULES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
