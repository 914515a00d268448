"""A matrix's codes, scales and rounding error, as lazy blobs over the C kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import arena
from arena._graph.data import Array, Memo
from arena._host.recipes import Blockwise
from arena.onnx._transforms._native import ffi, lib

BLOCKS = 16, 32, 64, 128, 256  # The sizes that onnxruntime has kernels for.
_RUN = 128  # Weights that the kernel gets in one piece, if the rows allow it.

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
        self.count = self._blocks_in(rows.shape[1])  # In each row.

    @property
    def nbytes(self) -> int:
        each = self.size * self.bits // 8 + self.rows.dtype.itemsize
        return self.rows.shape[0] * self.count * each

    def codes(self) -> arena.Blob:
        """uint8[rows, blocks * bytes of a block]"""
        each = self.size * self.bits // 8
        return self._apply(_CODES, lambda run: self._blocks_in(run) * each, np.uint8)

    def scales(self) -> arena.Blob:
        """[rows, blocks], in the matrix's own dtype."""
        return self._apply(_SCALES, self._blocks_in, np.float32).astype(self.rows.dtype)

    def error(self, memo: Memo) -> float | None:
        """The RMS error over the RMS weight, or None if a weight is not finite. Takes one pass."""
        with self.rows.context.speculate():
            squares = self._apply(_SQUARES, lambda _: 2, np.float64)
            pairs = squares.reshape(self.rows.shape[0], -1, 2)
            errors, weights = memo(pairs.sum(axis=(0, 1))).tolist()
        if not math.isfinite(errors + weights):
            return None
        return math.sqrt(errors / weights) if weights else 0.0

    def _blocks_in(self, length: int) -> int:
        return -(-length // self.size)

    def _apply(
        self, step: Blockwise, width: Callable[[int], int], dtype: type[np.generic]
    ) -> arena.Blob:
        """The kernel gets short runs of a row, so that a transposed one is read in fair tiles.

        A short block goes with the pair of blocks that it is in, on which its padding depends.
        """
        rows, length = self.rows.astype(np.float32), self.rows.shape[1]
        tail = length % (2 * self.size) if length % self.size else 0
        parts = [(rows[:, : length - tail], math.gcd(length - tail, max(_RUN, self.size)))]
        parts.append((rows[:, length - tail :], tail))
        form = {"bits": self.bits, "size": self.size, "half": bool(self.rows.dtype == np.float16)}
        results = [
            step(part, block=run, width=width(run), dtype=dtype, **form)
            for part, run in parts
            if part.size
        ]
        return arena.concatenate(results, axis=1) if len(results) > 1 else results[0]
