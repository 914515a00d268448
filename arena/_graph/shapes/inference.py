"""Works out one node's types and shapes from those of its operands."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from arena._graph.data import Type
from arena._graph.ir import Op, Reference, Shape, Value, declared_shape, unknown
from arena._graph.shapes.lengths import MAX_RANK, Contradiction, Rule, Unknowable, are_numbers
from arena._graph.shapes.library import Facts as Facts
from arena._graph.shapes.library import Library, result_types
from arena._graph.shapes.proven import CONTRIBUTED, STANDARD, is_proven

# What a rule raises for a node of the wrong form, which is for the runtime to report.
_MALFORMED = (Unknowable, ArithmeticError, LookupError, TypeError, ValueError)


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
            types = self._types(op, op.inputs)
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
        if rule and all(types := self._types(op, inputs)):
            try:
                shapes = _apply(rule, op, inputs)
            except (Contradiction, *_MALFORMED):
                shapes = []
            if len(shapes) >= len(types) and all(s is not None and are_numbers(s) for s in shapes):
                return list(zip(types, shapes, strict=False))
        return self._library.facts(op, inputs)

    def _types(self, op: Op, inputs: Sequence[Value | None]) -> Sequence[Type | None]:
        operands = tuple([value and value.dtype for value in inputs])
        types = result_types(op.type, op.domain, op.opset, operands, len(op.outputs))
        if types is None:
            return [None] * len(op.outputs)
        if None in types:  # An attribute decides.
            return self._library.types(op, inputs)
        return types

    def _proven(self, op: Op, rule: Rule | None) -> Sequence[Shape | None]:
        if rule is None:
            return [shape for _, shape in self._library.facts(op, op.inputs)]
        try:
            return _apply(rule, op, op.inputs)
        except Contradiction as reason:
            self.contradictions[op] = str(reason)
        except _MALFORMED:
            pass
        return ()

    def _declared(self, op: Op, value: Value) -> Shape | None:
        """The declared shape of an unknown operator's result: there is nothing else to go by.

        A model whose inputs were made dynamic afterwards still declares the old lengths. Beside a
        dynamic input it must admit to being dynamic, and is not believed on what may be the batch.
        """
        shape = declared_shape(value)
        is_static = all(operand.static_shape is not None for operand in op.reads)
        if shape is None or (is_static and not self._inputs_were_fixed):
            return shape
        is_stale = are_numbers(shape)
        return tuple(
            unknown() if is_stale or not axis or d == 1 else d for axis, d in enumerate(shape)
        )


def _apply(rule: Rule, op: Op, inputs: Sequence[Value | None]) -> Sequence[Shape | None]:
    found = rule(op, *inputs)
    return found if isinstance(found, list) else [found] * len(op.outputs)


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
