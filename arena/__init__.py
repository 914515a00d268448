"""A memory manager for the large constants of tensor compilers."""

import importlib
from typing import Any

from arena._api.blob import Blob, concatenate
from arena._api.context import Checkpoint, Collection, Context, Stats
from arena._api.folding import FoldPolicy, FoldReport
from arena._heap.errors import ArenaError, BudgetExceededError, FormatError, StaleBlobError
from arena._heap.marking import register_tracer

__version__ = "0.3.0"

__all__ = [
    "ArenaError",
    "Blob",
    "BudgetExceededError",
    "Checkpoint",
    "Collection",
    "Context",
    "FoldPolicy",
    "FoldReport",
    "FormatError",
    "StaleBlobError",
    "Stats",
    "concatenate",
    "register_tracer",
]


def __getattr__(name: str) -> Any:
    """Import a host when it is first used, so that nobody pays for another's dependencies."""
    if name in ("export", "jit", "mlir", "onnx", "plan", "store", "torch"):
        return importlib.import_module(f"arena.{name}")
    if name == "Store":
        return importlib.import_module("arena.store").Store
    raise AttributeError(f"module 'arena' has no attribute {name!r}")
