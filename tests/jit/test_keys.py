"""A hit is never stale, and what has not changed is not made again."""

import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import arena
from arena._targets.onnxruntime import sessions
from arena.jit import Loader, _request
from tests.core.support import run_python
from tests.jit.support import assert_runs_like, graph_of, layers, node, weight_files, write_adapter
from tests.onnx.builders import model_of, tensor, weights, write


def adapted_layers(delta):
    merged = layers()
    merged.graph.initializer[0].CopyFrom(
        tensor("layers.0.proj.weight", weights(0, delta.shape) + delta)
    )
    return merged


@pytest.fixture
def computed(monkeypatch):
    """The sizes of the blobs that are written from now on."""
    sizes, write_to = [], arena.Blob.write_to

    def counting(blob, *args):
        sizes.append(blob.nbytes)
        write_to(blob, *args)

    monkeypatch.setattr(arena.Blob, "write_to", counting)
    return sizes


def test_the_second_compilation_is_a_hit_that_writes_nothing(loader, model):
    first = loader.compile(model, dims={"batch": 2})
    before = loader.store.stats()
    second = loader.compile(str(model), dims={"batch": 2})
    after = loader.store.stats()
    assert (first.cached, second.cached, second.path) == (False, True, first.path)
    assert (after.stored_bytes, after.misses) == (before.stored_bytes, before.misses)
    assert after.hits > before.hits


def test_a_hit_after_a_restart_imports_no_onnx(loader, model):
    loader.compile(model, bits=8)
    code = f"""
import arena, numpy
variant = arena.jit.Loader({str(loader.store.folder)!r}).compile({str(model)!r}, bits=8)
variant.session().run(None, {{"x": numpy.ones((1, 80), "f4")}})
print(variant.cached, sorted({{"onnx", "onnx_ir", "google.protobuf"}} & sys.modules.keys()))
"""
    assert run_python(code).stdout == "True []\n"


def test_a_new_shape_computes_and_writes_no_weight(loader, model, computed):
    first = loader.compile(model, dims={"batch": 1})
    assert len(computed) == 3
    second = loader.compile(model, shapes={"x": (5, 80)})
    assert len(computed) == 3 and not second.cached
    assert weight_files(second) == weight_files(first)
    assert second.session().get_outputs()[0].shape == [5, 80]
    assert "Shape" not in {node.op_type for node in graph_of(second).node}


def test_an_adapter_computes_only_the_weights_that_it_changes(loader, model, tmp_path, computed):
    delta = write_adapter(tmp_path / "lora")
    base = loader.compile(model)
    adapted = loader.compile(model, adapter=tmp_path / "lora")
    assert len(computed) == 4
    assert len(weight_files(base) & weight_files(adapted)) == 2
    assert_runs_like(adapted.session(), adapted_layers(delta))


def test_each_option_and_each_of_its_values_counts(loader, model):
    policy = arena.FoldPolicy
    requests = [
        {},
        *({"dims": {"batch": n}} for n in (3, 4)),
        *({"shapes": {"x": (n, 80)}} for n in (3, 4)),
        *({"values": {"x": weights(seed, (1, 80))}} for seed in (8, 9)),
        *({"bits": bits} for bits in (4, 8)),
        *({"policy": policy(skip={op})} for op in ("Transpose", "Shape")),
        *({"policy": policy(force={op})} for op in ("Expand", "Shape")),
        *({"policy": policy(allowance=n)} for n in (0, 1)),
        {"policy": policy(work=1)},
    ]
    assert not any(loader.compile(model, **options).cached for options in requests)
    assert all(loader.compile(model, **options).cached for options in requests)


def test_an_option_that_is_spelt_another_way_is_a_hit(loader, model):
    loader.compile(model, dims={"batch": 2}, policy=arena.FoldPolicy(allowance="1KiB"))
    policy = arena.FoldPolicy(allowance=1024)
    assert loader.compile(model, dims={"batch": np.int8(2)}, shapes={}, policy=policy).cached


def test_a_data_file_counts_even_with_its_size_and_time_restored(loader, model, tmp_path):
    old = loader.compile(model)
    data = tmp_path / "weights.bin"
    status = data.stat()
    with open(data, "r+b") as file:
        file.write(weights(77).tobytes())
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    new = loader.compile(model)
    assert not new.cached
    assert_runs_like(new.session(), model)
    assert_runs_like(old.session(), layers())


def test_a_link_to_a_data_file_counts_by_what_it_points_to(loader, model, tmp_path):
    link = tmp_path / "weights.bin"
    link.rename(tmp_path / "first")
    link.symlink_to("first")
    loader.compile(model)
    write(layers(seed=5), tmp_path / "other.onnx", "second")
    link.unlink()
    link.symlink_to("second")
    assert_runs_like(loader.compile(model).session(), layers(seed=5))


@pytest.mark.parametrize("changed", ["tensors", "config"])
def test_the_adapters_files_count(loader, model, tmp_path, changed):
    folder = tmp_path / "lora"
    write_adapter(folder)
    first = loader.compile(model, adapter=folder)
    if changed == "tensors":
        write_adapter(folder, seed=1)
    else:
        config = folder / "adapter_config.json"
        config.write_text(config.read_text().replace('"lora_alpha": 4', '"lora_alpha": 8'))
    second = loader.compile(model, adapter=folder)
    assert not second.cached
    delta = write_adapter(tmp_path / "twin", seed=changed == "tensors")
    assert_runs_like(second.session(), adapted_layers(delta * (1 if changed == "tensors" else 2)))
    assert_runs_like(first.session(), adapted_layers(write_adapter(tmp_path / "twin")))


