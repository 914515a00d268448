"""The loader with IREE as its target."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np

import arena
from benchmarks import harness, models
from benchmarks.harness import Figure, MiB, benchmark, disk, isolated, resident


def _answer(path, store, length):
    tokens = np.arange(length)[None] % 50
    dims = {"batch_size": 1, "sequence_length": length}
    session = arena.jit.Loader(store).compile(path, dims=dims, target="iree").session()
    session.run(None, {each.name: tokens % 2 for each in session.get_inputs()})
    linker = os.times()
    cpu = time.process_time() + linker.children_user + linker.children_system
    return cpu, resident("RssAnon") / MiB


@benchmark
def restart():
    """MiniLM through IREE, from the start of a process to an answer for 32 tokens."""
    path = models.path("minilm")
    with tempfile.TemporaryDirectory() as store:
        first, _ = isolated(_answer, path, store, 32).result
        cpu, private = min(isolated(_answer, path, store, 32).result for _ in range(3))
        one = disk(store) / MiB
        for length in 8, 128:
            isolated(_answer, path, store, length)
        three = disk(store) / MiB
    yield Figure("After a restart: CPU time", cpu, "s", "the first time", first, max_ratio=0.15)
    yield Figure("After a restart: private memory", private, "MiB", at_most=60)
    yield Figure("Disk for three shapes", three, "MiB", "one", one, max_ratio=1.05)


def _write_perceptron(path, width=512):
    import onnx

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        perceptron (float[batch, {width}] x) => (float[batch, {width}] y) {{
            a = MatMul(x, w0)  b = Tanh(a)  y = MatMul(b, w1)
        }}""")
    for number in range(2):
        weight = np.random.default_rng(number).standard_normal((width, width), "f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{number}"))
    onnx.save(model, path)


@benchmark
def long_life():
    """100 compilations of a two-layer perceptron (2 MiB) in one loader, each for a new batch size,
    and each opened and run, into a store with a limit of 2.25 MiB. The peer is the same figure
    early on: the highest from the 21st to the 40th, against the last 20."""
    with tempfile.TemporaryDirectory() as folder:
        _write_perceptron(path := Path(folder, "model.onnx"))
        loader = arena.jit.Loader(arena.Store(store := Path(folder, "store"), limit="2304KiB"))
        marks = []
        for batch in range(1, 101):
            session = loader.compile(path, dims={"batch": batch}, target="iree").session()
            session.run(None, {"x": np.ones((batch, 512), "f4")})
            del session
            marks.append(harness.footprint(store))
    yield from harness.flatness(marks[20:40], marks[-20:])
