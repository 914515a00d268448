"""`load` and `save`."""

from __future__ import annotations

import functools
import os
from contextlib import AbstractContextManager
from pathlib import Path

import onnx
import onnx_ir as ir

import arena
from arena._graph import cycles
from arena._graph.dtypes import Type
from arena._graph.io.reading import InMemory, Source, opened, parsed
from arena._graph.io.writing import write
from arena._graph.model.contents import Origin, files_of, graphs_of, set_origin
from arena._graph.model.serde import deserialize, serialize
from arena._graph.model.tensor import BlobTensor, blob_of
from arena._host.arguments import require_context
from arena._host.files import Progress, StrPath

_TENSOR_KINDS = (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)


def load(ctx: arena.Context, path: StrPath | InMemory | ir.Model) -> ir.Model:
    """Open the model at `path`, with its tensors as blobs of `ctx`.

    Weights, inline or external, are mapped and not read, so time and memory go with the size of
    the graph. Only tiny tensors, and those that the file encodes as varints, are copied in.
    A damaged model raises `FormatError`, and leaves `ctx` as it was.

    `path` may also be a model in memory: bytes, an `onnx.ModelProto`, an `onnx_ir.Model`, or the
    program that `torch.onnx.export` returns. That is left as it is, and its weights are copied.
    """
    require_context(ctx)
    cycles.collect_young()
    with ctx.speculate() as checkpoint, cycles.paused():
        if isinstance(given := getattr(path, "model", path), ir.Model):
            model, files = _copy_into(ctx, given), tuple(files_of(given))
        else:
            with _source(ctx, path) as source:
                model = deserialize(source.proto, lambda message: _tensor(source, message))
            files = source.files
        set_origin(model, Origin(ctx, files))
        ctx.commit(checkpoint)
    return model


def _source(ctx: arena.Context, given: object) -> AbstractContextManager[Source]:
    if isinstance(given, str | os.PathLike):
        return opened(ctx, given)
    if isinstance(given, InMemory):
        return parsed(ctx, given)
    raise TypeError(
        "expected a path, bytes, an onnx.ModelProto or an onnx_ir.Model, "
        f"not {type(given).__name__}"
    )


def _copy_into(ctx: arena.Context, given: ir.Model) -> ir.Model:
    @functools.cache
    def folder(path: str) -> Source:
        return Source(ctx, Path(path, "model.onnx"))

    def held(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        if isinstance(tensor, ir.ExternalTensor):
            return _tensor(folder(os.fspath(tensor.base_dir)), ir.serde.serialize_tensor(tensor))
        return BlobTensor(
            blob_of(ctx, tensor),
            name=tensor.name,
            dtype=tensor.dtype,
            shape=tensor.shape.numpy(),
            doc_string=tensor.doc_string,
            metadata_props=dict(tensor.metadata_props),
        )

    model = given.clone()
    owners: list[ir.Function | ir.Node] = [*model.functions.values()]
    for graph in graphs_of(model):
        owners += graph
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = held(value.const_value)
    for owner in owners:
        for name, old in [*owner.attributes.items()]:
            if old.type in _TENSOR_KINDS and old.value is not None:
                is_single = old.type == ir.AttributeType.TENSOR
                new = held(old.value) if is_single else [*map(held, old.value)]
                owner.attributes[name] = ir.Attr(name, old.type, new, doc_string=old.doc_string)
    return model


def _tensor(source: Source, message: onnx.TensorProto) -> ir.TensorProtocol:
    dtype, shape, data = source.tensor(message)
    if dtype == Type.STRING:
        return ir.serde.deserialize_tensor(message)
    return BlobTensor(
        source.blob(dtype, shape, data),
        name=message.name or None,
        dtype=ir.DataType(dtype),
        shape=shape,
        doc_string=message.doc_string or None,
        metadata_props=ir.serde.deserialize_metadata_props(message.metadata_props),
    )


def save(
    model: ir.Model,
    path: StrPath,
    *,
    external_data: bool | None = None,
    progress: Progress | None = None,
) -> tuple[Path, ...]:
    """Write `model` to `path`, and return the files written. Memory does not grow with weights.

    The weights go to `NAME.data` beside the model if `external_data` is true. By default they
    do if the loaded file's were external, or if the model is over 2 GiB. `path` may be the file
    that the model came from. If the call fails or is killed, the old model or the new one is
    there, whole. `progress(done, total)` counts bytes.
    """
    sources = files_of(model)
    return write(serialize(model), path, sources, external_data=external_data, progress=progress)
