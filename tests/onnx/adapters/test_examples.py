"""The examples run as their docstrings say, on the real models."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import arena
from benchmarks import bench_adapters, models
from tests.onnx.adapters.oracle import distance, trained

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("ignore")]

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_each_classifier_gives_its_own_answer(run, tmp_path):
    lines = run("classifiers.py", tmp_path, "This bread is awful.", "Wasn't that a beautiful goal?")
    assert [line.partition(" -> ")[2] for line in lines[-2:]] == [
        "cross, food, statement",
        "glad, sport, question",
    ]


def test_the_llm_answers_otherwise_with_an_adapter(run, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    llm = transformers.AutoModelForCausalLM.from_pretrained(models.LLM, dtype=torch.float32)
    lora, store = tmp_path / "lora", tmp_path / "store"
    adapted = trained(llm, lora, spread=0.15, target_modules="all-linear")
    options = "--adapter", lora, "--store", store, "--tokens", 8
    _, plain, other, *_ = run("generate.py", models.path("llm"), *options)
    assert "Paris" in plain
    assert other.removeprefix(str(lora)) != plain.removeprefix("base model")

    # The fused graph has other names, and one matrix for q, k and v.
    variant = arena.jit.Loader(store).compile(models.path("llm-fused"), adapters=[lora])
    prompt = bench_adapters.step(variant.session(), tokens=4, past=0)
    expected = adapted(torch.tensor(np.arange(100, 104)[None])).logits[:, -1:]
    assert distance(prompt(variant.adapter(lora))[0], expected) < 1e-3
    assert distance(prompt()[0], expected) > 0.1
