"""The LLM from its checkpoint, beside `torch.onnx.export` and then onnxruntime."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import Figure, MiB, benchmark, disk, isolated, resident
from benchmarks.models import LLM

_PEER = "`torch.onnx.export`"
_TEN_TIMES_AS_WIDE = {"hidden_size": 5760, "intermediate_size": 15360}
_TEN_TIMES_AS_WIDE |= {"num_attention_heads": 90, "num_key_value_heads": 30}
# In a process of its own, it waits for no GIL and adds no CPU time.
_WATCHER = """
import select, sys
peak = 0
print(flush=True)
while not select.select([0], [], [], 0.01)[0]:
    with open(f"/proc/{sys.argv[1]}/status") as status:
        peak = max(peak, int(status.read().partition("RssAnon:")[2].split()[0]))
print(peak * 1024)
"""


@contextmanager
def _cost():
    """The process's CPU time, and the peak of its private memory, for which Linux has no mark."""
    cost, argv = SimpleNamespace(), [sys.executable, "-S", "-c", _WATCHER, str(os.getpid())]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        yield cost
        cost.seconds = time.process_time()
        cost.private = max(int(watcher.communicate()[0]), resident("RssAnon"))


def _export_ours(checkpoint, path, changes):
    import arena.torch
    from benchmarks import torch_llm

    with _cost() as cost:
        cost.imports = resident("RssAnon")
        module = torch_llm.empty(checkpoint, **changes)
        args, options = torch_llm.example(module)
        arena.torch.export(module, args, path, **options)
    return cost


def _export_theirs(checkpoint, path):
    import torch

    from benchmarks import torch_llm

    with _cost() as cost:
        cost.imports = resident("RssAnon")
        module = torch_llm.loaded(checkpoint)
        args, options = torch_llm.example(module)
        torch.onnx.export(module, args, path, verbose=False, **options)
    return cost


def _first_answer(session):
    tokens = np.arange(500, 508)[None]
    feeds = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    feeds["position_ids"] = tokens - 500
    for past in session.get_inputs()[3:]:
        feeds[past.name] = np.zeros((1, past.shape[1], 0, past.shape[3]), "f4")
    return session.run(["logits"], feeds)[0]


def _answer_ours(graph, checkpoint, store):
    with _cost() as cost:
        import arena

        variant = arena.jit.Loader(store).compile(graph, weights=checkpoint)
        cost.logits = _first_answer(variant.session())
    return cost


def _answer_theirs(path):
    with _cost() as cost:
        import onnxruntime

        cost.logits = _first_answer(onnxruntime.InferenceSession(path))
    return cost


@benchmark
def a_checkpoint_without_an_export():
    """SmolLM2-135M with its cache, from its bfloat16 checkpoint. arena exports a graph once, with
    empty weights, and compiles it with the checkpoint into an empty store. The peer loads the
    checkpoint, exports it, and opens the file in onnxruntime. Memory is private memory. The
    fine-tune's figures include the imports, and the peer's memory is that of its larger step.
    The three exports run at once."""
    from arena.onnx.binding import Checkpoint

    checkpoint = Checkpoint.locate(f"hf://{LLM}").path.parent
    with tempfile.TemporaryDirectory() as scratch:
        graph, store, whole = (Path(scratch, name) for name in ("graph.onnx", "store", "whole"))
        whole.mkdir()
        calls = [
            (_export_theirs, checkpoint, whole / "model.onnx"),
            (_export_ours, checkpoint, graph, {}),
            (_export_ours, checkpoint, Path(scratch, "wide.onnx"), _TEN_TIMES_AS_WIDE),
        ]
        # Each takes a minute or more, and none is judged by the clock on the wall.
        with ThreadPoolExecutor() as pool:
            peer, ours, wide = pool.map(lambda call: isolated(*call).result, calls)
        bound = isolated(_answer_ours, graph, checkpoint, store).result
        opened = isolated(_answer_theirs, whole / "model.onnx").result
        np.testing.assert_allclose(bound.logits, opened.logits, atol=2e-3)
        sizes = (disk(store) + graph.stat().st_size) / MiB, disk(whole) / MiB
        graph_size = graph.stat().st_size / 1024

    theirs = (peer.private - peer.imports) / MiB
    for what, cost in ("the LLM", ours), ("one ten times as wide", wide):
        what, memory = f"Exporting {what}: peak above the imports", cost.private - cost.imports
        yield Figure(what, memory / MiB, "MiB", f"{_PEER} of the LLM", theirs, max_ratio=0.3)
    yield Figure("The graph without weights", graph_size, "KiB", at_most=1024)
    both, what = f"{_PEER}, onnxruntime", "A new fine-tune's first answer"
    seconds, private = peer.seconds + opened.seconds, max(peer.private, opened.private) / MiB
    yield Figure(f"{what}: CPU time", bound.seconds, "s", both, seconds, max_ratio=0.1)
    yield Figure(f"{what}: peak memory", bound.private / MiB, "MiB", both, private, max_ratio=0.12)
    yield Figure("Disk beyond the checkpoint", sizes[0], "MiB", _PEER, sizes[1], max_ratio=0.55)
