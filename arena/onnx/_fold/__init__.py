"""The ONNX folder.

`reader` makes a light picture of the model (`graph`). In each round, `sweep` simplifies it and
finds the constant nodes, and `expression` judges and computes them (`evaluate`). Then `fuse`
folds scales into weights. All that is one speculation, and the model is not touched until it is
committed and `writer` makes every edit at once.
"""

from arena.onnx._fold.driver import fold

__all__ = ["fold"]
