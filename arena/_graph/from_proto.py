"""From a parsed file to the IR, with no `onnx_ir.Model` in between.

Exporters repeat the same few attributes, constants and types thousands of times, and each field
that Python reads from a message costs as much as serialising a small one. So those are decoded
once, and found again by their bytes.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np
import onnx

from arena import FormatError
from arena._graph.data import SMALL, Data, Packed, Type
from arena._graph.io import sorting, sparse
from arena._graph.io.message import held, is_plain
from arena._graph.io.reading import Source
from arena._graph.ir import Body, Declaration, Op, Reference, Value, declared_shape
from arena._graph.program import Program
from arena._graph.reader import OPAQUE, Unsorted, add_op, check_nesting, opset_of

_Attribute = onnx.AttributeProto
_GRAPHS = (_Attribute.GRAPH, _Attribute.GRAPHS)
_TENSORS = (_Attribute.TENSOR, _Attribute.TENSORS)


def read_source(source: Source, *, keep_constant_nodes: bool = False) -> Program:
    """Reads no weight. Takes over `source`, from which `to_proto` copies what did not change."""
    try:
        return _Reader(source, keep_constant_nodes).read()
    except Unsorted:
        sorting.sort_nodes(source.proto)
        return _Reader(source, keep_constant_nodes).read()


class _Scope(dict[str, Any]):
    """A body's values by name, and the outer ones that it has read so far."""

    def __init__(self, outer: _Scope | None) -> None:
        self[""] = None
        self._outer = outer

    def __missing__(self, name: str) -> Value:
        if self._outer is None:
            raise Unsorted
        value: Value = self.setdefault(name, self._outer[name])
        return value

    def visible(self, names: Any) -> dict[str, Value]:
        found = {} if self._outer is None else self._outer.visible(names)
        return found | {name: self[name] for name in names if self.get(name)}


