"""Writes the nodes that take the place of a MatMul, a Gemm or a Gather of a quantised weight."""

from __future__ import annotations

from typing import Any

import numpy as np

from arena._graph.data import Data
from arena._graph.ir import Body, Op, Value
from arena._graph.weights import Use
from arena.onnx._transforms.blocks import Blocks

DOMAIN = "com.microsoft"
_INT8_ACTIVATIONS = 4  # The `accuracy_level` at which onnxruntime is fastest.


class QuantizedWeight:
    """The codes and scales of one weight, stored once in `body` for all of its uses."""

    def __init__(self, blocks: Blocks, body: Body, name: str, *, only_gathered: bool) -> None:
        self._blocks = blocks
        codes = blocks.codes()
        if not only_gathered:
            codes = codes.reshape(blocks.rows.shape[0], blocks.count, -1)
        self._codes = Value(body, f"{name}_Q{blocks.bits}").become(codes)
        self._scales = Value(body, f"{name}_scales").become(blocks.scales())

    def ops_for(self, use: Use) -> list[Op]:
        """The last of them has the old node's result."""
        steps = _Steps(use)
        if use.is_table:
            self._gather(steps, use.op)
        else:
            self._multiply(steps, use.op)
        return steps.finish()

    def _gather(self, steps: _Steps, op: Op) -> None:
        blocks, codes = self._blocks, self._codes
        height, width = blocks.rows.shape
        if codes.data.ndim == 3:
            codes = steps.add("Reshape", codes, np.array([height, -1], np.int64))
        rows = steps.add_main(
            "GatherBlockQuantized",
            [codes, op.reads[1], self._scales],
            bits=blocks.bits,
            block_size=blocks.size,
            gather_axis=0,
            quantize_axis=1,
        )
        if width % blocks.size:
            bounds = {"starts": [0], "ends": [width], "axes": [-1]}
            if op.opset < 10:
                steps.add("Slice", rows, **bounds)
            else:
                steps.add("Slice", rows, *(np.array(bound, np.int64) for bound in bounds.values()))

    def _multiply(self, steps: _Steps, op: Op) -> None:
        blocks, x, bias = self._blocks, op.reads[0], op.input(2)
        if op.attrs.get("transA"):
            x = steps.add("Transpose", x, perm=[1, 0])
        product = steps.add_main(
            "MatMulNBits",
            [x, self._codes, self._scales],
            N=blocks.rows.shape[0],
            K=blocks.rows.shape[1],
            bits=blocks.bits,
            block_size=blocks.size,
            accuracy_level=_INT8_ACTIVATIONS,
        )
        alpha, beta = (op.attrs.get(name, 1.0) for name in ("alpha", "beta"))
        if alpha != 1:
            product = steps.add("Mul", product, np.array(alpha, blocks.rows.dtype))
        if bias and beta:
            if beta != 1:
                bias = steps.add("Mul", bias, np.array(beta, blocks.rows.dtype))
            steps.add("Add", product, bias)


class _Steps:
    """The nodes that replace one, in order."""

    def __init__(self, use: Use) -> None:
        self._old, self._body = use.op, use.body
        self._ops: list[Op] = []

    def add(self, kind: str, *operands: Value | Data, **attrs: Any) -> Value:
        inputs: list[Value | None] = [
            x if isinstance(x, Value) else self._value(f"{kind}_operand").become(x)
            for x in operands
        ]
        name = f"{self._old.name}_{kind}"
        return self._append(
            Op(kind, inputs, [self._value(kind)], self._old.opset, name=name), attrs
        )

    def add_main(self, kind: str, inputs: list[Value | None], **attrs: Any) -> Value:
        """The step that keeps the old node's name and notes."""
        old = self._old
        op = Op(kind, inputs, [self._value(kind)], 1, domain=DOMAIN, name=old.new_name)
        op.node, op.rewritten = old.node, True
        return self._append(op, attrs)

    def finish(self) -> list[Op]:
        last, result = self._ops[-1], self._old.result
        last.outputs, result.producer = [result], last
        return self._ops

    def _value(self, suffix: str) -> Value:
        return Value(self._body, f"{self._old.result.name}_{suffix}")

    def _append(self, op: Op, attrs: dict[str, Any]) -> Value:
        op.attrs = attrs
        self._ops.append(op)
        return op.result
