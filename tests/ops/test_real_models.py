"""Real exports through the loader, with the library and in an onnxruntime without it."""

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import arena
from benchmarks import decoding, models
from tests.ops.support import operators

pytestmark = pytest.mark.ci

IDS = np.random.default_rng(0).integers(1000, 2000, (2, 19))
TEXT = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "token_type_ids": IDS * 0}
IMAGE = {"pixel_values": np.random.default_rng(0).standard_normal((1, 3, 224, 224), "f4")}


@pytest.mark.parametrize(
    ("name", "feeds", "products"), [("minilm", TEXT, 36), ("dinov2", IMAGE, 72)]
)
def test_a_transformer_gives_its_sources_results(tmp_path, name, feeds, products):
    [expected] = onnxruntime.InferenceSession(models.path(name)).run(None, feeds)
    variant = arena.jit.Loader(tmp_path).compile(models.path(name), kernels="arena")
    kinds = operators(onnx.load(variant.path, load_external_data=False))
    assert kinds.count("MatMulFloatBias_v1") == products and "Erf" not in kinds
    for session in variant.session(), onnxruntime.InferenceSession(variant.path):
        assert_allclose(session.run(None, feeds)[0], expected, atol=1e-4 * abs(expected).max())


def test_the_fused_llm_decodes_from_one_bfloat16_copy_of_its_tied_table(tmp_path):
    path = models.path("llm-fused")
    variant = arena.jit.Loader(tmp_path).compile(path, kernels="arena")
    tensors = onnx.load(variant.path, load_external_data=False).graph.initializer
    tables = [tensor.data_type for tensor in tensors if np.prod(tensor.dims) == 49152 * 576]
    assert tables == [onnx.TensorProto.BFLOAT16]
    ours, theirs = map(decoding.Model, (variant.session(), onnxruntime.InferenceSession(path)))
    for tokens in IDS[0], IDS[1, :1]:
        assert_allclose(ours.decode(tokens), theirs.decode(tokens), atol=1e-3)
