"""The JIT loader: many variants of a model, over one copy of the weights in a store."""

from arena.jit._bundle import bundle, open_bundle
from arena.jit._loader import Loader, NotStoredWarning, default_folder, ops_library
from arena.jit._variant import Variant

__all__ = [
    "Loader",
    "NotStoredWarning",
    "Variant",
    "bundle",
    "default_folder",
    "open_bundle",
    "ops_library",
]
