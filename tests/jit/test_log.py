"""A user can see what the loader did, and why."""

import json
import logging

import pytest

from arena._targets.onnxruntime import sessions
from arena.cli import main
from tests.jit.support import layers, write_adapter
from tests.onnx.builders import write


@pytest.fixture
def logged(loader, model, caplog):
    """Compiles the model, and gives the one line that this logs."""
    caplog.set_level(logging.INFO, "arena")

    def compile(**options):
        caplog.clear()
        loader.compile(model, **options)
        (record,) = caplog.records
        assert (record.name, record.levelname) == ("arena", "INFO") and model.name in record.message
        return record.message

    return compile


def test_a_miss_names_the_option_that_differs_from_the_nearest_variant(logged):
    assert logged(dims={"batch": 1}).endswith("the store has no variant of this model")
    assert logged(dims={"batch": 1}).startswith("hit: ")
    assert logged(dims={"batch": 1}, bits=8).endswith("nearest variant in bits (8, not none)")
    assert logged(dims={"batch": 2}, bits=8).endswith("variant in dims (batch=2, not batch=1)")


def test_a_miss_names_the_file_or_the_version_that_changed(logged, model, tmp_path, monkeypatch):
    write_adapter(folder := tmp_path / "lora")
    logged(adapter=folder)
    write_adapter(folder, seed=1)
    assert logged(adapter=folder).endswith("in the adapter's adapter_model.safetensors")
    logged()
    model.with_name("weights.bin").unlink()
    write(layers(seed=5), model, "weights.bin")
    assert logged().endswith("nearest variant in the data file weights.bin")
    monkeypatch.setitem(sessions.runtime(), "onnxruntime's version", "9.0")
    assert "nearest variant in onnxruntime's version (9.0, not 1." in logged()


def test_the_report_is_the_same_on_a_hit_and_by_name(loader, model):
    built = loader.compile(model, bits=8, name="small").report
    assert built.folded["Transpose"] == 3 and built.error is None
    assert [(weight.bits, 0 < weight.error < 0.01) for weight in built.weights] == [(8, True)] * 3
    assert loader.compile(model, bits=8).report == loader.open("small").report == built
    assert "8 bits: 3 weights" in str(built) and json.dumps(built.to_dict())
    assert loader.compile(model).report.weights == []


def test_the_list_shows_each_variants_model_and_options(loader, model, capsys):
    loader.compile(model, dims={"batch": 7}, bits=8)
    assert main(["store", "list", str(loader.store.folder)]) == 0
    listed = capsys.readouterr().out
    assert all(text in listed for text in (model.name, "batch=7", "bits"))
