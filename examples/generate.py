"""Chat with SmolLM2 through a prefill and a decode variant, and then swap in an adapter.

python -m benchmarks.models llm          # exports the model once, and prints its path
python examples/train_adapter.py pirate  # or any LoRA for this model that PEFT saved
python examples/generate.py MODEL.onnx --adapter pirate

Run the last line twice: the second time, every variant is in the store.
"""

import argparse
import time

import numpy as np
from transformers import AutoTokenizer

import arena

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def open_sessions(loader, path, **options):
    """Prefill reads a prompt with an empty cache, and decode adds one token. They share weights."""
    for role, dims in ("prefill", {"batch": 1, "past": 0}), ("decode", {"batch": 1, "seq": 1}):
        start = time.perf_counter()
        variant = loader.compile(path, dims=dims, **options)
        session = variant.session()
        how = "found" if variant.cached else "compiled"
        print(f"[{role}: {how}, ready in {time.perf_counter() - start:.1f} s]")
        yield session


def generate(prefill, decode, tokens, end, limit):
    """The likeliest token, again and again."""
    slots = prefill.get_inputs()[3:]
    cache = [np.zeros(slot.shape, "f4") for slot in slots]
    session, seen = prefill, 0
    for _ in range(limit):
        total = seen + len(tokens)
        feeds = {
            "input_ids": np.array([tokens], "i8"),
            "attention_mask": np.ones((1, total), "i8"),
            "position_ids": np.arange(seen, total, dtype="i8")[None],
        }
        feeds |= {slot.name: past for slot, past in zip(slots, cache, strict=True)}
        logits, *cache = session.run(None, feeds)
        session, seen, tokens = decode, total, [int(logits[0, -1].argmax())]
        if tokens == [end]:
            return
        yield tokens[0]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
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
        for adapter in [None, *args.adapter]:
            sessions = open_sessions(loader, args.model, adapter=adapter, bits=args.bits)
            answer = list(generate(*sessions, prompt, tokenizer.eos_token_id, args.tokens))
            print(f"{adapter or 'base model'}: {tokenizer.decode(answer)}\n")


if __name__ == "__main__":
    main()
