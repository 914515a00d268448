"""Fold a model, export it as C, cross-compile main.c for aarch64, and run it under qemu.

On Debian or Ubuntu: apt install gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import arena

MAIN = Path(__file__).resolve().with_name("main.c")
random = np.random.default_rng(0)


def layer(name, source, inputs, outputs):
    """A dense layer as frameworks export it: the weight is transposed and scaled on every run."""
    constants = {
        f"{name}/trained": random.standard_normal((outputs, inputs), np.float32),
        f"{name}/scale": np.array(inputs**-0.5, np.float32),
        f"{name}/bias": random.standard_normal(outputs, np.float32),
    }
    nodes = [
        helper.make_node("Transpose", [f"{name}/trained"], [f"{name}/turned"]),
        helper.make_node("Mul", [f"{name}/turned", f"{name}/scale"], [f"{name}/weight"]),
        helper.make_node("Gemm", [source, f"{name}/weight", f"{name}/bias"], [name]),
    ]
    return nodes, [numpy_helper.from_array(array, key) for key, array in constants.items()]


def perceptron():
    first_nodes, first_constants = layer("hidden", "x", 64, 256)
    last_nodes, last_constants = layer("scores", "active", 256, 10)
    graph = helper.make_graph(
        [*first_nodes, helper.make_node("Relu", ["hidden"], ["active"]), *last_nodes],
        "perceptron",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 64])],
        [helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, [1, 10])],
        first_constants + last_constants,
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


with tempfile.TemporaryDirectory() as folder, arena.Context() as ctx:
    path = Path(folder, "model.onnx")
    onnx.save(perceptron(), path)

    model = arena.onnx.load(ctx, path)
    arena.onnx.fold(model)
    constants = arena.onnx.constants(model)
    arena.export.to_c(constants, folder)
    print("exported:", *constants)

    build = ["aarch64-linux-gnu-gcc", "-O2", "-static", "-I.", MAIN, "weights.S", "-o", "device"]
    subprocess.run(build, cwd=folder, check=True)
    x = random.standard_normal((1, 64), np.float32)
    output = subprocess.check_output(["qemu-aarch64", "device", *map(str, x[0])], cwd=folder)

    on_device = np.array(output.split(), np.float32)
    expected = onnxruntime.InferenceSession(path).run(None, {"x": x})[0][0]
    np.testing.assert_allclose(on_device, expected, atol=1e-4)
    print("aarch64:    ", *on_device.round(4))
    print("onnxruntime:", *expected.round(4))
