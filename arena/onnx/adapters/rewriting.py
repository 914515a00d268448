"""Puts nodes before and behind a layer."""

from __future__ import annotations

from typing import Any

import numpy as np

from arena._graph.data import Data
from arena._graph.ir import Body, Op, Value
from arena.onnx.adapters.reads import Read


class Rewriter:
    """Collects the new nodes, which `finish` puts in their places."""

    def __init__(self) -> None:
        self._before: dict[Op, list[Op]] = {}
        self._tails: dict[Op, Tail] = {}
        self._bodies: dict[Body, None] = {}

    def redirect(self, read: Read, tensor: Value) -> None:
        """Let a node read another tensor, turned and cast as its old one was."""
        self._bodies[read.body] = None
        for step in read.steps:
            op = Op(step.type, [tensor], [Value(read.body, step.result.name)], read.op.opset)
            op.attrs, tensor = dict(step.attrs), op.result
            self._before.setdefault(read.op, []).append(op)
        read.op.inputs[read.index] = tensor

    def behind(self, weight: Read) -> Tail:
        self._bodies[weight.body] = None
        if weight.op not in self._tails:
            self._tails[weight.op] = Tail(weight)
        return self._tails[weight.op]

    def finish(self) -> None:
        for body in self._bodies:
            ops: list[Op] = []
            for op in body.ops:
                tail = self._tails.get(op)
                ops += (*self._before.get(op, ()), op, *(tail.finish() if tail else ()))
            body.ops = ops


class Tail:
    """The nodes behind a layer. What `result` is in the end goes to the layer's readers."""

    def __init__(self, weight: Read) -> None:
        self.layer, self.body = weight.op, weight.body
        self.x = self.layer.reads[1 if weight.kind == "table" else 0]
        self.window = weight.data.ndim - 2  # The axes behind that of the outputs.
        self.adds_bias_last = False  # Set it to take a Gemm's or a Conv's bias out of `result`.
        self.biases: list[Value] = []  # To add last.
        self._ops: list[Op] = []
        self._end = self.layer.result
        self.result = Value(self.body, f"{self._end.name}_base")
        self.layer.outputs[0], self.result.producer = self.result, self.layer

    def node(self, kind: str, *inputs: Value, **attrs: Any) -> Value:
        result = Value(self.body, f"{self._end.name}_{kind}")
        self._ops.append(Op(kind, [*inputs], [result], self.layer.opset))
        self._ops[-1].attrs = attrs
        return result

    def then(self, kind: str, operand: Value) -> None:
        self.result = self.node(kind, self.result, operand)

    def constant(self, name: str, data: Data) -> Value:
        return Value(self.body, name).become(data)

    def low_rank_conv(self, down: Value, up: Value) -> Value:
        """As in PEFT, the first convolution reads all channels, whatever groups the layer has."""
        attrs = {name: x for name, x in self.layer.attrs.items() if name != "group"}
        return self.node("Conv", self.node("Conv", self.x, down, **attrs), up)

    def finish(self) -> list[Op]:
        if self.adds_bias_last and (bias := self.layer.input(2)):
            self.layer.inputs = self.layer.inputs[:2]
            self.biases.insert(0, bias)
        for bias in self.biases:
            if self.window:
                shape = self.constant("shape", np.array([-1, *[1] * self.window], np.int64))
                self.then("Add", self.node("Reshape", bias, shape))
            else:
                self.then("Add", bias)
        last = self._ops[-1]
        last.outputs[0], self._end.producer = self._end, last
        return self._ops
