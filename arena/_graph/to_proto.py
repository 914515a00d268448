"""From the IR to a new message. What survives is copied from the one that it was read from."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from arena._graph.data import Data, Type, describe, pack, read, to_blob
from arena._graph.dtypes import bytes_for
from arena._graph.io import sparse
from arena._graph.io.message import SMALL, Serialized, Weight, held, serialized
from arena._graph.io.reading import Source
from arena._graph.ir import SCALED, Body, Declaration, Op, Value
from arena._graph.names import defined, settle_names
from arena._graph.program import Program

_Attribute = onnx.AttributeProto
_PLAIN_VALUES = frozenset({int, float, str, tuple})
_FEW_BYTES = 8 * 1024


def to_proto(program: Program) -> Serialized:
    """The model of a program that was read from a file. Each call gives a message of its own."""
    source: Source = program.source
    if program.is_for_training:
        return source.serialized()
    program.prune()
    settle_names(program)
    return _Writer(program, source).write()


class _Writer:
    def __init__(self, program: Program, source: Source) -> None:
        self._program, self._source = program, source
        self._weights: list[Weight] = []

    def write(self) -> Serialized:
        program, proto = self._program, onnx.ModelProto()
        proto.CopyFrom(self._source.proto)
        self._import_opsets(proto)
        self._write_graph(program.main, proto.graph)
        _write_metadata(program.metadata, proto)
        _write_metadata(program.graph_metadata, proto.graph)
        proto.ClearField("functions")
        live = set(program.roots)
        for body in program.functions.values():
            if body in live:
                self._write_function(body, proto.functions.add())
        own = {(function.domain, function.name) for function in proto.functions}
        proto.functions.extend(f for key, f in program.new_functions.items() if key not in own)
        proto.ir_version = program.ir_version
        return serialized(proto, self._weights)

    def _import_opsets(self, message: Any) -> None:
        for domain, version in self._program.new_opsets.items():
            if all(entry.domain != domain for entry in message.opset_import):
                message.opset_import.add(domain=domain, version=version)

    def _write_function(self, body: Body, function: onnx.FunctionProto) -> None:
        function.CopyFrom(body.graph)
        self._import_opsets(function)
        for old, new in zip(body.graph.attribute_proto, function.attribute_proto, strict=True):
            self._weights += self._source.weights_in(old, new)
        function.input[:] = [value.name for value in body.inputs]
        function.output[:] = [value.name for value in body.outputs]
        self._write_nodes(body, function)
        self._write_value_info(function, [*dict.fromkeys(defined(body))])

    def _write_graph(self, body: Body, graph: onnx.GraphProto) -> None:
        """Bring a copy of the body's old graph up to date."""
        for field in "initializer", "input", "quantization_annotation":
            graph.ClearField(field)
        stored = body.constants if body.has_initializers else []
        for value in (*body.overridable.values(), *stored):
            self._write_tensor(value, graph.initializer.add())
        for value in body.inputs:
            _write_declaration(value, graph.input.add())
        if body is self._program.main and self._program.ir_version < 4:
            for value in stored:
                assert value.dtype
                info = onnx.helper.make_tensor_value_info(
                    value.name, value.dtype, value.static_shape
                )
                graph.input.append(info)
        for value, info in zip(body.outputs, graph.output, strict=True):
            info.name = value.name
            if value.declared and value.declared.is_edited:
                _write_shape(value.declared, info)
        self._write_nodes(body, graph)
        if self._source.has_sparse_initializers:
            sparse.nodes_to_initializers(graph)

        interface = {*body.inputs, *body.outputs}
        results = [value for op in body.ops for value in op.outputs if value]
        described = [*filter(_has_notes, body.constants), *results]
        self._write_value_info(graph, [v for v in described if v.declared and v not in interface])
        annotated = (v for v in (*body.inputs, *body.constants, *results) if v.quantization)
        for value in annotated:
            entries = [{"key": k, "value": name} for k, name in value.quantization_names().items()]
            graph.quantization_annotation.add(
                tensor_name=value.name, quant_parameter_tensor_names=entries
            )

    def _write_value_info(self, graph: Any, values: list[Value]) -> None:
        graph.ClearField("value_info")
        add = graph.value_info.add
        for value in values:
            if value.declared:
                _write_declaration(value, add())

    def _write_nodes(self, body: Body, graph: Any) -> None:
        graph.ClearField("node")
        add = graph.node.add
        for value in () if body.has_initializers else body.constants:
            node = add(op_type="Constant", output=[value.name])
            if value.source is not None:
                node.name, node.doc_string = value.source.name, value.source.doc_string
                node.metadata_props.extend(value.source.metadata_props)
            self._write_tensor(value, node.attribute.add(name="value", type=_Attribute.TENSOR).t)
        sharded = self._program.sharded
        for op in body.ops:
            node, old = add(), op.node
            if old is not None:
                node.CopyFrom(old)
            inputs = [value.name if value else "" for value in op.inputs]
            if node.input[:] != inputs:
                node.input[:] = inputs
            outputs = [value.name if value else "" for value in op.outputs]
            if node.output[:] != outputs:
                node.output[:] = outputs
            if op.new_name:
                node.name = op.new_name
            if op.rewritten or old is None:
                self._write_operator(op, node)
            elif not _PLAIN_VALUES.issuperset(map(type, op.attrs.values())) or op.bodies:
                self._write_held(op, node)
            if op in sharded:
                _write_shards(self._program.shards(op), node)

    def _write_operator(self, op: Op, node: onnx.NodeProto) -> None:
        node.op_type = op.type
        if op.domain or node.domain:
            node.domain = op.domain
        node.ClearField("attribute")
        declared: Any = op.schema.attributes if op.schema else {}
        for name, value in op.attrs.items():
            if hasattr(value, "shape") and not isinstance(value, np.generic):
                self._write_data(value, node.attribute.add(name=name, type=_Attribute.TENSOR).t)
            else:
                kind = declared[name].type.value if name in declared else None
                node.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))

    def _write_held(self, op: Op, node: onnx.NodeProto) -> None:
        """The subgraphs and the large tensors of a node that was copied."""
        bodies = iter(op.bodies)
        for old, new in zip(op.node.attribute, node.attribute, strict=True):
            if old.type in (_Attribute.GRAPH, _Attribute.GRAPHS):
                for graph in held(new):
                    self._write_graph(next(bodies), graph)
            elif old.type in (_Attribute.TENSOR, _Attribute.TENSORS):
                self._weights += self._source.weights_in(old, new)

    def _write_tensor(self, value: Value, message: onnx.TensorProto) -> None:
        if value.tensor is None:
            self._write_data(value.data, message)
            if value.is_scaled:
                message.metadata_props.add(key=SCALED, value="1")
        else:
            message.CopyFrom(value.tensor)
            for _, data, nbytes in self._source.weights_in(value.tensor, message):
                # A bias that the fold has read is written far sooner from here than from its file.
                # The array of a narrow type is unpacked, and so has another size.
                if type(value.data) is np.ndarray and value.data.nbytes == nbytes < _FEW_BYTES:
                    data = value.data.tobytes()
                self._weights.append(Weight(message, data, nbytes))
        message.name = value.name

    def _write_data(self, data: Data, message: onnx.TensorProto) -> None:
        ctx, (dtype, shape) = self._program.ctx, describe(data)
        message.data_type = dtype
        message.dims.extend(shape)
        if dtype == Type.STRING:
            message.string_data.extend(data.flat)
            return
        nbytes = bytes_for(dtype, shape)
        if dtype.bitwidth < 8:
            data = pack(ctx, data).blob
        if nbytes < SMALL:
            message.raw_data = read(data).tobytes()
        elif isinstance(data, np.ndarray) and 0 not in data.strides:
            self._weights.append(Weight(message, data.tobytes(), nbytes))
        else:
            self._weights.append(Weight(message, to_blob(ctx, data), nbytes))


