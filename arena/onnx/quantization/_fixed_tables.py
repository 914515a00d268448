"""Tells a matrix that a formula made from one that was learned.

Training leaves noise in every weight, and the layers after it have learned to live with noise.
A filter bank or a rotation has none, and what reads it counts on exact cancellation. Names say
nothing after an export or a fold, so a few rows and columns are searched for a pattern.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import arena
from arena._graph.data import Array, Memo
from arena._host.recipes import Blockwise

_LINES = 12  # Rows, and as many columns, in a sample.
_LONGEST = 8192  # Of a longer line, the sample has the middle.
_STRETCH = 96  # The part of a line in which a recurrence or a period is looked for.
_SHORTEST = 8  # In a shorter line, chance makes patterns.
_NOISE = 0.01  # Above what storing in bfloat16 adds, and below what training leaves.


class _Sample(NamedTuple):
    rows: Array  # Neither these nor the columns include a line of zeros.
    columns: Array
    corner: Array

    def either_way(self, test: Callable[[Array], Array]) -> bool:
        """Whether most rows, or most columns, pass a test."""
        directions = (
            each[:: 1 + len(each) // 8] for each in self[:2] if each.shape[1] >= _SHORTEST
        )
        return any(2 * np.count_nonzero(test(lines)) > len(lines) for lines in directions)


def pattern_in(matrix: arena.Blob, memo: Memo) -> str | None:
    """What shows that the matrix was not learned, if anything does. The cost has a fixed bound."""
    with matrix.context.speculate():
        parts = [_lines(matrix), _lines(matrix.T), matrix[:_LINES, :_LINES]]
        verdict = _JUDGE(
            *(part.reshape(1, -1) for part in parts),
            block=tuple(part.size for part in parts),
            width=1,
            dtype=np.int8,
            widths=tuple(part.shape[1] for part in parts),
        )
        return [None, *_PATTERNS][int(memo(verdict).item())]


def _lines(matrix: arena.Blob) -> arena.Blob:
    count, length = matrix.shape
    step = max(1, count // _LINES - 1) | 1  # Odd, since tables often interleave two kinds of line.
    first = max(0, count - step * (_LINES - 1)) // 2
    return matrix[first : first + step * _LINES : step, _middle(length, _LONGEST)]


def _middle(length: int, most: int) -> slice:
    start = max(0, length - most) // 2
    return slice(start, length - start)


def _judge(*parts: Array, out: Array, widths: tuple[int, ...]) -> None:
    rows, columns, corner = (
        part.reshape(-1, width).astype(np.float64)
        for part, width in zip(parts, widths, strict=True)
    )
    out[...] = 0
    if all(np.isfinite(part).all() for part in parts):
        sample = _Sample(rows[rows.any(axis=1)], columns[columns.any(axis=1)], corner)
        found = (number for number, test in enumerate(_PATTERNS.values(), 1) if test(sample))
        out[...] = next(found, 0)


def _is_sparse(sample: _Sample) -> bool:
    """Pruning also leaves zeros, but scattered among many weights of both signs."""
    if not (sample.rows.size and sample.columns.size):
        return True
    sizes = np.abs(sample.rows), np.abs(sample.columns)
    masks = [size > 1e-3 * size.max(axis=1, keepdims=True) for size in sizes]
    if any(np.count_nonzero(mask) > 0.75 * mask.size for mask in masks):
        return False
    if min(sample.rows.min(), sample.columns.min()) >= 0:
        return True
    few = min(np.median(mask.sum(axis=1)) for mask in masks) <= 4
    runs = [np.median(np.diff(mask, axis=1, prepend=False).sum(axis=1)) / 2 for mask in masks]
    return bool(few or max(runs) <= 2)


def _is_a_code(sample: _Sample) -> bool:
    """Signed bytes are not one: they may be learned weights, whose scale comes later."""
    values = np.concatenate([sample.rows.ravel(), sample.columns.ravel()])
    low, high = values.min(), values.max()
    if ((values == low) | (values == high)).all():
        return True
    return bool((values == np.rint(values)).all() and (low >= 0 or max(-low, high) > 128))


def _is_an_average(sample: _Sample) -> bool:
    return sample.either_way(
        lambda lines: (lines.min(axis=1) >= 0) & (np.abs(lines.sum(axis=1) - 1) < _NOISE / 4)
    )


def _is_orthogonal(sample: _Sample) -> bool:
    for lines in sample.rows, sample.columns:
        if len(lines) >= 3:
            units = lines / np.linalg.norm(lines, axis=1, keepdims=True)
            cosine = (np.abs(units @ units.T).sum() - len(lines)) / len(lines) / (len(lines) - 1)
            # Lines that have nothing to do with each other have about 1 / sqrt(length).
            if cosine * np.sqrt(lines.shape[1]) < _NOISE:
                return True
    return False


def _has_symmetry(sample: _Sample) -> bool:
    side = min(sample.corner.shape)
    square = sample.corner[:side, :side]
    if side < 4 or np.count_nonzero(square) < square.size / 2:
        return False
    pairs = (
        (square, square.T),
        (square[1:, 1:], square[:-1, :-1]),
        (square[1:, :-1], square[:-1, 1:]),
    )
    return any((np.abs(first - second) <= 1e-4 * np.abs(first)).all() for first, second in pairs)


def _is_sorted(lines: Array) -> Array:
    steps = np.diff(lines, axis=1)
    return np.asarray((steps >= 0).all(axis=1) | (steps <= 0).all(axis=1))


def _has_one_peak(lines: Array) -> Array:
    if lines.shape[1] < 2 * _SHORTEST:
        return np.zeros(len(lines), bool)
    sizes = np.abs(lines)
    steps, is_before = np.diff(sizes), np.arange(lines.shape[1] - 1) < sizes.argmax(1)[:, None]
    is_right = np.where(is_before, steps >= 0, steps <= 0).all(axis=1)
    return np.asarray(is_right & lines.all(axis=1))


def _is_mirrored(lines: Array) -> Array:
    """As filters of linear phase are, and the points of a grid."""
    near = 1e-4 * np.abs(lines).max(axis=1, initial=0)
    apart = [np.abs(lines - sign * lines[:, ::-1]).max(axis=1, initial=0) for sign in (1, -1)]
    return np.asarray((np.minimum(*apart) <= near) & (lines.shape[1] >= 2 * _SHORTEST))


def _repeats(lines: Array) -> Array:
    """Whether most values of each line come again at some fixed distance."""
    lines = lines[:, _middle(lines.shape[1], _STRETCH)]
    half = lines.shape[1] // 2
    if np.count_nonzero(np.diff(np.sort(lines)) == 0) < len(lines) * half / 3:
        return np.zeros(len(lines), bool)
    shifted = sliding_window_view(lines, half, axis=1)
    first = shifted[:, :1]
    again = ((shifted[:, 1:] == first) & (first != 0)).sum(axis=2).max(axis=1)
    return np.asarray(again >= max(4, 0.75 * half))


def _follows_a_recurrence(lines: Array) -> Array:
    """Whether each value follows from those before it, as in waves, windows and smooth curves."""
    lines = lines[:, _middle(lines.shape[1], _STRETCH)]
    order = min(12, lines.shape[1] // 4)
    windows = sliding_window_view(lines, order + 1, axis=1)
    windows = windows - windows.mean(axis=1, keepdims=True)
    # The last entry of R is what least squares leaves of the last column.
    unexplained = np.abs(np.asarray(np.linalg.qr(windows, mode="r"))[:, -1, -1])
    is_dense = np.count_nonzero(lines, axis=1) > 2 * order
    return np.asarray(is_dense & (unexplained < _NOISE * np.linalg.norm(windows[..., -1], axis=1)))


def _is_smooth(lines: Array) -> Array:
    """In a short type, a slow wave stands out from its rounding only in long strides."""
    strides = lines[:, :: max(1, lines.shape[1] // _STRETCH)]
    return np.asarray(_follows_a_recurrence(lines) | _follows_a_recurrence(strides))


_PATTERNS: dict[str, Callable[[_Sample], bool]] = {
    "it is sparse or banded": _is_sparse,
    "it holds only two values, or whole numbers": _is_a_code,
    "its rows or columns add up to 1": _is_an_average,
    "its rows or columns are orthogonal": _is_orthogonal,
    "it is symmetric, or constant along its diagonals": _has_symmetry,
    "its rows or columns are sorted": lambda sample: sample.either_way(_is_sorted),
    "its rows or columns fall away from one peak": lambda sample: sample.either_way(_has_one_peak),
    "its rows or columns repeat themselves": lambda sample: sample.either_way(_repeats),
    "it holds waves or smooth curves": lambda sample: sample.either_way(_is_smooth),
    "its rows or columns are mirrored": lambda sample: sample.either_way(_is_mirrored),
}
_JUDGE = Blockwise("quantize.pattern", 2, _judge, exact=False)
