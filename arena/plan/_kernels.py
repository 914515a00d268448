"""onnxruntime's kernels, one node at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from arena._graph.attributes import attribute_key, node_proto
from arena._graph.data import Array, Type
from arena._graph.ir import Op, Value
from arena._graph.shapes import Facts
from arena._graph.shapes.lengths import shape_of
from arena._host import one_node
from arena.plan._spans import Size

KERNEL_ERRORS = one_node.errors()

_OLDEST_OPSET = 7  # That onnxruntime supports.
_OPSET_BESIDE_OTHERS = 21  # Of the standard domain, for a node of another.


def named(prefix: str, slots: Sequence[Value | None]) -> dict[str, Value]:
    """A node's inputs or outputs, by the names that they have in its session."""
    return {f"{prefix}{index}": value for index, value in enumerate(slots) if value}


class Kernels:
    """One session for each distinct operator, attributes and input types; shapes are free."""

    def __init__(self, threads: int = 0) -> None:
        self._threads = threads
        self._sessions: dict[object, Any] = {}

    def session(self, op: Op, shapes: Sequence[tuple[int | str, ...]] | None = None) -> Any:
        types = [value and value.dtype for value in op.inputs]
        form = op.type, op.domain, op.opset, attribute_key(op), *map(bool, op.outputs)
        if (key := (form, *types, *(shapes or ()))) not in self._sessions:
            operands = enumerate(named("i", op.inputs).items())
            inputs = [
                helper.make_tensor_value_info(
                    name, value.dtype or 0, shapes[index] if shapes else None
                )
                for index, (name, value) in operands
            ]
            self._sessions[key] = self._open(op, inputs)
        return self._sessions[key]

    def _open(self, op: Op, inputs: list[onnx.ValueInfoProto]) -> Any:
        def at(opset: int) -> Any:
            opsets = {"": _OPSET_BESIDE_OTHERS, op.domain: opset}.items()
            return one_node.session(one_node.model(node_proto(op), inputs, opsets), self._threads)

        try:
            return at(op.opset)
        except KERNEL_ERRORS:
            # onnxruntime may not know the model's opset yet, and still have this operator's kernel.
            since = op.schema.since_version if op.schema else op.opset
            if (oldest := since if op.domain else max(since, _OLDEST_OPSET)) >= op.opset:
                raise
            return at(oldest)

    def evaluate(self, op: Op) -> list[Array]:
        """The results of a node whose operands are small and known."""
        feeds = {name: value.operand() for name, value in named("i", op.inputs).items()}
        return one_node.run(self.session(op), feeds)

    def facts(self, op: Op) -> list[Facts]:
        """onnxruntime's inference, which knows its own operators and refuses less than onnx's.

        Each formula goes in as a name, so the answer holds for all of its values.
        """
        labels: dict[Size, str] = {}
        shapes = [
            tuple(d if type(d) is int else labels.setdefault(d, f"d{len(labels)}") for d in dims)
            for dims in map(shape_of, op.reads)
        ]
        for given in (shapes, None):  # It may refuse the shapes, and still tell the types.
            try:
                outputs = self.session(op, given).get_outputs()
            except KERNEL_ERRORS:
                continue
            return [_reported(output, {v: k for k, v in labels.items()}) for output in outputs]
        return []


def _reported(output: Any, sizes: dict[str, Size]) -> Facts:
    if not output.type.startswith("tensor("):
        raise ValueError("it gives a sequence, map or optional, and only tensors can be planned")
    name = output.type.removeprefix("tensor(").removesuffix(")").upper()
    shape = tuple(d if type(d) is int else sizes.get(d) for d in output.shape)
    return Type.__members__.get(name), shape or None  # A scalar and an unknown rank look alike.
