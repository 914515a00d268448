"""Chat with SmolLM2, and then with each adapter, all in one session.

python -m benchmarks.torch_llm graph.onnx  # exports the graph once, without its weights
python examples/train_adapter.py pirate    # or any LoRA for this model that PEFT saved
python examples/generate.py graph.onnx --weights --adapter pirate

Run the last line twice: the second time, the variant and the adapters are in the store.
"""

import argparse
import time

import numpy as np
from transformers import AutoTokenizer

import arena

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(session, adapter, tokens, end, limit):
    """The likeliest token, again and again."""
    pasts = session.get_inputs()[3:]
    cache = [np.zeros((1, each.shape[1], 0, each.shape[3]), "f4") for each in pasts]
    seen = 0
    for _ in range(limit):
        total = seen + len(tokens)
        feeds = {
            "input_ids": np.array([tokens], "i8"),
            "attention_mask": np.ones((1, total), "i8"),
            "position_ids": np.arange(seen, total, dtype="i8")[None],
        }
        feeds |= {each.name: past for each, past in zip(pasts, cache, strict=True)}
        logits, *cache = session.run(None, feeds, adapter)
        seen, tokens = total, [int(logits[0, -1].argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument(
        "--weights",
        nargs="?",
        const=f"hf://{REPOSITORY}",
        metavar="CHECKPOINT",
        help="for a graph that has none: a fine-tune, or by itself SmolLM2's own",
    )
    parser.add_argument("--adapter", action="append", default=[], metavar="FOLDER")
    parser.add_argument("--bits", type=int, choices=(4, 8))
    parser.add_argument("--store", metavar="FOLDER", help="default: in the user's cache folder")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    with arena.jit.Loader(args.store, budget="128MiB") as loader:
        start = time.perf_counter()
        variant = loader.compile(
            args.model,
            weights=args.weights,
            dims={"batch": 1},
            adapters=args.adapter,
            bits=args.bits,
        )
    session = variant.session()
    print(f"[{'found' if variant.cached else 'compiled'} in {time.perf_counter() - start:.1f} s]")
    for folder in [None, *args.adapter]:
        adapter = variant.adapter(folder) if folder else None
        answer = list(generate(session, adapter, prompt, tokenizer.eos_token_id, args.tokens))
        print(f"{folder or 'base model'}: {tokenizer.decode(answer)}")


if __name__ == "__main__":
    main()
