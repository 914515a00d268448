"""From the folder's picture back to the model.

Tensors, attributes and types are shared between a model and its clones, so they are replaced and
never changed. Nodes and values that stay are the same objects as before.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import onnx_ir as ir

import arena
from arena.onnx._fold.data import Type, read, to_tensor
from arena.onnx._fold.graph import Body, Op, Value
from arena.onnx._fold.reader import Program
from arena.onnx._tensor import BlobTensor


def uninterrupted(edit: Callable[[], None]) -> None:
    """Make an edit in full or not at all, even if KeyboardInterrupt comes in the middle of it.

    Signal handlers run only in the main thread, so the edit is made in another.
    """
    outcome: Future[None] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                edit()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

    thread = threading.Thread(target=run, name="arena-fold")
    try:
        thread.start()
        thread.join()
    finally:
        if not outcome.cancel():
            outcome.result()


class Writer:
    """Making one does all that needs the arena and can fail; `write` then only moves pointers."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._bodies = program.bodies()
        self._tensors = {
            value: self._tensor(value) for body in self._bodies for value in body.constants
        }
        self._taken = {value.name for body in self._bodies for value in _defined(body)}
        self._taken.update(name for body in self._bodies for name in body.graph.initializers)
        self._suffix = 0
        self._kept = {op.node for body in self._bodies for op in body.ops}

    def _tensor(self, value: Value) -> ir.TensorProtocol:
        ctx, old = self._program.ctx, value.tensor
        if type(old) is BlobTensor and old.blob.context is ctx:
            return old
        try:
            tensor = to_tensor(ctx, value.data)
        except arena.BudgetExceededError:
            tensor = ir.Tensor(read(value.data))  # Only a small one can be outside the arena.
        return _annotate(tensor, old) if old else tensor

    def write(self) -> None:
        program = self._program
        for root in program.roots:
            self._write_body(root, set())
        gone = [node for node in program.nodes if node not in self._kept]
        by_graph: dict[ir.Graph, list[ir.Node]] = {}
        for node in gone:
            _connect(node, [None] * len(node.inputs))
            if node.graph is not None:
                by_graph.setdefault(node.graph, []).append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        for key, body in program.functions.items():
            if body not in program.roots:
                del program.model.functions[key]

    def _write_body(self, body: Body, visible: set[str]) -> None:
        graph = body.graph
        is_main = body is self._program.main
        lists_initializers = is_main and self._program.model.ir_version < 4
        names = self._names(body, visible)

        # What leaves goes first, to free its name.
        constants = {value.source for value in body.constants}
        dropped = [v for v in graph.initializers.values() if v in self._program.constants]
        dropped = [v for v in dropped if v not in constants]
        for source in dropped:
            del graph.initializers[source.name or ""]

        nodes = [*self._write_constants(body, names)]
        moved = bool(nodes)
        for value in body.inputs:
            self._wear(value, names[value])
        for op in body.ops:
            moved |= op.node is None or op.node.graph is not graph
            nodes.append(self._write_op(op, graph, names))
        if moved:
            graph.extend(nodes)
        graph.outputs[:] = [_source(value) for value in body.outputs]
        if lists_initializers:
            inputs = {*graph.inputs} - {*dropped}
            added = [value for value in graph.initializers.values() if value not in inputs]
            graph.inputs[:] = [*(value for value in graph.inputs if value in inputs), *added]

        visible.update(names.values())
        for op in body.ops:
            for inner in op.bodies:
                self._write_body(inner, visible)
        visible.difference_update(names.values())

    def _names(self, body: Body, visible: set[str]) -> dict[Value, str]:
        """A name for each value that hides no other. The interface has the first choice."""
        names: dict[Value, str] = {}
        local: set[str] = set()
        for value in (*body.inputs, *body.outputs, *_defined(body)):
            if value not in names:
                name = value.name
                if not name or name in local or name in visible:
                    name = self._unused_name(name or "folded")
                names[value] = name
                local.add(name)
        return names

    def _write_constants(self, body: Body, names: dict[Value, str]) -> Iterator[ir.Node]:
        """Store the constants, and give the `Constant` nodes that this takes."""
        graph = body.graph
        initializers = []
        for value in body.constants:
            tensor, name, old = self._tensors[value], names[value], value.source
            if old is not None and old.is_initializer() and (old.graph, old.name) == (graph, name):
                old.const_value = tensor if tensor is value.tensor else _named(tensor, name)
                continue
            if old is not None and old.is_initializer() and old.graph is graph:
                del graph.initializers[old.name or ""]
            holder = old.producer() if old is not None and tensor is value.tensor else None
            if holder and not body.has_initializers and holder.graph is graph:
                self._kept.add(holder)
                self._wear(value, name)
                yield holder
                continue
            tensor = _named(tensor, name) if tensor is value.tensor else tensor
            tensor.name = name
            source = value.source = ir.Value(name=name)
            if value.declared is not None and (value.is_output or value.declared is old):
                _annotate(source, value.declared)
            if value.is_output and value.declared is not None:
                source.type, source.shape = value.declared.type, value.declared.shape
            else:
                source.type, source.shape = (
                    ir.TensorType(tensor.dtype),
                    ir.Shape(tensor.shape.numpy()),
                )
            if body.has_initializers:
                source.const_value = tensor
                initializers.append(source)
            else:
                yield ir.Node(
                    "", "Constant", [], [ir.AttrTensor("value", tensor)], outputs=[source]
                )
        for source in initializers:
            graph.initializers.add(source)

    def _write_op(self, op: Op, graph: ir.Graph, names: dict[Value, str]) -> ir.Node:
        node = op.node
        if node is None:
            node = ir.Node(op.domain, op.type, [], num_outputs=len(op.outputs))
        elif node.graph is not graph and node.graph is not None:
            node.graph.outputs.clear()  # It comes from a branch that is no more.
            node.graph.remove(node)
            node.name = f"{node.name}_{names[op.result]}" if node.name and op.results else None
        if op.rewritten:
            node.op_type = op.type
            node.attributes.clear()
            for attribute in ir.convenience.convert_attributes(op.attrs):
                node.attributes.add(attribute)
        for value, source in zip(op.outputs, node.outputs, strict=True):
            if value:
                value.source = source
                self._wear(value, names[value])
        _connect(node, [_source(value) if value else None for value in op.inputs])
        return node

    def _unused_name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._suffix += 1
            name = f"{stem}_{self._suffix}"
        self._taken.add(name)
        return name

    @staticmethod
    def _wear(value: Value, name: str) -> None:
        source, declared = _source(value), value.declared
        if source.name != name:
            tensor = source.const_value  # onnx_ir would rename it too.
            source.const_value = (
                _named(tensor, name) if tensor and source.is_initializer() else None
            )
            source.name = name
        if declared is not None and declared is not source:
            source.type, source.shape = declared.type, declared.shape
            _annotate(source, declared)


