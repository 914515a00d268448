"""Real adapters into real exports of tiny models, against PEFT's own `merge_and_unload`."""

import copy
import functools

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import arena
from benchmarks import models
from tests.onnx.transforms.support import outputs, refused

pytestmark = [pytest.mark.ci, pytest.mark.filterwarnings("ignore")]

EXPORTERS = {
    "script": {"dynamo": False, "do_constant_folding": False},
    "script-folded": {"dynamo": False, "do_constant_folding": True},
    "script-defaults": {"dynamo": False, "keep_initializers_as_inputs": True},
    "dynamo": {"dynamo": True, "optimize": False, "verbose": False},
    "dynamo-folded": {"dynamo": True, "optimize": True, "verbose": False},
}
PATTERNS = {"rank_pattern": {"v_proj": 2, r"layers\.1.*up_proj": 6}, "alpha_pattern": {"o_proj": 3}}
ADAPTERS = [
    ("llama", {"target_modules": "all-linear"}),
    ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
    ("llama", {"target_modules": ["embed_tokens", "q_proj"]}),
    ("llama", {"target_modules": ["lm_head"]}),
    ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte"], "fan_in_fan_out": True}),
    ("gpt2", {"target_modules": ["lm_head", "c_fc"], "fan_in_fan_out": True}),
    ("net", {"target_modules": ["stem.2", "body.0.1", "body.1", "twice", "head"]}),
]


@functools.cache
def base(name):
    """A model, and an input for it."""
    import torch
    import transformers
    from torch import nn

    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3))
            inner = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6, bias=False))
            self.body = nn.Sequential(inner, nn.Linear(6, 6))
            self.named = nn.ModuleDict({"twice": nn.Linear(6, 6)})
            self.head = nn.Linear(144, 5)
            self.stem[1].running_var.fill_(4)

        def forward(self, x):
            twice = self.named["twice"]
            return self.head(twice(twice(self.body(self.stem(x)))).flatten(1))

    if name == "net":
        return Net().eval(), torch.randn(1, 3, 10, 10)
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    sizes |= {"num_hidden_layers": 2 if name == "llama" else 1, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(name, **sizes, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.eval(), torch.randint(96, (1, 5))


def wrapped(model):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            if x.is_floating_point():
                return self.model(x)
            return self.model(x, attention_mask=torch.ones_like(x)).logits

    return Logits().eval()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name, exporter):
        import torch

        (model, x), path = base(name), tmp_path_factory.mktemp(name) / "model.onnx"
        torch.onnx.export(wrapped(model), (x,), path, input_names=["x"], **EXPORTERS[exporter])
        return path

    return export


def trained(model, folder, dtype="float32", **config):
    """A copy of `model` with a random adapter, which has been through `folder`."""
    import peft
    import torch

    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **config)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    adapted.to(getattr(torch, dtype)).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)


def assert_agree(model, oracle, name):
    original, x = base(name)
    expected, before = (wrapped(each)(x).detach().numpy() for each in (oracle, original))
    tolerance = 1e-4 * np.abs(expected).max()
    assert np.abs(expected - before).max() > 100 * tolerance
    assert_allclose(outputs(model, {"x": x.numpy()})[0], expected, atol=tolerance)


@pytest.mark.parametrize("name, config", ADAPTERS)
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_every_export_takes_every_adapter(ctx, tmp_path, exported, exporter, name, config):
    oracle = trained(base(name)[0], tmp_path, **config).merge_and_unload()
    model = arena.onnx.load(ctx, exported(name, exporter))
    arena.onnx.merge_adapter(model, tmp_path)
    assert_agree(model, oracle, name)


def test_adapters_of_each_precision_merge_in_turn(ctx, tmp_path, exported):
    oracle, model = base("llama")[0], arena.onnx.load(ctx, exported("llama", "script"))
    for dtype in "bfloat16", "float16", "float32":
        oracle = trained(oracle, tmp_path / dtype, dtype, target_modules="all-linear")
        oracle = oracle.merge_and_unload()
        arena.onnx.merge_adapter(model, tmp_path / dtype)
        assert_agree(model, oracle, "llama")
        arena.onnx.fold(model)


@pytest.mark.parametrize("exporter", ["script", "dynamo-folded"])
def test_a_delta_that_is_tied_on_purpose_counts_once(ctx, tmp_path, exported, exporter):
    """The oracle is the adapted model, since `merge_and_unload` adds this delta twice."""
    config = {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}
    oracle = trained(base("llama")[0], tmp_path, **config)
    model = arena.onnx.load(ctx, exported("llama", exporter))
    arena.onnx.merge_adapter(model, tmp_path)
    assert_agree(model, oracle, "llama")


@pytest.mark.parametrize(
    "exporter, config, cause",
    [
        ("script", {"use_dora": True}, "DoRA"),
        ("script", {"modules_to_save": ["body.1"]}, "modules_to_save"),
        ("script", {"bias": "lora_only"}, r"head.*\.bias"),
        ("script-folded", {"target_modules": ["stem.0"]}, "'stem.0'.*BatchNorm"),
        ("dynamo-folded", {"target_modules": ["stem.0"]}, "'stem.0'.*BatchNorm"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ctx, tmp_path, exported, exporter, config, cause):
    trained(base("net")[0], tmp_path, **{"target_modules": ["head"]} | config)
    model = arena.onnx.load(ctx, exported("net", exporter))
    with refused(ctx, model, ValueError, cause):
        arena.onnx.merge_adapter(model, tmp_path)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("float16", 0.01)])
def test_all_three_on_a_model_that_others_exported(ctx, tmp_path, precision, tolerance):
    """MiniLM at opset 11, whose matrices have lost their names."""
    import torch
    import transformers
    from onnxruntime.transformers.float16 import convert_float_to_float16

    torch.manual_seed(0)
    original = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    targets = ["query", "key", "value", "output.dense", "intermediate.dense"]
    oracle = trained(original, tmp_path, target_modules=targets).merge_and_unload().eval()
    ids = np.array([[101, 2023, 2003, 1037, 2210, 6251, 2055, 8870, 1012, 102]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    expected, before = (each(torch.tensor(ids))[0].detach().numpy() for each in (oracle, original))

    def distance(found):
        return np.linalg.norm(found - expected) / np.linalg.norm(expected)

    proto = onnx.load(models.path("minilm"))
    if precision == "float16":
        proto = convert_float_to_float16(proto, keep_io_types=True)
    model = arena.onnx.load(ctx, proto)
    arena.onnx.merge_adapter(model, tmp_path)
    arena.onnx.specialize(model, shapes=dict.fromkeys(feeds, ids.shape))
    assert distance(outputs(model, feeds)[0]) < tolerance
    assert {weight.bits for weight in arena.onnx.quantize(model, 8).weights} == {8}
    assert model.graph.outputs[0].shape == expected.shape
    assert distance(outputs(model, feeds)[0]) < 0.05 < distance(before) / 2
