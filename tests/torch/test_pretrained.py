"""Real checkpoints, against transformers."""

import copy
import json
import os
from pathlib import Path

import onnx
import pytest

import arena
from arena._graph.config_rules import differences
from benchmarks.harness import disk
from benchmarks.models import LLM
from tests.torch.conftest import assert_close, bound, downloaded, run

pytestmark = pytest.mark.ci

DISTILBERT = "distilbert/distilbert-base-uncased"
SENTIMENT = f"{DISTILBERT}-finetuned-sst-2-english"


def test_one_graph_runs_an_encoder_and_its_fine_tune(ctx, torch, transformers, tmp_path):
    from accelerate import init_empty_weights

    with init_empty_weights():
        empty = transformers.AutoModel.from_config(
            transformers.AutoConfig.from_pretrained(DISTILBERT)
        )
    tokens, graph = torch.arange(2000, 2018).reshape(2, 9), tmp_path / "graph.onnx"
    arena.torch.export(empty, (tokens[:, :4].clone(),), graph, dynamic_shapes=[{0: "n", 1: "t"}])
    assert graph.stat().st_size < 2**17
    for repository in DISTILBERT, SENTIMENT:
        expected = transformers.AutoModel.from_pretrained(repository)(tokens).last_hidden_state
        assert_close(run(bound(ctx, graph, f"hf://{repository}"), tokens)[0], expected)

    # The number of heads shows in no weight's shape.
    source, other = Path(downloaded(SENTIMENT)), tmp_path / "other"
    other.mkdir()
    os.symlink(source / "model.safetensors", other / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"n_heads": 6}))
    with pytest.raises(arena.FormatError, match="n_heads is 6, where the graph has 12"):
        bound(ctx, graph, other)


def test_a_cached_checkpoint_needs_no_network(monkeypatch):
    import huggingface_hub

    from arena.onnx.binding import Checkpoint

    folder = Path(downloaded(DISTILBERT))
    for name in "hf_hub_download", "list_repo_files":
        monkeypatch.setattr(huggingface_hub, name, None)
    found = Checkpoint.locate(f"hf://{DISTILBERT}")
    assert [*found.files().values()] == [folder / "model.safetensors", folder / "config.json"]


def test_a_convolutional_net_takes_its_running_statistics(torch, transformers, tmp_path):
    net = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    image = torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    arena.torch.export(copy.deepcopy(net).to("meta"), (image,), tmp_path / "graph.onnx")
    loader = arena.jit.Loader(tmp_path / "store")
    variant = loader.compile(tmp_path / "graph.onnx", weights="hf://microsoft/resnet-50")
    assert_close(run(variant.session(), image)[0], net(image).logits)


def test_modules_that_are_saved_under_other_names_bind(ctx, torch, transformers, tmp_path):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(num_hidden_layers=1, image_size=32, **sizes)
    trained = transformers.ViTForImageClassification(config).eval()
    trained.save_pretrained(tmp_path)
    image, empty = torch.randn(1, 3, 32, 32), transformers.ViTModel(config, add_pooling_layer=False)
    arena.torch.export(empty, (image,), tmp_path / "graph.onnx")
    assert_close(
        run(bound(ctx, tmp_path / "graph.onnx", tmp_path), image)[0], trained.vit(image)[0]
    )


SMALL = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 64}


