"""The pass that hands a program's products and gathers to arena's kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from arena._graph.calls import inline_calls
from arena._graph.data import Data, Memo, Type, read
from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program
from arena._targets.onnxruntime.ops import DOMAIN
from arena._targets.onnxruntime.ops.gelu import regroup_gelus
from arena._targets.onnxruntime.ops.operators import OLDEST_OPSET, Operator, attributes, function
from arena._targets.onnxruntime.ops.readers import Reader, readers_in
from arena._targets.onnxruntime.ops.storing import Stored, store
from arena._targets.onnxruntime.ops.widening import NEEDLESS_CAST, widen_around


def lower(program: Program, memo: Memo = read) -> None:
    """Replace the nodes that read large constant matrices by nodes of the domain `tensor_arena`.

    Run it last, on a folded program. The new constants are lazy, and depend on nothing but the
    weights, which are read only through `memo`. The model gets a function for each operator.
    """
    if program.is_for_training or program.main.opset < OLDEST_OPSET:
        return
    program.prune()
    if program.functions:
        inline_calls(program, _passes_a_matrix)
    lowered = store(program, readers_in(program), memo)
    bodies = {reader.body for reader, _ in lowered}
    only_reader = {body: _only_readers(body) for body in bodies}
    replacements: dict[Op, list[Op]] = {}
    functions: dict[Operator, list[str]] = {}
    for reader, stored in lowered:
        new = _Replacement(reader, stored, program.main.opset, only_reader[reader.body])
        replacements[reader.op] = []
        replacements[new.last] = new.ops
        functions[new.operator] = new.attribute_names
    for operator, names in functions.items():
        program.add_function(function(operator, program.main.opset, names))
    for body in bodies:
        casts = [new for op in body.ops for new in replacements.get(op, ()) if new.kind == "Cast"]
        body.ops = [new for op in body.ops for new in replacements.get(op, [op])]
        widen_around(body, casts)
        regroup_gelus(body)
    program.prune()


def _passes_a_matrix(call: Op) -> bool:
    constants = (value for value in call.reads if value.data is not None and not value.is_small)
    return call.domain != DOMAIN and any(len(value.shape or ()) == 2 for value in constants)


def _only_readers(body: Body) -> dict[Value, Op]:
    """For each result that one node reads and nothing else knows of, that node."""
    return {
        value: op
        for op in body.ops
        for value in op.inputs
        if value and value.uses == 1 and value.body is body and not value.is_annotated
        if not op.is_sharded
    }


class _LowRank(NamedTuple):
    down: Value
    up: Value
    scale: Value


class _Replacement:
    """The nodes that take the place of a reader, and of what follows it up to `last`.

    They stand where `last` stood, and the nodes before that one are left without a use.
    """

    operator: Operator
    attribute_names: list[str]

    def __init__(
        self, reader: Reader, stored: Stored, opset: int, only_reader: dict[Value, Op]
    ) -> None:
        self._reader, self._stored, self._opset = reader, stored, opset
        self._only_reader = only_reader
        self.last = reader.op
        self.ops: list[Op] = []
        if reader.gathers:
            self._add_kernel(Operator(stored.storage, gathers=True), reader.operand)
        else:
            self._multiply()
        result = self.last.result
        if reader.dtype != Type.FLOAT:
            name = "" if reader.gathers else NEEDLESS_CAST + result.name
            self._add("Cast", self.ops[-1].result, name=name, to=int(reader.dtype))
        self.ops[-1].outputs, result.producer = [result], self.ops[-1]
        self._declare_rank(next(op.result for op in self.ops if op.domain == DOMAIN))

    def _declare_rank(self, result: Value) -> None:
        """The library can infer no shape at all where one length has neither number nor name."""
        reader, shape = self._reader, self._reader.operand.shape
        is_declared = result.declared and result.declared.shape is not None
        if shape is None or result.is_output or is_declared or not reader.body.has_initializers:
            return
        result.dtype = Type.FLOAT
        if reader.gathers:
            result.declare((*[None] * len(shape), reader.matrix.inputs))
        else:
            result.declare((*[None] * (len(shape) - 1), reader.matrix.outputs))

    def _multiply(self) -> None:
        reader, old = self._reader, self._reader.op
        x, alpha, addend = reader.operand, old.attrs.get("alpha", 1.0), self._own_addend()
        if old.attrs.get("transA"):
            x = self._add("Transpose", self._widened(x), perm=[1, 0])
            x.dtype = Type.FLOAT
        low_rank = self._take_low_rank(x) if alpha == 1 and not addend else None
        bias = self._as_bias(addend, 2) if addend else self._take_bias()

        operator = Operator(self._stored.storage, has_low_rank=bool(low_rank), has_bias=bool(bias))
        attrs = {"alpha": alpha}
        if operator.is_quantized:
            attrs["round_activations"] = int(reader.rounds_activations)
        operands = map(self._widened, filter(None, [x, *(low_rank or ()), bias]))
        y = self._add_kernel(operator, *operands, **attrs)
        if addend and not bias:
            self._add("Add", y, self._widened(addend))

    def _own_addend(self) -> Value | None:
        addend, beta = self._reader.addend, self._reader.op.attrs.get("beta", 1.0)
        if not addend or beta in (0, 1):
            return addend if beta else None
        scaled = self._add("Mul", self._widened(addend), self._constant(np.array(beta, np.float32)))
        scaled.dtype, scaled.shape = Type.FLOAT, addend.shape
        return scaled

    def _as_bias(self, addend: Value, rank: int) -> Value | None:
        """As a vector, if it has one number for each output of a product of at least that rank."""
        shape, outputs = addend.shape, self._reader.matrix.outputs
        if not shape or len(shape) > rank or shape != (1,) * (len(shape) - 1) + (outputs,):
            return None
        if len(shape) == 1:
            return addend
        return None if addend.data is None else self._constant(addend.data.reshape(outputs))

    def _take_bias(self) -> Value | None:
        found = self._next(self.last, "Add")
        if not found:
            return None
        add, addend = found
        # Not another product's result: that may be about to take this same node as its own.
        if addend.producer is not None:
            return None
        rank = 2 if self._reader.op.kind == "Gemm" else len(self._reader.operand.shape or [1])
        if bias := self._as_bias(addend, rank):
            self.last = add
        return bias

    def _take_low_rank(self, x: Value) -> _LowRank | None:
        """An adapter's slot: `(product + x @ down.T @ up) * scale`."""
        added = self._next(self.last, "Add")
        scaled = added and self._next(added[0], "Mul")
        second = added and _producer(added[1], "MatMul")
        first = second and _producer(second.reads[0], "MatMul")
        turned = first and _producer(first.reads[1], "Transpose")
        if not (scaled and second and first and turned) or first.reads[0] is not x:
            return None
        parts = _LowRank(turned.reads[0], second.reads[1], scaled[1])
        down, up, scale = (part.shape or () for part in parts)
        outputs = self._reader.matrix.outputs
        is_whole = len(down) == 2 and up[1:] == (outputs,) and len(scale) == 1 and outputs > 1
        if not is_whole or [*turned.attrs.get("perm", (1, 0))] != [1, 0]:
            return None
        self.last = scaled[0]
        return parts

    def _next(self, op: Op, kind: str) -> tuple[Op, Value] | None:
        """The only reader of a node's result, if it is of this kind, and its other operand."""
        reader = self._only_reader.get(op.result)
        if reader is None or reader.kind != kind:
            return None
        return reader, next(value for value in reader.reads if value is not op.result)

    def _add_kernel(self, operator: Operator, first: Value, *extras: Value, **attrs: Any) -> Value:
        """The node that keeps the old one's name and notes."""
        matrix, old = self._reader.matrix, self._reader.op
        if operator.is_quantized:
            attrs |= {"bits": matrix.bits, "block_size": matrix.block}
        inputs: list[Value | None] = [first, *self._stored.constants, *extras]
        op = Op(operator.name, inputs, [self._value("kernel")], 1, domain=DOMAIN, name=old.new_name)
        op.attrs = attributes(self._opset, N=matrix.outputs, K=matrix.inputs, **attrs)
        op.node, op.rewritten = old.node, True
        self.operator, self.attribute_names = operator, [*op.attrs]
        self.ops.append(op)
        return op.result

    def _add(self, kind: str, *inputs: Value, name: str = "", **attrs: Any) -> Value:
        opset = self._reader.body.opset or self._opset
        op = Op(kind, [*inputs], [self._value(kind)], opset, name=name)
        op.attrs = attrs
        self.ops.append(op)
        return op.result

    def _widened(self, value: Value) -> Value:
        if Type.FLOAT in (self._reader.dtype, value.dtype):
            return value
        if value.data is not None:
            return self._constant(value.data.astype(np.float32))
        return self._add("Cast", value, to=int(Type.FLOAT))

    def _constant(self, data: Data) -> Value:
        return self._value("operand").become(data)

    def _value(self, suffix: str) -> Value:
        return Value(self._reader.body, f"{self._reader.op.result.name}_{suffix}")


def _producer(value: Value, kind: str) -> Op | None:
    return value.producer if value.producer and value.producer.kind == kind else None
