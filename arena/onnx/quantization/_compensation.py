"""Rounds a matrix so that its errors cancel on the activations that it multiplies.

This is GPTQ (Frantar et al., 2022) in the form of QuIP's LDLQ (Chee et al., 2023), which needs no
inverse. With the activations' Gram matrix factored as U D U', for a unit upper triangle U, each
column is rounded after the errors of those before it were added in, weighted by its column of U.

Errors that cancel on the samples grow in the directions that the samples lack. So the Gram matrix
is damped, until the weights' own error is no greater than that of rounding to nearest.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import arena
from arena._graph.data import Array, read
from arena.onnx.quantization._blocks import Rounded

_DAMPINGS = 1, 2, 5, 20  # Times the mean of the Gram matrix's diagonal.
_PEAK_OFFSETS = 0, -0.5, -0.25, 0.25, 0.5, 0.8, 1.1  # From the lowest code, for a block's peak.
_WIDEST = 2048  # Errors cancel within spans of so many columns, which bounds memory and time.
_LOUDEST = 3  # Times the median: no row of activations counts for more.
_SLAB = 1 << 20  # Weights that are rounded together.
_ROWS, _STRIP = 512, 192  # Of activations, and of their Gram matrix, in one product.
_BATCH = 64  # Columns that take up the errors before them in one product.


class Compensated(NamedTuple):
    codes: Array
    scales: Array
    error: float


class Gram:
    """The sums of products of a matrix's activations, for each span of its columns."""

    def __init__(self, width: int, block: int) -> None:
        blocks, count = -(-width // block), -(-width // _WIDEST)
        step = -(-blocks // count) * block
        self.spans = [slice(at, min(width, at + step)) for at in range(0, width, step)]
        self._sums = [np.zeros((span.stop - span.start,) * 2, np.float32) for span in self.spans]
        self._waiting: list[Array] = []

    def add(self, rows: Array) -> None:
        rows = rows.astype(np.float32, copy=False)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        if not (usable := np.isfinite(norms) & (norms > 0)).any():
            return
        rows, norms = rows[usable], norms[usable]
        rows *= np.minimum(1, _LOUDEST * np.median(norms) / norms)[:, None]
        self._waiting.append(rows)
        if sum(map(len, self._waiting)) >= _ROWS:
            self.sums()

    def sums(self) -> list[Array]:
        """Only their lower triangles are complete."""
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            for span, total in zip(self.spans, self._sums, strict=True):
                part = rows[:, span]
                for end in range(_STRIP, len(total) + _STRIP, _STRIP):
                    total[end - _STRIP : end, :end] += part[:, end - _STRIP : end].T @ part[:, :end]
        return self._sums


def compensate(rows: arena.Blob, gram: Gram, nearest: Rounded, block: int) -> Compensated | None:
    """Codes and scales in the format of `nearest`, or None if the activations are of no use."""
    sums = gram.sums()
    if not all(np.isfinite(each).all() for each in sums) or not any(map(np.any, sums)):
        return None
    for total in sums:
        np.copyto(total, total.T.copy(), where=~np.tri(len(total), dtype=bool))
    height, bits = rows.shape[0], nearest.bits
    codes = np.empty(nearest.codes.shape, np.uint8)
    scales = np.empty(nearest.scales.shape, nearest.scales.dtype)
    for damping in _DAMPINGS:
        errors = weights = 0.0
        for span, total in zip(gram.spans, sums, strict=True):
            factor, step = _Factor.of(total, damping), max(256, _SLAB // len(total))
            blocks = slice(span.start // block, -(-span.stop // block))
            for at in range(0, height, step):
                with rows.context.speculate():
                    slab = read(rows[at : at + step, span]).astype(np.float32, copy=False)
                chosen = _best_scales(slab, factor.importance, bits, block, scales.dtype)
                levels, misses = _round(slab, chosen, factor, bits, block)
                size = block * bits // 8
                codes[at : at + step, blocks.start * size : blocks.stop * size] = _packed(
                    levels, bits, block
                )
                scales[at : at + step, blocks] = chosen
                errors, weights = errors + _squares(misses), weights + _squares(slab)
        if weights and (error := (errors / weights) ** 0.5) <= nearest.error:
            return Compensated(codes, scales, error)
    return None


class _Factor(NamedTuple):
    importance: Array  # Of each column.
    order: Array  # The most important first, since the last ones cannot pass their errors on.
    feedback: Array  # Row i weighs the errors of the columns before the i-th in that order.

    @classmethod
    def of(cls, gram: Array, damping: float) -> _Factor:
        mean = np.float32(gram.diagonal().mean(dtype=np.float64) or 1)
        importance = gram.diagonal() / mean + np.float32(damping)
        rising = np.argsort(importance, kind="stable")
        lower = gram.take(rising, axis=0).take(rising, axis=1)
        lower /= mean
        np.fill_diagonal(lower, importance[rising])
        _cholesky_in_place(lower)
        lower /= lower.diagonal().copy()
        return cls(importance, rising[::-1], np.ascontiguousarray(lower[::-1, ::-1].T))


def _cholesky_in_place(matrix: Array) -> None:
    """Fills the lower triangle. NumPy's works on copies in float64, and is far slower."""
    for start in range(0, len(matrix), _BATCH):
        strip = matrix[start:, start : start + _BATCH]
        strip -= matrix[start:, :start] @ matrix[start : start + _BATCH, :start].T
        strip[...] = strip @ np.linalg.inv(np.linalg.cholesky(strip[:_BATCH])).T


def _best_scales(
    slab: Array, importance: Array, bits: int, block: int, dtype: np.dtype[np.generic]
) -> Array:
    """For each block, the scale near its peak's that costs the important columns least."""
    middle, padding = 1 << (bits - 1), -slab.shape[1] % block
    importance = np.pad(importance, (0, padding)).reshape(-1, block)
    scales = np.empty((len(slab), len(importance)), np.float32)
    step = max(1, (1 << 16) // importance.size)  # These rows stay in the cache for all trials.
    for at in range(0, len(slab), step):
        blocks = np.pad(slab[at : at + step], [(0, 0), (0, padding)]).reshape(-1, *importance.shape)
        peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(2)[..., None], 2)[..., 0]
        targets = -np.array(_PEAK_OFFSETS, np.float32)[:, None, None] - middle
        trials = (peaks / targets).astype(dtype).astype(np.float32)
        costs = np.empty_like(trials)
        for trial, cost in zip(trials, costs, strict=True):
            exact = blocks * _inverse(trial)[..., None]
            misses = np.rint(exact)
            np.clip(misses, -middle, middle - 1, out=misses)
            misses -= exact
            misses *= misses
            cost[...] = np.einsum("ijk,jk->ij", misses, importance) * (trial / peaks) ** 2
        costs[~np.isfinite(costs) | (trials == 0)] = np.inf
        scales[at : at + step] = np.take_along_axis(trials, costs.argmin(0)[None], 0)[0]
    return scales


def _round(
    slab: Array, scales: Array, factor: _Factor, bits: int, block: int
) -> tuple[Array, Array]:
    """The codes of the weights, and their errors in no particular order."""
    middle, order, feedback = 1 << (bits - 1), factor.order, factor.feedback
    columns, scales = np.ascontiguousarray(slab.T)[order], np.ascontiguousarray(scales.T)
    inverses, blocks = _inverse(scales), (order // block).tolist()
    codes = np.empty(columns.shape, np.uint8)
    for start in range(0, len(order), _BATCH):  # Each column gives way to its errors.
        batch = slice(start, start + _BATCH)
        levels = columns[batch] + feedback[batch, :start] @ columns[:start]
        for at, level in enumerate(levels, start):
            level += feedback[at, start:at] @ columns[start:at]
            level *= inverses[blocks[at]]
            np.rint(level, out=level)
            np.minimum(np.maximum(level, -middle, out=level), middle - 1, out=level)
            columns[at] -= level * scales[blocks[at]]
        codes[order[batch]] = levels + middle
    return codes.T, columns


def _packed(codes: Array, bits: int, block: int) -> Array:
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % block)])
    return codes if bits == 8 else codes[:, 0::2] | (codes[:, 1::2] << 4)


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def _squares(array: Array) -> float:
    return float(np.einsum("ij,ij->", array, array, dtype=np.float64))
