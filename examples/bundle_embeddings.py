"""sentence-transformers ranks sentences with a bundle, with arena's kernels over shared pages.

    python examples/bundle_embeddings.py make device
    python examples/bundle_embeddings.py rank device "What do cats eat?" "Fish." "It is raining."

Only `make` needs arena.
"""

import argparse
import shutil
from pathlib import Path

import onnxruntime
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import InputModule
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from transformers import AutoTokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # As the model was published.


def make(folder):
    """Bundle the model, and put its tokenizer beside it."""
    import arena

    with arena.jit.Loader() as loader:
        variant = loader.compile(f"hf://{REPOSITORY}/onnx/model.onnx", kernels="arena")
        arena.jit.bundle({"minilm": variant}, folder)
    AutoTokenizer.from_pretrained(REPOSITORY).save_pretrained(folder)


class BundledEncoder(InputModule):
    """Takes the place of the `Transformer` module: from texts to a vector for each token."""

    def __init__(self, path):
        super().__init__()
        self.folder = Path(path).absolute().parent
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(str(self.folder / "libtensor_arena_ops.so"))
        self.session = onnxruntime.InferenceSession(path, options)

    def preprocess(self, inputs, prompt=None, **_):
        texts = [(prompt or "") + text for text in inputs]
        limits = {"padding": True, "truncation": True, "max_length": MOST_TOKENS}
        return dict(self.tokenizer(texts, return_tensors="pt", **limits))

    def forward(self, features, **_):
        feeds = {each.name: features[each.name].numpy() for each in self.session.get_inputs()}
        return features | {"token_embeddings": torch.from_numpy(self.session.run(None, feeds)[0])}

    def save(self, output_path, *_, **__):
        shutil.copytree(self.folder, output_path, dirs_exist_ok=True)


def load(folder):
    encoder = BundledEncoder(Path(folder, "minilm.onnx"))
    width = encoder.session.get_outputs()[0].shape[-1]
    return SentenceTransformer(modules=[encoder, Pooling(width), Normalize()], device="cpu")


def rank(model, question, sentences):
    """Pairs of a similarity and a sentence, the nearest first."""
    (scores,) = model.similarity(model.encode([question]), model.encode(sentences)).tolist()
    return sorted(zip(scores, sentences, strict=True), reverse=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("make", help="write a bundle of MiniLM").add_argument("folder")
    ranking = commands.add_parser("rank", help="sort sentences by how near they are to a question")
    ranking.add_argument("folder")
    ranking.add_argument("question")
    ranking.add_argument("sentences", nargs="+")
    args = parser.parse_args()

    if args.command == "make":
        make(args.folder)
    else:
        for score, sentence in rank(load(args.folder), args.question, args.sentences):
            print(f"{score:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
