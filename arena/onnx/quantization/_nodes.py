"""Writes the nodes that take the place of a MatMul, a Gemm or a Gather of a quantised weight."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

import arena
from arena._graph.data import Array, Data
from arena._graph.ir import Op, Value
from arena._graph.program import Program
from arena._graph.weights import Use
from arena._host.recipes import Blockwise
from arena.onnx.quantization._blocks import Rounded
from arena.onnx.quantization._selection import Weight
from arena.onnx.quantization._settings import Settings

DOMAIN = "com.microsoft"

# Values of `accuracy_level`. With 8-bit activations onnxruntime's kernels swallow NaN, and one
# large channel wipes out the rest of its block. arena's kernels do neither.
_FLOAT_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4
_OLDEST_OPSET_FOR_ARENA = 9  # In an older model, the nodes are left to onnxruntime.

# onnxruntime has no kernel for float activations and 8-bit codes: it unpacks the whole matrix in
# every run. For one row, that takes ten times as long as two products with 4-bit codes. For many
# rows two products are slower, which counts for less in a model whose other weights have 4 bits.
_MOST_UNPACKED = {4: 1 << 16, 8: 1 << 18}


def _half(codes: Array, *, out: Array, shift: int) -> None:
    """Four bits of each code, packed in pairs."""
    pairs = (codes.reshape(-1).view("<u2") >> shift) & 0x0F0F
    np.copyto(out.reshape(-1), pairs | (pairs >> 4), casting="unsafe")


_HALF = Blockwise("quantize.half", 1, _half)


def replace_uses(program: Program, rounded: Mapping[Weight, Rounded], settings: Settings) -> None:
    if program.main.opset < _OLDEST_OPSET_FOR_ARENA:
        settings = dataclasses.replace(settings, arena_kernels=False)
    replacements: dict[Op, list[Op]] = {}
    for weight, each in rounded.items():
        quantized = _QuantizedWeight(weight, each, settings)
        replacements |= {use.op: quantized.ops_for(use) for use in weight.uses}
    if replacements:
        program.import_opset(DOMAIN, 1)
        for body in program.bodies():
            body.ops = [new for op in body.ops for new in replacements.get(op, [op])]
        program.prune()


class _QuantizedWeight:
    """The codes and scales of one weight, stored once for all of its uses."""

    def __init__(self, weight: Weight, rounded: Rounded, settings: Settings) -> None:
        self._rows, self._settings = weight.rows, settings
        height, count = rounded.scales.shape
        is_multiplied = not all(use.is_table for use in weight.uses)

        def constant(suffix: str, blob: arena.Blob) -> Value:
            return Value(weight.uses[0].weight.body, f"{weight.name}_{suffix}").become(blob)

        def codes(suffix: str, blob: arena.Blob) -> Value:
            return constant(suffix, blob.reshape(height, count, -1) if is_multiplied else blob)

        is_large = weight.rows.size > _MOST_UNPACKED[settings.bits]
        is_slow = is_multiplied and rounded.bits == 8 and is_large
        self._low: tuple[Value, Value] | None = None  # Codes and zero points of the low four bits.
        if is_slow and not settings.arena_kernels:
            high, low = (
                _HALF(rounded.codes, block=16, width=8, dtype=np.uint8, shift=n) for n in (4, 0)
            )
            zeros = low.context.put(np.uint8(0)).broadcast_to((height, -(-count // 2)))
            self._bits, self._codes = 4, codes("Q8_high", high)
            self._low = codes("Q8_low", low), constant("zeros", zeros)
        else:
            self._bits, self._codes = rounded.bits, codes(f"Q{rounded.bits}", rounded.codes)
        self._scales = constant("scales", rounded.scales.astype(weight.rows.dtype))

    def ops_for(self, use: Use) -> list[Op]:
        """The last of them has the old node's result."""
        new = _Replacement(use)
        if use.is_table:
            self._gather(new, use.op)
        else:
            self._multiply(new, use.op)
        return new.finish()

    def _read(self, new: _Replacement, kind: str, operand: Value, **attrs: Any) -> Value:
        """Apply a quantised operator to the codes, or to each of their halves."""

        def apply(codes: Value, *zero_points: Value) -> Value:
            if kind == "MatMulNBits":
                first = [operand, codes]
            elif codes.data.ndim == 3:
                rows = np.array([self._rows.shape[0], -1], np.int64)
                first = [new.add("Reshape", codes, rows), operand]
            else:
                first = [codes, operand]
            form = {"bits": self._bits, "block_size": self._settings.block}
            return new.add_main(kind, [*first, self._scales, *zero_points], **attrs, **form)

        result = apply(self._codes)
        if self._low:
            high = new.add("Mul", result, np.array(16, self._rows.dtype))
            result = new.add("Add", high, apply(*self._low))
        return result

    def _gather(self, new: _Replacement, op: Op) -> None:
        rows = self._read(new, "GatherBlockQuantized", op.reads[1], gather_axis=0, quantize_axis=1)
        width = self._rows.shape[1]
        if width % self._settings.block:
            bounds = {"starts": [0], "ends": [width], "axes": [-1]}
            if op.opset < 10:
                new.add("Slice", rows, **bounds)
            else:
                new.add("Slice", rows, *(np.array(bound, np.int64) for bound in bounds.values()))

    def _multiply(self, new: _Replacement, op: Op) -> None:
        (height, width), dtype = self._rows.shape, self._rows.dtype
        x, bias = op.reads[0], op.input(2)
        if op.attrs.get("transA"):
            x = new.add("Transpose", x, perm=[1, 0])
        level = _INT8_ACTIVATIONS if self._settings.arena_kernels else _FLOAT_ACTIVATIONS
        product = self._read(new, "MatMulNBits", x, N=height, K=width, accuracy_level=level)
        alpha, beta = (op.attrs.get(name, 1.0) for name in ("alpha", "beta"))
        if alpha != 1:
            product = new.add("Mul", product, np.array(alpha, dtype))
        if bias and beta:
            if beta != 1:
                bias = new.add("Mul", bias, np.array(beta, dtype))
            new.add("Add", product, bias)


class _Replacement:
    """The nodes that replace one, in order."""

    def __init__(self, use: Use) -> None:
        self._old, self._body = use.op, use.body
        self._ops: list[Op] = []

    def add(self, kind: str, *operands: Value | Data, **attrs: Any) -> Value:
        inputs: list[Value | None] = [
            x if isinstance(x, Value) else self._value(f"{kind}_operand").become(x)
            for x in operands
        ]
        name = f"{self._old.name}_{kind}_{len(self._ops)}"
        return self._append(
            Op(kind, inputs, [self._value(kind)], self._old.opset, name=name), attrs
        )

    def add_main(self, kind: str, inputs: list[Value | None], **attrs: Any) -> Value:
        """A quantised operator. The first keeps the old node's name and notes."""
        old = self._old
        if any(op.domain == DOMAIN for op in self._ops):
            name = f"{old.name}_low"
            op = Op(kind, inputs, [self._value("low")], 1, domain=DOMAIN, name=name)
            return self._append(op, attrs)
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
