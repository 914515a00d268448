"""A bundle is plain files that run anywhere, or fail with the reason."""

import json
import os
import pickle
import shutil
import stat
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import arena
from arena.cli import main
from arena.jit import Loader, bundle, open_bundle, ops_library
from tests.core.support import run_python
from tests.jit import support
from tests.jit.support import assert_runs_like, layers, write_adapter
from tests.onnx.builders import weights_everywhere, write

VERSION_1 = Path(__file__).with_name("bundle_version_1")
MODELS = {
    "matrices": layers,
    "filters": lambda: support.residual_convolutions(channels=20),
    "float16": support.half_precision,
    "quantised": lambda: support.quantised(activations=False),
    "branches": weights_everywhere,
}


@pytest.fixture
def shipped(loader, model, tmp_path):
    variants = {"one": loader.compile(model, dims={"batch": 1}), "any": loader.compile(model)}
    bundle(variants, tmp_path / "device")
    return tmp_path / "device"


def weights_file(folder):
    (file,) = folder.glob("weights-*.bin")
    return file


def in_plain_onnxruntime(path, *, library):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if library:
        options.register_custom_ops_library(str(path.with_name(Path(ops_library()).name)))
    return onnxruntime.InferenceSession(path, options)


@pytest.mark.ci
@pytest.mark.parametrize("kind", MODELS)
def test_it_runs_with_no_source_no_store_and_nothing_of_this_cpu(tmp_path, kernels, kind):
    source = write(MODELS[kind](), tmp_path / "m.onnx")
    with Loader(tmp_path / "store") as loader:
        loader.compile(source, name="net", kernels=kernels)
        size = source.stat().st_size
        source.unlink()
        bundle({"net": loader.open("net")}, tmp_path / "made")
    shutil.rmtree(tmp_path / "store")
    subprocess.run(
        "tar -cf b.tar made && mkdir far && tar -xf b.tar -C far", shell=True, cwd=tmp_path
    )
    path = (folder := tmp_path / "far" / "made") / "net.onnx"
    sessions = [in_plain_onnxruntime(path, library=library) for library in (False, True)]
    for session in open_bundle(folder)["net"].session(), *sessions:
        assert_runs_like(session, MODELS[kind](), atol=5e-3 if kind == "float16" else 1e-4)
    model = onnx.load(path, load_external_data=False)
    assert not any("nchwc" in node.domain for node in model.graph.node)
    assert not any(each.name.endswith(".arena") for each in model.graph.initializer)
    assert (
        b"prepacked" not in path.read_bytes() and weights_file(folder).stat().st_size < 1.3 * size
    )


def test_variants_share_one_copy_and_a_bundle_can_be_bundled(shipped, model, tmp_path):
    assert (
        weights_file(shipped).stat().st_size < 1.3 * model.with_name("weights.bin").stat().st_size
    )
    variants = open_bundle(shipped)
    assert variants["one"].report.folded["Transpose"] == 3
    bundle({"again": pickle.loads(pickle.dumps(variants["one"]))}, tmp_path / "second")
    session = open_bundle(tmp_path / "second")["again"].session()
    assert session.get_inputs()[0].shape == [1, 80]
    assert_runs_like(session, model)


def test_a_variant_that_joins_a_bundle_shares_its_weights(shipped, loader, model):
    size = weights_file(shipped).stat().st_size
    bundle(open_bundle(shipped) | {"two": loader.compile(model, dims={"batch": 2})}, shipped)
    assert weights_file(shipped).stat().st_size == size
    assert_runs_like(open_bundle(shipped)["any"].session(), model)


@pytest.mark.parametrize("kind", MODELS)
def test_each_file_may_be_a_link_to_another_folder_as_in_the_hubs_cache(loader, tmp_path, kind):
    variant = loader.compile(write(MODELS[kind](), tmp_path / "m.onnx"))
    bundle({"net": variant}, folder := tmp_path / "device")
    for number, file in enumerate([*folder.iterdir()]):
        (blobs := tmp_path / str(number)).mkdir()
        file.symlink_to(file.rename(blobs / "blob"))
    session = open_bundle(folder)["net"].session()
    assert_runs_like(session, MODELS[kind](), atol=5e-3 if kind == "float16" else 1e-4)


