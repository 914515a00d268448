"""Real adapters on real exports of tiny models, merged and in slots, against PEFT unmerged."""

import copy
import functools
import json
import runpy
import shutil
import sys

import numpy as np
import onnx
import pytest

import arena
from benchmarks import models
from tests.onnx.adapters.oracle import distance, export, trained
from tests.onnx.transforms.support import outputs

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("ignore")]

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
SIZES |= {"num_hidden_layers": 1, "tie_word_embeddings": True, "use_cache": False}
HEADS = {"llama": "CausalLM", "gpt2": "CausalLM", "bert": "SequenceClassification"}
HEADS["opt"] = "CausalLM"

PATTERNS = {"rank_pattern": {"v_proj": 2, r"layers\.0.*up_proj": 6}, "alpha_pattern": {"o_proj": 3}}
ADAPTERS = {
    "llama": [
        {"target_modules": "all-linear", "use_rslora": True, **PATTERNS},
        {"target_modules": ["embed_tokens", "q_proj"], "use_dora": True},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "lora_bias": True},
    ],
    "gpt2": [
        {"target_modules": ["c_attn", "c_proj", "wte"], "bias": "all"},
        {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "bias": "lora_only"},
        {"target_modules": ["c_fc"], "modules_to_save": ["attn"]},
    ],
    "opt": [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]},
    ],
    "bert": [
        {"target_modules": ["query", "value"], "task_type": "SEQ_CLS"},
        {"target_modules": "all-linear", "task_type": "SEQ_CLS", "bias": "all", "use_dora": True},
        {"target_modules": ["word_embeddings"], "modules_to_save": ["pooler", "LayerNorm"]},
    ],
}


@functools.cache
def base(name):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, initializer_range=0.2)
    kind = getattr(transformers, f"AutoModelFor{HEADS[name]}")
    return kind.from_config(config, attn_implementation="eager").eval()


def wrapped(model, call):
    """As an export script does it, to get tensors in and out."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return call(self.model, *inputs)

    return Wrapper().eval()


def logits(model, ids):
    return model(ids, attention_mask=ids.new_ones(ids.shape)).logits


def assert_both_ways_agree(ctx, loader, path, feeds, expected, root=None):
    """`expected` has the result for each adapter's folder, and under None that of the base."""
    folders = [*filter(None, expected)]
    variant = loader.compile(path, adapters=folders, adapter_root=root)
    session = variant.session()
    plain = session.run(None, feeds)[0]
    assert distance(plain, expected[None]) < 1e-4
    for folder in folders:
        assert distance(plain, expected[folder]) > 0.01
        assert (
            distance(session.run(None, feeds, variant.adapter(folder))[0], expected[folder]) < 1e-4
        )
        model = arena.onnx.load(ctx, path)
        arena.onnx.merge_adapter(model, folder, root=root)
        assert distance(outputs(model, feeds)[0], expected[folder]) < 1e-4


@pytest.fixture
def loader(tmp_path):
    with arena.jit.Loader(tmp_path / "store") as loader:
        yield loader


@pytest.mark.parametrize(
    "name, exporter",
    [
        ("llama", "script"),
        ("llama", "dynamo-folded"),
        ("gpt2", "script-folded"),
        ("gpt2", "dynamo"),
        ("opt", "script-folded"),
        ("bert", "script-defaults"),
        ("bert", "dynamo-folded"),
    ],
)
def test_every_export_takes_every_adapter(ctx, tmp_path, loader, name, exporter):
    import torch

    model, ids = base(name), torch.randint(96, (2, 5))
    path = export(wrapped(model, logits), tmp_path / "model.onnx", exporter, ids=ids)
    expected = {None: logits(model, ids)}
    for index, settings in enumerate(ADAPTERS[name]):
        folder = tmp_path / str(index)
        expected[folder] = logits(trained(model, folder, **settings), ids)
    assert_both_ways_agree(ctx, loader, path, {"ids": ids.numpy()}, expected)


