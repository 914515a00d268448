"""The ONNX host: load, fold, save and run models whose weights are blobs.

Each name is imported when it is first used, so that a program pays only for the libraries that
its own calls need.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from arena.onnx._fold import fold, fold_file
    from arena.onnx._model import BlobTensor, constants, load, save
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
    "BlobTensor": "_model",
    "QuantizeReport": "_transforms.api",
    "constants": "_model",
    "fold": "_fold",
    "fold_file": "_fold",
    "load": "_model",
    "merge_adapter": "_transforms.api",
    "quantize": "_transforms.api",
    "save": "_model",
    "session": "_session",
    "specialize": "_transforms.api",
    "verify": "_verify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
