"""Rounds a model's learned matrices and tables to 4 or 8 bits.

What is exported here loads without onnx, so that the loader can key on it. `rounding` is the pass.
"""

from arena.onnx.quantization._report import Outcome, QuantizeReport
from arena.onnx.quantization._samples import SamplesLike
from arena.onnx.quantization._settings import Settings

__all__ = ["Outcome", "QuantizeReport", "SamplesLike", "Settings"]