def test_a_model_that_was_copied_is_a_hit(loader, model, tmp_path):
    loader.compile(model)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for name in "model.onnx", "weights.bin":
        shutil.copy(tmp_path / name, elsewhere)
    assert loader.compile(elsewhere / "model.onnx").cached


@pytest.mark.parametrize("part", ["onnxruntime's version", "the CPU"])
def test_another_runtime_is_a_miss_that_computes_no_weight(
    loader, model, monkeypatch, computed, kernels, part
):
    first = loader.compile(model, kernels=kernels)
    size, count = loader.store.stats().stored_bytes, len(computed)
    monkeypatch.setitem(sessions.runtime(), part, "a later one")
    second = loader.compile(model, kernels=kernels)
    assert not second.cached and len(computed) == count > 0
    assert weight_files(second) == weight_files(first)
    assert loader.store.stats().stored_bytes < size + 4096
    assert_runs_like(second.session(), model)


@pytest.mark.parametrize("package", [arena, np, onnx], ids=lambda package: package.__name__)
def test_another_version_of_a_package_is_a_miss(loader, model, monkeypatch, package):
    loader.compile(model)
    versions = _request._versions()
    (part,) = (part for part in versions if part.lower().startswith(f"{package.__name__}'"))
    assert versions[part] == package.__version__
    monkeypatch.setitem(versions, part, "a later one")
    assert not loader.compile(model).cached
    monkeypatch.undo()
    assert loader.compile(model).cached


def test_a_model_that_is_replaced_during_its_compilation_is_not_stored(loader, model):
    replaced = []

    def replace(done, total):
        if done >= 200 and not replaced:
            replaced.append(done)
            onnx.save(layers(seed=5), model.with_name("new"))
            model.with_name("new").replace(model)

    with pytest.raises(arena.FormatError, match="changed after the compilation began"):
        loader.compile(model, name="torn", progress=replace)
    assert list(loader.store.names()) == []


def test_threads_compile_each_weight_once(loader, model, computed):
    with ThreadPoolExecutor(4) as pool:
        variants = list(pool.map(lambda n: loader.compile(model, dims={"batch": n}), [1, 2, 2, 3]))
    assert len(computed) == 3
    assert sorted(variant.cached for variant in variants) == [False, False, False, True]
    for variant in variants:
        assert_runs_like(variant.session(), model)


def test_processes_compile_at_once_while_one_collects(loader, model):
    code = f"""
import arena
loader = arena.jit.Loader({str(loader.store.folder)!r})
for batch in range(1, 4):
    loader.compile({str(model)!r}, dims={{"batch": batch}}, name=str(batch)).session()
    loader.store.gc()
"""
    with ThreadPoolExecutor(2) as pool:
        assert [run.stderr for run in pool.map(run_python, [code] * 2)] == ["", ""]
    variants = [loader.compile(model, dims={"batch": batch}) for batch in range(1, 4)]
    assert all(variant.cached for variant in variants)
    assert len(set().union(*map(weight_files, variants))) == 3
    for variant in variants:
        assert_runs_like(variant.session(), model)


def test_a_variant_its_session_or_its_name_keeps_its_files(loader, model):
    def survives():
        gc.collect()
        loader.store.gc()
        return [file.exists() for file in files]

    variant = loader.compile(model)
    files = [variant.path, *weight_files(variant)]
    assert all(survives())
    session = variant.session()
    del variant
    assert all(survives())
    loader.compile(model, name="kept")
    del session
    assert all(survives()) and loader.compile(model).cached
    loader.store.remove("kept")
    assert not any(survives())
    assert loader.store.stats().stored_bytes == 0


def test_the_default_store_is_in_the_users_cache_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with Loader() as loader:
        variant = loader.compile(model)
    assert variant.path.is_relative_to(tmp_path / "cache") and loader.store.limit == 8 << 30
    assert_runs_like(variant.session(), model)


@pytest.mark.parametrize("how", ["renamed over", "overwritten"])
def test_a_model_that_changes_amid_the_build_spoils_no_weight(loader, tmp_path, kernels, how):
    def model(seed):
        return model_of([node("MatMul", ["x", "w"], ["y"])], [tensor("w", weights(seed, (64, 99)))])

    def change(done, total):
        if done == 200:
            write(model(1), path if how == "overwritten" else path.with_name("new")).replace(path)

    path = write(model(0), tmp_path / "m.onnx")
    with pytest.raises(arena.FormatError, match="after"):
        loader.compile(path, name="torn", progress=change, kernels=kernels)
    variant = loader.compile(write(model(0), path), kernels=kernels)
    assert_runs_like(variant.session(), model(0))


def test_a_fold_that_one_budget_left_is_made_under_a_larger_one(tmp_path):
    nodes = [node("Softmax", ["w"], ["m"], axis=0), node("MatMul", ["x", "m"], ["y"])]
    path = write(model_of(nodes, [tensor("w", weights(0, (64, 16384)))]), tmp_path / "m.onnx")

    def compiled(budget):
        variant = Loader(tmp_path / "store", budget=budget).compile(path)
        return variant.cached, [left.reason for left in variant.report.left]

    assert [compiled("2MiB"), compiled("2MiB")] == [(False, ["memory"]), (True, ["memory"])]
    assert [compiled(None), compiled(None)] == [(False, []), (True, [])]
