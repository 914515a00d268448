"""Constant folding for ONNX.

It works on the IR of `_graph`. In each round, `sweep` simplifies the graph and
finds the constant nodes, and `expression` judges and computes them (`evaluate`). Then `fuse`
folds scales into weights. All that is one speculation, and the model is not touched until it is
committed and a writer makes every edit at once.
"""

from arena.onnx._fold.driver import fold, fold_file, fold_program

__all__ = ["fold", "fold_file", "fold_program"]
