"""A checkpoint in shards, by its index or its folder."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import arena
from arena.cli import main
from arena.export import load_safetensors
from tests.export.support import move_into_hub_cache, noise

ARRAYS = {f"layer.{number}": noise("f4", (3, number), number) for number in range(5)}
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
SHARD_OF = {name: (FIRST, SECOND)[number % 2] for number, name in enumerate(ARRAYS)}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "checkpoint"
    folder.mkdir()
    for shard in (FIRST, SECOND):
        part = {name: ARRAYS[name] for name in ARRAYS if SHARD_OF[name] == shard}
        safetensors.numpy.save_file(part, folder / shard)
    write_index(folder, SHARD_OF)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def write_index(folder, shard_of, encoding="utf-8"):
    index = {"metadata": {"total_size": 0}, "weight_map": shard_of}
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding)


def assert_is_the_checkpoint(blobs):
    assert {name: (blob.shape, blob.numpy().tobytes()) for name, blob in blobs.items()} == {
        name: (array.shape, array.tobytes()) for name, array in ARRAYS.items()
    }


@pytest.mark.parametrize("name", ["", INDEX])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_index_or_the_folder_maps_every_shard(ctx, folder, name, encoding):
    write_index(folder, SHARD_OF, encoding)
    assert_is_the_checkpoint(load_safetensors(ctx, folder / name))
    assert ctx.stats().live_bytes == 0


@pytest.mark.parametrize("shared", [(), (FIRST,), (INDEX, FIRST, SECOND)])
def test_a_checkpoint_in_the_hubs_cache_loads(ctx, folder, tmp_path, shared):
    snapshot = move_into_hub_cache(folder, tmp_path / "hub", shared)
    assert_is_the_checkpoint(load_safetensors(ctx, snapshot))
    (snapshot / SECOND).resolve().rename(tmp_path / "hub/token")
    (snapshot / SECOND).unlink()
    (snapshot / SECOND).symlink_to(tmp_path / "hub/token")
    with pytest.raises(arena.FormatError, match="no file of its folder"):
        load_safetensors(ctx, snapshot)


def test_a_cache_of_links_loads(ctx, folder, tmp_path):
    for number, path in enumerate(sorted(folder.iterdir())):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    assert_is_the_checkpoint(load_safetensors(ctx, folder))


def test_a_folder_with_one_file_needs_no_index(ctx, tmp_path):
    safetensors.numpy.save_file(ARRAYS, tmp_path / "model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"what macOS adds to an archive")
    assert_is_the_checkpoint(load_safetensors(ctx, tmp_path))


def test_the_index_decides_between_shards_and_may_leave_a_tensor_out(ctx, folder):
    second = safetensors.numpy.load_file(folder / SECOND)
    safetensors.numpy.save_file(second | {"layer.0": np.ones(9)}, folder / SECOND)
    write_index(folder, {name: SHARD_OF[name] for name in ARRAYS if name != "layer.4"})
    assert_is_the_checkpoint(load_safetensors(ctx, folder))
    write_index(folder, {"layer.1": SECOND, "layer.2": FIRST})
    with pytest.raises(arena.FormatError, match="does not say which"):
        load_safetensors(ctx, folder)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / SECOND).unlink(), f"{SECOND} is missing"),
        (lambda folder: (folder / SECOND).write_bytes(b"\xff" * 9), SECOND),
        (lambda folder: (folder / INDEX).unlink(), "no index"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a"'), "is damaged"),
        (lambda folder: (folder / INDEX).write_text("<html>"), "web page"),
        (lambda folder: (folder / INDEX).write_text("[]"), "no 'weight_map'"),
        (lambda folder: (folder / "model.safetensors").touch(), "several checkpoints"),
        (lambda folder: write_index(folder, SHARD_OF | {"layer.1": FIRST}), "'layer.1' is not in"),
        (lambda folder: write_index(folder, {"a": f"../checkpoint/{FIRST}"}), "no file of its"),
        (lambda folder: write_index(folder, {"a": str(folder / FIRST)}), "no file of its"),
        (lambda folder: write_index(folder, {"a": 1}), "no file of its"),
        (lambda folder: [path.unlink() for path in folder.iterdir()], "no safetensors file"),
    ],
)
def test_a_broken_checkpoint_is_refused_and_makes_no_blob(ctx, folder, damage, cause):
    damage(folder)
    with pytest.raises(arena.FormatError, match=cause):
        load_safetensors(ctx, folder)
    assert ctx.stats().live_blobs == 0


@pytest.mark.parametrize("name", ["", INDEX])
def test_the_command_joins_shards(ctx, folder, tmp_path, name):
    assert main(["export", str(folder / name), "-o", str(tmp_path / "all.safetensors")]) == 0
    assert_is_the_checkpoint(load_safetensors(ctx, tmp_path / "all.safetensors"))


@pytest.mark.ci
def test_what_transformers_shards_loads(ctx, tmp_path):
    import transformers

    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.BertModel(config)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(Path(tmp_path).glob("*.safetensors"))) > 1
    blobs = load_safetensors(ctx, tmp_path)
    assert len(blobs) == len(model.state_dict())
    expected = sorted(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    assert sorted(blob.numpy().tobytes() for blob in blobs.values()) == expected
