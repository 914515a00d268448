"""Real models for benchmarks and tests, exported or downloaded once.

They are kept in $ARENA_MODELS (default ~/.cache/arena-models). Downloads need huggingface_hub,
exports torch and transformers, and the fused LLM onnxruntime-genai.
`python -m benchmarks.models [NAME...]` fetches them ahead of time.
"""

import fcntl
import json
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


def checkpoint(name):
    """The folder with the configuration and the safetensors of one of `FUSED`."""
    return path(name).with_name("checkpoint") if FUSED[name] is None else _snapshot(FUSED[name])


def _snapshot(repository):
    from huggingface_hub import hf_hub_download

    names = "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    [folder] = {Path(hf_hub_download(repository, name)).parent for name in names}
    return folder


def _make_up_checkpoint(folder):
    """Like SmolLM2 with 1.07 billion random weights, which are 4 GiB as float32."""
    import ml_dtypes
    import numpy as np
    from safetensors.numpy import save_file

    shutil.copytree(_snapshot(LLM), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    width, inner, layers = 2048, 5632, 22
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 4}
    (folder / "config.json").write_text(json.dumps(config))

    layer = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (width // 8, width) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (width, inner)}
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    shapes |= {f"layers.{n}.{name}": layer[name] for n in range(layers) for name in layer}
    # Each tensor starts at its own place in one pool, so no two are equal.
    pool = np.random.default_rng(0).standard_normal(config["vocab_size"] * width, "f4")
    pool = (pool / 50).astype(ml_dtypes.bfloat16)
    tensors = {
        f"model.{name}.weight": pool[start:][: np.prod(shape)].reshape(shape)
        for start, (name, shape) in enumerate(shapes.items())
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _build_fused(repository, target):
    """With `GroupQueryAttention`, and logits for the last token alone, by onnxruntime-genai."""
    source = ["-m", repository]
    if repository is None:
        source = ["-i", target.with_name("checkpoint")]
        _make_up_checkpoint(source[1])
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *source]
        command += ["-o", target.parent, "-p", "fp32", "-e", "cpu", "-c", scratch]
        command += ["--extra_options", "hf_token=false", "prune_lm_head=true"]
        subprocess.run(command, check=True)


def _with_external_data(name, target):
    import onnx

    model = onnx.load(path(name))
    onnx.save(model, target, save_as_external_data=True, location=f"{target.name}.data")


LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
FUSED = {"llm-fused": LLM, "llm-wide": "HuggingFaceTB/SmolLM2-360M-Instruct", "llm-4gib": None}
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
    "vit": partial(
        _transformer, "google/vit-base-patch16-224", _IMAGE, head="AutoModelForImageClassification"
    ),
    "whisper-encoder": partial(_download, "Xenova/whisper-tiny.en", "onnx/encoder_model.onnx"),
    "whisper-decoder": partial(
        _download, "Xenova/whisper-tiny.en", "onnx/decoder_model_merged.onnx"
    ),
    "llm": _export_llm,
    **{name: partial(_build_fused, repository) for name, repository in FUSED.items()},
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
