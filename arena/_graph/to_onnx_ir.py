"""From the IR back into the `onnx_ir.Model` that it was read from.

Tensors, attributes and types are shared between a model and its clones, so they are replaced and
never changed. Nodes and values that stay are the same objects as before.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

import arena
from arena._graph.data import Data, Type, describe, pack, read, to_blob
from arena._graph.from_onnx_ir import QUANTIZATION
from arena._graph.ir import SCALED, Body, Op, Value
from arena._graph.model.contents import graphs_of
from arena._graph.model.tensor import BlobTensor
from arena._graph.names import defined, settle_names
from arena._graph.program import Program

# onnx_ir copies all of a node's inputs to replace one, which takes seconds for a Concat of 10,000
# and grows with the square. It has no public way around that. A release that lacks the private one
# is only slower.
_WIDE = 256
_CAN_REWIRE_AT_ONCE = {"_inputs", "_add_usage", "_remove_usage"} <= {*dir(ir.Node), *dir(ir.Value)}


class Writer:
    """Making one does all that needs the arena and can fail; `write` then only moves pointers."""

    def __init__(self, program: Program, model: ir.Model) -> None:
        settle_names(program)
        self._program, self._model = program, model
        self._bodies = program.bodies()
        stored = (v for b in self._bodies for v in (*b.constants, *b.overridable.values()))
        self._tensors = {value: self._tensor(value) for value in stored}
        self._attributes = {
            op: ir.convenience.convert_attributes(op.attrs)
            for body in self._bodies
            for op in body.ops
            if op.rewritten or op.node is None
        }
        for op in self._attributes:
            if op.node is not None and op.result.source is None:
                op.node = _successor(op.node)
        self._kept = {op.node for body in self._bodies for op in body.ops}
        self._annotated = {
            value for body in self._bodies for value in defined(body) if value.quantization
        }

    @property
    def blobs(self) -> list[arena.Blob]:
        return [tensor.blob for tensor in self._tensors.values() if type(tensor) is BlobTensor]

    def _tensor(self, value: Value) -> ir.TensorProtocol:
        ctx, old = self._program.ctx, value.tensor
        if type(old) is BlobTensor and old.blob.context is ctx:
            return old
        try:
            tensor = _new_tensor(ctx, value.data)
        except arena.BudgetExceededError:
            tensor = ir.Tensor(read(value.data))  # Only a small one can be outside the arena.
        if value.is_scaled:
            tensor.metadata_props[SCALED] = "1"
        return _copy_notes(tensor, old) if old else tensor

    def write(self) -> None:
        program, model = self._program, self._model
        gone = [node for graph in graphs_of(model) for node in graph]
        for root in program.roots:
            self._write_body(root)
        by_graph: dict[ir.Graph, list[ir.Node]] = {}
        for node in gone:
            if node not in self._kept:
                _connect(node, [None] * len(node.inputs))
                if node.graph is not None:
                    by_graph.setdefault(node.graph, []).append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        for owner, metadata in (model, program.metadata), (model.graph, program.graph_metadata):
            owner.metadata_props.clear()
            owner.metadata_props.update(metadata)
        model.opset_imports.update(program.new_opsets)
        for key, body in program.functions.items():
            if body in program.roots:
                model.functions[key].opset_imports.update(program.new_opsets)
            else:
                del model.functions[key]
        for value in self._annotated:
            value.source.meta[QUANTIZATION] = value.quantization_names()

    def _write_body(self, body: Body) -> None:
        graph = body.graph
        lists_initializers = body is self._program.main and self._program.ir_version < 4
        inputs = [value.source for value in body.inputs]
        if [*graph.inputs] != inputs and not lists_initializers:
            graph.inputs[:] = inputs

        # What leaves goes first, to free its name.
        staying = {v.source: v.name for v in (*body.inputs, *body.constants, *body.pinned)}
        for name, source in [*graph.initializers.items()]:
            if staying.get(source) != name:
                del graph.initializers[name]

        nodes = [*self._write_constants(body)]
        moved = bool(nodes)
        for value in body.inputs:
            _declare(value)
        for value, default in body.overridable.items():
            if self._tensors[default] is not default.tensor:
                value.source.const_value = _named(self._tensors[default], value.name)
        for op in body.ops:
            moved |= op.node is None or op.node.graph is not graph
            nodes.append(self._write_op(op, graph))
        if moved:
            graph.extend(nodes)
        graph.outputs[:] = [value.source for value in body.outputs]
        if lists_initializers:
            listed = dict.fromkeys([*inputs, *graph.initializers.values()])
            kept = [value for value in graph.inputs if value in listed]
            graph.inputs[:] = [*dict.fromkeys([*kept, *listed])]
        for op in body.ops:
            for inner in op.bodies:
                self._write_body(inner)

    def _write_constants(self, body: Body) -> Iterator[ir.Node]:
        """Store the constants, and give the `Constant` nodes that this takes."""
        graph, outputs = body.graph, {*body.outputs}
        for value in body.constants:
            tensor, name, old = self._tensors[value], value.name, value.source
            is_same = tensor is value.tensor
            if old is not None and graph.initializers.get(name) is old:
                if not is_same:
                    old.const_value = _named(tensor, name)
                    _describe(value, tensor, is_output=value in outputs)
                _declare(value)
                continue
            holder = old.producer() if old is not None and is_same else None
            if holder and not body.has_initializers and holder.graph is graph:
                self._kept.add(holder)
                _declare(value)
                yield holder
                continue
            tensor = _named(tensor, name) if is_same else tensor
            tensor.name = name
            source = value.source = ir.Value(name=name)
            _declare(value)
            _describe(value, tensor, is_output=value in outputs)
            if body.has_initializers:
                source.const_value = tensor
                graph.initializers.add(source)
            else:
                attributes = [ir.AttrTensor("value", tensor)]
                yield ir.Node("", "Constant", [], attributes, outputs=[source])

    def _write_op(self, op: Op, graph: ir.Graph) -> ir.Node:
        node: ir.Node | None = op.node
        if node is None:
            node = ir.Node(op.domain, op.type, [], num_outputs=len(op.outputs))
        elif node.graph is not graph and node.graph is not None:
            node.graph.outputs.clear()  # It comes from a branch that is no more.
            node.graph.remove(node)
        if op.new_name:
            node.name = op.new_name
        if op in self._attributes:
            node.op_type, node.domain = op.type, op.domain
            node.attributes.clear()
            for attribute in self._attributes[op]:
                node.attributes.add(attribute)
        for value, source in zip(op.outputs, node.outputs, strict=True):
            if value:
                value.source = source
                _declare(value)
        configurations = node.device_configurations
        _connect(node, [value.source if value else None for value in op.inputs])
        if configurations:
            shards = iter(self._program.shards(op))
            node.device_configurations = tuple(_resharded(c, shards) for c in configurations)
        return node


def _successor(node: ir.Node) -> ir.Node:
    """For a node whose result moved to another. Its own value must stay as it is, to be copied."""
    new: ir.Node = _copy_notes(ir.Node(node.domain, node.op_type, [], name=node.name), node)
    return new


def _resharded(configuration: Any, shards: Iterator[Value | None]) -> Any:
    pairs = zip(configuration.sharding_specs, shards, strict=False)
    specs = (
        dataclasses.replace(spec, value=value.source) if value else spec
        for spec, value in pairs
        if value or spec.value is None
    )
    return dataclasses.replace(configuration, sharding_specs=tuple(specs))


def _declare(value: Value) -> None:
    """Give a value's object the name and the declaration that the value has by now."""
    source, declared = value.source, value.declared
    if source.name != value.name:
        tensor = source.const_value  # onnx_ir would rename it too.
        is_stored = tensor is not None and source.is_initializer()
        source.const_value = _named(tensor, value.name) if is_stored else None
        source.name = value.name
    origin = declared and declared.origin
    if origin is not source:
        source.meta.pop(QUANTIZATION, None)
        if origin is not None:
            source.type, source.shape = origin.type, origin.shape
            _copy_notes(source, origin)
        elif not declared:
            source.type = source.shape = None
    if declared and declared.is_edited:
        assert declared.dtype
        denotation = source.type.denotation if source.type else None
        source.type = ir.TensorType(ir.DataType(declared.dtype), denotation=denotation)
        source.shape = _shape(declared.shape, source.shape)


