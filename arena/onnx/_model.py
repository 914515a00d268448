"""The public part of `arena._graph.model`, which other hosts share."""

from arena._graph.model import BlobTensor, constants, load, save

__all__ = ["BlobTensor", "constants", "load", "save"]