def test_a_configuration_that_was_edited_means_what_it_does_to_peft(ctx, tmp_path, loader):
    import peft
    import torch
    import transformers

    config = transformers.AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 2})
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ids, targets = torch.randint(96, (2, 5)), ["q_proj", "v_proj", "lm_head"]
    path = export(wrapped(model, logits), tmp_path / "model.onnx", "script", ids=ids)
    edits = [
        {"target_modules": targets},  # With the default rank and alpha.
        {"target_modules": ["v_proj"]},
        {"target_modules": r".*\.1\..*_proj", "exclude_modules": ["q_proj"]},
        {"target_modules": targets, "layers_to_transform": 0},
        {"target_modules": targets[:2], "layers_to_transform": [1], "layers_pattern": "layers"},
    ]
    expected = {None: logits(model, ids)}
    for index, edited in enumerate(edits):
        trained(model, folder := tmp_path / str(index), r=8, target_modules=targets)
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | edited))
        expected[folder] = logits(peft.PeftModel.from_pretrained(copy.deepcopy(model), folder), ids)
    assert_both_ways_agree(ctx, loader, path, {"ids": ids.numpy()}, expected)


@pytest.mark.parametrize("exporter", ["script", "dynamo-folded", "weightless"])
def test_a_block_with_two_paths_is_adapted_under_both_or_refused(ctx, tmp_path, loader, exporter):
    import torch
    from safetensors.torch import save_model

    import arena.torch
    from tests.onnx.adapters.architectures import WIDTH, Normed

    torch.manual_seed(0)
    model, x = torch.nn.Sequential(*[Normed(None)] * 2).eval(), torch.randn(3, WIDTH)
    path, folder, options = tmp_path / "model.onnx", tmp_path / "lora", {}
    expected = {None: model(x), folder: trained(model, folder, target_modules=["proj"])(x)}
    if exporter == "weightless":
        arena.torch.export(model, x, path)
        save_model(model, options.setdefault("weights", tmp_path / "model.safetensors"))
    else:
        export(model, path, exporter, x=x)
    if exporter == "script":
        assert_both_ways_agree(ctx, loader, path, {"x": x.numpy()}, expected)
    else:
        with pytest.raises(ValueError, match=r"same module as '1\.proj'.*dynamo=False"):
            loader.compile(path, adapter=folder, **options)


