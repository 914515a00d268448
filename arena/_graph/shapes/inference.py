"""Works out one node's types and shapes from those of its operands."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from arena._graph.data import Type
from arena._graph.ir import Op, Reference, Shape, Value, declared_shape, unknown
from arena._graph.shapes.algebra import FOLDING, Algebra
from arena._graph.shapes.lengths import (
    MALFORMED,
    MAX_RANK,
    Contradiction,
    Rule,
    Shapes,
    Unknowable,
    are_numbers,
)
from arena._graph.shapes.library import Facts as Facts
from arena._graph.shapes.library import Library
from arena._graph.shapes.proven import CONTRIBUTED, STANDARD, is_proven


class Inference:
    """Infers the nodes of one model, in an order in which they can run.

    `inputs_were_fixed` says that the model declared dynamic inputs, where they are static now.

    Attributes:
        contradictions: The nodes that fail whenever they run, each with the reason.
    """

    def __init__(self, *, inputs_were_fixed: bool = False) -> None:
        self.contradictions: dict[Op, str] = {}
        self._inputs_were_fixed = inputs_were_fixed
        self._library = Library()

    def annotate(self, op: Op) -> None:
        """Record on the results of `op` what is certain about them."""
        types: Sequence[Type | None] = ()
        shapes: Sequence[Shape | None] = ()
        if op.bodies and op.schema:
            if op.type == "If" and len(op.bodies) == 2:
                shapes = [*map(_either, *(body.outputs for body in op.bodies))]
        elif op.schema:
            types = self._library.types(op, op.inputs)
            if not op.domain and is_proven(op.type, op.opset):
                shapes = self._proven(op, STANDARD[op.type])
        elif _is_contributed(op):
            rule, typed_as = CONTRIBUTED[op.domain, op.type]
            shapes, like = self._proven(op, rule), op.input(typed_as)
            dtype = like.dtype if like else None
            types = [dtype, *(None if shape is None else dtype for shape in shapes[1:])]
        for index, value in enumerate(op.outputs):
            if value and value.producer is op:
                shape = shapes[index] if index < len(shapes) else None
                if shape is None and _is_opaque(op):
                    shape = self._declared(op, value)
                value.shape = shape if shape is None or len(shape) <= MAX_RANK else None
                value.content = None
                if index < len(types):
                    value.dtype = types[index] or value.dtype

    def infer(self, op: Op, inputs: Sequence[Value | None]) -> list[Facts]:
        """The likely type and shape of each output of a standard operator with these constants.

        They are not proven: they size a result beforehand, and are then checked against it.
        """
        rule = STANDARD[op.type] if op.kind and is_proven(op.kind, op.opset) else None
        if rule and all(types := self._library.types(op, inputs)):
            try:
                shapes = apply_rule(FOLDING, rule, op, inputs)
            except (Unknowable, *MALFORMED):
                shapes = []
            if len(shapes) >= len(types) and all(s is not None and are_numbers(s) for s in shapes):
                return list(zip(types, shapes, strict=False))
        return self._library.facts(op, inputs)

    def _proven(self, op: Op, rule: Rule | None) -> Sequence[Shape | None]:
        if rule is None:
            return [shape for _, shape in self._library.facts(op, op.inputs)]
        try:
            return apply_rule(FOLDING, rule, op, op.inputs)
        except Contradiction as reason:
            self.contradictions[op] = str(reason)
        except (Unknowable, *MALFORMED):
            pass  # An invalid node is for the runtime to report.
        return ()

    def _declared(self, op: Op, value: Value) -> Shape | None:
        """The declared shape of an unknown operator's result: there is nothing else to go by.

        A model whose inputs were made dynamic afterwards still declares the old lengths. So they
        count only if no operand varies but in its batch, and the declaration admits to that.
        """
        shape = declared_shape(value)
        is_static = all(operand.static_shape is not None for operand in op.reads)
        if shape is None or (is_static and not self._inputs_were_fixed):
            return shape
        varies = any(each.shape is None or not are_numbers(each.shape[1:]) for each in op.reads)
        is_stale = self._inputs_were_fixed or varies or are_numbers(shape)
        return tuple(
            unknown() if is_stale or not axis or d == 1 else d for axis, d in enumerate(shape)
        )


def apply_rule(alg: Algebra, rule: Rule, op: Op, inputs: Sequence[Value | None]) -> Shapes:
    """The shapes of the node's first outputs. Raises what the rule raises."""
    found = rule(alg, op, *inputs)
    if isinstance(found, list):
        return [shape and alg.as_shape(shape) for shape in found[: len(op.outputs)]]
    return [alg.as_shape(found)] * len(op.outputs)


def _is_opaque(op: Op) -> bool:
    """Whether neither the model nor any opset of the standard says what the operator does."""
    return not (op.schema or op.callee or onnx.defs.has(op.type, op.domain))


def _is_contributed(op: Op) -> bool:
    if op.callee or (op.domain, op.type) not in CONTRIBUTED:
        return False
    # A model need not import the domain, and then the opset is 0.
    return (op.opset <= 1 or not op.domain) and Reference not in map(type, op.attrs.values())


def _either(first: Value, second: Value) -> Shape | None:
    a, b = first.current().shape, second.current().shape
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else unknown() for x, y in zip(a, b, strict=True))
