"""From an `onnx_ir.Model` to the IR."""

from __future__ import annotations

import functools
import math
from collections import ChainMap
from typing import Any, cast

import numpy as np
import onnx_ir as ir

import arena
from arena._graph import borrowed
from arena._graph.data import Data, Packed, Type, encoded, read
from arena._graph.io.message import SMALL
from arena._graph.io.sorting import CYCLE
from arena._graph.ir import Body, Declaration, Op, Reference, Value, declared_shape
from arena._graph.model import extras
from arena._graph.model.contents import context_of, files_of, graphs_of
from arena._graph.model.tensor import blob_of
from arena._graph.program import Program
from arena._graph.reader import OPAQUE, Unsorted, add_op, check_nesting, opset_of
from arena._host.transaction import uninterrupted

QUANTIZATION = "quant_parameter_tensor_names"  # Where onnx_ir keeps a value's annotation.

_Kind = ir.AttributeType


def read_model(
    model: ir.Model, *, keep_constant_nodes: bool = False, borrow: bool = False
) -> Program:
    """Reads no weight. Changes nothing but the order of nodes that are not sorted.

    Plain tensors, such as other people's passes leave, are copied into the arena. With `borrow`
    they are not, and the order stays too: such a program has no context, and is only to be read.
    """
    reader = functools.partial(_Reader, model, keep_constant_nodes, borrow)
    try:
        try:
            return reader().read()
        except Unsorted:
            return _read_unsorted(model, reader(), keep_order=borrow)
    except arena.FormatError as error:
        files = files_of(model)
        raise arena.FormatError(f"{files[0]}: {error}" if files else error) from None


def _read_unsorted(model: ir.Model, reader: _Reader, *, keep_order: bool) -> Program:
    orders = [(graph, [*graph]) for graph in graphs_of(model)] if keep_order else []
    try:
        with uninterrupted():
            for graph in (model.graph, *(function.graph for function in model.functions.values())):
                graph.sort()
        return reader.read()
    except arena.ArenaError:
        raise
    except (ValueError, Unsorted):
        raise arena.FormatError(CYCLE) from None
    finally:
        with uninterrupted():
            for graph, nodes in orders:
                graph.extend(nodes)


