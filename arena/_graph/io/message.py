"""A model as a protobuf message, with the bytes of its weights held apart."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx

import arena

_Attribute, _Tensor = onnx.AttributeProto, onnx.TensorProto

SMALL = 1024  # A tensor of fewer bytes always stays inside its message.
TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")
DATA_FIELDS = ("raw_data", *TYPED_FIELDS, "external_data", "data_location")

_HOLDERS = {
    _Attribute.TENSOR: "t",
    _Attribute.TENSORS: "tensors",
    _Attribute.GRAPH: "g",
    _Attribute.GRAPHS: "graphs",
}

# Shape inference, onnxruntime's too, reads these operands, and only from the message. The others
# that it reads have an element for each axis at most, and so are small.
_READ_BY_INFERENCE = {"OneHot": 0, "Pad": 1, "Split": 1, "SplitToSequence": 1}
_ONE_HOT_READS_INDICES_BEFORE = 11
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})


class Weight(NamedTuple):
    """A tensor's bytes, and the message that is still without them."""

    message: onnx.TensorProto
    data: arena.Blob | bytes
    nbytes: int

    @property
    def small(self) -> bool:
        return self.nbytes < SMALL

    def refer_to(self, location: str, offset: int) -> None:
        self.message.data_location = _Tensor.EXTERNAL
        for key, value in ("location", location), ("offset", offset), ("length", self.nbytes):
            self.message.external_data.add(key=key, value=str(value))


class Serialized(NamedTuple):
    """A model, and the weights that may be stored outside it. Saving or running it uses it up."""

    proto: onnx.ModelProto
    weights: list[Weight]


def serialized(proto: onnx.ModelProto, weights: list[Weight]) -> Serialized:
    """Embed the tensors that have to stay inside the model."""
    operands = _inference_operands(proto, [w.message for w in weights if w.nbytes >= SMALL])
    inside = [weight.nbytes < SMALL or id(weight.message) in operands for weight in weights]
    embed(weight for weight, stays in zip(weights, inside, strict=True) if stays)
    return Serialized(proto, [w for w, stays in zip(weights, inside, strict=True) if not stays])


def _inference_operands(proto: onnx.ModelProto, tensors: list[onnx.TensorProto]) -> set[int]:
    """The ids of those of `tensors` that shape inference reads, also through calls."""
    reads = {("", kind): [index] for kind, index in _READ_BY_INFERENCE.items()}
    standard = (entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
    if max(standard, default=0) >= _ONE_HOT_READS_INDICES_BEFORE:
        del reads["", "OneHot"]
        tensors = [t for t in tensors if t.data_type in (_Tensor.INT32, _Tensor.INT64)]
    if not tensors:
        return set()

    found: set[int] = set()
    operands: set[str] = set()
    kinds = {*_READ_BY_INFERENCE, *(function.name for function in proto.functions)}

    def search(nodes: list[onnx.NodeProto]) -> set[str]:
        names = {
            node.input[index]
            for node in nodes
            if node.op_type in kinds
            for index in reads.get((node.domain.removesuffix("ai.onnx"), node.op_type), ())
            if index < len(node.input)
        }
        operands.update(names)
        for node in nodes if names else ():
            if node.op_type == "Constant" and names.intersection(node.output):
                found.update(id(attribute.t) for attribute in node.attribute)
        return names

    functions = {(function.domain, function.name): function for function in proto.functions}
    nodes_of = {key: _nodes(function) for key, function in functions.items()}
    calls = {key: {(n.domain, n.op_type) for n in nodes} for key, nodes in nodes_of.items()}
    for key in _callees_first(calls):
        names = search(nodes_of[key])
        if indices := [index for index, name in enumerate(functions[key].input) if name in names]:
            reads[key] = indices
    search(_nodes(proto.graph))
    return found | {id(tensor) for tensor in tensors if tensor.name in operands}


def _callees_first(calls: dict[Any, set[Any]]) -> list[Any]:
    order = graphlib.TopologicalSorter(
        {key: called & calls.keys() for key, called in calls.items()}
    )
    try:
        return [*order.static_order()]
    except graphlib.CycleError:
        return []  # No runtime takes such a model.


def _nodes(root: Any) -> list[onnx.NodeProto]:
    """Those of a graph or function, and of its subgraphs."""
    nodes = list(root.node)
    for node in nodes:
        if node.op_type in _CONTROL_FLOW or node.domain:
            for attribute in node.attribute:
                if attribute.type == _Attribute.GRAPH:
                    nodes += attribute.g.node
    return nodes


def embed(weights: Iterable[Weight]) -> None:
    """Copy the weights into their messages."""

    @functools.cache  # A graph has the same few numbers thousands of times.
    def read(data: arena.Blob | bytes) -> bytes:
        return data if isinstance(data, bytes) else data.numpy().tobytes()

    for weight in weights:
        weight.message.raw_data = read(weight.data)


def walk(root: Any) -> Iterator[Any]:
    """`root`, and each function, graph, node, attribute, tensor and declaration in it.

    Parents come first, and the caller may edit one: its children are looked up afterwards.
    """
    pending = [root]
    while pending:
        message = pending.pop()
        yield message
        kind = type(message)
        if kind is onnx.NodeProto:
            pending += message.attribute
        elif kind is _Attribute:
            pending += held(message)
        elif kind is onnx.GraphProto:
            pending += (*message.input, *message.output, *message.value_info)
            pending += (*reversed(message.node), *reversed(message.initializer))
        elif kind is onnx.FunctionProto:
            pending += (*message.value_info, *message.attribute_proto, *message.node)
        elif kind is onnx.ModelProto:
            pending += (*message.functions, message.graph)


def is_plain(attribute: onnx.AttributeProto) -> bool:
    """Whether its value is neither a sparse tensor nor bytes that are no text."""
    kind = attribute.type
    if kind == _Attribute.UNDEFINED:
        raise arena.FormatError(
            f"attribute {attribute.name!r} has no type that this onnx package knows"
        )
    if kind in (_Attribute.STRING, _Attribute.STRINGS):
        text = b"\n".join((attribute.s, *attribute.strings))
        return text.decode(errors="ignore").encode() == text
    return kind not in (_Attribute.SPARSE_TENSOR, _Attribute.SPARSE_TENSORS)


def held(attribute: onnx.AttributeProto) -> list[Any]:
    """The tensors or graphs of an attribute."""
    kind = attribute.type
    if kind not in _HOLDERS or attribute.ref_attr_name:
        return []
    found = getattr(attribute, _HOLDERS[kind])
    return [found] if kind in (_Attribute.TENSOR, _Attribute.GRAPH) else list(found)
