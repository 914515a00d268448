"""Where nodes read stored tensors, behind the steps that exporters put between."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Literal

from arena._graph.data import FLOATS, Data, Type
from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program
from arena._graph.weights import stored

Kind = Literal["linear", "table", "conv"]

_MOST_STEPS = 16
_WEIGHTS: dict[tuple[str, int], Kind] = {
    ("MatMul", 1): "linear",
    ("Gemm", 1): "linear",
    ("Gather", 0): "table",
    ("Conv", 1): "conv",
}
_READS_NO_VALUES = {("Shape", 0), ("Size", 0), ("CastLike", 1)}


@dataclasses.dataclass(eq=False)
class Read:
    """An operand that is a stored float tensor, or comes of one by Transpose, Cast and Identity."""

    op: Op
    body: Body
    index: int
    chain: list[Value]  # From the operand back to the tensor.
    data: Data

    @property
    def tensor(self) -> Value:
        return self.chain[-1]

    @property
    def name(self) -> str:
        """TorchScript stores equal parameters once, and names an Identity after each other one."""
        aliases = (v.name for v in self.chain if v.producer and v.producer.kind == "Identity")
        named = (n for n in aliases if "/" not in n and ("." in n or n.startswith("onnx::")))
        return next(named, self.tensor.name)

    @property
    def steps(self) -> list[Op]:
        """The Transposes and Casts, from the tensor on."""
        steps = (value.producer for value in reversed(self.chain[:-1]))
        return [op for op in steps if op and op.kind != "Identity"]

    @property
    def dtype(self) -> Type:
        """Of the operand."""
        casts = [Type(op.attrs["to"]) for op in self.steps if op.kind == "Cast"]
        return casts[-1] if casts else Type.from_numpy(self.data.dtype)

    @property
    def kind(self) -> Kind | None:
        """The kind of layer whose weight this is, if any."""
        kind = _WEIGHTS.get((self.op.kind, self.index))
        if kind == "table" and self.op.attrs.get("axis", 0) not in (0, -2):
            return None
        return kind if (self.data.ndim > 2 if kind == "conv" else self.data.ndim == 2) else None

    @property
    def is_flipped(self) -> bool:
        """Whether a layer's stored weight has a column, not a row, for each output."""
        flips = sum(op.kind == "Transpose" for op in self.steps)
        return self.kind != "conv" and bool(flips % 2) == bool(self.op.attrs.get("transB"))

    @property
    def rows(self) -> Data:
        """A layer's weight, with a row for each output."""
        return self.data.T if self.is_flipped else self.data


def reads_in(program: Program) -> Iterator[Read]:
    for body in program.bodies():
        for op in body.ops:
            if not _is_step(op):
                yield from filter(None, (_read(op, body, i) for i in range(len(op.inputs))))


def layers_in(program: Program) -> Iterator[Read]:
    """Only the reads that have a `kind`, and much sooner."""
    for body in program.bodies():
        for op in body.ops:
            if op.kind in ("MatMul", "Gemm", "Gather", "Conv"):
                read = _read(op, body, 0 if op.kind == "Gather" else 1)
                if read and read.kind:
                    yield read


def chain_of(operand: Value) -> list[Value]:
    chain = [operand]
    while (op := chain[-1].producer) and _is_step(op) and len(chain) < _MOST_STEPS:
        chain.append(op.reads[0])
    return chain


def _read(op: Op, body: Body, index: int) -> Read | None:
    operand = op.input(index)
    if operand is None or (op.kind, index) in _READS_NO_VALUES:
        return None
    chain = chain_of(operand)
    constant = stored(chain[-1])
    if constant and constant.dtype in FLOATS and constant.data.size:
        return Read(op, body, index, chain, constant.data)
    return None


def _is_step(op: Op) -> bool:
    if op.kind == "Transpose":
        return [*op.attrs.get("perm", (1, 0))] == [1, 0]
    return op.kind == "Identity" or (op.kind == "Cast" and op.attrs["to"] in FLOATS)
