"""Keeps the time and memory of a fold in proportion to the model. Every check precedes the work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from arena import Blob
from arena._host.folding import Judge, Refusal

# What the constants behind a node pay for, and what is too little to count.
_STEPS_PER_STORED_BYTE, _FREE_STEPS = 1024, 1 << 22
_BYTES_PER_STORED_BYTE, _FREE_BYTES = 4, 256 << 10

# Beyond that, one node may take this much memory, and all nodes together that much.
_SPARE_BYTES_OF_NODE, _SPARE_BYTES_OF_MODEL = 16 << 20, 128 << 20


class Meter:
    """Counts what the current fold takes, and what the model's folds took beyond their share."""

    def __init__(self, judge: Judge) -> None:
        self._judge = judge
        self._spare_steps, self._spare_bytes = 2 * judge.policy.work, _SPARE_BYTES_OF_MODEL
        self.start("", 0, is_repeat=False)

    def start(self, operator: str, stored: int, *, is_repeat: bool) -> None:
        """Begin the fold of a node whose operands come from `stored` bytes of constants.

        A node is computed again if another one of its expression fails, and pays only once.
        """
        self.operator, self._stored, self._steps = operator, stored, 0
        self._is_free = is_repeat or operator in self._judge.policy.force

    def spend(self, steps: int) -> None:
        """Refuse arithmetic that takes too long."""
        if self._is_free:
            return
        self._steps += steps
        self._judge.check_work(self.operator, self._steps)
        excess = min(steps, self._steps - _FREE_STEPS - _STEPS_PER_STORED_BYTE * self._stored)
        if excess > self._spare_steps:
            raise Refusal("work", "earlier folds have used up the steps of so small a model")
        self._spare_steps -= max(0, excess)

    def spell_out(self, nbytes: int) -> None:
        """Refuse to hold or to scan tensors that dwarf the constants they come from."""
        excess = nbytes - _BYTES_PER_STORED_BYTE * self._stored - 2 * self._judge.remaining
        if excess <= _FREE_BYTES or self._is_free:
            return
        if excess > min(_SPARE_BYTES_OF_NODE, self._spare_bytes):
            raise Refusal(
                "work", f"it goes through {nbytes:,} bytes for {self._stored:,} of constants"
            )
        self._spare_bytes -= excess


class Recipe(NamedTuple):
    """What it costs to read any part of a lazy result."""

    steps: int  # As a tree: a step that is reached in two ways counts twice.
    largest: int  # The bytes of its largest step.


class Recipes:
    """Follows the lazy results of one expression."""

    def __init__(self) -> None:
        self._known: dict[int, Recipe] = {}

    def note(self, result: Blob, operands: Iterable[object]) -> Recipe:
        ids = {x.id for x in operands if isinstance(x, Blob)}
        parts = [Recipe(1, result.nbytes), *filter(None, map(self._known.get, ids))]
        steps = min(sum(part.steps for part in parts), 1 << 32)
        return self._known.setdefault(result.id, Recipe(steps, max(p.largest for p in parts)))

    def __len__(self) -> int:
        return len(self._known)
