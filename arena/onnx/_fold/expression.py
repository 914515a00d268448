"""Judges and computes constant expressions: pending nodes that are joined by what they read.

A node alone cannot be judged. Each of three Slices of one weight would add to the model, and all
three together add nothing. So an expression is first taken as folded in full; while it grows the
model by too much, the node that is most to blame is put back, and its operands are stored in place
of its results. All that goes by inferred sizes. Only then is anything computed, in a speculation
that is rolled back if the values or their true sizes change the verdict.
"""

from __future__ import annotations

import ctypes
import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator

import arena
from arena._host.folding import Refusal
from arena.onnx._fold import layout
from arena.onnx._fold.evaluate import NON_FINITE, Evaluator
from arena.onnx._graph.data import Data, bits_of, bytes_of, describe, is_finite, is_float, is_tensor
from arena.onnx._graph.ir import TINY, Body, Op, Value

_WEIGHT = 256  # A tensor of so many elements has a small type on purpose.
_COLLECT_BYTES = 4 << 20


def expressions(body: Body) -> Iterator[list[Op]]:
    """The pending nodes of `body` in groups, each in running order."""
    leaders: dict[object, object] = {}

    def find(item: object) -> object:
        while (leader := leaders.setdefault(item, item)) is not item:
            leaders[item] = item = leaders[leader]
        return item

    pending = [op for op in body.ops if op.pending]
    for op in pending:
        for value in op.reads:
            if value.producer or (value.nbytes or 0) > TINY:
                leaders[find(value.producer or value)] = find(op)
    groups: dict[object, list[Op]] = {}
    for op in pending:
        groups.setdefault(find(op), []).append(op)
    return iter(groups.values())


