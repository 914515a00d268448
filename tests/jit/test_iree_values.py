"""Nodes that IREE by itself gets wrong give onnxruntime's values, or are refused."""

import numpy as np
import onnx
import pytest

import arena
from tests.onnx.fold.support import model, normal, run

FEEDS = {
    "x": np.float32([np.nan, 1, -2, -2, -2, 0, 0, -3, 1e4, -1e4, 1e7, 0.5]),
    "z": np.float32([1, np.nan, 2, 3, 0.5, 0, 2, -3, 0, 1, -1, 2]),
    "image": normal(1, 8, 5, 4),
}
POOL = "AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, count_include_pad=1"


def compiled(loader, path, calls, length=12):
    nodes = " ".join(f"y{number} = {call}" for number, call in enumerate(calls))
    text = f"(float[{length}] x, float[{length}] z, float[1,8,5,4] image) => () {{ {nodes} }}"
    proto = model(text, two=np.float32(2), grid=normal(1, 3, 3, 2))
    proto.graph.output.extend(onnx.shape_inference.infer_shapes(proto).graph.value_info)
    onnx.save(proto, path)
    return proto, loader.compile(path, target="iree").session()


@pytest.mark.ci
@pytest.mark.parametrize("length", [12, "n"])
def test_special_values_are_onnxruntimes(loader, tmp_path, length):
    calls = ["Max(x, z)", "Min(x, two)", 'Clip(x, "", two)', "Sign(x)", "Equal(x, x)"]
    calls += ["Pow(x, z)", "Pow(x, two)", "Pow(two, z)", "Sin(x)", "Cos(x)", "Asinh(x)", "Acosh(x)"]
    calls += ['DepthToSpace<blocksize=2, mode="CRD">(image)', "DepthToSpace<blocksize=2>(image)"]
    calls.append(f"{POOL}>(image)")
    proto, session = compiled(loader, tmp_path / "m.onnx", calls, length)
    for call, got, want in zip(calls, session.run(None, FEEDS), run(proto, FEEDS), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6, err_msg=call)


@pytest.mark.parametrize("call", ["GridSample(image, grid)", f"{POOL}, pads=[1,1,1,1]>(image)"])
def test_a_node_that_cannot_be_corrected_is_refused(loader, tmp_path, call):
    with pytest.raises(arena.FormatError, match='target="onnxruntime"'):
        compiled(loader, tmp_path / "m.onnx", [call])


@pytest.mark.ci
@pytest.mark.parametrize("kind, gates", [("GRU", 3), ("LSTM", 4)])
def test_a_padded_sequence_is_refused(loader, tmp_path, kind, gates):
    text = f"""(float[3,2,4] x, int32[2] lengths) => (float[3,1,2,2] y) {{
        y = {kind}<hidden_size=2>(x, w, r, b, lengths) }}"""
    rows = 2 * gates
    proto = model(text, w=normal(1, rows, 4), r=normal(1, rows, 2), b=normal(1, 2 * rows))
    onnx.save(proto, tmp_path / "m.onnx")
    session = loader.compile(tmp_path / "m.onnx", target="iree").session()
    feeds = {"x": normal(3, 2, 4), "lengths": np.int32([3, 3])}
    np.testing.assert_allclose(session.run(None, feeds), run(proto, feeds), atol=1e-5)
    with pytest.raises(ValueError, match="no sequence that is padded"):
        session.run(None, feeds | {"lengths": np.int32([3, 2])})
