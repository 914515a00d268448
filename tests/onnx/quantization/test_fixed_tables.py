"""What a formula made is left as it is, and what looks learned is rounded."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import helper

import arena
from arena._graph.data import read
from arena.onnx import quantize
from arena.onnx.quantization._fixed_tables import pattern_in
from benchmarks import models
from tests.onnx.builders import tensor, weights
from tests.onnx.quantization.test_quantize import graph, node
from tests.onnx.transforms.support import outputs

random = np.random.default_rng(0)
normal = random.standard_normal


def grid(rows, columns):
    return np.arange(rows)[:, None], np.arange(columns)


def dft(size, window, wave=np.cos):
    time, frequency = grid(size, size // 2 + 1)
    return window(size)[:, None] * wave(2 * np.pi * time * frequency / size)


def mel(bins, bands):
    edges = (10 ** np.linspace(0, 1.09, bands + 2) - 1) / 11.4 * bins
    banks = [np.interp(np.arange(bins), edges[at : at + 3], [0, 1, 0]) for at in range(bands)]
    return np.stack(banks, 1)


def dct(size, kept):
    time, frequency = grid(size, kept)
    return np.cos(np.pi * (time + 0.5) * frequency / size)


def angles(positions, width):
    return np.outer(positions, 1e4 ** -np.linspace(0, 1, width))


def sinusoids(positions, width):
    each = angles(positions, width // 2)
    return np.stack([np.sin(each), np.cos(each)], -1).reshape(len(each), width)


def distances(rows, columns):
    return np.linspace(0, columns - 1, rows)[:, None] - np.arange(columns)


def plane_rotations(count):
    cos, sin = (np.diag(wave(np.arange(1, count + 1))) for wave in (np.cos, np.sin))
    return np.block([[cos, -sin], [sin, cos]])


def gabor(angle, frequency):
    x, y = (each - 7.5 for each in grid(16, 16))
    wave = np.cos(frequency * (x * np.cos(angle) + y * np.sin(angle)))
    return (np.exp(-(x**2 + y**2) / 30) * wave).ravel()


def hadamard(order):
    return np.kron(hadamard(order - 1), [[1, 1], [1, -1]]) if order else np.ones((1, 1))


def unit_sums(matrix):
    return matrix / matrix.sum(axis=1, keepdims=True)


def per_row_codes(matrix, most):
    scales = np.abs(matrix).max(axis=1, keepdims=True) / most
    return np.rint(matrix / scales) * scales


FIXED = {
    "dft": dft(512, np.ones),
    "small dft": dft(16, np.hamming, np.sin),
    "windowed dft": dft(400, np.hanning, np.sin),
    "kaiser dft": dft(1024, lambda size: np.kaiser(size, 12)),
    "padded dft": np.pad(dft(400, np.blackman), [(56, 56), (0, 7)]),
    "both halves of a dft": np.hstack([dft(64, np.hanning), dft(64, np.hanning, np.sin)]),
    "mel": mel(201, 80),
    "few mels": mel(257, 10),
    "inverse mel": np.linalg.pinv(mel(513, 80)),
    "dct": dct(8, 8),
    "liftered dct": dct(40, 13) * (1 + 11 * np.sin(np.pi * np.arange(13) / 22)),
    "dct of images": np.kron(dct(8, 8), dct(8, 8)),
    "rotation": np.linalg.qr(normal((96, 96)))[0],
    "projection": np.linalg.qr(normal((300, 40)))[0],
    "plane rotations": plane_rotations(32),
    "blocks of rotations": np.kron(np.eye(4), np.linalg.qr(normal((16, 16)))[0]),
    "hadamard": hadamard(7) / 128**0.5,
    "rotary": np.tile(np.cos(angles(np.arange(2048), 32)), 2),
    "long rotary": np.sin(angles(np.arange(20000), 16)),
    "sinusoids": sinusoids(np.arange(50), 128),
    "sinusoids of patches": np.hstack([sinusoids(at, 32) for at in np.divmod(np.arange(196), 14)]),
    "time steps": np.hstack([wave(angles(np.arange(1000), 160)) for wave in (np.sin, np.cos)]),
    "gabor filters": np.stack([gabor(turn / 3, k / 2) for turn in range(8) for k in range(1, 5)]),
    "points of a grid": np.stack(np.unravel_index(np.arange(5**6), [5] * 6), 1) / 2 - 1,
    "window": np.diag(np.hanning(64)),
    "windows": np.stack([np.kaiser(128, beta) for beta in range(1, 9)]),
    "gamma curves": np.linspace(0, 1, 256)[:, None] ** np.linspace(0.4, 2.4, 16),
    "radial basis": np.exp(-((distances(100, 32) / 6) ** 2)),
    "relative distances": -np.abs(distances(64, 64)) / 8,
    "bytes": random.integers(0, 256, (64, 32)),
    "quantiles": np.sort(normal((40, 64)), axis=1),
    "one-hot": np.eye(40)[random.integers(0, 40, 3000)],
    "smoothed one-hot": np.eye(40) * 0.9 + 0.0025,
    "permutation": random.permutation(np.eye(128)),
    "signed permutation": random.permutation(np.diag(normal(128))),
    "linear interpolation": np.maximum(0, 1 - np.abs(distances(100, 37))),
    "lanczos": np.sinc(d := distances(90, 50)) * np.sinc(d / 3) * (np.abs(d) < 3),
    "resampling": np.sinc(distances(160, 147)),
    "mean": np.full((49, 8), 1 / 49),
    "pooling": np.kron(np.eye(16), np.full((4, 1), 0.25)),
    "running mean": unit_sums(np.tri(64)),
    "weighted mean": unit_sums(random.random((30, 60))),
    "centring": np.eye(48) - 1 / 48,
    "graph": unit_sums(np.eye(80) + (random.random((80, 80)) < 0.1)),
    "convolution": normal(127)[np.subtract(*grid(64, 64)) + 63],
}
LEARNED = {
    "normal": normal((300, 200)),
    "uniform": random.random((64, 64)),
    "two rows": normal((2, 384)),
    "one row": normal((1, 64)),
    "small": normal((8, 8)),
    "heavy tails": random.standard_cauchy((128, 128)),
    "around one": 1 + normal((64, 64)) / 100,
    "low rank": normal((128, 2)) @ normal((2, 96)),
    "half pruned": normal((128, 128)) * (random.random((128, 128)) < 0.5),
    "mostly pruned": normal((256, 256)) * (random.random((256, 256)) < 0.1),
    "padded": np.pad(normal((100, 64)), [(0, 156), (0, 0)]),
    "large channel": normal((64, 64)) * np.where(np.arange(64) == 7, 1e5, 1),
    "uneven channels": normal((64, 64)) * np.logspace(-4, 4, 64),
    "rounded before": per_row_codes(normal((128, 128)), 7),
    "ternary": random.integers(-1, 2, (128, 128)) * 0.02,
    "signed bytes": random.integers(-128, 128, (64, 64)),
    "drifting": normal((512, 64)).cumsum(axis=0),
}


def patterns(ctx, matrix):
    """In each direction, and after each type that a checkpoint may have had."""
    stored = (matrix.astype(dtype).astype("f4") for dtype in ("f4", ml_dtypes.bfloat16))
    return [pattern_in(blob, read) for each in map(ctx.put, stored) for blob in (each, each.T)]


@pytest.mark.parametrize("name", FIXED)
def test_a_formula_is_recognised(ctx, name):
    assert all(patterns(ctx, FIXED[name]))


@pytest.mark.parametrize("name", LEARNED)
def test_noise_is_not(ctx, name):
    assert not any(patterns(ctx, LEARNED[name]))


@pytest.mark.ci
def test_chance_makes_no_pattern_in_small_matrices(ctx):
    random = np.random.default_rng(1)
    for shape in random.integers((1, 5), 20, (300, 2)):
        assert pattern_in(ctx.put(random.standard_normal(shape, "f4")), read) is None, shape


@pytest.mark.parametrize("source", ["initializer", "constant", "folded"])
def test_a_filter_bank_is_left_wherever_it_comes_from(load, source):
    time, frequency = (each.astype("f4") for each in grid(128, 65))
    arrays, nodes = {"fc.weight": np.cos(time * frequency / 20)}, []
    if source == "constant":
        nodes = [node("Constant", [], ["fc.weight"], value=tensor("", arrays.pop("fc.weight")))]
    elif source == "folded":
        arrays = {"time": time, "frequency": frequency / 20}
        nodes = [node("Mul", list(arrays), ["phase"]), node("Cos", ["phase"], ["fc.weight"])]
    nodes += [node("MatMul", ["x", "fc.weight"], ["bins"]), node("MatMul", ["bins", "w"], ["y"])]
    proto = graph(nodes, w=weights(0, (65, 32)), **arrays)
    proto.graph.output.append(helper.make_empty_tensor_value_info("bins"))
    model, feeds = load(proto), {"x": weights(1, (3, 128))}
    arena.onnx.fold(model, arena.FoldPolicy(force={"Mul", "Cos"}))
    bins = outputs(model, feeds)[1]
    bank, layer = quantize(model, 8).weights
    assert (bank.bits, layer.bits) == (None, 8) and "not learned" in bank.detail
    assert_array_equal(outputs(model, feeds)[1], bins)


@pytest.mark.ci
@pytest.mark.parametrize("name", ["minilm", "distilgpt2", "dinov2", "resnet50", "bert", "llm"])
def test_every_matrix_of_a_real_model_is_learned(ctx, name):
    report = quantize(arena.onnx.load(ctx, models.path(name)), 8)
    assert report.weights and not [w for w in report.weights if "not learned" in w.detail]