def test_a_copy_by_hard_links_leaves_a_store_and_a_bundle_working(loader, tmp_path, kernels):
    variant = loader.compile(write(weights_everywhere(), tmp_path / "m.onnx"), kernels=kernels)
    bundle({"net": variant}, tmp_path / "device")
    subprocess.run(["cp", "-al", loader.store.folder, tmp_path / "backup"], check=True)
    subprocess.run(["cp", "-al", tmp_path / "device", tmp_path / "copy"], check=True)
    for each in variant, open_bundle(tmp_path / "copy")["net"]:
        assert_runs_like(each.session(), weights_everywhere())


@pytest.mark.parametrize(
    ("opset", "node"),
    [('"": 6', "Neg"), ('"ai.onnx.ml": 1', "ai.onnx.ml.Scaler<scale = [-1.0], offset = [0.0]>")],
)
def test_a_model_needs_no_recent_standard_opset(loader, tmp_path, opset, node):
    text = f"<ir_version: 3, opset_import: [{opset}]> g (float[1, 2] x) => (float[1, 2] y)"
    onnx.save(onnx.parser.parse_model(f"{text} {{ y = {node}(x) }}"), tmp_path / "m.onnx")
    bundle({"net": loader.compile(tmp_path / "m.onnx")}, tmp_path / "device")
    session = open_bundle(tmp_path / "device")["net"].session()
    assert (session.run(None, {"x": np.ones((1, 2), "f4")})[0] == -1).all()


def test_opening_imports_no_onnx_and_takes_adapters(loader, model, tmp_path):
    write_adapter(lora := tmp_path / "lora")
    bundle({"net": loader.compile(model, adapters=[lora])}, tmp_path / "device")
    x = np.ones((1, 80), "f4")
    np.save(
        tmp_path / "y.npy", loader.compile(model, adapter=lora).session().run(None, {"x": x})[0]
    )
    code = f"""
sys.modules["onnx"] = None
import arena, numpy
(variant,) = arena.jit.open_bundle({str(tmp_path / "device")!r}).values()
session, feeds = variant.session(), {{"x": numpy.ones((1, 80), "f4")}}
for options in variant.adapter({str(lora)!r}), None:
    (y,) = session.run(None, feeds, options)
    print(numpy.allclose(y, numpy.load({str(tmp_path / "y.npy")!r}), atol=1e-5))
"""
    run = run_python(code)
    assert run.stdout == "True\nFalse\n", run.stderr


@pytest.mark.parametrize("damage", ["missing", "cut", "unfinished", "another's"])
def test_weights_that_are_not_the_bundles_are_an_error_in_any_language(
    shipped, loader, tmp_path, damage
):
    data = (file := weights_file(shipped)).read_bytes()
    file.unlink()
    if damage == "another's":
        other = loader.compile(write(layers(seed=9), tmp_path / "other.onnx"))
        bundle({"any": other}, tmp_path / "other")
        shutil.copy(weights_file(tmp_path / "other"), file)
        assert file.stat().st_size == len(data)
    elif damage != "missing":
        file.write_bytes(data[:-999] + bytes(999) * (damage == "unfinished"))
    with pytest.raises(arena.FormatError, match=f"{file.name}.*copy the whole bundle again"):
        open_bundle(shipped)
    for library in False, True:
        with pytest.raises(Exception, match=r"weights-|arena\.bundle|another bundle"):
            in_plain_onnxruntime(shipped / "any.onnx", library=library).run(
                None, {"x": np.ones((1, 80), "f4")}
            )


@pytest.mark.parametrize("file", ["one.onnx", "any.portable", "arena-bundle.json"])
def test_a_cut_graph_or_manifest_is_an_error(shipped, file):
    os.truncate(shipped / file, 100)
    with pytest.raises(arena.FormatError, match=f"{file} is cut"):
        open_bundle(shipped)


