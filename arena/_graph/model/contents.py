"""What arena knows about an `onnx_ir.Model`: where it came from, and which tensors it holds."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir

import arena
from arena._graph.model.tensor import BlobTensor, blob_of
from arena._graph.weightless import require_weights

_ORIGIN = "arena.origin"
_Kind = ir.AttributeType
_HOLDERS = frozenset({_Kind.TENSOR, _Kind.TENSORS, _Kind.GRAPH, _Kind.GRAPHS})


@dataclasses.dataclass(frozen=True)
class Origin:
    """The context and the files that a model was loaded from. Its clones share it."""

    context: arena.Context
    files: tuple[Path, ...]  # The model's, and then its data files.

    def __deepcopy__(self, memo: dict[int, Any]) -> Origin:
        return self


def set_origin(model: ir.Model, origin: Origin) -> None:
    # A clone keeps only the graph's entry, and a pass that builds a new graph only the model's.
    model.meta[_ORIGIN] = model.graph.meta[_ORIGIN] = origin


def require_model(model: object) -> None:
    if not isinstance(model, ir.Model):
        raise TypeError(f"expected a model from arena.onnx.load, not {type(model).__name__}")


def origin_of(model: ir.Model) -> Origin | None:
    require_model(model)
    origin: Origin | None = model.graph.meta.get(_ORIGIN) or model.meta.get(_ORIGIN)
    return origin


def context_of(model: ir.Model) -> arena.Context:
    """The context that `model` was loaded into, or else that of its first blob."""
    if origin := origin_of(model):
        return origin.context
    for tensor in tensors_of(model):
        if isinstance(tensor, BlobTensor):
            context: arena.Context = tensor.blob.context
            return context
    raise ValueError("this model belongs to no context: open it with arena.onnx.load(ctx, path)")


def reduce_model(model: ir.Model) -> Any:
    """Make `copy.deepcopy` clone a loaded model, and pickle refuse it.

    Left alone, both recurse along the list of nodes, and overflow the stack on a real graph.
    """
    return (_Clone(model), ()) if origin_of(model) else model.__reduce_ex__(4)


@dataclasses.dataclass
class _Clone:
    model: ir.Model

    def __call__(self) -> ir.Model:
        return self.model.clone(deep_copy=True)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model whose weights are in an arena cannot be pickled: "
            "write it with arena.onnx.save, and load it in the other process"
        )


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


def graphs_of(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, then its subgraphs, then the functions' bodies and theirs."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        yield graph
        yield from graph.subgraphs()


def constant_values(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Each initializer, and each output of a Constant node that holds a tensor."""
    for graph in graphs_of(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value, value.const_value
        for node in graph:
            if (node.domain, node.op_type) == ("", "Constant") and node.outputs:
                for attribute in node.attributes.values():
                    if attribute.type == _Kind.TENSOR and not attribute.is_ref():
                        yield node.outputs[0], attribute.value


def constants(model: ir.Model) -> dict[str, arena.Blob]:
    """The model's initializers and Constant tensors by name, without those of strings.

    A name that a subgraph or function uses again gets a suffix such as `.1`. Nothing is read,
    except that types narrower than a byte are unpacked, to one element per byte.
    """
    ctx = context_of(model)
    require_weights(model.metadata_props)
    found = [pair for pair in constant_values(model) if pair[1].dtype != ir.DataType.STRING]
    taken = {value.name for value, _ in found}
    suffixes = itertools.count(1)
    blobs: dict[str, arena.Blob] = {}
    with ctx.speculate() as checkpoint:
        for value, tensor in found:
            name = value.name or ""
            if name in blobs:
                name = next(new for n in suffixes if (new := f"{name}.{n}") not in taken)
            narrow = tensor.dtype.bitwidth < 8
            blobs[name] = ctx.put(tensor.numpy()) if narrow else blob_of(ctx, tensor)
        ctx.commit(checkpoint)
    return blobs


def files_of(model: ir.Model) -> list[Path]:
    """The files that `model` was loaded from."""
    origin = origin_of(model)
    return list(origin.files) if origin else []
