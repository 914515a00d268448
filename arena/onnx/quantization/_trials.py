"""Copies of a model with other weights, and how far their outputs lie from its own."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import arena
from arena._graph.data import Array, Memo, Type, pieces, read
from arena._graph.from_proto import read_source
from arena._graph.io.message import Serialized, walk
from arena._graph.io.reading import Source
from arena._graph.ir import Body, Value
from arena._graph.program import Program
from arena._graph.to_proto import to_proto
from arena._graph.weights import uses_in
from arena.onnx.quantization._blocks import Rounded
from arena.onnx.quantization._nodes import replace_uses
from arena.onnx.quantization._selection import Weight
from arena.onnx.quantization._settings import Settings
from arena.onnx.quantization._stages import Observer, Run


class Kernels(NamedTuple):
    """How to run quantised nodes with other kernels than onnxruntime's."""

    lower: Callable[[Program, Memo], None]
    configure: Callable[[Any], object]  # Gets the options of each session.


class Operand(NamedTuple):
    """A constant that stands for a weight in a copy of the model."""

    weight: Weight
    is_transposed: bool

    def of(self, rows: arena.Blob) -> arena.Blob:
        return rows.T if self.is_transposed else rows


class Copies:
    """Makes copies of a model. Their blobs join the caller's checkpoint."""

    def __init__(self, ctx: arena.Context, model: Serialized, settings: Settings) -> None:
        self._ctx, self._model, self._settings = ctx, model, settings
        self.program = self._read()
        self._positions = {use.op: at for at, use in enumerate(uses_in(self.program))}

    def with_floats(
        self, rows: Mapping[Weight, arena.Blob]
    ) -> tuple[Serialized, dict[str, Operand]]:
        """The nodes read these rows directly. Also gives the operands outside functions."""
        with self._copy(rows) as (program, twins):
            found: dict[Value, Operand] = {}
            in_main = set(_standard_bodies(program.main))
            for number, (weight, twin) in enumerate(twins.items()):
                home = twin.uses[0].weight.body
                home = program.main if home in in_main else home
                for turned in False, True:
                    if uses := [u for u in twin.uses if u.is_flipped(u.chain[0]) == turned]:
                        operand = Operand(weight, turned)
                        value = Value(home, f"arena.{number}").become(operand.of(rows[weight]))
                        found[value] = operand
                        for use in uses:
                            use.op.inputs[0 if use.is_table else 1] = value
            model = to_proto(program)
            return model, {v.name: each for v, each in found.items() if v.body is program.main}

    def with_codes(self, rounded: Mapping[Weight, Rounded], kernels: Kernels) -> Serialized:
        with self._copy(rounded) as (program, twins):
            replace_uses(program, {twins[w]: each for w, each in rounded.items()}, self._settings)
            kernels.lower(program, read)
            return to_proto(program)

    @contextlib.contextmanager
    def _copy(
        self, weights: Mapping[Weight, object]
    ) -> Iterator[tuple[Program, dict[Weight, Weight]]]:
        program = self._read()
        uses = list(uses_in(program))
        try:
            yield (
                program,
                {w: w.with_uses([uses[self._positions[u.op]] for u in w.uses]) for w in weights},
            )
        finally:
            program.release()

    def _read(self) -> Program:
        program = read_source(_CopiedSource(self._ctx, self._model))
        program.prune()
        return program


def _standard_bodies(body: Body) -> Iterator[Body]:
    """Other operators, such as BeamSearch, may fail if a subgraph reads outer values."""
    yield body
    for op in body.ops:
        for inner in () if op.domain else op.bodies:
            yield from _standard_bodies(inner)


class _CopiedSource(Source):
    def __init__(self, ctx: arena.Context, model: Serialized) -> None:
        super().__init__(ctx, None)
        self.proto.CopyFrom(model.proto)
        weights = {id(weight.message): weight for weight in model.weights}
        for old, new in zip(walk(model.proto), walk(self.proto), strict=True):
            if weight := weights.get(id(old)):
                blob = self.blob(Type(new.data_type), tuple(new.dims), weight.data)
                self._weights[id(new)] = weight._replace(message=new, data=blob)


class Comparison(Observer):
    """Adds up the errors of each float output, against the outputs for each sample and index."""

    def __init__(self, expected: Mapping[tuple[int, int], arena.Blob]) -> None:
        self._expected = expected
        self._squares = {index: np.zeros(2) for _, index in expected}

    @property
    def error(self) -> float:
        """The largest relative RMS error of an output."""
        ratios = (_ratio(*squares.tolist()) for squares in self._squares.values())
        return math.sqrt(max(ratios, default=0))

    def output(self, run: Run, index: int, array: Array) -> None:
        if (expected := self._expected.get((run.sample, index))) is None:
            return
        if expected.shape != array.shape:
            self._squares[index][0] = math.inf
            return
        rest = array.reshape(-1)
        for piece in pieces(expected):
            self._squares[index] += _squares(rest[: piece.size], piece)
            rest = rest[piece.size :]


def _squares(found: Array, expected: Array) -> Sequence[float]:
    """Of the errors and of the values. What is not finite, such as a mask, has to stay as it is."""
    errors, values = found.astype(np.float64), expected.astype(np.float64)
    if not (finite := np.isfinite(values)).all():
        if not np.array_equal(errors[~finite], values[~finite], equal_nan=True):
            return math.inf, 0
        errors, values = errors[finite], values[finite]
    errors -= values
    return float(errors @ errors), float(values @ values)


def _ratio(errors: float, values: float) -> float:
    if not errors:
        return 0
    return errors / values if values and math.isfinite(errors) else math.inf
