"""Tries an installed wheel, for test_packaging.py and cibuildwheel: its kernels run a bundle."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import arena

assert "site-packages" in arena.__file__

random = np.random.default_rng(0)
x, weight = random.standard_normal((3, 128), "f4"), random.standard_normal((128, 96), "f4")
model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    layer (float[n, 128] x) => (float[n, 96] y) { y = MatMul(x, w) }""")
model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    onnx.save(model, folder / "model.onnx")
    with arena.jit.Loader(folder / "store") as loader:
        for bits, tolerance in (None, 1e-6), (8, 0.02), (4, 0.2):
            variant = loader.compile(folder / "model.onnx", bits=bits, kernels="arena")
            arena.jit.bundle({"layer": variant}, folder / "device")
            # Without its functions, only the library can run the graph.
            graph = onnx.load(folder / "device" / "layer.onnx")
            assert graph.functions
            graph.ClearField("functions")
            options = onnxruntime.SessionOptions()
            options.register_custom_ops_library(str(folder / "device" / "libtensor_arena_ops.so"))
            session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
            (y,) = session.run(None, {"x": x})
            assert np.linalg.norm(y - x @ weight) < tolerance * np.linalg.norm(y), bits
