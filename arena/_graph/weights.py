"""Finds the matrices and tables that nodes read, behind the steps that exporters put between."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import arena
from arena._graph.data import FLOATS, Data, Memo, Type, to_blob
from arena._graph.ir import Body, Op, Value
from arena._graph.program import Program

_MOST_STEPS = 16


class Use(NamedTuple):
    """A MatMul or Gemm that multiplies by a matrix, or a Gather of a table's rows."""

    op: Op
    body: Body
    chain: list[Value]  # From the node's operand back to the stored weight.

    @property
    def weight(self) -> Value:
        return self.chain[-1]

    @property
    def is_table(self) -> bool:
        return self.op.type == "Gather"

    def is_flipped(self, value: Value) -> bool:
        """Whether a value of the chain has a column, not a row, for each output or index."""
        flips = sum(map(_transposes, self.chain[: self.chain.index(value)]))
        return bool(flips % 2) != (not self.is_table and not self.op.attrs.get("transB"))

    @property
    def casts(self) -> tuple[Type, ...]:
        """The types that the weight is cast to on its way, in order."""
        steps = (value.producer for value in reversed(self.chain[:-1]))
        return tuple(Type(op.attrs["to"]) for op in steps if op and op.type == "Cast")


def uses_in(program: Program) -> Iterator[Use]:
    """Every use of a stored float matrix, an input's default included."""
    for body in program.bodies():
        for op in body.ops:
            if op.kind in ("MatMul", "Gemm"):
                chain = _chain(op.reads[1])
            elif op.kind == "Gather" and op.attrs.get("axis", 0) in (0, -2):
                chain = _chain(op.reads[0])
            else:
                continue
            weight = stored(chain[-1])
            if weight and weight.dtype in FLOATS and weight.data.ndim == 2 and weight.data.size:
                yield Use(op, body, chain)


def stored(value: Value) -> Value | None:
    """The constant that a value is, or the default that it has as an input."""
    return value if value.data is not None else value.body.overridable.get(value)


def _chain(operand: Value) -> list[Value]:
    chain = [operand]
    while (op := chain[-1].producer) and len(chain) < _MOST_STEPS:
        is_cast = op.kind == "Cast" and op.attrs["to"] in FLOATS
        if not (is_cast or op.kind == "Identity" or _transposes(chain[-1])):
            break
        chain.append(op.reads[0])
    return chain


def _transposes(value: Value) -> bool:
    op = value.producer
    return bool(op and op.kind == "Transpose" and [*op.attrs.get("perm", (1, 0))] == [1, 0])


def are_equal(ctx: arena.Context, first: Data, second: Data, memo: Memo) -> bool:
    """Whether two matrices are one weight, which an exporter stored twice.

    A few elements tell almost any two apart, so only a true copy is read in full.
    """
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    with ctx.speculate():
        first, second = to_blob(ctx, first), to_blob(ctx, second)
        middle = tuple(slice(length // 2, length // 2 + 2) for length in first.shape)
        differs: Data = np.not_equal(first, second)
        return not (memo(differs[middle].max()) or memo(differs.max()))
