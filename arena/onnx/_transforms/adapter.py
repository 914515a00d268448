"""Adds the deltas of a LoRA adapter to the weights, lazily."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

import numpy as np

import arena
from arena._graph.data import Data, Memo, read, to_blob
from arena._graph.program import Program
from arena._graph.weights import are_equal, stored
from arena._host.files import StrPath
from arena.onnx._transforms.modules import Modules, Path, Weight
from arena.onnx._transforms.peft import Delta, read_adapter


class _Target(NamedTuple):
    """A weight, and how it lies against the module's, which has a row for each output or index."""

    weight: Weight
    is_flipped: bool

    def rows(self) -> Data:
        return self.weight.data.T if self.is_flipped else self.weight.data


def merge_program(program: Program, folder: StrPath, scale: float = 1.0, memo: Memo = read) -> None:
    """The pass. Raises ValueError for a delta that has no weight, or several."""
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number, not {scale!r}")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    if program.is_for_training:
        raise ValueError("the model is made for training, which updates its weights itself")
    deltas = read_adapter(program.ctx, folder)
    try:
        changes = _Matcher(program, memo).changes(deltas)
    except arena.ArenaError:
        raise
    except ValueError as error:
        raise ValueError(f"{folder}: {error}") from None
    for weight, terms in changes.items():
        _store(weight, _merged(program.ctx, weight, terms, float(scale)))
        for alias in weight.aliases:
            if alias not in changes:
                _store(alias, alias.data)


class _Matcher:
    def __init__(self, program: Program, memo: Memo) -> None:
        self._ctx, self._memo = program.ctx, memo
        self._modules = Modules(program)
        self._by_size: dict[tuple[bool, int], list[Weight]] = {}
        for weight in self._modules.weights.values():
            for is_table in weight.is_flipped:
                if is_table or weight.is_renamed:
                    self._by_size.setdefault((is_table, weight.data.size), []).append(weight)

    def changes(self, deltas: list[Delta]) -> dict[Weight, list[tuple[Delta, bool]]]:
        """The deltas of each weight, and whether it is flipped against each."""
        changes: dict[Weight, list[tuple[Delta, bool]]] = {}
        owners: dict[Path, Delta] = {}
        for delta in deltas:
            path, weights = self._modules.find(delta.module)
            if (other := owners.setdefault(path, delta)) is not delta:
                raise ValueError(
                    f"{other.module!r} and {delta.module!r} both fit {'.'.join(path)!r}, "
                    "so one of them has no weight in the model"
                )
            for weight, is_flipped in self._targets(delta, path, weights):
                terms = changes.setdefault(weight, [])
                if not any(self._is_repeat(delta, earlier) for earlier, _ in terms):
                    terms.append((delta, is_flipped))
        return changes

    def _targets(self, delta: Delta, path: Path, weights: list[Weight]) -> list[_Target]:
        """The module's weight, and every copy of it that the exporter made."""
        first, *others = (_checked_target(delta, weight) for weight in weights)
        if not all(self._is_copy(first, other) for other in others):
            names = ", ".join(repr(weight.value.name) for weight in weights)
            raise ValueError(f"{delta.module!r} fits several weights: {names}")
        later = self._modules.of_later_calls(path)
        likely = [_target(delta, weight) for weight in later if weight.is_renamed]
        # The output layer and the table that it is tied to, if an exporter has parted them.
        if delta.is_table or first.weight.is_renamed:
            tied = self._by_size.get((not delta.is_table, first.weight.data.size), [])
            likely += (_Target(weight, weight.is_flipped[not delta.is_table]) for weight in tied)
        targets = {target.weight: target for target in (first, *others)}
        for target in likely:
            if target.weight not in targets and self._is_copy(first, target):
                targets[target.weight] = target
        return list(targets.values())

    def _is_copy(self, first: _Target, other: _Target) -> bool:
        with self._ctx.speculate():
            return are_equal(self._ctx, first.rows(), other.rows(), self._memo)

    def _is_repeat(self, delta: Delta, earlier: Delta) -> bool:
        """With `ensure_weight_tying`, PEFT saves the one delta of a tied table twice."""
        if delta.is_table == earlier.is_table or delta.scale != earlier.scale:
            return False
        with self._ctx.speculate():
            pairs = zip(delta.factors(), earlier.factors(), strict=True)
            return all(are_equal(self._ctx, *pair, self._memo) for pair in pairs)


def _target(delta: Delta, weight: Weight) -> _Target:
    """The graph knows the layout best: a square weight's shape cannot tell it."""
    return _Target(weight, weight.is_flipped.get(delta.is_table, delta.is_flipped))


def _checked_target(delta: Delta, weight: Weight) -> _Target:
    name = weight.value.name
    if weight.problem:
        raise ValueError(f"the weight {name!r} of {delta.module!r} {weight.problem}")
    target = _target(delta, weight)
    shape = weight.data.shape[:: -1 if target.is_flipped else 1]
    if shape != delta.shape:
        raise ValueError(
            f"{delta.module!r} has a delta of {[*delta.shape]}, and its weight {name!r} is "
            f"{[*shape]}. The adapter may be for another model."
        )
    return target


def _merged(
    ctx: arena.Context, weight: Weight, terms: list[tuple[Delta, bool]], scale: float
) -> arena.Blob:
    total, dtype = to_blob(ctx, weight.data), weight.data.dtype
    for delta, is_flipped in terms:
        if delta.base is not None:
            total = (delta.base.T if is_flipped != delta.is_flipped else delta.base).astype(dtype)
    wide = np.float64 if dtype == np.float64 else np.float32
    total = total.astype(wide)
    for delta, is_flipped in terms:
        left, right = (factor.astype(wide) for factor in delta.factors())
        left = left * (scale * delta.scale)
        total = total + (right.T @ left.T if is_flipped else left @ right).reshape(total.shape)
    return total.astype(dtype)


def _store(weight: Weight, data: Data) -> None:
    if constant := stored(weight.value):
        constant.replace_data(data)
    else:
        weight.value.become(data)
