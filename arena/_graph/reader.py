"""What both readers decide in the same way: which nodes have a known meaning."""

from __future__ import annotations

import arena
from arena._graph.data import literal, read
from arena._graph.ir import Body, Op, Reference
from arena._graph.program import Program
from arena._graph.schemas import Kinds, is_valid

MAX_NESTING = 64
OPAQUE = 0  # In place of the type of an attribute whose value the IR cannot hold.

# A runtime prefers its own operator to a function of that name, and has more than onnx lists.
_RUNTIME_DOMAINS = frozenset({"", "ai.onnx", "ai.onnx.ml", "com.microsoft", "tensor_arena"})


class Unsorted(Exception):
    """A node comes before one that it reads from."""


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise arena.FormatError(f"subgraphs are nested more than {MAX_NESTING} deep")


def opset_of(opsets: dict[str, int], domain: str) -> int:
    return opsets.get(domain) or (0 if domain else opsets.get("ai.onnx", 0))


def add_op(program: Program, body: Body, op: Op, kinds: Kinds, *, keep_constant: bool) -> bool:
    """Put a node that was just read in its body. Returns whether it became a constant instead."""
    attrs, inputs = op.attrs, op.inputs
    absent = tuple(i for i, value in enumerate(inputs) if not value) if None in inputs else ()
    form = op.type, op.domain, op.opset, len(inputs), absent, len(op.outputs), kinds
    op.is_unknown = not (is_valid(*form) and any(op.outputs))
    if program.functions and (callee := program.functions.get(_key(op))):
        op.forget_meaning()
        op.is_unknown = op.domain in _RUNTIME_DOMAINS or any(kind == OPAQUE for _, kind in kinds)
        op.callee = None if op.domain in _RUNTIME_DOMAINS else callee
    elif op.is_unknown or Reference in map(type, attrs.values()):
        op.forget_meaning()
    elif op.type == "Constant" and len(attrs) == 1 and not (keep_constant or op.domain):
        op.result.become(literal(*next(iter(attrs.items()))))
        return True
    elif op.type == "ConstantOfShape" and "value" in attrs:
        attrs["value"] = read(attrs["value"])
    body.ops.append(op)
    return False


def _key(op: Op) -> tuple[str, str, str]:
    return op.domain, op.type, op.node.overload
