"""Whole models through IREE, against onnxruntime."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import arena
from benchmarks import models
from tests.mlir.running import in_iree, keep_weights
from tests.onnx.transforms.support import outputs, write_adapter

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("error::UserWarning:arena")]


def feeds_for(model, dims):
    random, feeds = np.random.default_rng(0), {}
    for value in model.graph.inputs:
        shape = [n if isinstance(n, int) else dims[n.value] for n in value.shape]
        low, high = (1, 2) if value.name in ("attention_mask", "token_type_ids") else (0, 9)
        feeds[value.name] = random.uniform(low, high, shape).astype(value.dtype.numpy())
    return feeds


def imported(ctx, model, iree):
    module = arena.mlir.from_onnx(model, iree.Context.current)
    parameters = arena.mlir.externalize(ctx, module)
    ctx.gc([module, parameters])
    return module, parameters


@pytest.mark.parametrize("stored", [False, True])
def test_a_merged_and_specialised_llm(ctx, iree, tmp_path, stored):
    dims = {"batch": 1, "seq": 3, "past": 4, "total": 7}
    model = arena.onnx.load(ctx, models.path("llm-tiny"))
    feeds = feeds_for(model, dims)
    base = outputs(model, feeds)[0]
    layers = {f"model.layers.{n}.mlp.up_proj": (256, 128) for n in range(2)}
    write_adapter(tmp_path / "adapter", layers)
    arena.onnx.merge_adapter(model, tmp_path / "adapter")
    expected = outputs(model, feeds)[0]
    assert not np.allclose(expected, base, atol=1e-2)

    arena.onnx.specialize(model, dims=dims)
    if stored:
        keep_weights(model, arena.Store(tmp_path / "store"))
    weights = set(arena.onnx.constants(model).values())
    module, parameters = imported(ctx, model, iree)
    assert weights.issuperset(parameters.values())
    assert any(blob.operands for blob in parameters.values()) != stored
    assert_allclose(in_iree(module, parameters, *feeds.values()), expected, atol=1e-4)


def test_an_encoder_with_weights_of_8_bits(ctx, iree):
    dims = {"batch_size": 1, "sequence_length": 8}
    model = arena.onnx.load(ctx, models.path("minilm-quantized"))
    feeds = feeds_for(model, dims)
    expected = outputs(model, feeds)[0]
    arena.onnx.specialize(model, dims=dims)
    output = in_iree(*imported(ctx, model, iree), *feeds.values())
    # An activation that rounds the other way moves the output by a whole step of its 8 bits.
    assert np.linalg.norm(output - expected) < 0.1 * np.linalg.norm(expected)
