"""The ONNX host: load, fold, save and run models whose weights are blobs."""

import copyreg

import onnx_ir

import arena
from arena.onnx._fold import fold
from arena.onnx._load import load
from arena.onnx._model import constants, reduce_model, tensors_of
from arena.onnx._save import save
from arena.onnx._session import session
from arena.onnx._tensor import BlobTensor
from arena.onnx._verify import verify

__all__ = ["BlobTensor", "constants", "fold", "load", "save", "session", "verify"]

arena.register_tracer(onnx_ir.Model, tensors_of)
arena.register_tracer(onnx_ir.Function, tensors_of)
arena.register_tracer(onnx_ir.Graph, tensors_of)
arena.register_tracer(BlobTensor, lambda tensor: (tensor.blob,))
copyreg.pickle(onnx_ir.Model, reduce_model)
