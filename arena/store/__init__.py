"""The arena on disk: a folder of weights that threads and processes share, with no daemon."""

from arena.store._store import Store

__all__ = ["Store"]
