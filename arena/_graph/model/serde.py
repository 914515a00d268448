"""Between an `onnx_ir.Model` and its protobuf message, with the weights going around both."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from typing import Any

import onnx
import onnx_ir as ir

import arena
from arena._graph import cycles
from arena._graph.io.message import DATA_FIELDS, Serialized, Weight, held, serialized, walk
from arena._graph.io.sorting import undefined
from arena._graph.model import extras as _extras
from arena._graph.model.contents import graphs_of
from arena._graph.model.tensor import BlobTensor, hollow

_Attribute = onnx.AttributeProto
_PASSED_INPUTS = "arena.passed_inputs"


def deserialize(
    proto: onnx.ModelProto, read_tensor: Callable[[onnx.TensorProto], ir.TensorProtocol]
) -> ir.Model:
    """The model of `proto`, which is used up. `read_tensor` gives its tensors."""
    has_unknown_fields = _extras.has_unknown_fields(proto)
    # By the identity of a message, which holds for as long as something refers to it.
    messages = []
    extras: dict[int, list[_extras.Extra]] = {}
    tensors: dict[int, ir.TensorProtocol] = {}
    passed: dict[int, Any] = {}
    for message in walk(proto):
        messages.append(message)
        if type(message) is onnx.GraphProto:
            passed[id(message)] = _extras.take_passed_inputs(message)
        if (taken := _extras.take_unsupported(message)) is not None:
            extras[id(message)] = taken
        if has_unknown_fields:
            extras.setdefault(id(message), []).extend(_extras.unknown_fields(message))
        if isinstance(message, onnx.TensorProto):
            tensors[id(message)] = read_tensor(message)
            message.ClearField("data_location")
    # onnx_ir warns on stderr of the faults that are raised below, unless it has a handler.
    logger, handler = logging.getLogger(ir.serde.__name__), logging.NullHandler()
    logger.addHandler(handler)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise arena.FormatError(f"its graph is not valid: {_root_cause(error)}") from error
    finally:
        logger.removeHandler(handler)

    for owner, message in _pairs(model, proto, tensors):
        if isinstance(message, onnx.GraphProto | onnx.FunctionProto):
            _check_defined(owner)
        if extras.get(id(message)):
            _extras.keep(owner, message, extras[id(message)])
        if passed.get(id(message)):
            owner.meta[_PASSED_INPUTS] = passed[id(message)]
    if extras:  # Even an empty entry tells `serialize` that there is something to look for.
        _extras.keep(model.graph, proto, extras.get(id(proto), []))
        for graph in graphs_of(model):
            _extras.mark_sparse_values(graph)
    return model


def _check_defined(graph: ir.Graph) -> None:
    for value in (*(value for node in graph for value in node.inputs), *graph.outputs):
        if value is None or value.producer() is not None:
            continue
        if not (value.is_initializer() or value.is_graph_input()):
            raise undefined(value.name or "")


@cycles.paused()
def serialize(model: ir.Model) -> Serialized:
    """The message of `model` without its weights' bytes, and those bytes, which are not read."""
    try:
        with hollow():
            proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise ValueError(f"the model cannot be serialised: {_root_cause(error)}") from error
    order = {key: index for index, key in enumerate(model.metadata_props)}
    proto.metadata_props.sort(key=lambda entry: order[entry.key])

    for function in proto.functions:
        function.domain = function.domain  # onnx's checker wants even an empty one to be there.

    pairs = list(_pairs(model, proto))
    weights = []
    for owner, message in pairs:
        if isinstance(message, onnx.GraphProto):
            _drop_redundant_value_info(owner, message)
            _extras.restore_passed_inputs(message, owner.meta.get(_PASSED_INPUTS, {}))
        elif isinstance(message, onnx.TensorProto) and message.data_type != message.STRING:
            weights.append(Weight(message, _take_data(owner, message), owner.nbytes))
    if _extras.kept(model.graph, proto) is not None:
        _extras.restore(pairs)
    return serialized(proto, weights)


def _take_data(tensor: ir.TensorProtocol, message: onnx.TensorProto) -> arena.Blob | bytes:
    message.ClearField("raw_data")
    if isinstance(tensor, BlobTensor):
        return tensor.blob
    for field in DATA_FIELDS:
        message.ClearField(field)
    return bytes(tensor.tobytes())


def _drop_redundant_value_info(graph: ir.Graph, message: onnx.GraphProto) -> None:
    """onnx_ir describes each initializer a second time, which would grow the model."""

    def redundant(info: onnx.ValueInfoProto) -> bool:
        value = graph.initializers.get(info.name)
        return value is not None and not (
            info.doc_string or info.metadata_props or info.type.denotation or value.meta
        )

    message.value_info.sort(key=redundant)
    del message.value_info[len(message.value_info) - sum(map(redundant, message.value_info)) :]


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return " ".join(str(error).split())[:300]


def _pairs(
    model: ir.Model, proto: onnx.ModelProto, install: dict[int, ir.TensorProtocol] | None = None
) -> Iterator[tuple[Any, Any]]:
    """Each object of `model` with its message. The tensors in `install` replace those there.

    A clone keeps the `meta` of graphs only, so they also stand for their model or function.
    """
    yield model.graph, proto
    pending: list[tuple[ir.Graph, Any]] = [(model.graph, proto.graph)]

    def attributes(owner: Any, messages: Any) -> Iterator[tuple[Any, Any]]:
        for message in {message.name: message for message in messages}.values():
            attribute = owner.attributes[message.name]
            if parts := held(message):
                single = message.type in (_Attribute.TENSOR, _Attribute.GRAPH)
                values = [attribute.value] if single else attribute.value
                if isinstance(parts[0], onnx.GraphProto):
                    pending.extend(zip(values, parts, strict=True))
                else:
                    if install:
                        values = [install[id(tensor)] for tensor in parts]
                        attribute = owner.attributes[message.name] = ir.Attr(
                            attribute.name,
                            attribute.type,
                            values[0] if single else values,
                            doc_string=attribute.doc_string,
                        )
                    yield from zip(values, parts, strict=True)
            yield attribute, message

    for message in {(f.domain, f.name, f.overload): f for f in proto.functions}.values():
        function = model.functions[message.domain, message.name, message.overload]
        pending.append((function.graph, message))
        yield from attributes(function, message.attribute_proto)
    while pending:
        graph, message = pending.pop()
        yield graph, message
        values = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        for node, node_message in zip(graph, message.node, strict=True):
            yield node, node_message
            for value in node.outputs:
                values[value.name] = value
            if node_message.attribute:
                yield from attributes(node, node_message.attribute)
        infos = list(message.value_info)
        if isinstance(message, onnx.GraphProto):
            infos += (*message.input, *message.output)
            for name, tensor in {t.name: t for t in message.initializer if t.name}.items():
                value = graph.initializers[name]
                if install:
                    value.const_value = install[id(tensor)]
                yield value.const_value, tensor
        yield from ((values[info.name], info) for info in infos if info.name in values)
