"""Oracles for the transforms, which share no code with them."""

import contextlib
import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import safetensors.numpy
from onnxruntime.capi import _pybind_state


def onnxruntime_quantized(rows, bits, block=32):
    """The codes and scales that onnxruntime's symmetric quantiser gives a weight [N, K]."""
    n, k = rows.shape
    blocks = -(-k // block)
    codes = np.zeros((n, blocks, block * bits // 8), np.uint8)
    scales, zero_points = np.zeros((n, blocks), rows.dtype), np.zeros((n, blocks), np.uint8)
    quantize = getattr(_pybind_state, f"quantize_matmul_{bits}bits")
    quantize(codes, np.ascontiguousarray(rows.T), scales, zero_points, block, n, k, True)
    return codes, scales


def rounded(rows, bits, block=32):
    """A weight [N, K] after quantising and back."""
    codes, scales = onnxruntime_quantized(rows, bits, block)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, block)
    values = (codes.astype("f4") - 2 ** (bits - 1)) * scales[..., None]
    return values.reshape(len(rows), -1)[:, : rows.shape[1]]


def outputs(model, feeds):
    """What plain onnxruntime gives for a message, or for a loaded model."""
    proto = model if isinstance(model, onnx.ModelProto) else ir.to_proto(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def op_types(model):
    return [node.op_type for node in model.graph.all_nodes()]


@contextlib.contextmanager
def refused(ctx, model, error, match):
    """The block raises, and leaves the model and the context as they were."""
    before = ir.to_proto(model), ctx.stats().live_blobs
    with pytest.raises(error, match=match):
        yield
    assert (ir.to_proto(model), ctx.stats().live_blobs) == before


def write_adapter(folder, shapes, *, dtype="f4", seed=0, extra=None, **config):
    """A PEFT folder for modules of these [outputs, inputs]. Gives each one's `B @ A`."""
    random, tensors, products = np.random.default_rng(seed), dict(extra or {}), {}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4} | config
    for module, (rows, columns, *rank) in shapes.items():
        (rank,) = rank or [config["r"]]
        a, b = (random.normal(0, 0.2, s).astype(dtype) for s in [(rank, columns), (rows, rank)])
        part = "lora_embedding_{}" if "embed" in module else "lora_{}.weight"
        for letter, array in ("A", a), ("B", b):
            tensors[f"base_model.model.{module}.{part.format(letter)}"] = array
        products[module] = b.astype("f4") @ a.astype("f4")
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return products
