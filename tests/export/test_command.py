"""`arena export`, and the example that ends on another CPU."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper

import arena
from arena.cli import main
from tests.export.support import DUMP, assert_holds, build, contents, dumped, noise, run

ARRAYS = {"fc/weight": noise("f4", (40, 30)), "steps": np.array([3, 4])}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safetensors.numpy.save_file(ARRAYS, "in.safetensors")
    tensors = [numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    outputs = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors]
    onnx.save(helper.make_model(helper.make_graph([], "g", [], outputs, tensors)), "in.onnx")


@pytest.mark.parametrize("source", ["in.onnx", "in.safetensors"])
@pytest.mark.parametrize("keeps_its_suffix", [True, False])
def test_either_input_becomes_safetensors(source, keeps_its_suffix, capsys):
    source = source if keeps_its_suffix else str(Path(source).rename("download"))
    assert main(["export", source, "-o", "out.safetensors"]) == 0
    saved = safetensors.numpy.load_file("out.safetensors")
    assert {n: a.tobytes() for n, a in saved.items()} == {n: a.tobytes() for n, a in ARRAYS.items()}
    output = capsys.readouterr()
    assert output.out.startswith("Exported 2 tensors of 4.7 KiB:\n  out.safetensors")
    assert output.err == ""


@pytest.mark.parametrize("source", ["in.onnx", "in.safetensors"])
@pytest.mark.parametrize("output", [["out", "--format", "c"], ["out", "--format", "C"], ["out/"]])
def test_either_input_becomes_c(tmp_path, source, output):
    assert main(["export", source, "-o", *output]) == 0
    assert_holds(dumped(build(tmp_path / "out", DUMP)), ARRAYS)


def test_json_names_the_files_that_the_options_asked_for(capsys):
    options = ["--format", "c", "--prefix", "net", "--no-embed", "--json"]
    assert main(["export", "in.safetensors", "-o", "out", *options]) == 0
    files = {path: os.path.getsize(path) for path in ("out/net.h", "out/net.S", "out/net.bin")}
    summary = json.loads(capsys.readouterr().out)
    assert summary == {"format": "c", "tensors": 2, "bytes": 4816, "files": files}
    assert "net_load" in Path("out/net.h").read_text()


@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("weights.bin", ". --format c"),
        ("weights.h", "../{folder}/ --no-embed"),
        ("data", "./data"),
        ("data", "model.onnx --format safetensors"),
    ],
)
def test_no_file_of_the_input_is_replaced(tmp_path, data, output, capsys):
    onnx.save(onnx.load("in.onnx"), "model.onnx", save_as_external_data=True, location=data)
    before = contents(tmp_path)
    assert main(["export", "model.onnx", "-o", *output.format(folder=tmp_path.name).split()]) == 1
    assert "would be lost" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_the_library_spares_the_files_of_a_model_too(ctx, tmp_path):
    onnx.save(onnx.load("in.onnx"), "m.onnx", save_as_external_data=True, location="weights.bin")
    before = contents(tmp_path)
    blobs = {"lazy": arena.onnx.constants(arena.onnx.load(ctx, "m.onnx"))["fc/weight"].T * 2}
    with pytest.raises(ValueError, match="would be lost"):
        arena.export.to_c(blobs, tmp_path)
    with pytest.raises(ValueError, match="would be lost"):
        arena.export.save_safetensors(blobs, "weights.bin")
    assert contents(tmp_path) == before


def test_safetensors_may_replace_themselves_but_no_shard_of_theirs():
    assert main(["export", "in.safetensors", "-o", "in.safetensors"]) == 0
    Path("index.json").write_text(json.dumps({"weight_map": {"steps": "in.safetensors"}}))
    for output in ("in.safetensors", "index.json"):
        assert main(["export", "index.json", "-o", output]) == 1


def test_safetensors_need_no_extra(monkeypatch):
    for module in ("arena.onnx", "onnx", "onnx_ir", "safetensors"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["export", "in.safetensors", "-o", "out/"]) == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.onnx -o out", "missing.onnx: No such file"),
        ("cut.safetensors -o out/", "cut.safetensors: tensor 'fc/weight' needs"),
        ("notes.txt -o out", "notes.txt"),
        ("in.onnx -o out --format c --prefix my-net", "'my-net' is no C identifier"),
        ("in.onnx -o out --prefix net", "add --format c"),
        ("in.onnx -o weights.h", "give a folder and --format c"),
        ("in.onnx -o in.onnx", "not named like safetensors"),
        ("model.safetensors.index.json -o out", "an index of shards"),
        ("array.npy -o out", "is a GGUF or NumPy file"),
        ("in.onnx -o nowhere/out", "nowhere/out: Its folder does not exist"),
        ("in.onnx -o notes.txt --format c", "notes.txt"),
        ("in.onnx -o . --format safetensors", "Is a folder"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(arguments, cause, capsys):
    Path("cut.safetensors").write_bytes(Path("in.safetensors").read_bytes()[:-1])
    Path("notes.txt").write_text("Not a model.\n")
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": {}}, indent=2))
    np.save("array.npy", np.ones(3))
    before = sorted(os.listdir())
    assert main(["export", *arguments.split()]) == 1
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert cause in line
    assert (output.out, sorted(os.listdir())) == ("", before)


@pytest.mark.ci
def test_the_aarch64_example_agrees_with_onnxruntime(monkeypatch):
    root = Path(__file__).parents[2]
    monkeypatch.setenv("PYTHONPATH", str(root), prepend=os.pathsep)
    result = run(sys.executable, root / "examples/aarch64/run.py")
    assert result.returncode == 0, result.stderr
    assert "hidden/weight" in result.stdout
    assert "trained" not in result.stdout