class _Reader:
    def __init__(self, source: Source, keep_constant_nodes: bool) -> None:
        self._source, self._keep_constant_nodes = source, keep_constant_nodes
        proto = source.proto
        main = Body(proto.graph, has_initializers=True)
        self._program = Program(source.ctx, main, proto.ir_version, _opsets(proto))
        self._attributes: dict[bytes, tuple[tuple[str, int], Any]] = {}
        self._types: dict[bytes, tuple[Type | None, Any]] = {}
        self._arrays: dict[object, Data] = {}
        self._kinds: list[str] = []

    def read(self) -> Program:
        proto, program = self._source.proto, self._program
        program.source = self._source
        program.metadata = {entry.key: entry.value for entry in proto.metadata_props}
        program.graph_metadata = {entry.key: entry.value for entry in proto.graph.metadata_props}
        program.has_training_info = bool(proto.training_info)
        for info in proto.training_info:
            sparse.require_self_contained(info)
        for function in proto.functions:
            key = function.domain, function.name, function.overload
            program.functions[key] = Body(function, has_initializers=False)
        for body in program.functions.values():
            for attribute in body.graph.attribute_proto:
                (name, _), body.defaults[name] = self._attribute(attribute)
                if attribute.type in _GRAPHS:
                    self._source.detach_all(attribute)
            own = _opsets(body.graph)
            self._read(body, None, program.opsets | own, 0)
            for inner in body.tree():
                inner.opset = opset_of(own, "")
        self._read(program.main, None, program.opsets, 0)
        program.node_counts = Counter(self._kinds)
        program.files = list(self._source.files)
        program.link()
        return program

    def _read(self, body: Body, outer: _Scope | None, opsets: dict[str, int], depth: int) -> None:
        check_nesting(depth)
        graph, scope = body.graph, _Scope(outer)
        body.opset = opset_of(opsets, "")
        infos = {info.name: info for info in graph.value_info}
        if type(graph) is onnx.FunctionProto:
            outputs = list(graph.output)
            for name in graph.input:
                body.inputs.append(self._define(body, scope, name, infos.get(name)))
        else:
            outputs = [info.name for info in graph.output]
            infos.update(zip(outputs, graph.output, strict=True))
            self._read_stored(body, scope, infos)
        self._read_nodes(body, scope, infos, opsets, depth)
        for name in outputs:
            if not (value := scope.get(name)) or value.body is not body:
                raise sorting.undefined(name)
            value.is_output = True
            body.outputs.append(value)
        for annotation in getattr(graph, "quantization_annotation", ()):
            if (value := scope.get(annotation.tensor_name)) and value.body is body:
                names = {e.key: e.value for e in annotation.quant_parameter_tensor_names}
                body.annotate(value, names, scope.visible(names.values()))
        self._program.values_read += filter(None, scope.values())

    def _read_stored(self, body: Body, scope: _Scope, infos: dict[str, Any]) -> None:
        """The inputs and the initializers of a graph."""
        graph, is_main = body.graph, body is self._program.main
        if graph.sparse_initializer:
            for tensor in graph.sparse_initializer:
                sparse.require_self_contained(tensor)
            sparse.initializers_to_nodes(graph)
            self._source.has_sparse_initializers = True
        tensors = {tensor.name: tensor for tensor in graph.initializer}
        tensors.pop("", None)
        # Before IR version 4 every initializer had to be an input. Since then, one that is an
        # input is only a default.
        listed = is_main and self._program.ir_version < 4
        for info in graph.input:
            name = info.name
            if listed and name in tensors:
                infos[name] = info
                continue
            value = self._define(body, scope, name, info)
            body.inputs.append(value)
            # A loop may change the shape of what it carries, whatever its body declares.
            value.shape = declared_shape(value) if is_main else None
            if (tensor := tensors.pop(name, None)) is not None:
                default = body.overridable[value] = Value(body, name)
                default.replace_data(self._data(tensor))
                default.tensor = tensor
                self._program.values_read.append(default)
        for name, tensor in tensors.items():
            value = self._define(body, scope, name, infos.get(name))
            value.become(self._data(tensor)).tensor = tensor

    def _define(self, body: Body, scope: _Scope, name: str, info: Any) -> Value:
        value = Value(body, name)
        if name:
            scope[name] = value
        if info is not None:
            self._declare(value, info)
        return value

    def _declare(self, value: Value, info: onnx.ValueInfoProto) -> None:
        kind = info.type
        key = kind.SerializeToString()
        if (facts := self._types.get(key)) is None:
            facts = self._types[key] = _tensor_type(kind)
        value.dtype = facts[0]
        value.declared = Declaration(facts[0], facts[1], info, False)

    def _read_nodes(
        self, body: Body, scope: _Scope, infos: dict[str, Any], opsets: dict[str, int], depth: int
    ) -> None:
        program, known, find = self._program, self._attributes, scope.__getitem__
        keep_constant, standard = self._keep_constant_nodes, body.opset
        has_devices = bool(self._source.proto.configuration)
        constants: dict[Any, Value] = {}
        for node in body.graph.node[:]:
            kind, domain = node.op_type, node.domain
            self._kinds.append(kind)
            attributes, names = node.attribute[:], node.output[:]
            key = None
            if kind == "Constant" and len(attributes) == len(names) == 1 and not domain:
                # Half of an export's nodes may be these, and most repeat an earlier one.
                key = attributes[0].SerializeToString()
                if (first := constants.get(key)) and names[0] not in scope and not node.input:
                    value = self._define(body, scope, names[0], infos.get(names[0]))
                    value.data, value.dtype, value.shape = first.data, first.dtype, first.shape
                    value.source, value.tensor = node, first.tensor
                    body.constants.append(value)
                    continue
            inputs = [*map(find, node.input[:])]
            attrs: dict[str, Any] = {}
            kinds: list[tuple[str, int]] = []
            bodies: list[Body] = []
            for attribute in attributes:
                if attribute.type in _GRAPHS and not attribute.ref_attr_name:
                    form = attribute.name, attribute.type
                    for graph in held(attribute):
                        modern = body.has_initializers and program.ir_version >= 4
                        bodies.append(Body(graph, has_initializers=modern))
                        self._read(bodies[-1], scope, opsets, depth + 1)
                        attrs[attribute.name] = bodies[-1]
                else:
                    found = known.get(attribute.SerializeToString()) or self._attribute(attribute)
                    form = found[0]
                    attrs[form[0]] = found[1]
                kinds.append(form)

            outputs: list[Value | None] = []
            for name in names:
                if name in scope:
                    _refuse_redefinition(scope[name], body, node)
                    outputs.append(None)
                    continue
                value = scope[name] = Value(body, name)
                outputs.append(value)
                if name in infos:
                    self._declare(value, infos[name])

            if not domain or domain == "ai.onnx":
                op = Op(kind, inputs, outputs, standard, node=node)
            else:
                op = Op(kind, inputs, outputs, opsets.get(domain, 0), domain=domain, node=node)
            op.attrs, op.bodies = attrs, bodies
            if has_devices and node.device_configurations:
                specs = (spec for each in node.device_configurations for spec in each.sharding_spec)
                program.sharded[op] = [scope.get(spec.tensor_name) for spec in specs]
            if add_op(program, body, op, (*kinds,), keep_constant=keep_constant):
                value.source = node
                if "value" in attrs:
                    value.tensor = attributes[-1].t
                if key in known:
                    constants[key] = value

    def _attribute(self, attribute: onnx.AttributeProto) -> tuple[tuple[str, int], Any]:
        """Its name and type, and its value."""
        key = attribute.SerializeToString()
        kind: int = attribute.type
        value: Any
        if attribute.ref_attr_name:
            value = Reference(attribute.ref_attr_name)
        elif not is_plain(attribute):
            sparse.require_self_contained(attribute)
            return (attribute.name, OPAQUE), object()
        elif kind in _TENSORS:
            tensors = tuple(map(self._data, held(attribute)))
            value = tensors[0] if kind == _Attribute.TENSOR else object()
            # Its bytes stand for its value only if the data was, and still is, among them.
            if type(value) is not np.ndarray or attribute.SerializeToString() != key:
                return (attribute.name, kind), value
        else:
            value = _DECODERS.get(kind, _serialized)(attribute)
        found = self._attributes[key] = (attribute.name, kind), value
        return found

    def _data(self, tensor: onnx.TensorProto) -> Data:
        dtype, shape, content = self._source.detach(tensor)
        if dtype == Type.STRING:
            return np.array(content, object).reshape(shape)
        if dtype.bitwidth < 8:
            return Packed(self._source.blob(dtype, shape, content), dtype, shape)
        if type(content) is not bytes or math.prod(shape) > SMALL:
            return self._source.blob(dtype, shape, content)
        key = dtype, shape, content
        if (array := self._arrays.get(key)) is None:
            array = self._arrays[key] = np.frombuffer(content, dtype.numpy()).reshape(shape)
        return array


