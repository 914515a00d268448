"""A JIT compiler: a text encoder, compiled by IREE for one length after another.

Needs the extras `onnx` and `mlir`. Run it twice: the second time, IREE's compiler is not loaded.

    python examples/iree_jit.py [MODEL [LENGTH ...]]
"""

import argparse
import time

import numpy as np

import arena

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=MINILM)
    parser.add_argument("lengths", nargs="*", type=int, default=[8, 32, 128])
    parser.add_argument("--store", metavar="FOLDER", help="default: in the user's cache folder")
    args = parser.parse_args()

    with arena.jit.Loader(args.store) as loader:
        reference = loader.compile(args.model).session()
        for length in args.lengths:
            tokens = np.arange(length).reshape(1, length) % 50  # Made up.
            feeds = {each.name: np.ones_like(tokens) for each in reference.get_inputs()}
            feeds["input_ids"] = tokens

            start = time.perf_counter()
            shapes = dict.fromkeys(feeds, tokens.shape)
            variant = loader.compile(args.model, shapes=shapes, target="iree")
            output = variant.session().run(None, feeds)[0]
            how, seconds = "Found" if variant.cached else "Compiled", time.perf_counter() - start
            print(f"{how} and ran in {seconds:.2f} s, for an output of {output.shape}.")
            np.testing.assert_allclose(output, reference.run(None, feeds)[0], atol=1e-3)
    print(f"All {len(args.lengths)} outputs match onnxruntime.")


if __name__ == "__main__":
    main()
