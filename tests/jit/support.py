"""Models whose weights onnxruntime packs or rewrites, and ways to look at what a loader did."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper
from safetensors.numpy import save_file

from tests.onnx.builders import model_of, tensor, weights

node = helper.make_node


def value(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def layers(side=80, count=3, seed=0):
    """Linear layers as torch exports them, with the names that an adapter looks for."""
    nodes, constants, last = [], [], "x"
    for i in range(count):
        nodes += [
            node("Transpose", [f"layers.{i}.proj.weight"], [f"t{i}"]),
            node("MatMul", [last, f"t{i}"], [f"m{i}"]),
            node("Tanh", [f"m{i}"], [last := f"h{i}"]),
        ]
        constants.append(tensor(f"layers.{i}.proj.weight", weights(seed + i, (side, side))))
    nodes += [node("Shape", ["x"], ["shape"]), node("Reshape", [last, "shape"], ["y"])]
    return model_of(nodes, constants, [value("x", ["batch", side])], [value("y", ["batch", side])])


def residual_convolutions(channels=32, blocks=4):
    nodes, constants, last = [], [], "x"
    for i in range(blocks):
        nodes += [
            node("Conv", [last, f"a{i}"], [f"c{i}"], pads=[1] * 4),
            node("Relu", [f"c{i}"], [f"r{i}"]),
            node("Conv", [f"r{i}", f"b{i}"], [f"d{i}"], pads=[1] * 4),
            node("Add", [f"d{i}", last], [f"s{i}"]),
            node("Relu", [f"s{i}"], [last := f"h{i}"]),
        ]
        shape = channels, channels, 3, 3
        constants += (tensor(f"{k}{i}", weights(2 * i + j, shape) / 4) for j, k in enumerate("ab"))
    nodes.append(node("GlobalAveragePool", [last], ["y"]))
    x, y = value("x", ["batch", channels, 6, 6]), value("y", ["batch", channels, 1, 1])
    return model_of(nodes, constants, [x], [y])


def half_precision(side=64, count=4):
    names = [f"h{i}" for i in range(count + 1)]
    nodes = [node("Cast", ["x"], ["h0"], to=TensorProto.FLOAT16)]
    nodes += (node("MatMul", [names[i], f"w{i}"], [names[i + 1]]) for i in range(count))
    nodes.append(node("Cast", [names[-1]], ["y"], to=TensorProto.FLOAT))
    constants = [tensor(f"w{i}", weights(i, (side, side)).astype("f2")) for i in range(count)]
    return model_of(nodes, constants, [value("x", ["batch", side])], [value("y", ["batch", side])])


def quantised(side=128, count=4, *, activations):
    """DequantizeLinear before each MatMul, all of them first, as quantisers write it."""
    rng = np.random.default_rng(0)
    constants = [tensor(f"s{i}", np.float32(1 / (1024 + i))) for i in range(count)]
    constants.append(tensor("zero", np.int8(0)))
    constants += [tensor("step", np.float32(1 / 32)), tensor("middle", np.uint8(128))]
    constants += (tensor(f"q{i}", rng.integers(-63, 64, (side, side), "i1")) for i in range(count))
    nodes = [node("DequantizeLinear", [f"q{i}", f"s{i}", "zero"], [f"w{i}"]) for i in range(count)]
    last = "x"
    for i in range(count + 1):
        if activations:
            nodes.append(node("QuantizeLinear", [last, "step", "middle"], [f"a{i}"]))
            nodes.append(node("DequantizeLinear", [f"a{i}", "step", "middle"], [last := f"d{i}"]))
        if i < count:
            nodes.append(node("MatMul", [last, f"w{i}"], [last := f"m{i}"]))
    nodes.append(node("Identity", [last], ["y"]))
    return model_of(nodes, constants, [value("x", ["batch", side])], [value("y", ["batch", side])])


def write_adapter(folder, seed=0, side=80):
    """A LoRA for the first of `layers`. Gives what it adds to that weight."""
    folder.mkdir(exist_ok=True)
    down, up = weights(100 + seed, (4, side)), weights(200 + seed, (side, 4))
    stem = "base_model.model.layers.0.proj"
    tensors = {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return up @ down


def feeds_for(session, batch=2):
    shape = [n if isinstance(n, int) else batch for n in session.get_inputs()[0].shape]
    return {"x": np.random.default_rng(7).standard_normal(shape, "f4")}


def assert_runs_like(session, model, atol=1e-5):
    """`model` is a message or a file, and runs in onnxruntime with its defaults."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    feeds = feeds_for(session)
    expected = onnxruntime.InferenceSession(source).run(None, feeds)
    for got, wanted in zip(session.run(None, feeds), expected, strict=True):
        assert np.abs(wanted).max() > 10 * atol
        np.testing.assert_allclose(got, wanted, atol=atol)


def graph_of(variant):
    return onnx.load(variant.path, load_external_data=False).graph


def weight_files(variant):
    fields = (entry for weight in graph_of(variant).initializer for entry in weight.external_data)
    return {variant.path.with_name(entry.value) for entry in fields if entry.key == "location"}


def private_bytes():
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024
