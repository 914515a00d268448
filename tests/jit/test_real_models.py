"""Real exports give the results that they give in plain onnxruntime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from benchmarks import models
from tests.jit.support import graph_of

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("name", ["minilm", "minilm-quantized"])
def test_an_encoder_runs_from_shared_weights(loader, kernels, name):
    path, tokens = models.path(name), np.arange(1000, 1012)[None]
    feeds = {"input_ids": tokens, "attention_mask": tokens // 1000, "token_type_ids": tokens * 0}
    variant = loader.compile(path, dims={"batch_size": 1, "sequence_length": 12}, kernels=kernels)
    ours = sum(node.domain == "tensor_arena" for node in graph_of(variant).node)
    packed = variant.path.read_bytes().count(b"prepacked_0")
    assert (ours, packed) == ((36, 0) if (name, kernels) == ("minilm", "arena") else (0, 36))
    (got,) = variant.session().run(None, feeds)
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=0.1 if "quantized" in name else 1e-4)


def test_the_iree_example_compiles_minilm_and_agrees_with_onnxruntime(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "iree_jit.py"
    command = [sys.executable, example, models.path("minilm"), "33", "--store", tmp_path]
    output = subprocess.check_output(command, text=True)
    assert "an output of (1, 33, 384)" in output and "outputs match onnxruntime" in output
