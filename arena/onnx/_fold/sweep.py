"""The forward pass: infers shapes, simplifies and merges nodes, and finds the constant ones.

Results that are tiny are computed on the spot, since shapes depend on them. Any other constant
node is only marked as pending, to be judged with the whole expression that it is part of.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from arena._graph.attributes import attribute_key
from arena._graph.data import FLOATS, Array, Type
from arena._graph.ir import TINY, Body, Op, Reference, Value
from arena._graph.shapes import content_of
from arena._host.folding import Refusal
from arena.onnx._fold.calls import annotate_call
from arena.onnx._fold.evaluate import Evaluator
from arena.onnx._fold.merge import merge_constants, small_key
from arena.onnx._fold.opsets import can_hold, can_write
from arena.onnx._fold.rules import RULES


class Sweep:
    """One pass over one body, and over those nested in it."""

    def __init__(self, body: Body, evaluate: Evaluator, advance: Callable[[], None]) -> None:
        self._body, self._evaluate, self._advance = body, evaluate, advance
        self._judge, self._skipped = evaluate.judge, evaluate.judge.policy.skip
        self._tiny: dict[Hashable, Value] = {}
        self._contents: dict[Hashable, Value] = {}
        self._ops: dict[Hashable, Op] = {}

    def run(self) -> None:
        body = self._body
        merge_constants(body)
        for value in body.constants:
            if isinstance(value.data, np.ndarray) and not (value.successor or value.is_output):
                self._tiny[small_key(value)] = value
        to_do, body.ops = body.ops[::-1], []
        while to_do:
            op = to_do.pop()
            op.update_inputs()
            op.pending = False
            if op.kind == "If" and (branch := self._taken_branch(op)):
                to_do += self._inline(op, branch)[::-1]
            elif self._stays(op):
                body.ops.append(op)
            if not op.pending:
                self._advance()

    def _stays(self, op: Op) -> bool:
        if op.bodies:
            for inner in op.bodies:
                Sweep(inner, self._evaluate, self._advance).run()
            op.captures = [value.current() for value in op.captures]
        is_skipped = op.is_skipped = op.type in self._skipped
        # A repeat needs no inference. But a rule may drop a node, and leave its other results out.
        is_single, inputs = len(op.outputs) == 1, op.inputs
        if is_single and not is_skipped and self._repeats(op):
            return False
        self._evaluate.inference.annotate(op)
        if op.callee:
            annotate_call(op, self._evaluate.inference)
        if not any(op.outputs):
            return True
        if not is_skipped:
            if op.kind in RULES and self._simplified(op):
                return False
            if not (is_single and op.inputs is inputs) and self._repeats(op):
                return False
        for value in op.reads if op.bodies else op.inputs:
            if value and value.data is None and not self._is_constant(value):
                return is_skipped or not self._is_known_shape(op)
        return not self._folded(op)

    def _is_constant(self, value: Value) -> bool:
        producer = value.producer
        return value.data is not None or bool(
            producer and producer.pending and value.body is self._body
        )

    def _constant(self, array: Array) -> Value:
        return self._store(Value(self._body), array)

    def _store(self, value: Value, array: Array) -> Value:
        value.become(array)
        if not value.is_output:
            first = self._tiny.setdefault(small_key(value), value)
            if first is not value:
                value.yield_to(first)
        return value.current()

    def _simplified(self, op: Op) -> bool:
        x, result = op.input(0), op.outputs[0]
        if not (x and result) or op.is_sharded:
            return False
        if len(op.outputs) > 1 and any(value.uses for value in op.results[1:]):
            return False
        # onnxruntime rounds to float16 at a node that moves elements, but not between two sums.
        rounds = op.must_be_exact and result.dtype == Type.FLOAT16
        if rounds and op.kind == "Transpose":
            return False
        same = RULES[op.kind](op, x, self._constant)
        if same is None or (rounds and not self._is_constant(same)):
            return False
        if result.can_yield_to(same):
            result.yield_to(same)
            return True
        may_fold = len(op.outputs) == 1 and op.type != "Identity" and self._is_constant(same)
        if may_fold and can_write("Identity", op.opset, same.dtype):
            op.rewrite("Identity", [same])
        return False

    def _repeats(self, op: Op) -> bool:
        """Merge `op` into an earlier node that computes the same."""
        if op.bodies or op.is_unknown:
            return False
        key = op.type, op.domain, op.callee, attribute_key(op), *op.inputs, *map(bool, op.outputs)
        first = self._ops.setdefault(key, op)
        if first is op or op.is_random or op.is_foreign or op.is_sharded or first.is_sharded:
            return False
        if op.must_be_exact > first.must_be_exact and _may_be_float(first):
            self._ops[key] = op  # The first may have been computed, or be fused, in another way.
            return False
        pairs = [(a, b.current()) for a, b in zip(op.results, first.results, strict=True)]
        if not all(old.can_yield_to(new) for old, new in pairs):
            return False
        for old, new in pairs:
            old.yield_to(new)
        return True

    def _folded(self, op: Op) -> bool:
        """Compute a constant node, or mark it as pending, or say why it stays."""
        if op.refusal and op.refusal.reason not in ("growth", "quantised"):
            return False  # An earlier round found out.
        op.refusal = None
        try:
            self._judge.check_operator(op.type)
            if op.is_random:
                raise Refusal("random", "it gives another result at each run")
            if op.is_foreign:
                raise Refusal(
                    "unsupported", "it is no standard operator, or not a valid use of one"
                )
            if not op.schema and Reference in map(type, op.attrs.values()):
                return False  # It differs from call to call.
            if not self._is_tiny(op):
                op.pending = True
                return False
            for value, array in zip(op.results, self._evaluate.tiny(op), strict=True):
                self._store(value, array)
        except Refusal as refusal:
            op.refusal = refusal
            return False
        return True

    def _is_tiny(self, op: Op) -> bool:
        """Whether a constant node is plain, cheap, and gives only what weighs less than it does."""
        if op.bodies or op.callee or op.type == "DequantizeLinear":
            return False
        for value in op.results:
            size = None if value.dtype == Type.STRING else value.nbytes
            if size is None or size > TINY or not can_hold(self._body, value.dtype):
                return False
        return all(value.is_small for value in op.inputs if value)

    def _is_known_shape(self, op: Op) -> bool:
        """Replace a shape tensor that is known in full, or that equals an earlier one."""
        content = content_of(op)
        if content is None:
            return False
        value, items = op.result, content.reshape(-1).tolist()
        assert value.dtype
        if all(isinstance(item, int) for item in items) and can_hold(self._body, value.dtype):
            self._store(value, content.astype(value.dtype.numpy()))
            return True
        value.content = content
        if None in items:
            return False
        first = self._contents.setdefault((value.dtype, value.shape, *items), value)
        if first is value or not value.can_yield_to(first):
            return False
        value.yield_to(first)
        return True

    def _taken_branch(self, op: Op) -> Body | None:
        condition = op.input(0)
        if "If" in self._skipped:
            return None
        if not (condition and condition.is_small and condition.operand().size == 1):
            return None
        branch = op.attrs.get("then_branch" if condition.operand().item() else "else_branch")
        return branch if branch and self._can_inline(op, branch) else None

    def _can_inline(self, op: Op, branch: Body) -> bool:
        if branch.inputs or len(branch.outputs) != len(op.outputs):
            return False
        if not all(can_hold(self._body, value.dtype) for value in branch.constants):
            return False
        # An output may need an Identity, which took sequences one opset later than If did.
        pairs = zip(branch.outputs, op.outputs, strict=True)
        return op.opset != 13 or all(a.dtype or b.dtype for a, b in pairs if b and b.is_output)

    def _inline(self, op: Op, branch: Body) -> list[Op]:
        """The nodes that take the place of an If."""
        self._body.absorb(branch)
        pairs = zip(branch.outputs, op.outputs, strict=True)
        return [*branch.ops, *(Op("Identity", [a], [b], op.opset) for a, b in pairs if b)]


def _may_be_float(op: Op) -> bool:
    return any(value.dtype in (None, *FLOATS) for value in op.results)