def test_layers_without_their_model_keep_its_configuration(ctx, torch, transformers, tmp_path):
    class Parts(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.embeddings, self.encoder = model.embeddings, model.encoder

        def forward(self, tokens):
            return self.encoder(self.embeddings(tokens))[0]

    model = transformers.BertModel(transformers.BertConfig(**SMALL)).eval()
    model.save_pretrained(tmp_path)
    tokens, graph, file = torch.arange(5)[None], tmp_path / "graph.onnx", tmp_path / "config.json"
    arena.torch.export(Parts(model), (tokens,), graph)
    assert_close(run(bound(ctx, graph, tmp_path), tokens)[0], model(tokens)[0])
    file.write_text(json.dumps(json.loads(file.read_text()) | {"num_attention_heads": 4}))
    with pytest.raises(arena.FormatError, match="num_attention_heads is 4"):
        bound(ctx, graph, tmp_path)


def test_a_decoder_of_t5_binds_alone(ctx, torch, transformers, tmp_path):
    model = transformers.T5Model(transformers.T5Config(num_decoder_layers=2, d_ff=8, **SMALL))
    model.eval().save_pretrained(tmp_path)
    inputs = {"input_ids": torch.arange(5)[None], "encoder_hidden_states": torch.randn(1, 3, 32)}
    kwargs, graph = inputs | {"use_cache": False}, tmp_path / "graph.onnx"
    arena.torch.export(model.decoder, (), graph, kwargs=kwargs)
    assert "CastLike" not in {node.op_type for node in onnx.load(graph).graph.node}
    assert_close(run(bound(ctx, graph, tmp_path), *inputs.values())[0], model.decoder(**kwargs)[0])


def test_an_empty_model_in_bfloat16_with_fixed_positions_runs(ctx, torch, transformers, tmp_path):
    from accelerate import init_empty_weights

    ids = {"pad_token_id": 1, "decoder_start_token_id": 1}
    config = transformers.MarianConfig(decoder_layers=1, use_cache=False, **ids, **SMALL)
    transformers.MarianMTModel(config).bfloat16().save_pretrained(tmp_path)
    with init_empty_weights():
        empty = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    inputs = {"input_ids": torch.arange(5)[None], "decoder_input_ids": torch.arange(3)[None]}
    arena.torch.export(empty, (), tmp_path / "graph.onnx", kwargs=inputs)
    expected = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float32)(**inputs)[0]
    found = run(bound(ctx, tmp_path / "graph.onnx", tmp_path), *inputs.values())[0]
    assert_close(found, expected)


def test_a_configuration_that_names_no_kind_is_compared_all_the_same(torch, transformers):
    from arena.torch._config import rules_for

    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    rules = rules_for(model.config, {type(part) for part in model.modules()})
    old = SMALL | {"hidden_act": "gelu", "type_vocab_size": 2, "intermediate_size": 3072}
    assert not differences(rules, old)
    assert differences(rules, old | {"hidden_act": "relu"})


@pytest.fixture(scope="module")
def decoder(torch, transformers, tmp_path_factory):
    """The LLM's first layer: a graph with a cache, bfloat16 shards, and the module."""
    from benchmarks import torch_llm

    folder = tmp_path_factory.mktemp("decoder")
    short = transformers.AutoModelForCausalLM.from_pretrained(LLM, num_hidden_layers=1)
    short.save_pretrained(folder, max_shard_size="10MB")
    empty = torch_llm.empty(LLM, num_hidden_layers=1)
    args, options = torch_llm.example(empty)
    arena.torch.export(empty, args, folder / "graph.onnx", **options)
    return folder / "graph.onnx", folder, torch_llm.loaded(folder)


def decoder_inputs(torch, seq, past):
    random = torch.Generator().manual_seed(0)
    cache = [torch.randn(1, 3, past, 64, generator=random) for _ in range(2)]
    tokens, mask = torch.arange(500, 500 + seq)[None], torch.ones(1, past + seq, dtype=torch.int64)
    return tokens, mask, torch.arange(past, past + seq)[None], cache


def test_a_decoder_runs_with_its_cache_from_a_bundle(torch, decoder, tmp_path):
    graph, checkpoint, module = decoder
    loader = arena.jit.Loader(tmp_path / "store")
    shapes = {"prefill": {"batch": 1, "past": 0}, "decode": {"batch": 1, "seq": 1}}
    options = {"weights": checkpoint, "kernels": "arena"}
    variants = {name: loader.compile(graph, dims=dims, **options) for name, dims in shapes.items()}
    arena.jit.bundle(variants, tmp_path / "device")
    assert disk(tmp_path / "store") < 0.55 * sum(x.nbytes for x in module.parameters())
    for name, seq, past in ("prefill", 6, 0), ("decode", 1, 6):
        *inputs, cache = decoder_inputs(torch, seq, past)
        found = run(arena.jit.open_bundle(tmp_path / "device")[name].session(), *inputs, *cache)
        for ours, theirs in zip(found, module(*inputs, cache), strict=True):
            assert_close(ours, theirs)


