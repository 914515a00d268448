"""A whole model in the IR: its main graph, its functions, and what passes need to know of it."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

import arena
from arena._graph.data import Data
from arena._graph.ir import Body, Op, Value

FunctionKey = tuple[str, str, str]  # Domain, name and overload.

_TRAINING = "ai.onnx.preview.training"


class Program:
    """A reader fills the bodies, and then calls `link`."""

    def __init__(
        self, ctx: arena.Context, main: Body, ir_version: int, opsets: Mapping[str, int]
    ) -> None:
        self.ctx, self.main, self.ir_version = ctx, main, ir_version
        self.opsets = dict(opsets)
        self.new_opsets: dict[str, int] = {}
        self.new_functions: dict[tuple[str, str], onnx.FunctionProto] = {}
        self.metadata: dict[str, str] = {}
        self.graph_metadata: dict[str, str] = {}  # Of the main graph.
        self.files: list[Path] = []  # The model's, and then its data files.
        self.functions: dict[FunctionKey, Body] = {}
        self.roots: list[Body] = []  # The functions, callees first, and then the main graph.
        # These two are as the model was read, or as the last fold left it.
        self.node_counts: Counter[str] = Counter()
        self.bytes_read = 0
        self.has_training_info = False
        self.sharded: dict[Op, list[Value | None]] = {}  # What each spec of a node is about.
        self.source: Any = None  # For the writer: the file that it was read from.
        self.values_read: list[Value] = []
        self._entries: set[Body] = set()

    def link(self) -> None:
        calls = {body: _callees(body) for body in self.functions.values()}
        try:
            self.roots = [*graphlib.TopologicalSorter(calls).static_order(), self.main]
        except graphlib.CycleError:
            raise arena.FormatError("the model's functions call each other in a cycle") from None
        # A function that nothing calls is the model's own business.
        called = (*calls.values(), _callees(self.main)) if calls else ()
        self._entries = {*self.roots}.difference(*called)
        self.bytes_read = self.stored_bytes()

    def bodies(self) -> list[Body]:
        return [body for root in self.roots for body in root.tree()]

    def prune(self) -> None:
        """Drop what is dead, functions whose last call is gone included, and count uses."""
        for root in self.roots:
            root.prune()
        if self.functions:
            live = set(self._entries)
            for root in reversed(self.roots):
                if root in live:
                    live |= _callees(root)
            self.roots = [root for root in self.roots if root in live]

    @property
    def is_for_training(self) -> bool:
        """Such a model updates its weights and refers to its values by name: leave it alone."""
        has_gradient = "Gradient" in self.node_counts and _TRAINING in self.opsets
        return has_gradient or self.has_training_info

    def import_opset(self, domain: str, version: int) -> int:
        """Let the model use a domain. Returns its version, which stays if the model had one."""
        if domain not in self.opsets:
            self.opsets[domain] = version
        self.new_opsets[domain] = self.opsets[domain]
        return self.opsets[domain]

    def add_function(self, function: onnx.FunctionProto) -> None:
        """Have `to_proto` write a function as it is, unless the model has one of that name."""
        self.new_functions[function.domain, function.name] = function
        self.ir_version = max(self.ir_version, 8)  # The first that has functions.
        self.import_opset(function.domain, 1)
        for entry in function.opset_import:
            self.import_opset(entry.domain, entry.version)

    def shards(self, op: Op) -> list[Value | None]:
        """For each sharding spec of `op`, the operand or result that it is about by now."""
        values = (value and value.current() for value in self.sharded.get(op, ()))
        return [value if value in op.inputs or value in op.outputs else None for value in values]

    def bind_input(self, value: Value, data: Data) -> None:
        """Turn an input of the main graph into a constant."""
        self.main.inputs.remove(value)
        self.main.overridable.pop(value, None)
        value.tensor = None
        if not value.is_output:
            value.declared = None
        value.become(data)

    def count_nodes(self) -> Counter[str]:
        """The nodes of each operator that writing the program now would give."""
        bodies = self.bodies()
        counts = Counter(op.type for body in bodies for op in body.ops)
        constants = sum(len(body.constants) for body in bodies if not body.has_initializers)
        return counts + Counter(Constant=constants)

    def stored_bytes(self) -> int:
        """The size of the constants, and of the inputs' defaults."""
        bodies = self.bodies()
        constants = sum(value.nbytes or 0 for body in bodies for value in body.constants)
        return constants + sum(v.nbytes or 0 for body in bodies for v in body.overridable.values())

    def release(self) -> None:
        """Drop the blobs, which the IR's cycles would keep from an eager context."""
        for value in (*self.values_read, *(v for b in self.bodies() for v in b.constants)):
            value.data = value.tensor = value.source = value.declared = None
        self.values_read, self.source = [], None


def _callees(root: Body) -> set[Body]:
    return {op.callee for body in root.tree() for op in body.ops if op.callee}
