"""onnxruntime-genai generates text from a bundle, with arena's kernels over shared pages.

    python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -o built \\
        -p fp32 -e cpu --extra_options hf_token=false prune_lm_head=true
    python examples/bundle_genai.py make built device
    python examples/bundle_genai.py ask device "What is the capital of France?"

Only `make` needs arena. To onnxruntime-genai, in any of its languages, `device` is a plain model.
"""

import argparse
import json
import shutil
from pathlib import Path

import onnxruntime_genai as genai


def make(built, folder, bits):
    """Bundle what the builder wrote, and put its tokenizer and configuration beside it."""
    import arena

    config = json.loads((built / "genai_config.json").read_text())
    decoder = config["model"]["decoder"]
    with arena.jit.Loader() as loader:
        variant = loader.compile(built / decoder["filename"], bits=bits, kernels="arena")
        arena.jit.bundle({"chat": variant}, folder)

    decoder["filename"] = "chat.onnx"
    decoder["session_options"]["custom_ops_library"] = Path(arena.jit.ops_library()).name
    (folder / "genai_config.json").write_text(json.dumps(config, indent=4))
    for file in *built.glob("tokenizer*"), *built.glob("chat_template*"):
        shutil.copy(file, folder)


def ask(model, question, most_tokens=100):
    """Yields the answer, piece by piece."""
    tokenizer = genai.Tokenizer(model)
    chat = json.dumps([{"role": "user", "content": question}])
    prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(prompt) + most_tokens)
    generator, stream = genai.Generator(model, parameters), tokenizer.create_stream()
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
        yield stream.decode(generator.get_next_tokens()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    making = commands.add_parser("make", help="write a bundle for onnxruntime-genai")
    making.add_argument("built", type=Path, help="what onnxruntime-genai's builder wrote")
    making.add_argument("folder", type=Path)
    making.add_argument("--bits", type=int, choices=[4, 8], default=4)
    asking = commands.add_parser("ask", help="answer a question from that bundle")
    asking.add_argument("folder", type=Path)
    asking.add_argument("question")
    args = parser.parse_args()

    if args.command == "make":
        make(args.built, args.folder, args.bits)
    else:
        for piece in ask(genai.Model(str(args.folder.resolve())), args.question):
            print(piece, end="", flush=True)
        print()


if __name__ == "__main__":
    main()
