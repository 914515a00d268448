"""The PyTorch host: exports a module's graph, and leaves its weights in their checkpoint."""

from arena.torch._export import export

__all__ = ["export"]
