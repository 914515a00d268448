"""Where `arena.onnx.pipeline` finds the pass."""

from arena.onnx.quantization import QuantizeReport, Settings
from arena.onnx.quantization.rounding import quantize_program

__all__ = ["QuantizeReport", "Settings", "quantize_program"]
