"""Worst-case memory, known in advance."""

from arena.plan._pack import Packing, pack

__all__ = ["Packing", "pack"]
