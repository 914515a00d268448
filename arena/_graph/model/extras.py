"""Carries through a model what onnx_ir would drop or refuse.

Unknown fields, training information and map types are taken off the message before onnx_ir sees
it, kept in the `meta` of the object that it becomes, and merged back when that is serialised.
An attribute that onnx_ir cannot hold travels inside a string attribute of the same name.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx
from google.protobuf.unknown_fields import UnknownFieldSet

from arena._graph.io import sparse
from arena._graph.io.message import is_plain

_EXTRAS = "arena.extras"
_OPAQUE = b"arena.opaque:"
_SPARSE_TENSOR = "arena.sparse_tensor"
_Attribute = onnx.AttributeProto

# Messages that become an object with a `meta`. Any other belongs to the nearest one around it.
OWNERS = (
    onnx.GraphProto,
    onnx.FunctionProto,
    onnx.NodeProto,
    onnx.AttributeProto,
    onnx.TensorProto,
    onnx.ValueInfoProto,
)

_Path = tuple[tuple[str, object], ...]


class Extra(NamedTuple):
    """Bytes to merge into the message at `path` below an owner."""

    path: _Path
    data: bytes


def has_unknown_fields(message: Any) -> bool:
    """Whether there are any, at any depth. Looking for them one by one takes far longer."""
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return bool(known.ByteSize() != message.ByteSize())


def unknown_fields(message: Any, path: _Path = ()) -> Iterator[Extra]:
    """Those of `message` and of the messages that belong to it."""
    if len(UnknownFieldSet(message)):
        rest = type(message)()
        rest.CopyFrom(message)
        for field, _ in message.ListFields():
            rest.ClearField(field.name)
        yield Extra(path, rest.SerializeToString())
    for step, child in _children(message).items():
        yield from unknown_fields(child, (*path, step))


def _children(message: Any) -> dict[tuple[str, object], Any]:
    """By a step that still finds each after onnx_ir has put the entries in another order."""
    found = {}
    for field, value in message.ListFields():
        if field.message_type is not None:
            children = [value] if hasattr(value, "ListFields") else value
            for index, child in enumerate(children):
                if isinstance(child, OWNERS):
                    break
                names = (getattr(child, key, None) for key in ("key", "domain", "tensor_name"))
                found[field.name, next((n for n in names if n is not None), index)] = child
    return found


def take_unsupported(message: Any) -> list[Extra] | None:
    """Make `message` one that onnx_ir can read. Gives None if it was, else what was taken off."""
    if isinstance(message, _Attribute):
        return _disguise(message) if _is_unsupported(message) else None
    if isinstance(message, onnx.ValueInfoProto):
        return _take(message, "type") if _holds_map(message.type) else None
    if isinstance(message, onnx.GraphProto) and message.sparse_initializer:
        sparse.initializers_to_nodes(message)
        return _take(message, "sparse_initializer")
    if isinstance(message, onnx.ModelProto) and message.training_info:
        return _take(message, "training_info")
    return None


def _take(message: Any, field: str) -> list[Extra]:
    taken = type(message)(**{field: getattr(message, field)})
    message.ClearField(field)
    return [Extra((), _self_contained(taken))]


def _self_contained(message: Any) -> bytes:
    sparse.require_self_contained(message)
    return bytes(message.SerializeToString())


def _holds_map(type_: onnx.TypeProto) -> bool:
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    return bool(kind == "map_type")


def _is_unsupported(attribute: onnx.AttributeProto) -> bool:
    kind = attribute.type
    if attribute.ref_attr_name:
        return False
    if kind in (_Attribute.TYPE_PROTO, _Attribute.TYPE_PROTOS):
        return any(map(_holds_map, (attribute.tp, *attribute.type_protos)))
    return not is_plain(attribute) or attribute.s.startswith(_OPAQUE)


def _disguise(attribute: onnx.AttributeProto) -> list[Extra]:
    text = _OPAQUE + _self_contained(attribute).hex().encode()
    attribute.CopyFrom(_Attribute(name=attribute.name, type=_Attribute.STRING, s=text))
    return []


def take_passed_inputs(graph: onnx.GraphProto) -> dict[str, tuple[bytes, bytes]]:
    """Declare each output that is an input as that input, since onnx_ir has one value for both.

    Gives the input's type and the output's own declaration, by name, where the two differed.
    """
    inputs = {info.name: info for info in graph.input}
    taken = {}
    for info in graph.output:
        if (given := inputs.get(info.name, info)) != info:
            taken[info.name] = given.type.SerializeToString(), info.SerializeToString()
            info.CopyFrom(given)
    return taken


def restore_passed_inputs(graph: onnx.GraphProto, taken: dict[str, tuple[bytes, bytes]]) -> None:
    """Unless the input was given another type since."""
    for info in graph.output:
        if info.name in taken and info.type.SerializeToString() == taken[info.name][0]:
            info.ParseFromString(taken[info.name][1])


def mark_sparse_values(graph: Any) -> None:
    """Give each value that stands for a sparse tensor its message, for the planner."""
    inputs = {value.name: value for value in graph.inputs}
    for path, data in kept(graph, onnx.GraphProto()) or ():
        for tensor in () if path else onnx.GraphProto.FromString(data).sparse_initializer:
            inputs[tensor.values.name].meta[_SPARSE_TENSOR] = tensor
    for node in graph:
        attribute = node.attributes.get("sparse_value") if node.op_type == "Constant" else None
        if attribute is not None and node.outputs and is_disguised(attribute.value):
            tensor = _Attribute.FromString(_undisguised(attribute.value.encode())).sparse_tensor
            node.outputs[0].meta[_SPARSE_TENSOR] = tensor


def _undisguised(text: bytes) -> bytes:
    return bytes.fromhex(text.removeprefix(_OPAQUE).decode())


def is_disguised(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_OPAQUE.decode())


def keep(owner: Any, message: Any, extras: list[Extra]) -> None:
    owner.meta[_EXTRAS, type(message).__name__] = extras


def kept(owner: Any, message: Any) -> list[Extra] | None:
    extras: list[Extra] | None = owner.meta.get((_EXTRAS, type(message).__name__))
    return extras


def has_training_info(graph: Any) -> bool:
    """Whether the model that `graph` is the main graph of had any."""
    extras = kept(graph, onnx.ModelProto()) or ()
    return any(onnx.ModelProto.FromString(data).training_info for path, data in extras if not path)


def restore(pairs: list[tuple[Any, Any]]) -> None:
    """Give each newly serialised message back what was taken off the one its object came from."""
    for owner, message in pairs:
        if isinstance(message, _Attribute) and message.s.startswith(_OPAQUE):
            message.ParseFromString(_undisguised(message.s))
        for path, data in kept(owner, message) or ():
            target = message
            for step in path:
                target = None if target is None else _children(target).get(step)
            if target is not None:
                target.MergeFromString(data)
    for _, message in pairs:
        if isinstance(message, onnx.GraphProto):
            sparse.nodes_to_initializers(message)