def _shape(dims: Sequence[int | str | None] | None, old: ir.Shape | None) -> ir.Shape | None:
    if dims is None or old is None or old.rank() != len(dims):
        return None if dims is None else ir.Shape(dims)
    return ir.Shape(dims, denotations=[*map(old.get_denotation, range(len(dims)))])


def _describe(value: Value, tensor: ir.TensorProtocol, *, is_output: bool) -> None:
    if not (is_output and value.declared):
        value.source.type = ir.TensorType(tensor.dtype)
        value.source.shape = ir.Shape(tensor.shape.numpy())


def _copy_notes(new: Any, old: Any) -> Any:
    new.doc_string = old.doc_string
    if old.metadata_props:
        new.metadata_props.update(old.metadata_props)
    return new


def _new_tensor(ctx: arena.Context, data: Data) -> ir.TensorProtocol:
    """A nameless one, in the arena unless it holds strings."""
    dtype, shape = describe(data)
    if dtype == Type.STRING:
        return ir.StringTensor(list(data.flat), shape=ir.Shape(shape))
    blob = pack(ctx, data).blob if dtype.bitwidth < 8 else to_blob(ctx, data)
    return BlobTensor(blob, dtype=ir.DataType(dtype), shape=shape)


def _named(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """Another tensor over the same bytes."""
    copy: ir.TensorProtocol
    if type(tensor) is BlobTensor:
        copy = BlobTensor(tensor.blob, dtype=tensor.dtype, shape=tensor.shape.numpy())
    elif isinstance(tensor, ir.StringTensor):
        copy = ir.StringTensor(tensor.string_data(), shape=tensor.shape)
    else:
        copy = ir.Tensor(tensor.numpy(), dtype=tensor.dtype)
    copy.name = name
    _copy_notes(copy, tensor)
    return copy


def _connect(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    if len(node.inputs) != len(inputs):
        node.resize_inputs(len(inputs))
    changes = [
        (index, old, new)
        for index, (old, new) in enumerate(zip(node.inputs, inputs, strict=True))
        if old is not new
    ]
    if len(changes) <= _WIDE or not _CAN_REWIRE_AT_ONCE:
        for index, _, new in changes:
            node.replace_input_with(index, new)
        return
    node._inputs = tuple(inputs)
    for index, old, new in changes:
        if old is not None:
            old._remove_usage(node, index)
        if new is not None:
            new._add_usage(node, index)