def _defined(body: Body) -> Iterator[Value]:
    yield from body.inputs
    yield from body.constants
    yield from (value for op in body.ops for value in op.outputs if value)


def _source(value: Value) -> ir.Value:
    assert value.source is not None
    return value.source


def _annotate(new: Any, old: Any) -> Any:
    new.doc_string = old.doc_string
    if old.metadata_props:
        new.metadata_props.update(old.metadata_props)
    return new


def _named(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """Another tensor over the same bytes."""
    copy: ir.TensorProtocol
    if type(tensor) is BlobTensor:
        copy = BlobTensor(tensor.blob, dtype=tensor.dtype, shape=tensor.shape.numpy())
    elif isinstance(tensor, ir.StringTensor):
        copy = ir.StringTensor(tensor.string_data(), shape=tensor.shape)
    else:
        copy = ir.Tensor(tensor.numpy(), dtype=Type(tensor.dtype))
    copy.name = name
    _annotate(copy, tensor)
    return copy


def _connect(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    if len(node.inputs) != len(inputs):
        node.resize_inputs(len(inputs))
    changes = [
        (index, old, new)
        for index, (old, new) in enumerate(zip(node.inputs, inputs, strict=True))
        if old is not new
    ]
    if len(changes) <= 256:
        for index, _, new in changes:
            node.replace_input_with(index, new)
        return
    # onnx_ir copies all inputs to replace one, which is quadratic for a wide Concat.
    node._inputs = tuple(inputs)
    for index, old, new in changes:
        if old is not None:
            old._remove_usage(node, index)
        if new is not None:
            new._add_usage(node, index)
