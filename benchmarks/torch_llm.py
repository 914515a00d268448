"""The LLM with its cache, as both exporters take it. Importing this imports torch.

`python -m benchmarks.torch_llm GRAPH.onnx` writes its graph, without weights.
"""

import sys

import accelerate
import networkx  # noqa: F401 (either exporter would import it as it runs)
import onnxscript.function_libs.torch_lib.ops  # noqa: F401 (and this)
import torch
import transformers
from transformers import LlamaForCausalLM


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        result = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def loaded(source):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return WithCache(LlamaForCausalLM.from_pretrained(source, **options)).eval()


def empty(source, **changes):
    config = transformers.AutoConfig.from_pretrained(source, **changes)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    with accelerate.init_empty_weights():
        return WithCache(transformers.AutoModelForCausalLM.from_config(config, **options)).eval()


def example(module):
    """The arguments and the options for an exporter."""
    config = module.model.config
    slots = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.randn(2, config.num_key_value_heads, 5, config.head_dim) for _ in slots]
    tokens, mask = torch.randint(100, (2, 3)), torch.ones(2, 8, dtype=torch.int64)
    new, names = {0: "batch", 1: "seq"}, ["input_ids", "attention_mask", "position_ids"]
    return (tokens, mask, torch.arange(5, 8).repeat(2, 1), past), {
        "input_names": [*names, *(f"past.{slot}" for slot in slots)],
        "output_names": ["logits", *(f"present.{slot}" for slot in slots)],
        "dynamic_shapes": (
            new,
            {0: "batch", 1: "total"},
            new,
            [{0: "batch", 2: "past"}] * len(past),
        ),
    }


if __name__ == "__main__":
    import arena.torch
    from benchmarks.models import LLM

    (path,), module = sys.argv[1:], empty(LLM)
    args, options = example(module)
    arena.torch.export(module, args, path, **options)
