"""A matrix's codes, scales and rounding error, as lazy blobs over the C kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import arena
from arena._host.recipes import Blockwise
from arena.onnx._graph.data import Array
from arena.onnx._transforms._native import ffi, lib
from arena.onnx._transforms.weights import Memo

BLOCKS = 16, 32, 64, 128, 256  # The sizes that onnxruntime has kernels for.

_KERNEL = lib.quantize_kernel_at(0)


def _calling(function: Any, out_type: str) -> Callable[..., None]:
    def kernel(rows: Array, *, out: Array, bits: int, size: int, half: bool) -> None:
        weights, results = ffi.from_buffer("float[]", rows), ffi.from_buffer(out_type, out)
        function((bits, size, half), weights, *rows.shape, results)

    return kernel


_CODES = Blockwise("quantize.codes", 1, _calling(_KERNEL.codes, "uint8_t[]"))
_SCALES = Blockwise("quantize.scales", 1, _calling(_KERNEL.scales, "float[]"))
_SQUARES = Blockwise("quantize.squares", 1, _calling(_KERNEL.squares, "double[]"), exact=False)


class Blocks:
    """The rows of a float32 or float16 matrix, cut into blocks of `size` weights."""

    def __init__(self, rows: arena.Blob, bits: int, size: int) -> None:
        self.rows, self.bits, self.size = rows, bits, size
        self.count = -(-rows.shape[1] // size)  # In each row.
        # Single blocks can be computed in any order. A short one is known only by its row.
        self._together = self.count if rows.shape[1] % size else 1

    @property
    def nbytes(self) -> int:
        each = self.size * self.bits // 8 + self.rows.dtype.itemsize
        return self.rows.shape[0] * self.count * each

    def codes(self) -> arena.Blob:
        """uint8[rows, blocks * bytes of a block]"""
        return self._apply(_CODES, self._together * self.size * self.bits // 8, np.uint8)

    def scales(self) -> arena.Blob:
        """[rows, blocks], in the matrix's own dtype."""
        return self._apply(_SCALES, self._together, np.float32).astype(self.rows.dtype)

    def error(self, memo: Memo) -> float | None:
        """The RMS error over the RMS weight, or None if a weight is not finite. Takes one pass."""
        with self.rows.context.speculate():
            squares = self._apply(_SQUARES, 2, np.float64).reshape(self.rows.shape[0], -1, 2)
            errors, weights = memo(squares.sum(axis=(0, 1))).tolist()
        if not math.isfinite(errors + weights):
            return None
        return math.sqrt(errors / weights) if weights else 0.0

    def _apply(self, step: Blockwise, width: int, dtype: type[np.generic]) -> arena.Blob:
        return step(
            self.rows.astype(np.float32),
            block=self.size if self._together == 1 < self.count else self.rows.shape[1],
            width=width,
            dtype=dtype,
            bits=self.bits,
            size=self.size,
            half=bool(self.rows.dtype == np.float16),
        )
