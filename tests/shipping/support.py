"""Embeddings from the C++ example, and from Python to compare them with."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
from safetensors.numpy import save_file

from tests.ops.support import normal
from tests.shipping.memory import memory_of

SENTENCES = ["What do cats eat?", "Most of them like fish.", "The train leaves at noon."]


def move_default_store(monkeypatch, folder):
    """Out of the user's cache folder, where the hub's downloads stay."""
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "user-cache"))


def embed(command, sentences, bundle):
    """The embeddings that the C++ example gives, and its memory after the last."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        rows = []
        for ids in sentences:
            print(*ids, file=process.stdin, flush=True)
            rows.append([*map(float, process.stdout.readline().split())])
            assert rows[-1], f"{command} ended with {process.wait()}"
        memory = memory_of(process.pid, bundle)
    assert process.returncode == 0
    return np.array(rows), memory


def embed_in_python(session, sentences):
    """The same from a session, or from a model in plain onnxruntime."""
    if isinstance(session, Path):
        session = onnxruntime.InferenceSession(session)
    rows = []
    for sentence in sentences:
        ids = np.array([sentence])
        feeds = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        tokens = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
        rows.append(tokens[0][0].mean(0))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def write_adapter(folder, module, width):
    folder.mkdir()
    stem = f"base_model.model.{module}"
    tensors = {f"{stem}.lora_A.weight": normal(4, width), f"{stem}.lora_B.weight": normal(width, 4)}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
