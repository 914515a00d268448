"""Runs a model on samples, to round its weights better and to find the bits that each needs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

import arena
from arena._graph.data import Array, Memo, read
from arena._graph.io.message import Serialized
from arena._host.files import Progress
from arena.onnx.quantization._blocks import Rounded
from arena.onnx.quantization._compensation import Gram, compensate
from arena.onnx.quantization._ranking import Upgrade, costs_of, upgrades_in_order
from arena.onnx.quantization._samples import Feed
from arena.onnx.quantization._scratch import Place, Scratch
from arena.onnx.quantization._selection import Weight, feeds_for, nearest, weights_of
from arena.onnx.quantization._settings import Settings
from arena.onnx.quantization._stages import Observer, Run, run_in_stages
from arena.onnx.quantization._trials import Comparison, Copies, Kernels, Operand

__all__ = ["Calibration", "Choice", "Kernels", "Rounded", "Weight", "calibrate"]

Identify = Callable[[Weight], str]
_Plan = dict[Weight, Rounded]  # The other weights stay floats.

_GUIDED_TRIALS = 4  # After these, the search stops trusting its forecasts and halves its range.
_CLOSE = 0.005  # It ends this near the smallest size that may hold, as a share of the size.


class Choice(NamedTuple):
    """What the samples said about one weight."""

    bits: int | None  # None leaves it as floats.
    detail: str
    compensated: Rounded | None  # None rounds it to nearest.


@dataclasses.dataclass
class Calibration:
    """The choices, under labels by which another copy of the model finds them."""

    choices: dict[str, Choice]
    error: float | None  # None if the model has no float output.
    identify: Identify

    def choices_for(self, weights: Sequence[Weight]) -> list[Choice | None]:
        return [self.choices.get(label) for label in _labels(weights, self.identify)]


def _labels(weights: Iterable[Weight], identify: Identify) -> Iterator[str]:
    seen = Counter[str]()
    for identity in map(identify, weights):
        seen[identity] += 1
        yield f"{identity}#{seen[identity]}"


def calibrate(
    ctx: arena.Context,
    model: Serialized,
    settings: Settings,
    progress: Progress | None = None,
    *,
    identify: Identify = lambda weight: weight.name,
    kernels: Kernels | None = None,
    memo: Memo = read,
) -> Calibration:
    """Decide on each weight of `model`, which stays as it is. Only the result's blobs are left.

    `kernels` are those that will run the result, if not onnxruntime's. Raises ValueError if the
    samples do not fit, or if the tolerance cannot be met.
    """
    # The bits of a factorisation depend on the number of threads.
    limit = threadpool_limits(1, "blas")
    with ctx.speculate() as checkpoint, limit, np.errstate(all="ignore"):
        copies = Copies(ctx, model, settings)
        feeds = feeds_for(copies.program, settings)
        weights = weights_of(copies.program, settings, memo)
        search = _Search(ctx, copies, weights, feeds, settings, kernels, progress)
        choices, error = search.run()
        labels = zip(_labels(weights, identify), weights, strict=True)
        found = {label: choices[weight] for label, weight in labels if weight in choices}
        copies.program.release()
        ctx.gc(found)
        ctx.commit(checkpoint)
    return Calibration(found, error, identify)


class _Search:
    def __init__(
        self,
        ctx: arena.Context,
        copies: Copies,
        weights: list[Weight],
        feeds: list[Feed],
        settings: Settings,
        kernels: Kernels | None,
        progress: Progress | None,
    ) -> None:
        self._ctx, self._copies, self._settings = ctx, copies, settings
        self._kernels, self._progress = kernels, progress
        self._weights = [weight for weight in weights if not weight.reason_to_leave]
        self._feeds = feeds
        self._expected: dict[tuple[int, int], arena.Blob] = {}
        self._done = 0.0

    def run(self) -> tuple[dict[Weight, Choice], float | None]:
        settings, tolerance = self._settings, self._settings.tolerance
        share = 1 if tolerance is None else 0.4
        outcomes = {weight: nearest(weight, settings, read) for weight in self._weights}
        plain = {weight: rounded for weight, (_, rounded) in outcomes.items() if rounded}
        compensated = self._compensate(plain, self._phase(0.7 * share))
        if not self._expected and tolerance is not None:
            raise ValueError("tolerance needs an output of floats to measure, and there is none")

        plan, error = plain | compensated, None
        if self._expected:
            error = self._measure(plan, self._phase(0.15 * share))
            if compensated and (other := self._measure(plain, self._phase(0.15 * share))) <= error:
                plan, compensated, error = plain, {}, other
        choices = {
            weight: Choice(rounded.bits, outcomes[weight][0].detail, compensated.get(weight))
            for weight, rounded in plan.items()
        }
        if tolerance is not None and error is not None and error > tolerance:
            upgrades, error = self._upgrade(plan, error, tolerance)
            for weight, bits, _, _ in upgrades:
                choices[weight] = Choice(bits, "the tolerance needs it", None)
        return choices, error

    def _compensate(self, plain: _Plan, progress: Callable[[float], None]) -> _Plan:
        """Run the float model, keep its outputs, and round each matrix once it is passed."""
        ctx = self._ctx
        with contextlib.closing(Scratch(ctx)) as codes, contextlib.closing(Scratch(ctx)) as outputs:
            with ctx.speculate():
                model, operands = self._copies.with_floats({w: w.rows for w in plain})
                observer = _Compensator(operands, plain, self._settings, codes, outputs)
                run_in_stages(ctx, model, self._runs(), observer, progress)
                observer.finish()
            codes.finish()
            outputs.finish()
            self._expected = {key: outputs.blob(place) for key, place in observer.outputs.items()}
            return {
                weight: Rounded(codes.blob(first), codes.blob(second), plain[weight].bits, error)
                for weight, (first, second, error) in observer.compensated.items()
            }

    def _upgrade(self, plan: _Plan, error: float, tolerance: float) -> tuple[list[Upgrade], float]:
        """The fewest upgrades of the ranking with which the tolerance holds, and their error."""
        upgrades: list[Upgrade] = []
        if plan:
            arguments = self._feeds, self._expected, self._phase(0.3)
            costs = costs_of(self._ctx, self._copies, plan, *arguments)
            upgrades = upgrades_in_order(plan, costs, self._settings)
            surprise = error / (costs.sum(axis=0).max() ** 0.5 or 1)
        size = sum(weight.nbytes_at(each.bits, self._settings) for weight, each in plan.items())
        sizes = [*itertools.accumulate((each.nbytes for each in upgrades), initial=size)]
        errors, fails, holds = {0: error}, 0, len(upgrades)
        while holds - fails > 1 and sizes[holds] - sizes[fails + 1] > _CLOSE * sizes[holds]:
            count = (fails + holds) // 2
            if len(errors) <= _GUIDED_TRIALS and np.isfinite(surprise):
                foreseen = (upgrades[n - 1].error * surprise for n in range(fails + 1, holds))
                count = min(holds - 1, fails + 1 + sum(each > tolerance for each in foreseen))
            errors[count] = self._try(plan, upgrades[:count])
            surprise = errors[count] / (upgrades[count - 1].error or 1)
            fails, holds = (fails, count) if errors[count] <= tolerance else (count, holds)
        error = errors[holds] if holds in errors else self._try(plan, upgrades)
        if error > tolerance:
            raise ValueError(
                f"tolerance={tolerance:g} cannot be met: even with all weights as floats, the "
                f"outputs differ by {error:.3g}. Raise the tolerance."
            )
        return upgrades[:holds], error

    def _try(self, plan: _Plan, upgrades: Sequence[Upgrade]) -> float:
        with self._ctx.speculate():
            trial = dict(plan)
            for weight, bits in {each.weight: each.bits for each in upgrades}.items():
                del trial[weight]
                if bits and (rounded := weight.rounded(bits, self._settings, read)):
                    trial[weight] = rounded
            return self._measure(trial, self._phase((1 - self._done) / 4))

    def _measure(self, plan: _Plan, progress: Callable[[float], None]) -> float:
        """One trial. onnxruntime's kernels compute what floats of the same values would."""
        comparison, kernels = Comparison(self._expected), self._kernels
        has_random = self._copies.program.main.has_random
        if not (plan or kernels or has_random):
            return 0.0  # It is the model itself. In float16, parts that are cut otherwise differ.
        with self._ctx.speculate():
            if kernels:
                model = self._copies.with_codes(plan, kernels)
            else:
                rows = {w: plan[w].values(w.rows) if w in plan else w.rows for w in self._weights}
                model, _ = self._copies.with_floats(rows)
            configure = kernels.configure if kernels else None
            # Sessions of one process start from the same seed, which would hide random nodes.
            runs = [Run(-1, self._feeds[0])] * has_random + self._runs()
            run_in_stages(self._ctx, model, runs, comparison, progress, configure)
        return comparison.error

    def _runs(self) -> list[Run]:
        return [Run(sample, feed) for sample, feed in enumerate(self._feeds)]

    def _phase(self, share: float) -> Callable[[float], None]:
        start, self._done = self._done, self._done + share

        def report(fraction: float) -> None:
            if self._progress:
                self._progress(int(1000 * (start + share * fraction)), 1000)

        return report


