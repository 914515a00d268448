"""Calibration is a cached step: done once, shared by all shapes, and stored as the variants run."""

import json

import numpy as np
import onnx
import pytest

from arena import cli
from arena.jit import Loader
from benchmarks import models
from tests.onnx.builders import write
from tests.onnx.quantization.test_samples import matrices, parsed, realistic, residual
from tests.onnx.transforms.support import outputs, write_adapter

WIDTH = 300  # Its codes get files of their own, and end in a part of a panel and of a block.
SAMPLES = realistic(0, width=WIDTH)
PROTO = residual([0.5, 0.01, 0.01, 0.3], WIDTH)


@pytest.fixture
def model(tmp_path):
    return write(PROTO, tmp_path / "model.onnx")


def error_of(variant):
    session = variant.session()
    found = np.vstack([session.run(None, feed)[0] for feed in SAMPLES])
    (exact,) = outputs(PROTO, {"x": np.vstack([feed["x"] for feed in SAMPLES])})
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def large_files(loader):
    files = (loader.store.folder / "files").iterdir()
    return {file.name: size for file in files if (size := file.stat().st_size) > 40_000}


def test_other_shapes_share_the_calibration(loader, model, kernels, monkeypatch):
    options = {"bits": 4, "kernels": kernels, "tolerance": 0.004}
    first = loader.compile(model, samples=iter(SAMPLES), dims={"n": 1}, **options)
    files = large_files(loader)
    monkeypatch.setattr("arena.jit._calibration.calibrate", None)
    second = loader.compile(model, samples=SAMPLES, **options)
    assert large_files(loader) == files
    assert [weight.bits for weight in second.report.weights] == [8, 4, 4, 8]
    assert (first.report.weights, first.report.error) == (
        second.report.weights,
        second.report.error,
    )
    assert 0.004 >= second.report.error == pytest.approx(error_of(second), rel=1e-3)
    again = loader.compile(model, samples=SAMPLES, **options)
    assert again.cached and again.report == second.report


@pytest.mark.ci
def test_the_samples_content_is_in_the_key(loader, model, kernels):
    plain = loader.compile(model, bits=4, kernels=kernels)
    first = loader.compile(model, bits=4, kernels=kernels, samples=SAMPLES)
    other = loader.compile(model, bits=4, kernels=kernels, samples=realistic(1, width=WIDTH))
    assert not first.cached and not other.cached and other.path != first.path
    assert plain.report.error is None and error_of(first) < 0.75 * error_of(plain)


@pytest.mark.ci
def test_the_store_has_each_weight_once_and_no_rejected_trial(loader, model, tmp_path):
    options = {"bits": 4, "kernels": "arena", "samples": SAMPLES, "tolerance": 0.004}
    variant = loader.compile(model, **options)
    tensors = onnx.load(variant.path, load_external_data=False).graph.initializer
    used = {entry.value for tensor in tensors for entry in tensor.external_data}
    assert len(large_files(loader)) == 4 and large_files(loader).keys() <= used
    with Loader(tmp_path / "other") as other:
        other.compile(model, **options)
        assert large_files(other) == large_files(loader)


def test_samples_need_not_have_an_input_that_is_fixed(loader, tmp_path):
    text = "(float[n, 64] x, float gain) => (float[n, 64] y) { h = MatMul(x, w0) y = Mul(h, gain) }"
    path, samples = write(parsed(text, **matrices(1)), tmp_path / "gain.onnx"), realistic(0)
    with pytest.raises(ValueError, match="lacks the input 'gain'"):
        loader.compile(path, bits=4, samples=samples)
    options = {"bits": 4, "values": {"gain": 2.0}}
    assert loader.compile(path, samples=samples, **options).report.error < 0.05
    assert loader.compile(path, samples=[f | {"gain": 1} for f in samples], **options).cached


@pytest.mark.parametrize("width", [12, 32, 64])
def test_small_weights_find_their_calibration(loader, tmp_path, kernels, width):
    proto, (feed,) = residual([0.5] * 3, width), realistic(0, 1, width=width)
    path = write(proto, tmp_path / "small.onnx")
    variant = loader.compile(path, bits=4, samples=[feed], kernels=kernels)
    (found,), (exact,) = variant.session().run(None, feed), outputs(proto, feed)
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert variant.report.error == pytest.approx(error, rel=1e-3)
    assert [weight.bits for weight in variant.report.weights] == [4, 4, 8]


def test_a_weight_that_only_fixed_shapes_make_is_not_rounded_unmeasured(loader, tmp_path, kernels):
    proto = parsed(
        """(float[n, 64] x) => (float[n, 64] y) {
        rows = Shape <end = 1> (x) count = Cast <to = 1> (rows) mean = Div(w0, count)
        a = MatMul(x, mean) b = MatMul(a, w1) y = MatMul(b, w2) }""",
        **matrices(3),
    )
    path, samples = write(proto, tmp_path / "mean.onnx"), realistic(0, 1)
    variant = loader.compile(path, bits=4, samples=samples, dims={"n": 32}, kernels=kernels)
    (found,), (exact,) = variant.session().run(None, samples[0]), outputs(proto, samples[0])
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    assert variant.report.error == pytest.approx(error, rel=1e-3)
    assert "not measured" in variant.report.weights[0].detail


@pytest.mark.parametrize("option", [{"samples": SAMPLES}, {"tolerance": 0.1}, {"skip": ["w0"]}])
def test_the_options_need_bits(loader, model, option):
    with pytest.raises(ValueError, match="bits"):
        loader.compile(model, **option)


@pytest.mark.parametrize("command, target", [("compile", "--store"), ("fold", "-o")])
@pytest.mark.ci
def test_both_commands_take_the_options(model, tmp_path, capsys, command, target):
    np.savez(tmp_path / "samples.npz", x=np.vstack([feed["x"] for feed in SAMPLES]))
    words = [command, model, target, tmp_path / "result", "--bits", 4, "--skip", "w1"]
    words += ["--samples", tmp_path / "samples.npz", "--tolerance", "0.4%"]
    assert cli.main([*map(str, words), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    report = facts.get("report", facts)
    assert [weight["bits"] for weight in report["weights"]] == [8, None, 4, 8]
    assert cli.main([*map(str, words)]) == 0
    assert f"{report['error']:.3g}" in "".join(capsys.readouterr())


@pytest.mark.ci
def test_a_language_model_is_calibrated_once_for_shapes_and_slots(loader, tmp_path, monkeypatch):
    cache = {
        f"past.{at}.{kind}": np.zeros((1, 2, 0, 32)) for at in "01" for kind in ("key", "value")
    }
    fixed = cache | {"attention_mask": np.ones((1, 48)), "position_ids": np.arange(48)[None]}
    tokens = np.random.default_rng(0).integers(0, 1024, (4, 1, 48))
    options = {"bits": 4, "samples": [fixed | {"input_ids": ids} for ids in tokens]}
    first = loader.compile(models.path("llm-tiny"), **options).report
    monkeypatch.setattr("arena.jit._calibration.calibrate", None)
    write_adapter(tmp_path / "lora", {"model.layers.0.self_attn.q_proj": (128, 128)})
    for more in {"dims": {"batch": 1, "seq": 1}}, {"adapters": [tmp_path / "lora"]}:
        report = loader.compile(models.path("llm-tiny"), **options, **more).report
        assert report.error == first.error
        assert [w[1:] for w in report.weights if w.bits] == [w[1:] for w in first.weights]
