"""Judges and computes constant expressions: pending nodes that are joined by what they read.

`_host.selection` chooses how much of one to fold, by inferred sizes. Only then is anything
computed, in a speculation that is rolled back if the values or their true sizes change the verdict.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

import arena
from arena._graph.data import (
    Data,
    Type,
    bytes_for,
    bytes_of,
    describe,
    is_float,
    is_tensor,
    read,
)
from arena._graph.ir import TINY, Body, Op, Value
from arena._host import c_heap
from arena._host.folding import Refusal
from arena._host.selection import Candidate, Selection, ancestors, groups, select
from arena.onnx._fold import layout
from arena.onnx._fold.evaluate import NON_FINITE, Evaluator
from arena.onnx._fold.opsets import can_hold
from arena.onnx._fold.questions import is_finite

_WEIGHT = 256  # A tensor of so many elements has a small type on purpose.
_COLLECT_BYTES = 4 << 20

# These give finite results for finite operands, so nobody needs to look.
_ALWAYS_FINITE = frozenset(
    {"Abs", "Ceil", "Floor", "Identity", "Max", "Min", "Neg", "ReduceMax", "ReduceMin", "Relu"}
    | {"Round", "Sigmoid", "Sign", "Tanh", "Where", *layout.KERNELS}
)


def expressions(body: Body) -> list[list[Op]]:
    """The pending nodes of `body` in groups, each in running order."""

    def links(op: Op) -> list[Op | Value]:
        return [v.producer or v for v in op.reads if v.producer or (v.nbytes or 0) > TINY]

    return groups([op for op in body.ops if op.pending], links)


class Expression:
    """One group of pending nodes, and the constants at its roots."""

    def __init__(self, ops: list[Op], evaluate: Evaluator, advance: Callable[[], None]) -> None:
        self._evaluate, self._advance = evaluate, advance
        self._judge, self._ctx = evaluate.judge, evaluate.ctx
        self._steps = {op: Candidate(op.type, op.reads, op.results) for op in ops}
        reads = Counter(value for step in self._steps.values() for value in step.reads)
        self._results = [value for step in self._steps.values() for value in step.results]
        self._roots = [value for value in reads if value.data is not None]
        self._sizes = {value: value.nbytes or 0 for value in (*self._roots, *self._results)}
        self._unsized = {value for value in self._results if value.nbytes is None}
        # What a node outside the expression reads must be there afterwards.
        self._wanted = [value for value in self._results if value.uses > reads[value]]
        self._body = body = self._results[0].body
        self._freed = {
            value
            for value in self._roots
            if reads[value] == (value.uses if value.body is body else value.readers)
        }
        self._not_tensors: set[Value] = set()
        self._widens = False
        self._barred = {
            op: Refusal("quantised", "quantised weights stay quantised")
            for op in ops
            if _marks_quantisation(op) and op.type not in self._judge.policy.force
        }
        for op, step in self._steps.items():
            if op.schema and not op.bodies and not self._unsized.isdisjoint(step.results):
                self._estimate(op)

    def fold(self) -> bool:
        """Fold what pays. Returns whether another sweep could learn from the results."""
        chosen = self._select()
        while chosen.stored:
            with self._ctx.speculate() as checkpoint:
                planned = chosen.stored.keys()
                known, suspects = self._compute(chosen.stored)
                chosen = self._select()
                is_computed = chosen.stored and chosen.stored.keys() <= planned & known.keys()
                if is_computed and self._stays_finite([*chosen.stored], known, suspects):
                    self._ctx.commit(checkpoint)
                    break
            chosen = self._select()
        for op in self._steps:
            op.pending = False
            op.refusal = self._refusal(op, chosen.left[op]) if op in chosen.left else None
        for value in chosen.stored:
            value.become(known[value])
        self._judge.charge(chosen.growth if chosen.stored else 0)
        for _ in self._steps:
            self._advance()
        return any(
            value in self._unsized or self._sizes[value] <= TINY or value.is_captured
            for value in chosen.stored
        )

    def _estimate(self, op: Op) -> None:
        """A shape that is not proven still keeps a huge result from being computed."""
        facts = self._evaluate.inference.infer(op, op.inputs)
        for value, (dtype, shape) in zip(op.outputs, facts, strict=False):
            lengths = [d for d in shape or () if isinstance(d, int)]
            if value and dtype and shape and len(lengths) == len(shape):
                self._sizes[value] = bytes_for(dtype, lengths)

    def _select(self) -> Selection[Op, Value]:
        self._widens = self._widens_a_weight()
        return select(
            self._steps,
            sizes={value: size if size > TINY else 0 for value, size in self._sizes.items()},
            wanted=self._wanted,
            freed=self._freed,
            allowed=0 if self._widens else self._judge.remaining,
            forced=self._judge.policy.force,
            barred=self._barred,
            unstorable={value for value in self._results if self._obstacle(value)},
        )

    def _obstacle(self, value: Value) -> str:
        """Why a result cannot become a constant."""
        if value in self._not_tensors:
            return "a sequence or an optional cannot be stored"
        if value.dtype and not can_hold(self._body, value.dtype):
            return f"its graph or function has no Constant of type {value.dtype}"
        return ""

    def _refusal(self, op: Op, growth: int | None) -> Refusal | None:
        if op in self._barred:
            return self._barred[op]
        if growth is None:
            obstacle = next(filter(None, map(self._obstacle, op.results)), None)
            return Refusal("unsupported", obstacle) if obstacle else None
        if self._widens:
            return Refusal("quantised", "a weight would be stored in a wider type")
        return self._judge.too_big(growth)

    def _widens_a_weight(self) -> bool:
        """Whether a node gives a weight a wider type than the one that the model stores it in."""
        stored_bits = {v: v.dtype.bitwidth for v in self._roots if v.dtype and _is_weight(v)}
        for op, step in self._steps.items():
            if behind := [stored_bits[value] for value in step.reads if value in stored_bits]:
                stored_bits.update(dict.fromkeys(step.results, min(behind)))
                dtype, is_forced = step.results[0].dtype, op.type in self._judge.policy.force
                if _widens(op) and dtype and dtype.bitwidth > min(behind) and not is_forced:
                    return True
        return False

    def _compute(self, wanted: dict[Value, None]) -> tuple[dict[Value, Data], set[Op]]:
        """The values of `wanted`, but for those that fail; and the lazy nodes that may overflow.

        Intermediates are freed on the way.
        """
        ops = ancestors(self._steps, wanted)
        remaining = Counter(value for op in ops for value in self._steps[op].reads)
        stored_bytes = sum(self._sizes[value] for value in self._roots)
        known: dict[Value, Data] = {}
        suspects: set[Op] = set()
        garbage = 0
        self._evaluate.begin_expression({*remaining})
        for op in ops:
            _, reads, values = self._steps[op]
            if all(value.data is not None or value in known for value in reads):
                try:
                    results = self._evaluate(op, known, stored_bytes)
                except Refusal as refusal:
                    # Without the traceback, whose frames hold the operands.
                    self._barred[op] = Refusal(refusal.reason, refusal.detail)
                else:
                    for value, data in zip(values, results, strict=True):
                        known[value] = data
                        self._learn(value, data)
                        if _is_stored_blob(data):
                            garbage += self._sizes[value]
                    if self._may_overflow(op, known):
                        suspects.add(op)
            for value in reads:
                remaining[value] -= 1
                if not remaining[value] and value not in wanted:
                    known.pop(value, None)
            if garbage >= _COLLECT_BYTES:
                self._ctx.gc(_blobs_in([*known.values()]))
                c_heap.trim()
                garbage = 0
        return known, suspects

    def _learn(self, value: Value, data: Data) -> None:
        if is_tensor(data):
            value.dtype, value.shape = describe(data)
            self._sizes[value] = bytes_of(data)
        else:
            self._not_tensors.add(value)

    def _may_overflow(self, op: Op, known: dict[Value, Data]) -> bool:
        if op.kind in _ALWAYS_FINITE or op.type in self._judge.policy.force:
            return False
        if op.kind == "Cast" and op.result.dtype == Type.FLOAT and op.reads[0].dtype != Type.DOUBLE:
            return False
        return any(is_float(v.dtype) and getattr(known[v], "operands", None) for v in op.results)

    def _stays_finite(
        self, values: list[Value], known: dict[Value, Data], suspects: set[Op]
    ) -> bool:
        """Stream once through each result of lazy arithmetic, and bar what spoils one."""
        if not suspects:
            return True
        tainted = set(suspects)
        for op, step in self._steps.items():
            if any(value.producer in tainted for value in step.reads):
                tainted.add(op)
        bad = [v for v in values if v.producer in tainted and not is_finite(known[v])]
        ops = ancestors(self._steps, bad)
        roots = {value for op in ops for value in op.reads if value.data is not None}
        fills = [op.attrs.get("value", 0.0) for op in ops if op.kind in ("ConstantOfShape", "Pad")]
        if not bad or not all(map(is_finite, [*(v.data for v in roots), *map(read, fills)])):
            return True
        self._barred |= {op: Refusal("non-finite", NON_FINITE) for op in ops if op in suspects}
        return False


def _blobs_in(data: Data) -> list[arena.Blob]:
    if type(data) is list:
        return [blob for item in data for blob in _blobs_in(item)]
    blob = getattr(data, "blob", data)
    return [blob] if isinstance(blob, arena.Blob) else []


def _is_stored_blob(data: Data) -> bool:
    blob = getattr(data, "blob", data)
    return isinstance(blob, arena.Blob) and not blob.operands


def _is_weight(value: Value) -> bool:
    return math.prod(value.static_shape or ()) >= _WEIGHT


def _marks_quantisation(op: Op) -> bool:
    """Runtimes look for this node in front of an operator, to run that in integers."""
    return op.type == "DequantizeLinear" and (_widens(op) or op.result.uses > op.result.is_output)


def _widens(op: Op) -> bool:
    """Whether it gives a big tensor a wider type. Integers of 32 bits are indices, not weights."""
    if op.type not in ("Cast", "CastLike", "DequantizeLinear") or not op.reads:
        return False
    x, y = op.reads[0], op.result
    if not (x.dtype and y.dtype) or x.dtype == Type.BOOL:
        return False
    if not (is_float(y.dtype) or (y.dtype.is_integer() and x.dtype.bitwidth < 32)):
        return False
    is_wider = op.type == "DequantizeLinear" or y.dtype.bitwidth > x.dtype.bitwidth
    return is_wider and _is_weight(x)