class Expression:
    """One group of pending nodes, and the constants at its roots."""

    def __init__(self, ops: list[Op], evaluate: Evaluator, advance: Callable[[], None]) -> None:
        self._ops, self._evaluate, self._advance = ops, evaluate, advance
        self._judge, self._ctx = evaluate.judge, evaluate.ctx
        self._reads = Counter(value for op in ops for value in op.reads)
        results = [value for op in ops for value in op.results]
        self._roots = [value for value in self._reads if value.data is not None]
        self._sizes = {value: value.nbytes or 0 for value in (*self._roots, *results)}
        # What a node outside the expression reads must be there afterwards.
        self._wanted = [value for value in results if value.uses > self._reads[value]]
        body = results[0].body
        self._freed = {
            value
            for value in self._roots
            if self._reads[value] == (value.uses if value.body is body else value.readers)
        }
        self._not_tensors: set[Value] = set()
        self._failed: dict[Op, Refusal] = {}

    def fold(self) -> bool:
        """Fold what pays. Returns whether another sweep could learn from the results."""
        stored, left, growth = self._plan()
        unsized = {value for value in self._sizes if value.nbytes is None}
        while stored:
            with self._ctx.speculate() as checkpoint:
                known = self._compute(stored)
                planned = stored
                stored, left, growth = self._plan()
                if stored and stored.keys() <= planned.keys() & known.keys():
                    self._ctx.commit(checkpoint)
                    for value in stored:
                        value.become(known[value])
                    self._judge.charge(growth)
                    break
        for op in self._ops:
            op.pending, op.refusal = False, left.get(op)
            self._advance()
        return any(
            value in unsized or self._sizes[value] <= TINY or value.is_captured for value in stored
        )

    def _weight(self, value: Value) -> int:
        return size if (size := self._sizes[value]) > TINY else 0

    def _plan(self) -> tuple[dict[Value, None], dict[Op, Refusal | None], int]:
        """The results to store, the nodes that stay, and the bytes by which the model grows."""
        forced = self._judge.policy.force
        blame, barred = self._survey()
        stored: dict[Value, None] = {}
        left: dict[Op, Refusal | None] = {}
        freed = set(self._freed)
        growth = -sum(map(self._weight, freed))
        growth -= sum(self._weight(v) for op in self._ops if op.type in forced for v in op.results)
        order = {op: index for index, op in enumerate(self._ops)}
        queue: list[tuple[float, int]] = []

        def keep(value: Value) -> int:
            """Make sure that a value is there at run time. Returns the bytes that this adds."""
            op = value.producer
            if value in freed:
                freed.remove(value)
            elif op is None or op in left or value in stored:
                return 0
            else:
                stored[value] = None
                must = op in barred or value in self._not_tensors
                if must or (op.type not in forced and self._weight(value)):
                    heapq.heappush(queue, (-math.inf if must else -blame[value], order[op]))
            return self._weight(value)

        growth += sum(map(keep, self._wanted))
        widens = any(_widens(op) and op.type not in forced for op in self._ops)
        allowed = 0 if widens else self._judge.remaining
        while queue and (growth > allowed or queue[0][0] == -math.inf):
            priority, index = heapq.heappop(queue)
            op = self._ops[index]
            if op in left:
                continue
            if op in barred:
                left[op] = barred[op]
            elif priority == -math.inf:
                left[op] = Refusal("unsupported", "a sequence or an optional cannot be stored")
            elif widens:
                left[op] = Refusal("quantised", "a weight would be stored in a wider type")
            else:
                left[op] = self._judge.too_big(growth)
            for value in op.results:
                if value in stored:
                    del stored[value]
                    growth -= self._weight(value)
            growth += sum(map(keep, op.reads))
        return stored, left, growth

    def _survey(self) -> tuple[dict[Value, float], dict[Op, Refusal | None]]:
        """By how much each result outweighs its share of the roots; and what cannot be folded."""
        share: dict[Value, float] = {value: self._weight(value) for value in self._freed}
        barred: dict[Op, Refusal | None] = {}
        for op in self._ops:
            reads, results = op.reads, op.results
            total = sum(share.get(value, 0) / self._reads[value] for value in reads)
            share.update((value, total / len(results)) for value in results)
            if any(value.producer in barred for value in reads):
                barred[op] = None
            elif op in self._failed:
                barred[op] = self._failed[op]
            elif _marks_quantisation(op) and op.type not in self._judge.policy.force:
                barred[op] = Refusal("quantised", "quantised weights stay quantised")
        return {value: self._sizes[value] - part for value, part in share.items()}, barred

    def _compute(self, wanted: dict[Value, None]) -> dict[Value, Data]:
        """The values of `wanted`, but for those that fail. Intermediates are freed on the way."""
        ops = self._ancestors(list(wanted))
        remaining = Counter(value for op in ops for value in op.reads)
        stored_bytes = sum(self._sizes[value] for value in self._roots)
        known: dict[Value, Data] = {}
        unchecked: set[Op] = set()  # Lazy arithmetic, whose results nobody has seen.
        garbage = 0
        for op in ops:
            reads = op.reads
            if all(value.data is not None or value in known for value in reads):
                try:
                    results = self._evaluate(op, known, stored_bytes)
                except Refusal as refusal:
                    # Without the traceback, whose frames hold the operands.
                    self._failed[op] = Refusal(refusal.reason, refusal.detail)
                else:
                    for value, data in zip(op.results, results, strict=True):
                        known[value] = data
                        self._learn(value, data)
                        if _is_stored_blob(data):
                            garbage += self._sizes[value]
                    if self._may_overflow(op, known):
                        unchecked.add(op)
            for value in reads:
                remaining[value] -= 1
                if not remaining[value] and value not in wanted:
                    known.pop(value, None)
            if garbage >= _COLLECT_BYTES:
                self._ctx.gc(list(known.values()))
                _trim_heap()
                garbage = 0
        if unchecked:
            self._check_finite([value for value in wanted if value in known], known, unchecked)
        return known

    def _learn(self, value: Value, data: Data) -> None:
        if is_tensor(data):
            value.dtype, value.shape = describe(data)
            self._sizes[value] = bytes_of(data)
        else:
            self._not_tensors.add(value)

    def _may_overflow(self, op: Op, known: dict[Value, Data]) -> bool:
        if (
            op.kind in layout.KERNELS
            or op.kind == "Identity"
            or op.type in self._judge.policy.force
        ):
            return False
        return any(is_float(v.dtype) and getattr(known[v], "operands", None) for v in op.results)

    def _check_finite(
        self, values: list[Value], known: dict[Value, Data], suspects: set[Op]
    ) -> None:
        """Stream once through each result of lazy arithmetic."""
        tainted = set(suspects)
        for op in self._ops:
            if any(value.producer in tainted for value in op.reads):
                tainted.add(op)
        bad = [v for v in values if v.producer in tainted and not is_finite(known[v])]
        ops = self._ancestors(bad)
        roots = {value for op in ops for value in op.reads if value.data is not None}
        fills = [op.attrs.get("value") for op in ops if op.kind == "ConstantOfShape"]
        if all(is_finite(value.data) for value in roots) and is_finite(fills):
            self._failed |= {op: Refusal("non-finite", NON_FINITE) for op in ops if op in suspects}

    def _ancestors(self, values: list[Value]) -> list[Op]:
        needed = {value.producer for value in values}
        for op in reversed(self._ops):
            if op in needed:
                needed.update(value.producer for value in op.reads)
        return [op for op in self._ops if op in needed]


def _trim_heap() -> None:
    """glibc keeps tens of megabytes of the libraries' freed temporaries unless it is told."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _is_stored_blob(data: Data) -> bool:
    blob = getattr(data, "blob", data)
    return isinstance(blob, arena.Blob) and not blob.operands


def _marks_quantisation(op: Op) -> bool:
    """Runtimes look for this node in front of an operator, to run that in integers."""
    return op.kind == "DequantizeLinear" and (_widens(op) or op.result.uses > op.result.is_output)


def _widens(op: Op) -> bool:
    """Whether it gives a weight a wider type. Integers of 32 bits are indices, not weights."""
    if op.kind not in ("Cast", "CastLike", "DequantizeLinear"):
        return False
    x, y = op.reads[0], op.result
    if not (x.dtype and y.dtype) or x.dtype == x.dtype.BOOL:
        return False
    if not (is_float(y.dtype) or (y.dtype.is_integer() and bits_of(x.dtype) < 32)):
        return False
    is_wider = op.kind == "DequantizeLinear" or bits_of(y.dtype) > bits_of(x.dtype)
    return is_wider and math.prod(x.static_shape or ()) >= _WEIGHT