def _write_metadata(metadata: dict[str, str], message: Any) -> None:
    if metadata != {entry.key: entry.value for entry in message.metadata_props}:
        message.ClearField("metadata_props")
        for key, value in metadata.items():
            message.metadata_props.add(key=key, value=value)


def _has_notes(constant: Value) -> bool:
    """Whether its declaration says more than its tensor does."""
    info = constant.declared and constant.declared.origin
    return bool(info and (info.doc_string or info.metadata_props or info.type.denotation))


def _write_declaration(value: Value, info: onnx.ValueInfoProto) -> None:
    declared = value.declared
    if declared and declared.origin is not None:
        info.CopyFrom(declared.origin)
    info.name = value.name
    if declared and declared.is_edited:
        _write_shape(declared, info)


def _write_shape(declared: Declaration, info: onnx.ValueInfoProto) -> None:
    tensor = info.type.tensor_type
    assert declared.dtype
    tensor.elem_type = declared.dtype
    if declared.shape is None or len(declared.shape) != len(tensor.shape.dim):
        tensor.ClearField("shape")
    if declared.shape is None:
        return
    tensor.shape.SetInParent()
    for axis, length in enumerate(declared.shape):
        dim = tensor.shape.dim[axis] if axis < len(tensor.shape.dim) else tensor.shape.dim.add()
        dim.ClearField("value")
        if isinstance(length, str):
            dim.dim_param = length
        elif length is not None:
            dim.dim_value = length


def _write_shards(values: list[Value | None], node: onnx.NodeProto) -> None:
    shards = iter(values)
    for configuration in node.device_configurations:
        pairs = list(zip(configuration.sharding_spec, shards, strict=False))
        configuration.ClearField("sharding_spec")
        for spec, value in pairs:
            if value:
                spec.tensor_name = value.name
            if value or not spec.tensor_name:
                configuration.sharding_spec.append(spec)
