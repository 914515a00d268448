"""One MLIR context for many compilations: constants that fold, and can still be freed.

Works with any build of MLIR's Python bindings, and imports none until it needs IREE's. See
docs/mlir.md.
"""

from arena.mlir._constants import attribute, blob
from arena.mlir._fold import fold
from arena.mlir._hoist import hoist
from arena.mlir._onnx import from_onnx
from arena.mlir._parameters import externalize
from arena.mlir._provider import parameter_provider
from arena.mlir._tracing import check

__all__ = [
    "attribute",
    "blob",
    "check",
    "externalize",
    "fold",
    "from_onnx",
    "hoist",
    "parameter_provider",
]
