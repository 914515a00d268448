"""Real models for benchmarks and tests, exported or downloaded once.

They are kept in $ARENA_MODELS (default ~/.cache/arena-models). Downloads need huggingface_hub,
exports torch and transformers, and the fused LLM onnxruntime-genai.
`python -m benchmarks.models [NAME...]` fetches them ahead of time.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path


def _download(repository, filename, target):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, filename), target)


def _export(repository, inputs, target, *, head="AutoModel", dynamo=False, **config):
    """Export unoptimised, so that the folding is left to the tools under test."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, head).from_pretrained(repository, **config)

        def forward(self, *tensors):
            return self.model(**dict(zip(inputs, tensors, strict=True)))[0]

    if inputs == _IMAGE:
        examples, axes = (torch.zeros(2, 3, 224, 224),), {0: "batch"}
    else:
        examples = tuple(torch.ones(2, 16, dtype=torch.int64) for _ in inputs)
        axes = {0: "batch", 1: "sequence"}
    if dynamo:
        options = {"dynamic_shapes": ((axes,) * len(inputs),), "optimize": False}
    else:
        options = {"dynamic_axes": dict.fromkeys(inputs, axes), "do_constant_folding": False}
    torch.onnx.export(
        FirstOutput().eval(),
        examples,
        str(target),
        input_names=list(inputs),
        output_names=["output"],
        opset_version=18,
        dynamo=dynamo,
        **options,
    )


def _export_llm(target, **smaller):
    """SmolLM2 with its key-value cache as inputs and outputs, or a `smaller`, random one like it.

    The initializers keep the checkpoint's names, behind "model.", so that adapters find them.
    """
    import torch
    import transformers

    torch.manual_seed(0)
    loader, options = transformers.AutoModelForCausalLM, {"attn_implementation": "eager"}
    config = transformers.AutoConfig.from_pretrained(LLM, **smaller)
    if smaller:
        llm = loader.from_config(config, dtype=torch.float32, **options)
    else:
        llm = loader.from_pretrained(LLM, dtype=torch.float32, **options)

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = llm

        def forward(self, tokens, mask, positions, *flat):
            cache = transformers.DynamicCache()
            for index, pair in enumerate(zip(flat[::2], flat[1::2], strict=True)):
                cache.update(*pair, index)
            outputs = [self.model(tokens, mask, positions, cache, use_cache=True).logits]
            for layer in cache.layers:
                outputs += [layer.keys, layer.values]
            return tuple(outputs)

    batch, seq, past = 2, 3, 5
    inputs = {
        "input_ids": (torch.ones(batch, seq).long(), {1: "seq"}),
        "attention_mask": (torch.ones(batch, past + seq).long(), {1: "total"}),
        "position_ids": (torch.arange(past, past + seq).repeat(batch, 1), {1: "seq"}),
    }
    for index in range(config.num_hidden_layers):
        for kind in ("key", "value"):
            example = torch.randn(batch, config.num_key_value_heads, past, config.head_dim)
            inputs[f"past.{index}.{kind}"] = (example, {2: "past"})
    torch.onnx.export(
        Step().eval(),
        tuple(example for example, _ in inputs.values()),
        str(target),
        input_names=list(inputs),
        output_names=["logits", *(name.replace("past", "present") for name in list(inputs)[3:])],
        dynamic_axes={name: {0: "batch"} | axes for name, (_, axes) in inputs.items()},
        opset_version=18,
        do_constant_folding=False,
        dynamo=False,
    )


def _build_fused(repository, target):
    """With `GroupQueryAttention`, and logits for the last token alone, by onnxruntime-genai."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", repository]
        command += ["-o", target.parent, "-p", "fp32", "-e", "cpu", "-c", scratch]
        command += ["--extra_options", "hf_token=false", "prune_lm_head=true"]
        subprocess.run(command, check=True)


def _with_external_data(name, target):
    import onnx

    model = onnx.load(path(name))
    onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")


LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TINY = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "vocab_size": 1024}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
_IMAGE = ("pixel_values",)
_TEXT = ("input_ids", "attention_mask")
_transformer = partial(_export, attn_implementation="eager")
_RECIPES = {
    "resnet50": partial(
        _export, "microsoft/resnet-50", _IMAGE, head="AutoModelForImageClassification"
    ),
    "bert": partial(_transformer, "google-bert/bert-base-uncased", _TEXT),
    "bert-external": partial(_with_external_data, "bert"),
    "minilm": partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": partial(
        _download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "distilgpt2": partial(
        _transformer, "distilbert/distilgpt2", _TEXT, head="AutoModelForCausalLM", use_cache=False
    ),
    "dinov2": partial(_transformer, "facebook/dinov2-small", _IMAGE, dynamo=True),
    "llm": _export_llm,
    "llm-fused": partial(_build_fused, LLM),
    "llm-tiny": partial(_export_llm, **_TINY),
}
NAMES = tuple(_RECIPES)


def cache():
    """The folder that holds the models."""
    return Path(os.environ.get("ARENA_MODELS", "~/.cache/arena-models")).expanduser()


def _folder(name):
    return cache() / name


def path(name):
    """The .onnx file of one of `NAMES`, made by a child process so that torch stays out of this."""
    if not _folder(name).exists():
        subprocess.run([sys.executable, __file__, name], check=True, stdout=sys.stderr)
    return _folder(name) / "model.onnx"


def _make(name):
    folder = _folder(name)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.parent / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests that run side by side ask for the same model.
        if folder.exists():
            return
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            _RECIPES[name](draft / "model.onnx")
            draft.rename(folder)


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        if not _folder(name).exists():
            _make(name)
        print(path(name))
