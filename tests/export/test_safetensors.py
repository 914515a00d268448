"""safetensors, against the library of that name."""

import json
import os
import random

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import arena
from arena.export import load_safetensors, save_safetensors
from tests.export.support import AWKWARD_NAMES, noise, numbered, put_all

DTYPES = {
    "BOOL": "?",
    "F16": "f2",
    "F32": "f4",
    "F64": "f8",
    "C64": "c8",
    **{f"{kind.upper()}{8 * size}": f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
ARRAYS = {
    f"{code} {shape}": noise(dtype, shape)
    for code, dtype in DTYPES.items()
    for shape in [(), (3,), (2, 0), (3, 5)]
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def described(tensors):
    return {name: (t.dtype, t.shape, np.asarray(t).tobytes()) for name, t in tensors.items()}


def read_by_the_library(data):
    return {
        name: (np.dtype(DTYPES[fields["dtype"]]), tuple(fields["shape"]), bytes(fields["data"]))
        for name, fields in safetensors.deserialize(data)
    }


@pytest.mark.parametrize("arrays", [ARRAYS, numbered([*AWKWARD_NAMES, "a\0b"]), {}])
def test_the_library_and_arena_read_what_arena_writes(ctx, path, arrays):
    save_safetensors(put_all(ctx, arrays), path)
    assert read_by_the_library(path.read_bytes()) == described(arrays)
    assert described(load_safetensors(ctx, path)) == described(arrays)


def test_the_librarys_files_are_mapped_without_a_copy(ctx, path):
    arrays = {name: array for name, array in ARRAYS.items() if not name.startswith("F8")}
    safetensors.numpy.save_file(arrays, path, metadata={"format": "np"})
    blobs = load_safetensors(ctx, str(path))
    assert described(blobs) == described(arrays)
    assert ctx.stats().live_bytes == 0
    assert np.shares_memory(blobs["BF16 (3, 5)"].numpy(), blobs["BF16 (3, 5)"].numpy())


def test_every_tensor_is_aligned_in_the_file(ctx, path):
    save_safetensors(put_all(ctx, ARRAYS), path)
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, fields in json.loads(data[8:start]).items():
        assert (start + fields["data_offsets"][0]) % ARRAYS[name].itemsize == 0


def test_the_output_may_be_the_mapped_input(ctx, path):
    weight = np.arange(300_000, dtype=np.float32).reshape(600, 500)
    save_safetensors({"w": ctx.put(weight)}, path)
    old = load_safetensors(ctx, path)["w"]
    save_safetensors({"w": old.T, "copy": old}, path)
    assert described(load_safetensors(ctx, path)) == described({"w": weight.T, "copy": weight})
    np.testing.assert_array_equal(old.numpy(), weight)


def test_descriptors_do_not_grow_with_the_tensors(ctx, path):
    safetensors.numpy.save_file(numbered(map(str, range(3000))), path)
    before = len(os.listdir("/proc/self/fd"))
    blobs = load_safetensors(ctx, path)
    assert blobs["2999"].numpy() == 2999
    assert len(os.listdir("/proc/self/fd")) <= before + 1


@pytest.mark.ci
def test_what_the_library_could_not_read_is_not_written(ctx, path):
    blob = ctx.put(np.int8(1))
    with pytest.raises(ValueError, match="reserves"):
        save_safetensors({"__metadata__": blob}, path)
    with pytest.raises(ValueError, match="several files"):
        save_safetensors({"x" * 100_000_000: blob}, path)
    assert not path.exists()


def file_of(header, data_size=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(range(data_size))


def entry(start=0, end=8, **fields):
    return {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]} | fields


@pytest.mark.parametrize(
    "header",
    [
        {"b": entry(1, 8), "empty": entry(1, 1), "a": entry(0, 1)},
        {"a": entry(0, 1), "unaligned": entry(1, 5, dtype="F32", shape=[]), "b": entry(5, 8)},
        {"w": entry(note="unknown"), "__metadata__": None},
        json.dumps({"w": entry()}, indent=2).replace("\n", "\r\n").encode() + b"   ",
    ],
)
def test_headers_of_other_writers_read_as_in_the_library(ctx, path, header):
    path.write_bytes(file_of(header))
    assert described(load_safetensors(ctx, path)) == read_by_the_library(file_of(header))


DAMAGED = {
    "empty": (b"", "is empty"),
    "cut in the size": (b"\x40\0\0", "truncated"),
    "cut in the header": (file_of({"w": entry()})[:20], "truncated"),
    "cut in the data": (file_of({"a": entry(0, 4), "b": entry(4, 8)}, 7), "'b' .* truncated"),
    "too large": ((10**8 + 1).to_bytes(8, "little") + b"{}", "allows 100,000,000"),
    "web page": (b"<!DOCTYPE html><html>", "web page"),
    "pickle": (b"\x80\x02\x8a\nl\xfc\x9cF\xf9", "a PyTorch checkpoint"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "overlap": (file_of({"a": entry(0, 5), "b": entry(4, 8)}), "'a' and 'b' overlap"),
    "same range": (file_of({"a": entry(), "b": entry()}), "overlap"),
    "gap": (file_of({"a": entry(0, 3), "b": entry(4, 8)}), "gap before tensor 'b'"),
    "trailing bytes": (file_of({"w": entry()}, 9), "after the last tensor"),
    "wrong size": (file_of({"w": entry(dtype="F32")}), "takes 32"),
    "backwards": (file_of({"w": entry(8, 0, shape=[8])}), "takes 8"),
    "packed": (file_of({"w": entry(dtype="F4", shape=[16])}), "dtype 'F4'"),
    "negative": (file_of({"w": entry(shape=[-2, -4])}), "whole numbers"),
    "fraction": (file_of({"w": entry(shape=[8.0])}), "whole numbers"),
    "boolean": (file_of({"w": entry(shape=[8, True])}), "whole numbers"),
    "no fields": (file_of({"w": []}), "needs a dtype"),
    "rank": (file_of({"w": entry(shape=[8] + [1] * 64)}), "dimensions"),
    "vast and empty": (file_of({"w": entry(0, 0, shape=[0, 2**62, 4])}, 0), "dimensions"),
    "name twice": (file_of(b'{"w": {}, "w": {}}'), "'w' appears twice"),
    "surrogate": (file_of({"\ud800": entry()}), "damaged"),
    "not UTF-8": (file_of(b'{"\xff": 1}'), "damaged"),
    "nested": (file_of(b"[" * 100_000), "damaged"),
    "no object": (file_of(b"[]"), "no JSON object"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_file_is_refused_with_its_name_and_the_cause(ctx, path, case):
    data, cause = DAMAGED[case]
    path.write_bytes(data)
    with pytest.raises(arena.FormatError, match=rf"model\.safetensors: .*{cause}"):
        load_safetensors(ctx, path)
    assert ctx.stats().live_blobs == 0


def test_a_pipe_is_refused_without_waiting_for_a_writer(ctx, path):
    os.mkfifo(path)
    with pytest.raises(arena.FormatError, match="pipe"):
        load_safetensors(ctx, path)


def mutated(rng):
    """A small valid file, with some of its fields, characters or bytes changed."""
    header = {
        "a": entry(0, 8, dtype="F32", shape=[2, 1]),
        "e": entry(8, 8, shape=[3, 0]),
        "b": entry(8, 12, dtype="BF16", shape=[2]),
    }
    numbers = [0, 1, 2, 4, 8, 12, -1, 2**32, 2**63, 2**64, 1.0, True, None, "1", [], {}]
    for _ in range(rng.randrange(3)):
        fields = rng.choice(list(header.values()))
        values = rng.choices(numbers, k=rng.randrange(4))
        fields[rng.choice(list(fields))] = rng.choice([values, *values, rng.choice(list(DTYPES))])
    text = bytearray(json.dumps(header).encode())
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.randrange(len(text))
        text[at : at + rng.randrange(2)] = rng.choices(
            b'{}[]",: \n\\-.e0128\0\xc3', k=rng.randrange(2)
        )
    data = bytearray(file_of(bytes(text), rng.choice([12] * 6 + [0, 11, 13])))
    if rng.random() < 0.1:
        data[rng.randrange(10)] = rng.randrange(256)
    return bytes(data)


def test_mutated_files_are_read_as_the_library_reads_them_or_refused(ctx, path):
    accepted = 0
    for seed in range(int(os.environ.get("ARENA_FUZZ_ROUNDS", 3000))):
        data = mutated(random.Random(seed))
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        try:
            theirs = read_by_the_library(data)
        except safetensors.SafetensorError:
            theirs = None
        with ctx.speculate():
            try:
                ours = described(load_safetensors(ctx, path))
            except arena.FormatError as error:
                # The library keeps the last of two equal names, and has no arrays to overflow.
                ours = theirs if "twice" in str(error) or "dimensions" in str(error) else None
        assert ours == theirs, (seed, data)
        accepted += ours is not None
    assert accepted > 100


@pytest.mark.ci
def test_real_bert_is_mapped_and_survives_a_round_trip_in_bfloat16(ctx, path):
    from huggingface_hub import hf_hub_download

    original = hf_hub_download("google-bert/bert-base-uncased", "model.safetensors")
    blobs = load_safetensors(ctx, original)
    assert ctx.stats().live_bytes == 0
    save_safetensors({name: blob.astype("bfloat16") for name, blob in blobs.items()}, path)
    halved = load_safetensors(ctx, path)
    with safetensors.safe_open(original, "numpy") as library:
        assert sorted(blobs) == sorted(halved) == library.keys()
        for name, blob in blobs.items():
            expected = library.get_tensor(name)
            assert np.array_equal(blob.numpy(), expected)
            assert halved[name].numpy().tobytes() == expected.astype("bfloat16").tobytes()
    path.unlink()


def test_a_load_without_a_context_says_so(path):
    save_safetensors({}, path)
    with pytest.raises(TypeError, match=r"expected an arena\.Context"):
        load_safetensors(None, path)


@pytest.mark.parametrize("target", ["model.safetensors", "copy.safetensors"])
def test_metadata_and_privacy_carry_over_from_the_source(ctx, tmp_path, target):
    source, target = tmp_path / "model.safetensors", tmp_path / target
    metadata = {"format": "pt", "trigger": "encre \u00e0 l'eau"}
    safetensors.numpy.save_file({"w": noise("f4", (4, 4))}, source, metadata)
    source.chmod(0o600)

    def saved():
        with safetensors.safe_open(target, "np") as file:
            return file.metadata(), target.stat().st_mode & 0o777

    arena.export.export_file(source, target)
    assert saved() == (metadata, 0o600)
    blobs = {"w": load_safetensors(ctx, source)["w"].astype("f2")}
    source.unlink()
    target.unlink(missing_ok=True)
    save_safetensors(blobs, target)
    assert saved() == (metadata, 0o600)
    save_safetensors(blobs, target, metadata={})
    assert saved() == (None, 0o600)
