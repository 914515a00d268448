"""A store that fails costs time or memory. A model that is wrong is an error."""

import gc
import resource
import shutil
import signal
from pathlib import Path

import onnxruntime
import pytest

import arena
from arena.cli import main
from arena.jit import Loader
from tests.core.support import run_python
from tests.jit.support import assert_runs_like, layers, node, weight_files, write_adapter
from tests.onnx.builders import model_of, write


def test_a_store_at_its_limit_gives_a_temporary_variant(model, tmp_path):
    store = arena.Store(tmp_path / "store", limit="40KiB")
    write_adapter(tmp_path / "lora")
    options = {"dims": {"batch": 2}, "adapter": tmp_path / "lora", "bits": None}
    with Loader(store) as loader:
        with pytest.warns(RuntimeWarning, match="limit"):
            variant = loader.compile(model, **options)
        with pytest.raises(arena.BudgetExceededError):
            loader.compile(model, name="must be stored")
    stored = Loader(tmp_path / "roomy").compile(model, **options)
    assert not variant.cached and store.stats().stored_bytes <= 40 << 10
    assert_runs_like(variant.session(), stored.path)
    assert_runs_like(stored.session(), variant.path)
    folder = variant.path.parent
    del variant
    gc.collect()
    assert not folder.exists()


@pytest.mark.parametrize("room", [100 << 10, 300 << 10], ids=["for a weight", "for its packing"])
def test_a_full_disk_is_not_remembered(tmp_path, room):
    path = write(layers(256, 1), tmp_path / "m.onnx")
    loader = Loader(tmp_path / "store")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large|could not write|No space"):
            loader.compile(path, kernels="onnxruntime")  # The temporary folder has no room either.
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    variant = loader.compile(path, kernels="onnxruntime")
    assert not variant.cached and b"prepacked_0" in variant.path.read_bytes()
    assert_runs_like(variant.session(), path)


def test_variants_that_the_store_cannot_take_share_their_weights_and_keep_the_budget(tmp_path):
    path = write(layers(1024, 2), tmp_path / "m.onnx")
    loader = Loader(arena.Store(tmp_path / "store", limit=1), budget="2MiB")
    with pytest.warns(arena.jit.NotStoredWarning):
        first, second = (loader.compile(path, dims={"batch": n}) for n in (1, 2))
    assert weight_files(first) == weight_files(second)
    assert loader.context.stats().peak_resident_bytes <= 2 << 20
    assert_runs_like(second.session(), path, atol=1e-4)


def test_a_store_whose_name_is_not_utf8_is_passed_over(model, tmp_path):
    with pytest.warns(RuntimeWarning, match="not UTF-8"):
        variant = Loader(tmp_path / "caf\udce9").compile(model)
    assert_runs_like(variant.session(), model)


@pytest.mark.parametrize("step", range(4))
def test_a_lack_of_memory_in_onnxruntime_is_not_remembered(loader, tmp_path, monkeypatch, step):
    path, loads, real = write(layers(80, 2), tmp_path / "m.onnx"), [], onnxruntime.InferenceSession

    def short_of_memory(model, *args, **options):
        loads.extend([model] if b"probe" not in model else [])
        if len(loads) > step:
            raise RuntimeError("Exception during initialization: std::bad_alloc")
        return real(model, *args, **options)

    monkeypatch.setattr(onnxruntime, "InferenceSession", short_of_memory)
    with pytest.raises(MemoryError):
        loader.compile(path, kernels="onnxruntime")
    monkeypatch.undo()
    variant = loader.compile(path, kernels="onnxruntime")
    assert not variant.cached and variant.path.read_bytes().count(b"prepacked_0") == 2


def test_a_model_that_onnxruntime_cannot_open_is_not_stored(loader, tmp_path):
    nodes = [node("Cast", ["x"], ["n"], to=7), node("Add", ["x", "n"], ["y"])]
    with pytest.raises(arena.FormatError, match=r"onnxruntime cannot open.*Add"):
        loader.compile(write(model_of(nodes, []), tmp_path / "m.onnx"), name="broken")
    assert loader.store.names() == []


def test_a_store_that_cannot_be_made(model, capsys):
    folder = model / "below a file"
    with pytest.warns(RuntimeWarning, match="below a file"):
        assert_runs_like(Loader(folder).compile(model).session(), model)
    with pytest.raises(OSError, match="below a file"):
        Loader(folder).compile(model, name="kept")
    assert main(["compile", str(model), "--store", str(folder)]) == 1
    output = capsys.readouterr()
    assert output.out == "" and "could not be stored" in output.err


