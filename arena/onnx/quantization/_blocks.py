"""A matrix's codes, scales and rounding error, as lazy blobs over the C kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import arena
from arena._graph.data import Array, Memo
from arena._host.recipes import Blockwise
from arena.onnx.quantization._native import ffi, lib

_RUN = 128  # Weights that the kernel gets in one piece, if the rows allow it.

_KERNEL = lib.quantize_kernel_at(0)


def _calling(function: Any, out_type: str) -> Callable[..., None]:
    def kernel(rows: Array, *, out: Array, bits: int, size: int, scales: int) -> None:
        weights, results = ffi.from_buffer("float[]", rows), ffi.from_buffer(out_type, out)
        function((bits, size, scales), weights, *rows.shape, results)

    return kernel


_CODES = Blockwise("quantize.codes", 1, _calling(_KERNEL.codes, "uint8_t[]"))
_SCALES = Blockwise("quantize.scales", 1, _calling(_KERNEL.scales, "float[]"))
_SQUARES = Blockwise("quantize.squares", 1, _calling(_KERNEL.squares, "double[]"), exact=False)


def _values(codes: Array, scales: Array, *, out: Array, bits: int) -> None:
    if bits == 4:
        out[:, 0::2], out[:, 1::2] = codes & 0x0F, codes >> 4
    else:
        out[...] = codes
    out -= 1 << (bits - 1)
    out *= scales


_VALUES = Blockwise("quantize.values", 1, _values)


class Rounded(NamedTuple):
    """A matrix in blocks. A weight is its code, less half the codes' range, times its scale."""

    codes: arena.Blob  # uint8[rows, blocks * bytes of a block]
    scales: arena.Blob  # [rows, blocks]. They may be float16 where the matrix is float32.
    bits: int
    error: float  # RMS error over RMS weight.

    def values(self, like: arena.Blob) -> arena.Blob:
        """The weights that the codes stand for, in the shape and type of the matrix."""
        size = self.codes.shape[1] // self.scales.shape[1]
        operands, width = (self.codes, self.scales), size * 8 // self.bits
        values = _VALUES(*operands, block=(size, 1), width=width, dtype=np.float32, bits=self.bits)
        return values[:, : like.shape[1]].astype(like.dtype)


def round_to_nearest(
    rows: arena.Blob, bits: int, block: int, memo: Memo, *, half_scales: bool
) -> Rounded | None:
    """The rows of a float32 or float16 matrix, or None if a weight is not finite. Takes one pass.

    With `half_scales`, the scales are float16 if that has the range for all of them.
    """
    kinds = [lib.QUANTIZE_HALF_SCALES] * half_scales + [lib.QUANTIZE_FLOAT_SCALES]
    for kind in [lib.QUANTIZE_HALF_WEIGHTS] if rows.dtype == np.float16 else kinds:
        blocks = _Blocks(rows, bits, block, kind)
        if (error := blocks.error(memo)) is not None:
            return Rounded(blocks.codes(), blocks.scales(), bits, error)
    return None


class _Blocks:
    def __init__(self, rows: arena.Blob, bits: int, size: int, kind_of_scales: int) -> None:
        self.rows, self.bits, self.size, self._kind = rows, bits, size, kind_of_scales

    def codes(self) -> arena.Blob:
        each = self.size * self.bits // 8
        return self._apply(_CODES, lambda run: self._blocks_in(run) * each, np.uint8)

    def scales(self) -> arena.Blob:
        scales = self._apply(_SCALES, self._blocks_in, np.float32)
        return scales if self._kind == lib.QUANTIZE_FLOAT_SCALES else scales.astype(np.float16)

    def error(self, memo: Memo) -> float | None:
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
        form = {"bits": self.bits, "size": self.size, "scales": self._kind}
        results = [
            step(part, block=run, width=width(run), dtype=dtype, **form)
            for part, run in parts
            if part.size
        ]
        return arena.concatenate(results, axis=1) if len(results) > 1 else results[0]
