"""Real exports give the results that they give in plain onnxruntime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from benchmarks import models

pytestmark = pytest.mark.ci


@pytest.mark.parametrize("name", ["minilm", "minilm-quantized"])
def test_an_encoder_runs_from_packed_weights(loader, name):
    path, tokens = models.path(name), np.arange(1000, 1012)[None]
    feeds = {"input_ids": tokens, "attention_mask": tokens // 1000, "token_type_ids": tokens * 0}
    variant = loader.compile(path, dims={"batch_size": 1, "sequence_length": 12})
    assert variant.path.read_bytes().count(b"prepacked_0") == 6 * 6
    (got,) = variant.session().run(None, feeds)
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)
    np.testing.assert_allclose(got, expected, atol=0.1 if "quantized" in name else 1e-4)


def test_the_example_generates_what_the_plain_model_does_without_a_cache(loader):
    from examples.generate import generate, open_sessions

    path, tokens = models.path("llm-tiny"), [5, 6, 7]
    generated = list(generate(*open_sessions(loader, path), tokens, end=None, limit=4))

    plain = onnxruntime.InferenceSession(path)
    slots = plain.get_inputs()[3:]
    empty = {slot.name: np.zeros((1, slot.shape[1], 0, slot.shape[3]), "f4") for slot in slots}
    for _ in range(4):
        ids, positions = np.array([tokens]), np.arange(len(tokens))[None]
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
        tokens.append(int(plain.run(None, feeds | empty)[0][0, -1].argmax()))
    assert generated == tokens[3:]


def test_the_iree_example_compiles_minilm_and_agrees_with_onnxruntime(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "iree_jit.py"
    command = [sys.executable, example, models.path("minilm"), "33", "--store", tmp_path]
    output = subprocess.check_output(command, text=True)
    assert "an output of (1, 33, 384)" in output and "outputs match onnxruntime" in output
