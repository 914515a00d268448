"""Quantising SmolLM2-135M and merging an adapter into it, beside onnxruntime and NumPy."""

import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import arena
from benchmarks import models
from benchmarks.harness import Figure, MiB, benchmark, command, isolated

QUANTIZER = "`MatMulNBitsQuantizer`"
RANK = 8

_QUANTIZE = """
import logging
import sys
import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
source, target, bits = sys.argv[1:]
logging.disable(logging.INFO)
quantizer = MatMulNBitsQuantizer(
    onnx.load(source), int(bits), block_size=32, is_symmetric=True, accuracy_level=1
)
quantizer.process()
onnx.save(quantizer.model.model, target)
"""

_MERGE_BY_ARENA = """
import sys
import arena.onnx
source, adapter, target = sys.argv[1:]
model = arena.onnx.load(arena.Context(budget="32MiB"), source)
arena.onnx.merge_adapter(model, adapter)
arena.onnx.save(model, target)
"""

_MERGE_BY_NUMPY = """
import sys
import onnx
from safetensors.numpy import load_file
source, adapter, target = sys.argv[1:]
model, tensors = onnx.load(source), load_file(f"{adapter}/adapter_model.safetensors")
for tensor in model.graph.initializer:
    module = "base_model." + tensor.name.removesuffix(".weight")
    if f"{module}.lora_A.weight" in tensors:
        delta = tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]
        tensor.raw_data = (onnx.numpy_helper.to_array(tensor) + delta).tobytes()
onnx.save(model, target)
"""


def _fold(source, target, *options):
    return command(sys.executable, "-m", "arena", "fold", source, "-o", target, *options)


def _fastest(*commands):
    """The faster of two runs of each. Each is given a file to write, which is not there yet."""
    runs = []
    for _ in range(2):
        for _, target in commands:
            target.unlink(missing_ok=True)
        runs.append([run(target) for run, target in commands])
    return [min(each, key=lambda run: run.seconds) for each in zip(*runs, strict=True)]


def _script(code, *arguments):
    return command(sys.executable, "-c", code, *arguments)


@benchmark
def quantize():
    """`arena fold --bits N --budget 64MiB` on the unfolded LLM, against onnxruntime's quantiser on
    a model that onnxruntime has folded beforehand. That quantiser leaves the table in float32.
    Whole processes, the faster of two."""
    source = models.path("llm")
    with tempfile.TemporaryDirectory() as folder:
        folded, mine, peers = (Path(folder, f"{name}.onnx") for name in ("folded", "a", "b"))
        command(sys.executable, "-m", "benchmarks.onnx_peers", "onnxruntime", source, folded)
        for bits, size_ratio in ("4", 0.52), ("8", 0.62):
            ours, theirs = _fastest(
                (lambda to, n=bits: _fold(source, to, "--bits", n, "--budget", "64MiB"), mine),
                (lambda to, n=bits: _script(_QUANTIZE, folded, to, n), peers),
            )
            what, peaks = f"{bits} bits", (ours.peak / MiB, "MiB", QUANTIZER, theirs.peak / MiB)
            yield Figure(f"{what}: peak", *peaks, max_ratio=0.12)
            yield Figure(
                f"{what}: time", ours.seconds, "s", QUANTIZER, theirs.seconds, max_ratio=0.6
            )
            sizes = mine.stat().st_size / MiB, "MiB", QUANTIZER, peers.stat().st_size / MiB
            yield Figure(f"{what}: file", *sizes, max_ratio=size_ratio)


def _write_adapter(folder, shapes):
    """Random deltas of scale 1, for modules whose weights have these shapes."""
    from safetensors.numpy import save_file

    random, tensors = np.random.default_rng(0), {}
    for module, (outputs, inputs) in shapes.items():
        for part, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
            name = f"base_model.model.{module}.lora_{part}.weight"
            tensors[name] = random.standard_normal(shape, "f4") / 50
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _adapter_for_every_projection(source, folder):
    with arena.Context() as ctx:
        blobs = arena.onnx.constants(arena.onnx.load(ctx, source))
        matches = (re.fullmatch(r"model\.(.*_proj)\.weight", name) for name in blobs)
        return _write_adapter(folder, {m[1]: blobs[m[0]].shape for m in matches if m})


@benchmark
def merge_adapter():
    """An adapter of rank 8 goes into all 210 projections of the LLM, which is then saved, under a
    budget of 32 MiB. The peer loads the model with onnx, and adds with NumPy. Whole processes, the
    faster of two."""
    source = models.path("llm")
    with tempfile.TemporaryDirectory() as folder:
        adapter = _adapter_for_every_projection(source, Path(folder, "adapter"))
        target = [Path(folder, f"{number}.onnx") for number in range(3)]
        calls, shell, theirs = _fastest(
            (lambda to: _script(_MERGE_BY_ARENA, source, adapter, to), target[0]),
            (lambda to: _fold(source, to, "--adapter", adapter, "--budget", "32MiB"), target[1]),
            (lambda to: _script(_MERGE_BY_NUMPY, source, adapter, to), target[2]),
        )
    for what, ours in ("`load`, `merge_adapter`, `save`", calls), ("`arena fold --adapter`", shell):
        yield Figure(f"{what}: time", ours.seconds, "s", "NumPy", theirs.seconds, max_ratio=1)
        yield Figure(
            f"{what}: peak", ours.peak / MiB, "MiB", "NumPy", theirs.peak / MiB, at_most=150
        )


def write_layers(path, count, side):
    """A chain of square linear layers, each with other weights."""
    import onnx
    from onnx import helper

    random = np.random.default_rng(0).standard_normal(side * side + count, "f4") / side**0.5
    nodes, tensors = [], []
    with open(f"{path}.data", "wb") as data:
        for index in range(count):
            tensor = onnx.TensorProto(name=f"layers.{index}.weight", data_type=1, dims=[side] * 2)
            tensor.data_location = tensor.EXTERNAL
            place = {"location": f"{path.name}.data", "offset": data.tell(), "length": 4 * side**2}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(random[index : index + side * side])
            tensors.append(tensor)
            nodes.append(helper.make_node("Transpose", [tensor.name], [f"t{index}"]))
            nodes.append(helper.make_node("MatMul", [f"x{index}", f"t{index}"], [f"x{index + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{i}", 1, ["seq", side]) for i in (0, count))
    graph = helper.make_graph(nodes, "layers", [x], [y], tensors)
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)


@benchmark
def four_gib():
    """`arena fold --adapter --dim --bits 4 --budget 64MiB` on a made-up model of 4 GiB, in 16
    matrices of 256 MiB, beside the same on the LLM, which has an eighth of its size."""
    count, side, llm = 16, 8192, models.path("llm")
    with tempfile.TemporaryDirectory() as folder:
        large, target = Path(folder, "large.onnx"), Path(folder, "out.onnx")
        isolated(write_layers, large, count, side)
        shapes = {f"layers.{index}": (side, side) for index in range(count)}
        adapters = {
            large: _write_adapter(Path(folder, "large"), shapes),
            llm: _adapter_for_every_projection(llm, Path(folder, "llm")),
        }
        options = "--dim", "seq=32", "--bits", "4", "--budget", "64MiB", "--json"
        ours, small = (_fold(m, target, "--adapter", a, *options) for m, a in adapters.items())
    assert [weight["bits"] for weight in json.loads(ours.result)["weights"]] == [4] * (
        count - 1
    ) + [8]
    yield Figure("Peak", ours.peak / MiB, "MiB", "the LLM", small.peak / MiB, max_ratio=1.1)
    yield Figure("Time", ours.seconds, "s", "the LLM", small.seconds)
