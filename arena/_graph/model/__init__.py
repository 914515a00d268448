"""`onnx_ir.Model`s whose tensors are blobs. Importing this imports onnx_ir, which is slow."""

import copyreg

import onnx_ir

import arena
from arena._graph.model.contents import (
    constants,
    context_of,
    files_of,
    origin_of,
    reduce_model,
    require_model,
    tensors_of,
)
from arena._graph.model.files import load, save
from arena._graph.model.serde import serialize
from arena._graph.model.tensor import BlobTensor

__all__ = [
    "BlobTensor",
    "constants",
    "context_of",
    "files_of",
    "load",
    "origin_of",
    "require_model",
    "save",
    "serialize",
]

arena.register_tracer(onnx_ir.Model, tensors_of)
arena.register_tracer(onnx_ir.Function, tensors_of)
arena.register_tracer(onnx_ir.Graph, tensors_of)
arena.register_tracer(BlobTensor, lambda tensor: (tensor.blob,))
copyreg.pickle(onnx_ir.Model, reduce_model)
