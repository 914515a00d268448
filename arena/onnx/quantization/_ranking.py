"""Finds what each weight's rounding costs the outputs, and the order in which to undo it.

Each of a few runs adds a small share of every weight's rounding error, with a sign of its own.
The outputs then move by the sum of the weights' effects under those signs. Effects of different
weights are all but orthogonal, so the product of the movements in runs j and k is the sum of
sign[j] * sign[k] * cost over the weights. R runs give R * R / 2 such equations: the runs that are
needed grow with the square root of the number of weights.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

import arena
from arena._graph.data import Array, read
from arena.onnx.quantization._blocks import Rounded
from arena.onnx.quantization._samples import Feed
from arena.onnx.quantization._selection import Weight
from arena.onnx.quantization._settings import Settings
from arena.onnx.quantization._stages import Observer, Run, run_in_stages
from arena.onnx.quantization._trials import Copies

_PASSES = 10  # The runs together cost about so many passes over the samples.
_ELEMENTS = 1 << 15  # Of an output, that are looked at.


class Upgrade(NamedTuple):
    weight: Weight
    bits: int | None  # None for floats.
    nbytes: int  # That it adds.
    error: float  # Of the outputs, as foreseen with this upgrade and all before it.


def costs_of(
    ctx: arena.Context,
    copies: Copies,
    rounded: Mapping[Weight, Rounded],
    feeds: Sequence[Feed],
    expected: Mapping[tuple[int, int], arena.Blob],
    progress: Callable[[float], None],
) -> Array:
    """`[weights, outputs]`: the squared relative error that each weight alone would cause."""
    signs = _signs(len(rounded))
    count = min(len(feeds), max(1, _PASSES * len(feeds) // len(signs)))
    chosen = [at * len(feeds) // count for at in range(count)]
    # The error of 8 bits is small enough to act linearly, and shows in float16.
    shares = np.array([2.0 ** (each.bits - 8) for each in rounded.values()])
    numbers = {weight: number for number, weight in enumerate(rounded)}
    with ctx.speculate():
        model, operands = copies.with_floats({weight: weight.rows for weight in rounded})
        choices = {}
        for name, operand in operands.items():
            rows, number = operand.weight.rows, numbers[operand.weight]
            noise = (rounded[operand.weight].values(rows) - rows) * float(shares[number])
            moved = (operand.of(each) for each in (rows - noise, rows, rows + noise))
            choices[name] = number, dict(enumerate(moved, -1))
        weights = [{name: by[row[at]] for name, (at, by) in choices.items()} for row in signs]
        runs = [Run(sample, feeds[sample], each) for sample in chosen for each in weights]
        movements = _Movements(expected, len(signs))
        run_in_stages(ctx, model, runs, movements, progress)

    # The normal equations, over all pairs of runs.
    products = np.stack([movements.products(index) for index in sorted({i for _, i in expected})])
    sums = np.einsum("ojw,jw->wo", products @ signs, signs)
    costs = np.linalg.solve((signs.T @ signs) ** 2 + 1e-6 * np.eye(len(rounded)), sums)
    # Noise makes small costs negative, and tells how small a cost can be told from nothing.
    floor = np.maximum(-costs, 0).mean(axis=0) + 1e-12 * np.abs(costs).max(axis=0)
    costs = np.maximum(costs, floor)
    is_probed = np.isin(np.arange(len(costs)), [number for number, _ in choices.values()])
    costs[~is_probed] = costs[is_probed].mean(axis=0) if is_probed.any() else 1
    return np.asarray(costs / shares[:, None] ** 2)


def _signs(count: int) -> Array:
    """`[runs, weights]`. No two weights have the same signs, or opposite ones."""
    runs = max(12, math.ceil(math.sqrt(4 * count)))
    if count <= runs:
        return np.eye(count)
    drawn = np.random.default_rng(0).choice([-1.0, 1.0], (4 * count, runs))
    _, firsts = np.unique(drawn * drawn[:, :1], axis=0, return_index=True)
    return np.asarray(drawn[np.sort(firsts)[:count]].T)


class _Movements(Observer):
    """Gets the runs of one sample one after another."""

    def __init__(self, expected: Mapping[tuple[int, int], arena.Blob], runs: int) -> None:
        self._expected, self._runs = expected, runs
        self._products = {index: np.zeros((runs, runs)) for _, index in expected}
        self._sizes = dict.fromkeys(self._products, 0.0)
        self._open: dict[tuple[int, int], tuple[Array, Array, list[Array]]] = {}

    def products(self, index: int) -> Array:
        return self._products[index] / (self._sizes[index] or 1)

    def output(self, run: Run, index: int, array: Array) -> None:
        key = run.sample, index
        if (expected := self._expected.get(key)) is None or not expected.size:
            return
        if key not in self._open:
            size = expected.size
            places = np.sort(np.random.default_rng(0).choice(size, min(size, _ELEMENTS), False))
            with expected.context.speculate():
                values = read(expected.reshape(-1).take(places)).astype(np.float64)
            finite = np.isfinite(values)
            self._open[key] = places[finite], values[finite], []
        places, values, moves = self._open[key]
        found = array.reshape(-1)[places] if array.shape == expected.shape else values
        moves.append(np.nan_to_num(found - values, posinf=0, neginf=0))
        if len(moves) == self._runs:
            stacked, weight = np.stack(self._open.pop(key)[2]), expected.size / max(1, len(places))
            self._products[index] += weight * (stacked @ stacked.T)
            self._sizes[index] += weight * float(values @ values)


def upgrades_in_order(
    rounded: Mapping[Weight, Rounded], costs: Array, settings: Settings
) -> list[Upgrade]:
    """All the way to floats. Each helps the worst outputs most for its bytes."""
    weights, costs = list(rounded), costs.copy()
    bits = np.array([each.bits for each in rounded.values()])

    def growth(at: int) -> int:
        weight, now = weights[at], int(bits[at])
        after = weight.nbytes_at(8, settings) if now == 4 else weight.rows.nbytes
        return max(1, after - weight.nbytes_at(now, settings))

    growths, upgrades = np.array([growth(at) for at in range(len(weights))]), []
    while bits.any():
        totals = costs.sum(axis=0)
        urgency = (totals / (totals.max() or 1)) ** 2
        at = int(np.where(bits > 0, costs @ urgency / growths, -1).argmax())
        # Four more bits leave 1/256 of a squared error, but nothing makes up for that rest.
        bits[at], costs[at] = (8, costs[at] / 128) if bits[at] == 4 else (0, 0)
        error = math.sqrt(costs.sum(axis=0).max())
        upgrades.append(Upgrade(weights[at], int(bits[at]) or None, int(growths[at]), error))
        growths[at] = growth(at)
    return upgrades