def test_a_newer_format_or_another_folder_says_what_it_is(shipped, tmp_path):
    (shipped / "arena-bundle.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(arena.FormatError, match=r"format 2.*upgrade arena"):
        open_bundle(shipped)
    with pytest.raises(arena.FormatError, match="it is no bundle"):
        open_bundle(tmp_path)
    with pytest.raises(arena.FormatError, match="name a bundle's folder"):
        open_bundle(shipped / "any.onnx")


def test_a_path_that_onnxruntime_cannot_take_says_so(shipped):
    moved = shipped.rename(shipped.with_name(os.fsdecode(b"\xff")))
    with pytest.raises(OSError, match="not UTF-8"):
        open_bundle(moved)["any"].session()


def test_a_variant_never_runs_the_graph_that_replaced_its_own(shipped, loader, model):
    old = open_bundle(shipped)
    bundle({"one": loader.compile(model, dims={"batch": 2}), "any": loader.compile(model)}, shipped)
    assert_runs_like(old["any"].session(), model)
    with pytest.raises(arena.FormatError, match="was replaced"):
        old["one"].session()


def test_a_bundle_replaces_the_last_and_nothing_else(shipped, loader, model, tmp_path):
    (shipped / "tokenizer.json").write_text("{}")
    old = open_bundle(shipped)["one"]
    session = old.session()
    bundle({"one": loader.compile(write(layers(seed=9), tmp_path / "new.onnx"))}, shipped)
    assert (shipped / "tokenizer.json").exists() and not (shipped / "any.onnx").exists()
    assert_runs_like(open_bundle(shipped)["one"].session(), layers(seed=9))
    assert_runs_like(session, layers())
    with pytest.raises(arena.FormatError, match="was replaced"):
        old.session()
    with pytest.raises(FileExistsError, match="would be lost"):
        bundle({"model": loader.compile(model)}, model.parent)
    assert weights_file(shipped)


@pytest.mark.parametrize("existed", [False, True])
def test_a_failure_leaves_what_was_there(shipped, loader, model, monkeypatch, existed):
    def full(*_):
        raise OSError(28, "No space left on device")

    folder, variant = shipped if existed else shipped / "new", loader.compile(model, bits=8)
    before = {file: file.read_bytes() for file in shipped.iterdir()}
    monkeypatch.setattr(arena.Blob, "write_to", full)
    with pytest.raises(OSError, match="No space"):
        bundle({"one": variant}, folder)
    assert {file: file.read_bytes() for file in shipped.iterdir()} == before


@pytest.mark.parametrize("names", [["../up"], ["a/b"], [".hidden"], [""], ["x" * 300], ["a", "A"]])
def test_a_name_must_be_a_plain_files(loader, model, tmp_path, names):
    with pytest.raises(ValueError, match="name"):
        bundle(dict.fromkeys(names, loader.compile(model)), tmp_path / "device")
    assert not (tmp_path / "device").exists()


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_it_is_as_readable_as_the_model(loader, model, tmp_path, mode):
    model.chmod(mode)
    bundle({"net": loader.compile(model)}, tmp_path / "device")
    assert stat.S_IMODE(weights_file(tmp_path / "device").stat().st_mode) == mode


def test_the_command(loader, model, tmp_path, capsys):
    loader.compile(model, name="net")
    command = ["bundle", "--store", str(loader.store.folder), "-o", str(tmp_path / "device")]
    assert main([*command, "nett"]) == 1 and "Its names: 'net'" in capsys.readouterr().err
    assert main([*command, "net"]) == 0
    assert_runs_like(open_bundle(tmp_path / "device")["net"].session(), model)


def test_a_bundle_of_format_version_1_gives_its_answers():
    """It has each layout of matrices. Never write it again: it stands for what users shipped."""
    variants, expected = open_bundle(VERSION_1), np.load(VERSION_1 / "answers.npz")
    assert variants.keys() == expected.keys() - {"x", "ids"}
    for name, variant in variants.items():
        for session in variant.session(), in_plain_onnxruntime(variant.path, library=False):
            feeds = {each.name: expected[each.name] for each in session.get_inputs()}
            error = session.run(None, feeds)[0] - expected[name]
            assert np.linalg.norm(error) < 0.02 * np.linalg.norm(expected[name]), name