def _serialized(attribute: onnx.AttributeProto) -> bytes:
    return bytes(attribute.SerializeToString())


_DECODERS: dict[int, Any] = {
    _Attribute.FLOAT: lambda attribute: attribute.f,
    _Attribute.INT: lambda attribute: attribute.i,
    _Attribute.STRING: lambda attribute: attribute.s.decode(),
    _Attribute.FLOATS: lambda attribute: tuple(attribute.floats),
    _Attribute.INTS: lambda attribute: tuple(attribute.ints),
    _Attribute.STRINGS: lambda attribute: tuple(text.decode() for text in attribute.strings),
}


def _opsets(message: Any) -> dict[str, int]:
    return {entry.domain: entry.version for entry in message.opset_import}


def _refuse_redefinition(old: Value | None, body: Body, node: onnx.NodeProto) -> None:
    """An output without a name is only absent, and so passes."""
    if old and old.body is not body:
        raise Unsorted  # An earlier node meant this value, and not the outer one of its name.
    if old:
        raise FormatError(
            f"its graph is not valid: {old.name!r} is redeclared by {node.op_type} {node.name!r}"
        )


def _tensor_type(kind: onnx.TypeProto) -> tuple[Type | None, Any]:
    tensor = kind.tensor_type
    if not tensor.elem_type:
        return None, None
    try:
        dtype = Type(tensor.elem_type)
    except ValueError:
        raise FormatError(
            f"its graph is not valid: {tensor.elem_type} is no known element type"
        ) from None
    if not tensor.HasField("shape"):
        return dtype, None
    dims = tensor.shape.dim
    return dtype, tuple(
        d.dim_value if d.HasField("dim_value") else d.dim_param or None for d in dims
    )
