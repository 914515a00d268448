"""`load` and `save`."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

import arena
from arena._host.arguments import require_context
from arena._host.files import Progress, StrPath
from arena.onnx import _cycles
from arena.onnx._io.reading import Source, opened
from arena.onnx._io.writing import write
from arena.onnx._model.contents import Origin, files_of, set_origin
from arena.onnx._model.serde import deserialize, serialize
from arena.onnx._model.tensor import BlobTensor
from arena.onnx._types import Type


def load(ctx: arena.Context, path: StrPath) -> ir.Model:
    """Open the model at `path`, with its tensors as blobs of `ctx`.

    Weights, inline or external, are mapped and not read, so time and memory go with the size of
    the graph. Only tiny tensors, and those that the file encodes as varints, are copied in.
    A damaged model raises `FormatError`, and leaves `ctx` as it was.
    """
    require_context(ctx)
    _cycles.collect_young()
    with ctx.speculate() as checkpoint, _cycles.paused():
        with opened(ctx, path) as source:
            model = deserialize(source.proto, lambda message: _tensor(source, message))
        set_origin(model, Origin(ctx, source.files))
        ctx.commit(checkpoint)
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
