"""What was stored still opens: variants that 0.2 named with AVX-512, and a bundle's slots."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import arena
from arena._targets.onnxruntime import machine
from arena.jit import Loader, bundle, open_bundle

STORE = Path(__file__).with_name("named_by_0_2")
ANSWERS = np.load(STORE.with_suffix(".npz"))


@pytest.fixture
def older(tmp_path):
    shutil.copytree(STORE, tmp_path / "store")
    for path in tmp_path.rglob("*"):
        path.chmod(0o700)
    return Loader(tmp_path / "store")


def assert_answers(variant, name):
    session = variant.session()
    (y,) = session.run(None, {"x": np.ones(session.get_inputs()[0].shape, "f4")})
    np.testing.assert_allclose(y, ANSWERS[name], atol=1e-4)


def test_one_of_matrices_opens_on_any_cpu_and_can_be_bundled(older, tmp_path):
    assert_answers(variant := older.open("matrix"), "matrix")
    assert variant.report.weights == []
    bundle({"net": variant}, tmp_path / "device")
    assert_answers(open_bundle(tmp_path / "device")["net"], "matrix")


def test_one_of_filters_runs_only_where_its_blocks_fit(older, monkeypatch, tmp_path):
    if machine.block_size() == 16:
        assert_answers(older.open("filters"), "filters")
        with pytest.raises(ValueError, match="for one kind of CPU"):
            bundle({"net": older.open("filters")}, tmp_path / "device")
    monkeypatch.setattr(machine, "block_size", lambda: 8)
    monkeypatch.setattr(Path, "read_text", lambda _: "flags: avx2")
    with pytest.raises(arena.FormatError, match="for another kind of CPU"):
        older.open("filters").session()


def test_the_slots_of_a_bundle_of_format_version_1_take_an_adapter():
    folder = STORE.with_name("bundle_version_1")
    variant, answers = open_bundle(folder)["slots"], np.load(folder / "answers.npz")
    factors = load_file(folder / "lora" / "adapter_model.safetensors")
    down, up = (factors[f"base_model.model.fc.lora_{side}.weight"] for side in "AB")
    (y,) = variant.session().run(None, {"x": answers["x"]}, variant.adapter(folder / "lora"))
    np.testing.assert_allclose(y, answers["slots"] + answers["x"] @ (up @ down).T, atol=1e-3)
