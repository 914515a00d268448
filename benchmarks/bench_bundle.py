"""Bundles: their size, and how a program starts from one."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import arena
from benchmarks import harness, llama, models, native
from benchmarks.harness import Figure, MiB, benchmark

SENTENCE = "101 2054 2079 8870 4521 1029 102"  # "What do cats eat?"
FIRST_TOKEN = """
import numpy as np
import arena

def one_thread(options):
    options.intra_op_num_threads = 1

session = arena.jit.{}.session(configure=one_thread)
ids = np.array([[504, 3575, 282, 4649, 314]])
feeds = dict(input_ids=ids, attention_mask=np.ones_like(ids))
for past in session.get_inputs()[2:]:
    feeds[past.name] = np.zeros((1, past.shape[1], 0, 64), "f4")
print(session.run(["logits"], feeds)[0].argmax())
"""


def _bundle_llm(folder):
    source, one_token = models.path("llm-fused"), {"batch_size": 1, "sequence_length": 1}
    with arena.jit.Loader(folder / "store") as loader:
        variants = {
            "prompt": loader.compile(source, bits=4, name="prompt"),
            "token": loader.compile(source, bits=4, dims=one_token),
        }
        arena.jit.bundle(variants, folder / "device")
    return folder / "device"


@benchmark
def size():
    """All files of a bundle of the fused LLM at 4 bits, with one shape for a prompt and one for a
    token, beside llama.cpp's Q4_0 file. Neither has a tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        ours = sum(file.stat().st_size for file in _bundle_llm(Path(folder)).iterdir()) / MiB
    theirs = llama.gguf("Q4_0").stat().st_size / MiB
    yield Figure("The LLM in two shapes", ours, "MiB", "llama.cpp", theirs, max_ratio=1.08)


@contextmanager
def _read_only_copy(folder):
    copy = folder.with_name(f"{folder.name}-copy")
    subprocess.run(["cp", "-r", folder, copy], check=True)
    subprocess.run(["chmod", "-R", "a-w", copy], check=True)
    try:
        yield str(copy)
    finally:
        subprocess.run(["chmod", "-R", "u+w", copy], check=True)


def _first_token(variant):
    """The token, and the CPU time of the whole process. Root is made to obey permissions."""
    obedient = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    command = [*obedient * (os.getuid() == 0), sys.executable, "-c", FIRST_TOKEN.format(variant)]
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    token = subprocess.check_output(command, cwd=harness.ROOT)
    return token, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


@benchmark
def read_only(rounds=9):
    """CPU time from the start of Python to the LLM's first token at 4 bits, on one thread, from
    copies that cannot be written. The peer is a hit of `compile` in the store that was copied."""
    with tempfile.TemporaryDirectory() as name:
        device, store = _bundle_llm(Path(name)), Path(name, "store")
        with _read_only_copy(device) as bundle, _read_only_copy(store) as copy:
            hit = f"compile({str(models.path('llm-fused'))!r}, bits=4)"
            ways = {
                "a writable store": f"Loader({str(store)!r}).{hit}",
                "A bundle": f"open_bundle({bundle!r})['prompt']",
                "A store, by name": f"Loader({copy!r}).open('prompt')",
                "A store, by `compile`": f"Loader({copy!r}).{hit}",
            }
            runs = [[_first_token(way) for way in ways.values()] for _ in range(rounds)]
    assert len({token for turn in runs for token, _ in turn}) == 1
    theirs, *ours = np.min([[seconds * 1000 for _, seconds in turn] for turn in runs], axis=0)
    peer, *names = ways
    for what, own in zip(names, ours, strict=True):
        yield Figure(what, own, "ms", peer, theirs, max_ratio=1.0)


def _first_embedding(program, model):
    """The embedding, then private MiB and milliseconds from the process's start until it came."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    start = time.perf_counter()
    with subprocess.Popen([program, model], **pipes) as process:
        print(SENTENCE, file=process.stdin, flush=True)
        line = process.stdout.readline()
        seconds = time.perf_counter() - start
        private = sum(each.anonymous for each in psutil.Process(process.pid).memory_maps())
    return np.array(line.split(), "f4"), (private / MiB, seconds * 1000)


@benchmark
def from_cpp(rounds=9):
    """examples/bundle_cpp on conda-forge's onnxruntime embeds one sentence with MiniLM in float32:
    from a bundle, and from the model as it was published. The files are in the page cache."""
    with tempfile.TemporaryDirectory() as name, arena.jit.Loader(Path(name, "store")) as loader:
        program, source = native.build_embed(Path(name, "build")), models.path("minilm")
        arena.jit.bundle({"minilm": loader.compile(source, kernels="arena")}, Path(name, "device"))
        paths = Path(name, "device", "minilm.onnx"), source
        runs = [[_first_embedding(program, path) for path in paths] for _ in range(rounds)]
    np.testing.assert_allclose(*(embedding for embedding, _ in runs[0]), atol=1e-5)
    ours, theirs = np.min([[costs for _, costs in turn] for turn in runs], axis=0)
    yield Figure("Private memory", ours[0], "MiB", "onnxruntime", theirs[0], max_ratio=0.12)
    yield Figure("Time to the first answer", ours[1], "ms", "onnxruntime", theirs[1], max_ratio=0.3)