class _Reader:
    def __init__(self, model: ir.Model, keep_constant_nodes: bool, borrow: bool) -> None:
        self._model, self._keep_constant_nodes, self._borrow = model, keep_constant_nodes, borrow
        self._ctx = cast(arena.Context, None) if borrow else context_of(model)
        main = Body(model.graph, has_initializers=True)
        self._program = Program(self._ctx, main, model.ir_version, model.opset_imports)
        self._values: dict[ir.Value, Value] = {}
        self._scope: ChainMap[str, Value] = ChainMap()
        self._names: dict[str, Value] = {}  # The innermost scope.
        self._arrays: dict[arena.Blob, Data] = {}  # A graph repeats the same few numbers.

    def read(self) -> Program:
        model, program = self._model, self._program
        program.files = files_of(model)
        program.metadata = dict(model.metadata_props)
        program.graph_metadata = dict(model.graph.metadata_props)
        program.has_training_info = extras.has_training_info(model.graph)
        for key, function in model.functions.items():
            program.functions[key] = Body(function.graph, has_initializers=False)
        for key, function in model.functions.items():
            body = program.functions[key]
            given = (a for a in function.attributes.values() if a.value is not None)
            body.defaults = {a.name: self._attribute(a)[1] for a in given}
            self._read(body, {**model.opset_imports, **function.opset_imports}, 0)
            for inner in body.tree():
                inner.opset = opset_of(function.opset_imports, "")
        self._read(program.main, model.opset_imports, 0)
        program.values_read += self._values.values()
        program.link()
        return program

    def _read(self, body: Body, opsets: dict[str, int], depth: int) -> None:
        check_nesting(depth)
        graph, is_main = body.graph, body is self._program.main
        body.opset = opset_of(opsets, "")
        self._scope = self._scope.new_child()
        self._names = self._scope.maps[0]  # type: ignore[assignment]
        # Before IR version 4 every initializer had to be an input. Since then, one that is an
        # input is only a default.
        listed = is_main and self._model.ir_version < 4
        for source in graph.inputs:
            if not (listed and source.is_initializer()):
                value = self._define(body, source)
                body.inputs.append(value)
                # A loop may change the shape of what it carries, whatever its body declares.
                value.shape = declared_shape(value) if is_main else None
                if self._borrow and (sparse := borrowed.borrow_sparse(source)):
                    body.overridable.setdefault(value, Value(body)).replace_data(sparse)
        for source in graph.initializers.values():
            self._read_initializer(body, source)
        for node in graph:
            self._read_node(body, node, opsets, depth)
        for source in graph.outputs:
            body.outputs.append(self._output(body, source))
            body.outputs[-1].is_output = True
        for value in self._names.values():
            if annotation := value.source.meta.get(QUANTIZATION):
                body.annotate(value, annotation, self._scope)
        self._scope = self._scope.parents
        self._names = self._scope.maps[0]  # type: ignore[assignment]

    def _read_initializer(self, body: Body, source: ir.Value) -> None:
        tensor, overridden = source.const_value, self._values.get(source)
        if tensor is None:
            if not overridden:
                body.pinned.append(self._define(body, source))
        elif overridden:
            default = body.overridable[overridden] = Value(body, overridden.name)
            default.replace_data(self._data(tensor))
            default.tensor = tensor
            self._program.values_read.append(default)
        else:
            self._define(body, source).become(self._data(tensor)).tensor = tensor

    def _define(self, body: Body, source: ir.Value) -> Value:
        value = self._values[source] = _value(body, source)
        self._names[value.name] = value
        return value

    def _find(self, body: Body, source: ir.Value) -> Value:
        if value := self._values.get(source):
            return value
        if source.producer() is not None:
            raise Unsorted
        return _value(body, source)  # Nothing defines it: that is for the runtime to report.

    def _output(self, body: Body, source: ir.Value) -> Value:
        value = self._find(body, source)
        if source not in self._values and body is not self._program.main:
            value = self._scope.get(value.name, value)
        if value.body is body:
            return value
        # A subgraph gives back an outer value, which may be renamed or replaced out there.
        copy = Value(body)
        copy.declared = _declaration(source)
        body.ops.append(Op("Identity", [value], [copy], body.opset))
        return copy

    def _read_node(self, body: Body, node: ir.Node, opsets: dict[str, int], depth: int) -> None:
        program = self._program
        program.node_counts[node.op_type] += 1
        if self._borrow and node.outputs and (sparse := borrowed.borrow_sparse(node.outputs[0])):
            self._define(body, node.outputs[0]).become(sparse)
            return
        inputs = [None if v is None or v.name == "" else self._find(body, v) for v in node.inputs]
        attrs: dict[str, Any] = {}
        kinds, bodies = [], []
        for name, attribute in node.attributes.items():
            kind: int = attribute.type
            if attribute.ref_attr_name is not None:
                attrs[name] = Reference(attribute.ref_attr_name)
            elif kind in (_Kind.GRAPH, _Kind.GRAPHS):
                for graph in attribute.value if kind == _Kind.GRAPHS else [attribute.value]:
                    modern = body.has_initializers and program.ir_version >= 4
                    attrs[name] = Body(graph, has_initializers=modern)
                    bodies.append(attrs[name])
                    self._read(attrs[name], opsets, depth + 1)
            else:
                kind, attrs[name] = self._attribute(attribute)
            kinds.append((name, kind))
        outputs = [None if v.name == "" else self._define(body, v) for v in node.outputs]

        domain = node.domain
        op = Op(node.op_type, inputs, outputs, opset_of(opsets, domain), domain=domain, node=node)
        op.attrs, op.bodies = attrs, bodies
        if node.device_configurations:
            specs = (spec for each in node.device_configurations for spec in each.sharding_specs)
            program.sharded[op] = [self._values.get(s.value) if s.value else None for s in specs]
        is_constant = add_op(program, body, op, (*kinds,), keep_constant=self._keep_constant_nodes)
        if is_constant and "value" in attrs:
            op.result.tensor = node.attributes["value"].value

    def _attribute(self, attribute: ir.Attr) -> tuple[int, Any]:
        kind, value = attribute.type, attribute.value
        if kind == _Kind.TENSOR:
            return kind, self._data(value)
        if kind == _Kind.TYPE_PROTO:
            return kind, repr(value)
        if kind == _Kind.STRING and (isinstance(value, bytes) or extras.is_disguised(value)):
            return OPAQUE, object()
        return kind, value

    def _data(self, tensor: ir.TensorProtocol) -> Data:
        dtype, shape = Type(tensor.dtype), tuple(tensor.shape.numpy())
        if dtype == Type.STRING:
            texts = tensor.string_data() if hasattr(tensor, "string_data") else tensor.numpy().flat
            return encoded(np.array(list(texts), object)).reshape(shape)
        if self._borrow:
            return borrowed.borrow(tensor)
        blob = blob_of(self._ctx, tensor)
        if dtype.bitwidth < 8:
            return Packed(blob, dtype, shape)
        if math.prod(shape) * dtype.bitwidth >= 8 * SMALL:
            return blob
        if blob not in self._arrays:
            self._arrays[blob] = read(blob)
        return self._arrays[blob]


def _value(body: Body, source: ir.Value) -> Value:
    value = Value(body, source.name or "")
    value.source, value.declared = source, _declaration(source)
    value.dtype = value.declared.dtype
    return value


def _declaration(source: ir.Value) -> Declaration:
    kind, shape = source.type, source.shape
    if type(kind) is not ir.TensorType or not kind.dtype:
        return Declaration(None, None, source)
    dims = None if shape is None else tuple(d if type(d) is int else d.value for d in shape.dims)  # type: ignore[union-attr]
    return Declaration(Type(kind.dtype), dims, source)