class _Compensator(Observer):
    def __init__(
        self,
        operands: Mapping[str, Operand],
        plain: _Plan,
        settings: Settings,
        codes: Scratch,
        outputs: Scratch,
    ) -> None:
        # Errors that cancel in a product would only harm the rows that a Gather takes.
        self._weights = {
            name: weight
            for name, (weight, _) in operands.items()
            if plain[weight].bits == settings.bits and not any(u.is_table for u in weight.uses)
        }
        self._unpassed = Counter({weight: len(weight.uses) for weight in self._weights.values()})
        self._grams: dict[Weight, Gram] = {}
        self._plain, self._block = plain, settings.block
        self._codes_file, self._outputs_file = codes, outputs
        self.compensated: dict[Weight, tuple[Place, Place, float]] = {}
        self.outputs: dict[tuple[int, int], Place] = {}

    def wants_operand(self, node: NodeProto) -> bool:
        return node.op_type in ("MatMul", "Gemm") and node.input[1] in self._weights

    def operand(self, node: NodeProto, array: Array) -> None:
        weight = self._weights[node.input[1]]
        width = weight.rows.shape[1]
        if weight not in self._grams:
            self._grams[weight] = Gram(width, self._block)
        is_transposed = any(each.name == "transA" and each.i for each in node.attribute)
        self._grams[weight].add(array.T if is_transposed else array.reshape(-1, width))

    def output(self, run: Run, index: int, array: Array) -> None:
        self.outputs[run.sample, index] = self._outputs_file.append(array)

    def passed(self, nodes: Sequence[NodeProto]) -> None:
        for node in filter(self.wants_operand, nodes):
            weight = self._weights[node.input[1]]
            self._unpassed[weight] -= 1
            if not self._unpassed[weight] and weight in self._grams:
                self._round(weight)

    def finish(self) -> None:
        """Round the weights that have further uses in a loop."""
        for weight in list(self._grams):
            self._round(weight)

    def _round(self, weight: Weight) -> None:
        gram = self._grams.pop(weight)
        if found := compensate(weight.rows, gram, self._plain[weight], self._block):
            places = map(self._codes_file.append, (found.codes, found.scales))
            self.compensated[weight] = next(places), next(places), found.error