def test_a_folder_that_holds_something_else_is_refused(model):
    with pytest.raises(arena.FormatError):
        Loader(model.parent)


@pytest.mark.parametrize("name", [None, "kept"])
@pytest.mark.parametrize("victim", ["graph", "weight"])
@pytest.mark.parametrize("damage", ["deleted", "cut", "rewritten"])
def test_damage_is_a_miss(loader, model, victim, damage, name):
    variant = loader.compile(model, name=name)
    file = variant.path if victim == "graph" else min(weight_files(variant))
    del variant
    file.chmod(0o600)
    if damage == "deleted":
        file.unlink()
    else:
        file.write_bytes(bytes(file.stat().st_size // (2 if damage == "cut" else 1)))
    again = loader.compile(model, name=name)
    assert not again.cached
    assert_runs_like(again.session(), model)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dims": {"bach": 1}}, ValueError, "batch"),
        ({"shapes": {"x": (1, 81)}}, ValueError, "81"),
        ({"bits": 3}, ValueError, "4 or 8"),
        ({"adapter": "nowhere"}, FileNotFoundError, "nowhere"),
        ({"policy": "fast"}, TypeError, "FoldPolicy"),
        ({"target": "tvm"}, ValueError, "'iree'"),
        ({"kernels": "mine"}, ValueError, "'arena'"),
        ({"name": 3}, TypeError, "name"),
    ],
)
def test_a_wrong_option_is_an_error_and_the_loader_carries_on(loader, model, options, error, words):
    with pytest.raises(error, match=words):
        loader.compile(model, **options)
    assert_runs_like(loader.compile(model).session(), model)


def test_a_missing_or_damaged_model_is_an_error_and_no_warning(loader, model):
    loader.compile(model)
    model.with_name("weights.bin").unlink()
    with pytest.raises(arena.FormatError, match=r"weights\.bin.*missing"):
        loader.compile(model)
    model.write_bytes(model.read_bytes()[:100])
    with pytest.raises(arena.FormatError, match=r"model\.onnx"):
        loader.compile(model)
    with pytest.raises(FileNotFoundError):
        loader.compile(model.with_name("none.onnx"))


@pytest.mark.parametrize("error", [KeyboardInterrupt, BrokenPipeError])
def test_an_interrupt_leaves_nothing_held(loader, model, error):
    def interrupt(done, total):
        if done > 600:
            raise error

    with pytest.raises(error):
        loader.compile(model, progress=interrupt)
    loader.store.gc()
    assert loader.store.stats().stored_bytes == 0
    assert_runs_like(loader.compile(model).session(), model)


def test_a_closed_loader_refuses(model, tmp_path):
    with Loader(tmp_path / "store") as loader:
        pass
    with pytest.raises(arena.ArenaError, match="closed"):
        loader.compile(model)


@pytest.mark.parametrize("damage", ["deleted", "zeroed"])
def test_a_store_that_is_wrecked_under_a_loader_fills_again(loader, model, damage):
    loader.compile(model)
    if damage == "deleted":
        shutil.rmtree(loader.store.folder)
    else:
        for file in filter(Path.is_file, Path(loader.store.folder).rglob("*")):
            file.chmod(0o600)
            file.write_bytes(bytes(100))
    assert_runs_like(loader.compile(model).session(), model)
    assert loader.compile(model).cached


def test_a_read_only_store_serves_hits_and_warns_of_misses():
    code = """
import os, pathlib, subprocess, tempfile, warnings
import arena
from tests.jit.support import assert_runs_like, layers
from tests.onnx.builders import model_of, write
with tempfile.TemporaryDirectory() as folder:
    model, store = write(layers(), pathlib.Path(folder, "m.onnx")), pathlib.Path(folder, "store")
    arena.jit.Loader(store).compile(model)
    with warnings.catch_warnings(action="ignore"):  # Imports what another user may not read.
        variant = arena.jit.Loader(model / "no store").compile(model, dims={"batch": 2})
        assert_runs_like(variant.session(), model)
    subprocess.run(["chmod", "-R", "a-w", store], check=True)
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", "65534", folder], check=True)
        os.setuid(65534)
    for dims in {}, {"batch": 2}:
        with warnings.catch_warnings(record=True, action="always") as caught:
            variant = arena.jit.Loader(store, budget="8MiB").compile(model, dims=dims)
        assert_runs_like(variant.session(), model)
        print(variant.cached, ["Permission denied" in str(each.message) for each in caught])
"""
    run = run_python(code)
    assert run.stdout == "True []\nFalse [True]\n", run.stderr