def test_the_builders_halves_of_one_layer_take_its_delta(ctx, tmp_path, loader, monkeypatch):
    """onnxruntime-genai parts Phi-3's `gate_up_proj`."""
    import torch
    import transformers
    from huggingface_hub import hf_hub_download

    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 40, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model("phi3", **sizes, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(source := tmp_path / "checkpoint")
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copyfile(hf_hub_download(models.LLM, name), source / name)
    arguments = "-i", source, "-o", tmp_path, "-c", tmp_path / "cache", "-p", "fp32", "-e", "cpu"
    extra = "--extra_options", "hf_token=false", "prune_lm_head=true"
    monkeypatch.setattr(sys, "argv", ["builder", *map(str, arguments), *extra])
    runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")

    ids, past = torch.randint(96, (1, 5)), np.zeros((1, 2, 0, 32), "f4")
    feeds = {"input_ids": ids.numpy(), "attention_mask": np.ones((1, 5), "i8")}
    feeds |= {f"past_key_values.0.{kind}": past for kind in ("key", "value")}
    expected = {None: logits(model, ids)[:, -1:]}
    for setting in "use_dora", "lora_bias":
        adapted = trained(model, tmp_path / setting, target_modules="all-linear", **{setting: True})
        expected[tmp_path / setting] = logits(adapted, ids)[:, -1:]
    assert_both_ways_agree(ctx, loader, tmp_path / "model.onnx", feeds, expected)


def test_adapters_of_each_precision_merge_in_turn(ctx, tmp_path):
    import torch

    oracle, ids = base("llama"), torch.randint(96, (1, 5))
    model = arena.onnx.load(ctx, export(wrapped(oracle, logits), tmp_path / "m", "script", ids=ids))
    for dtype in "bfloat16", "float16", "float32":
        oracle = trained(oracle, tmp_path / dtype, dtype, target_modules="all-linear")
        oracle = oracle.merge_and_unload()
        arena.onnx.merge_adapter(model, tmp_path / dtype)
        assert distance(outputs(model, {"ids": ids.numpy()})[0], logits(oracle, ids)) < 1e-4
        arena.onnx.fold(model)


@pytest.mark.parametrize(
    "repository, prefix, targets",
    [
        ("openai/whisper-tiny", "model.", ["q_proj", "k_proj", "v_proj", "fc1"]),
        ("google-t5/t5-small", "", ["q", "v", "wi"]),
    ],
)
def test_one_adapter_serves_both_halves(ctx, tmp_path, loader, repository, prefix, targets):
    import torch
    import transformers

    torch.manual_seed(0)
    is_speech = "whisper" in repository
    kind = "AutoModelForSpeechSeq2Seq" if is_speech else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_pretrained(repository, attn_implementation="eager")
    for half in model.get_encoder(), model.get_decoder():
        del (half.layers if is_speech else half.block)[1:]  # One layer shows as much as all.
    adapted = trained(model.eval(), tmp_path / "lora", spread=0.3, target_modules=targets)
    ids = torch.tensor([[5, 17, 1033]])
    source = torch.randn(1, 80, 3000) if is_speech else ids + 7
    hidden = torch.randn(1, 9, model.config.d_model)

    def encode(encoder, source):
        return encoder(source)[0]

    def decode(decoder, ids, hidden):
        mask = ids.new_ones(ids.shape)
        return decoder(ids, attention_mask=mask, encoder_hidden_states=hidden, use_cache=False)[0]

    halves = {
        "encoder": (encode, {"source": source}),
        "decoder": (decode, {"ids": ids, "h": hidden}),
    }
    for half, (call, inputs) in halves.items():
        root, feeds = prefix + half, {name: x.numpy() for name, x in inputs.items()}
        parts = model.get_submodule(root), adapted.get_base_model().get_submodule(root)
        path = export(wrapped(parts[0], call), tmp_path / f"{half}.onnx", "script-folded", **inputs)
        with torch.no_grad():
            results = [call(part, *inputs.values()) for part in parts]
        with pytest.raises(ValueError, match="adapter_root"):
            loader.compile(path, adapter=tmp_path / "lora")
        expected = dict(zip([None, tmp_path / "lora"], results, strict=True))
        assert_both_ways_agree(ctx, loader, path, feeds, expected, root)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("float16", 0.01)])
def test_all_three_on_a_model_that_others_exported(ctx, tmp_path, loader, precision, tolerance):
    """MiniLM at opset 11, whose matrices have lost their names."""
    import torch
    import transformers
    from onnxruntime.transformers.float16 import convert_float_to_float16

    torch.manual_seed(0)
    original = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    targets = ["query", "key", "value", "output.dense", "intermediate.dense"]
    oracle = trained(original, tmp_path, spread=0.07, target_modules=targets)
    ids = np.array([[101, 2023, 2003, 1037, 2210, 6251, 2055, 8870, 1012, 102]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    expected, before = (each(torch.tensor(ids))[0].detach().numpy() for each in (oracle, original))

    proto = onnx.load(models.path("minilm"))
    if precision == "float16":
        proto = convert_float_to_float16(proto, keep_io_types=True)
    onnx.save(proto, tmp_path / "model.onnx")
    variant = loader.compile(tmp_path / "model.onnx", adapters=[tmp_path])
    (found,) = variant.session().run(None, feeds, variant.adapter(tmp_path))
    assert distance(found, expected) < tolerance

    model = arena.onnx.load(ctx, proto)
    arena.onnx.merge_adapter(model, tmp_path)
    arena.onnx.specialize(model, shapes=dict.fromkeys(feeds, ids.shape))
    assert distance(outputs(model, feeds)[0], expected) < tolerance
    assert {weight.bits for weight in arena.onnx.quantize(model, 8).weights} == {8}
    assert model.graph.outputs[0].shape == expected.shape
    assert distance(outputs(model, feeds)[0], expected) < 0.05 < distance(before, expected) / 2
