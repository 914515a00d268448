"""Merging lives in `arena.onnx.adapters`."""

from arena.onnx.adapters.merge import merge_program

__all__ = ["merge_program"]
