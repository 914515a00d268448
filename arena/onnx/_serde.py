"""Between an `onnx_ir.Model` and its protobuf message, with the weights going around both."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

import arena
from arena.onnx import _cycles, _extras
from arena.onnx._tensor import BlobTensor, hollow

_Attribute = onnx.AttributeProto

# Shape inference, onnxruntime's too, reads shapes, axes and scales from the message alone.
SMALL = 1024
TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


class Weight(NamedTuple):
    """A tensor's bytes, and the message that is still without them."""

    message: onnx.TensorProto
    data: arena.Blob | bytes
    nbytes: int

    @property
    def small(self) -> bool:
        return self.nbytes < SMALL

    def refer_to(self, location: str, offset: int) -> None:
        self.message.data_location = onnx.TensorProto.EXTERNAL
        for key, value in ("location", location), ("offset", offset), ("length", self.nbytes):
            self.message.external_data.add(key=key, value=str(value))


def embed(weights: Iterable[Weight]) -> None:
    """Copy the weights into their messages."""

    @functools.cache  # A graph has the same few numbers thousands of times.
    def read(data: arena.Blob | bytes) -> bytes:
        return data if isinstance(data, bytes) else data.numpy().tobytes()

    for weight in weights:
        weight.message.raw_data = read(weight.data)


def deserialize(
    proto: onnx.ModelProto, read_tensor: Callable[[onnx.TensorProto], ir.TensorProtocol]
) -> ir.Model:
    """The model of `proto`, which is used up. `read_tensor` gives its tensors."""
    has_unknown_fields = _extras.has_unknown_fields(proto)
    # By the identity of a message, which holds for as long as something refers to it.
    messages = []
    extras: dict[int, list[_extras.Extra]] = {}
    tensors: dict[int, ir.TensorProtocol] = {}
    for message in walk(proto):
        messages.append(message)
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
    if extras:  # Even an empty entry tells `serialize` that there is something to look for.
        _extras.keep(model.graph, proto, extras.get(id(proto), []))
    return model


def _check_defined(graph: ir.Graph) -> None:
    for value in (*(value for node in graph for value in node.inputs), *graph.outputs):
        if value is None or value.producer() is not None:
            continue
        if not (value.is_initializer() or value.is_graph_input()):
            raise arena.FormatError(f"its graph is not valid: nothing defines {value.name!r}")


@_cycles.paused()
def serialize(model: ir.Model) -> tuple[onnx.ModelProto, list[Weight]]:
    """The message of `model` without its tensors' bytes, and those bytes. Reads no blob."""
    try:
        with hollow():
            proto = ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise ValueError(f"the model cannot be serialised: {_root_cause(error)}") from error
    order = {key: index for index, key in enumerate(model.metadata_props)}
    proto.metadata_props.sort(key=lambda entry: order[entry.key])

    pairs = list(_pairs(model, proto))
    weights = []
    for owner, message in pairs:
        if isinstance(message, onnx.GraphProto):
            _drop_redundant_value_info(owner, message)
        elif isinstance(message, onnx.TensorProto) and message.data_type != message.STRING:
            weights.append(Weight(message, _take_data(owner, message), owner.nbytes))
    if _extras.kept(model.graph, proto) is not None:
        _extras.restore(pairs)
    return proto, weights


def _take_data(tensor: ir.TensorProtocol, message: onnx.TensorProto) -> arena.Blob | bytes:
    message.ClearField("raw_data")
    if isinstance(tensor, BlobTensor):
        return tensor.blob
    for field in (*TYPED_FIELDS, "external_data", "data_location"):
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


def walk(root: Any) -> Iterator[Any]:
    """`root` and each message in it that onnx_ir makes an object of, parents first.

    The caller may edit a message when it is given: its children are looked up afterwards.
    """
    pending = [root]
    while pending:
        message = pending.pop()
        yield message
        kind = type(message)
        if kind is onnx.NodeProto:
            pending += message.attribute
        elif kind is _Attribute:
            pending += _held(message)
        elif kind is onnx.GraphProto:
            pending += (*message.input, *message.output, *message.value_info)
            pending += (*reversed(message.node), *reversed(message.initializer))
        elif kind is onnx.FunctionProto:
            pending += (*message.value_info, *message.attribute_proto, *message.node)
        elif kind is onnx.ModelProto:
            pending += (*message.functions, message.graph)


def _held(attribute: onnx.AttributeProto) -> list[Any]:
    """The tensors or graphs of an attribute."""
    kind = attribute.type
    if kind not in _HOLDERS or attribute.ref_attr_name:
        return []
    held = getattr(attribute, _HOLDERS[kind])
    return [held] if kind in (_Attribute.TENSOR, _Attribute.GRAPH) else list(held)


_HOLDERS = {
    _Attribute.TENSOR: "t",
    _Attribute.TENSORS: "tensors",
    _Attribute.GRAPH: "g",
    _Attribute.GRAPHS: "graphs",
}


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
            if held := _held(message):
                single = message.type in (_Attribute.TENSOR, _Attribute.GRAPH)
                values = [attribute.value] if single else attribute.value
                if isinstance(held[0], onnx.GraphProto):
                    pending.extend(zip(values, held, strict=True))
                else:
                    if install:
                        values = [install[id(tensor)] for tensor in held]
                        attribute = owner.attributes[message.name] = ir.Attr(
                            attribute.name,
                            attribute.type,
                            values[0] if single else values,
                            doc_string=attribute.doc_string,
                        )
                    yield from zip(values, held, strict=True)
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
