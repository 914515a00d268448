"""What arena knows about an `onnx_ir.Model`: where it came from, and which tensors it holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir

import arena
from arena.onnx._tensor import BlobTensor

_ORIGIN = "arena.origin"
_Kind = ir.AttributeType
_HOLDERS = frozenset({_Kind.TENSOR, _Kind.TENSORS, _Kind.GRAPH, _Kind.GRAPHS})


@dataclasses.dataclass(frozen=True)
class Origin:
    """The context and the files that a model was loaded from. Its clones share it."""

    context: arena.Context
    path: Path
    data_files: frozenset[Path]

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model whose weights are in an arena cannot be pickled: "
            "write it with arena.onnx.save and load it in the other process"
        )


def set_origin(model: ir.Model, origin: Origin) -> None:
    # A clone keeps only the graph's entry. Pickle meets the model's first, and so gives our
    # message before it can overflow the stack on a long graph.
    model.meta[_ORIGIN] = model.graph.meta[_ORIGIN] = origin


def origin_of(model: ir.Model) -> Origin | None:
    if not isinstance(model, ir.Model):
        raise TypeError(f"expected a model from arena.onnx.load, not {type(model).__name__}")
    origin: Origin | None = model.graph.meta.get(_ORIGIN) or model.meta.get(_ORIGIN)
    return origin


def context_of(model: ir.Model) -> arena.Context:
    """The context that `model` was loaded into, or else that of its first blob."""
    if origin := origin_of(model):
        return origin.context
    for tensor in tensors_of(model):
        if isinstance(tensor, BlobTensor):
            return tensor.blob.context
    raise ValueError("this model belongs to no context: open it with arena.onnx.load(ctx, path)")


def _held_by(attributes: Iterable[ir.Attr]) -> Iterator[Any]:
    for attribute in attributes:
        kind = attribute.type
        if kind in _HOLDERS and attribute.value is not None:
            if kind in (_Kind.TENSORS, _Kind.GRAPHS):
                yield from attribute.value
            else:
                yield attribute.value


def tensors_of(root: ir.Model | ir.Function | ir.Graph) -> Iterator[ir.TensorProtocol]:
    """Every tensor still in `root`, its subgraphs and its functions, some more than once.

    Use lists are not followed: they can lead to nodes that were taken out of the graph.
    """
    pending: list[Any] = [root]
    while pending:
        item = pending.pop()
        kind = type(item).__mro__  # isinstance is slow on onnx_ir's classes, which are protocols
        if ir.Model in kind:
            pending += (item.graph, *item.functions.values())
        elif ir.Function in kind:
            pending += (item.graph, *_held_by(item.attributes.values()))
        elif ir.Graph in kind:
            values = [*item.inputs, *item.initializers.values(), *item.outputs]
            for node in item:
                values += node.inputs
                values += node.outputs
                if node.attributes:
                    pending += _held_by(node.attributes.values())
            for value in dict.fromkeys(values):
                if value is not None and value.const_value is not None:
                    yield value.const_value
        else:
            yield item
