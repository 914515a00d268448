"""Constants out to devices: C that links without a parser, and safetensors."""

from arena._host.safetensors import load_safetensors
from arena.export._c import to_c
from arena.export._file import ExportReport, export_file
from arena.export._safetensors import save_safetensors

__all__ = ["ExportReport", "export_file", "load_safetensors", "save_safetensors", "to_c"]
