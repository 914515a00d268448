"""Other people's programs run a bundle, with arena's kernels over shared pages."""

import os
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from arena.jit import Loader, bundle, open_bundle
from benchmarks import models
from tests.c.support import ROOT, output_of
from tests.shipping.memory import LIBRARY, assert_reads_in_place, weights_file
from tests.shipping.support import (
    SENTENCES,
    embed,
    embed_in_python,
    move_default_store,
    write_adapter,
)

pytestmark = pytest.mark.ci

EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def own_default_store(tmp_path, monkeypatch):
    move_default_store(monkeypatch, tmp_path)


def in_example(name, expression, folder):
    """What an expression gives in an example that cannot import arena, and the memory it added."""
    code = f"""
import os, pathlib, pickle, runpy, sys
from tests.shipping.memory import memory_of
sys.modules["arena"] = None
globals().update(runpy.run_path({str(EXAMPLES / name)!r}), folder=pathlib.Path({str(folder)!r}))
before = memory_of(os.getpid(), folder)
result = {expression}
after = memory_of(os.getpid(), folder)
added = after._replace(private=after.private - before.private)
sys.stdout.buffer.write(pickle.dumps((result, added)))
"""
    return pickle.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))


def test_cpp_gives_minilms_embeddings_with_the_library_and_without(
    program, minilm, sentences, tmp_path
):
    expected = embed_in_python(models.path("minilm"), sentences)
    rows, memory = embed([program, minilm / "minilm.onnx"], sentences, minilm)
    assert_allclose(rows, expected, atol=1e-5)
    assert rows[0] @ rows[1] > rows[0] @ rows[2] + 0.2
    assert_reads_in_place(memory, minilm, private_share=0.2)

    bare = shutil.copytree(minilm, tmp_path / "bare", ignore=shutil.ignore_patterns(LIBRARY))
    rows, copied = embed([program, bare / "minilm.onnx"], sentences, bare)
    assert_allclose(rows, expected, atol=1e-5)
    assert copied.private > 3 * memory.private and not copied.has_kernels


def test_cpp_applies_an_adapter_file(program, sentences, tmp_path):
    poet = write_adapter(tmp_path / "poet", "encoder.layer.5.attention.self.value", 384)
    source, device = models.path("minilm"), tmp_path / "device"
    with Loader(tmp_path / "store") as loader:
        bundle({"minilm": loader.compile(source, adapters=[poet], kernels="arena")}, device)
        merged = loader.compile(source, adapter=poet).session()
    open_bundle(device)["minilm"].save_adapter(poet, device / "poet.onnx_adapter")

    command = [program, device / "minilm.onnx"]
    adapted, memory = embed([*command, device / "poet.onnx_adapter"], sentences, device)
    plain, _ = embed(command, sentences, device)
    assert_allclose(adapted, embed_in_python(merged, sentences), atol=1e-5)
    assert_allclose(plain, embed_in_python(source, sentences), atol=1e-5)
    assert np.abs(adapted - plain).max() > 0.01
    assert_reads_in_place(memory, device, private_share=0.2)


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize("damage", ["cut", "unfinished"])
def test_cpp_refuses_damaged_weights(program, minilm, tmp_path, damage, library):
    ignore = shutil.ignore_patterns("" if library else LIBRARY)
    weights = weights_file(shutil.copytree(minilm, tmp_path / "copy", ignore=ignore))
    size = weights.stat().st_size
    os.truncate(weights, size - 100)
    if damage == "unfinished":
        os.truncate(weights, size)
    command = [program, weights.with_name("minilm.onnx")]
    run = subprocess.run(command, input="101 102\n", capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (1, "")
    # While it folds constants, an older onnxruntime leaves out the name of the node that failed.
    guard = "copy the whole bundle again|out of data bounds"
    assert re.search("file_length" if damage == "cut" else guard, run.stderr)


def test_onnxruntime_genai_answers_a_question(tmp_path):
    example, question = EXAMPLES / "bundle_genai.py", "What is the capital of France?"
    output_of(sys.executable, example, "make", models.path("llm-fused").parent, tmp_path / "made")
    device = (tmp_path / "made").rename(tmp_path / "device")
    assert "Paris" in output_of(sys.executable, example, "ask", "device", question, cwd=tmp_path)

    asking = f"''.join(ask(model := genai.Model(str(folder)), {question!r}))"
    answer, memory = in_example(example.name, asking, device)
    assert "Paris" in answer
    assert_reads_in_place(memory, device, private_share=0.6)


def test_sentence_transformers_ranks_sentences(sentences, tmp_path):
    example, device = EXAMPLES / "bundle_embeddings.py", tmp_path / "device"
    output_of(sys.executable, example, "make", device)
    question, *others = SENTENCES
    ranking = f"rank(model := load(folder), {question!r}, {others[::-1]!r})"
    ranked, memory = in_example(example.name, ranking, device)
    expected = embed_in_python(models.path("minilm"), sentences)
    assert [sentence for _, sentence in ranked] == others
    assert_allclose([score for score, _ in ranked], expected[1:] @ expected[0], atol=1e-5)
    assert_reads_in_place(memory, device, private_share=0.45)
