"""A memory manager for the large constants of tensor compilers."""

import importlib
from types import ModuleType

from arena._blob import Blob
from arena._context import Checkpoint, Collection, Context, Stats
from arena._errors import ArenaError, BudgetExceededError, FormatError, StaleBlobError
from arena._host.folding import FoldPolicy, FoldReport
from arena._marking import register_tracer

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
    "register_tracer",
]


def __getattr__(name: str) -> ModuleType:
    """Import a host when it is first used, so that nobody pays for another's dependencies."""
    if name in ("export", "mlir", "onnx", "plan"):
        return importlib.import_module(f"arena.{name}")
    raise AttributeError(f"module 'arena' has no attribute {name!r}")