def test_adapters_find_their_modules_even_a_tied_one(torch, decoder, tmp_path):
    import peft

    graph, checkpoint, module = decoder
    module, folder = copy.deepcopy(module), tmp_path / "adapter"
    config = peft.LoraConfig(
        target_modules=["q_proj", "down_proj", "lm_head"], init_lora_weights=False
    )
    peft.get_peft_model(module.model, config).save_pretrained(folder, save_embedding_layers=False)
    *inputs, cache = decoder_inputs(torch, 3, 2)
    expected, loader = module(*inputs, cache)[0], arena.jit.Loader(tmp_path / "store")
    merged = loader.compile(graph, weights=checkpoint, adapter=folder)
    assert_close(run(merged.session(), *inputs, *cache)[0], expected)
    slotted = loader.compile(graph, weights=checkpoint, adapters=[folder])
    found = run(slotted.session(), *inputs, *cache, options=slotted.adapter(folder))
    assert_close(found[0], expected)


def test_layers_beyond_the_graphs_are_refused(ctx, decoder):
    with pytest.raises(arena.FormatError, match=r"num_hidden_layers is 30.*lacks: 'model.layers"):
        bound(ctx, decoder[0], f"hf://{LLM}")


TRAINING = {"id2label": {"0": "a"}, "use_cache": False, "torch_dtype": "float16", "note": 1}
TRAINING |= {"transformers_version": "4.30.0", "attention_dropout": 0.3, "initializer_range": 1}
OLD_ROPE = {"rope_parameters": None, "rope_scaling": None}


@pytest.mark.parametrize(
    ("kind", "harmless", "harmful"),
    [
        (
            "LlamaForCausalLM",
            [
                {"pad_token_id": 7, "eos_token_id": [1, 2], "pretraining_tp": 2},
                {"head_dim": None, "max_position_embeddings": 99},
                OLD_ROPE | {"rope_theta": 10000},
            ],
            [
                OLD_ROPE | {"rope_theta": 500},
                {"rope_scaling": {"type": "linear", "factor": 2.0}},
                {"rms_norm_eps": 0.1},
                {"hidden_act": "gelu"},
                {"is_causal": False},
                {"tie_word_embeddings": True},
                {"quantization_config": {"quant_method": "fp8"}},
            ],
        ),
        (
            "Qwen2Model",
            [{"sliding_window": 4096, "tie_word_embeddings": True}],
            [{"use_sliding_window": True}],
        ),
        ("Gemma2Model", [{"pad_token_id": 7}], [{"query_pre_attn_scalar": 7}]),
        ("MistralModel", [], [{"sliding_window": None}]),
        ("LlamaForSequenceClassification", [], [{"pad_token_id": 7}]),
        ("BertModel", [{"pad_token_id": 7, "classifier_dropout": 0.5}], [{"is_decoder": True}]),
        ("EsmModel", [], [{"token_dropout": True}]),
        ("RobertaModel", [], [{"pad_token_id": 7}]),
        ("GPT2Model", [{"summary_type": "mean"}], [{"num_attention_heads": 6}]),
        ("T5ForConditionalGeneration", [{"n_positions": 9}], [{"tie_word_embeddings": False}]),
        ("WhisperModel", [{"suppress_tokens": [], "max_length": 9}], [{"scale_embedding": True}]),
        ("CLIPModel", [], [{"text_config": {"hidden_act": "relu"}}]),
    ],
)
def test_only_settings_that_change_the_computation_count(
    torch, transformers, kind, harmless, harmful
):
    from arena.torch._config import rules_for

    model_class = getattr(transformers, kind)
    with torch.device("meta"):
        model = model_class(model_class.config_class(num_hidden_layers=1, vocab_size=60_000))
    rules = rules_for(model.config, {type(part) for part in model.modules()})
    saved = json.loads(model.config.to_json_string())
    assert [x for x in (TRAINING, *harmless) if differences(rules, saved | x)] == []
    assert [x for x in harmful if not differences(rules, saved | x)] == []
