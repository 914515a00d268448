import copy
import gc
import os
import pickle
import re
import weakref

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import arena
from arena.onnx import BlobTensor, constants, fold_file, load, save
from tests.export.support import move_into_hub_cache
from tests.onnx.builders import dense, holding, run, tensor, weights, weights_everywhere, write

ELEMENT_TYPES = [  # Those that the installed onnx can write.
    ir.DataType(code)
    for code in TensorProto.DataType.values()
    if code not in (TensorProto.UNDEFINED, TensorProto.STRING)
]


def initializer(model, name="w"):
    return model.graph.initializers[name].const_value


def assert_refused(ctx, path, cause):
    before = ctx.stats().live_blobs
    with pytest.raises(arena.FormatError, match=cause) as caught:
        load(ctx, path)
    with pytest.raises(arena.FormatError, match=cause) as direct:
        fold_file(ctx, path, f"{path}.folded")
    assert str(direct.value).startswith(str(path))
    assert not os.path.exists(f"{path}.folded")
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)
    assert ctx.stats().live_blobs == before


@pytest.mark.parametrize("location", [None, "weights.bin"])
def test_weights_are_mapped_wherever_they_are(ctx, tmp_path, location):
    model = load(ctx, write(weights_everywhere(), tmp_path / "m.onnx", location))
    assert type(model) is ir.Model
    assert ctx.stats().live_bytes == 0
    found = {name: blob.numpy().tobytes() for name, blob in constants(model).items()}
    assert found.keys() == {"w", "c", "inner", "inner.1", "k"}
    assert set(found.values()) == {weights(seed).tobytes() for seed in range(1, 6)}


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("dtype", ELEMENT_TYPES, ids=str)
def test_every_element_type_keeps_its_type_and_bytes(ctx, tmp_path, dtype, raw):
    arrays = {
        str(shape): np.random.default_rng(0).integers(1, 100, shape).astype(dtype.numpy())
        for shape in [(), (0, 3), (5,), (3, 1667)]
    }
    tensors = [
        tensor(name, array) if raw else helper.make_tensor(name, dtype, array.shape, array.ravel())
        for name, array in arrays.items()
    ]
    model = load(ctx, write(holding(*tensors), tmp_path / "m.onnx"))
    for external in False, True:
        save(model, tmp_path / "out.onnx", external_data=external)
        saved = onnx.load(tmp_path / "out.onnx").graph.initializer
        for given, written in zip(tensors, saved, strict=True):
            expected = numpy_helper.to_array(given)
            for array in numpy_helper.to_array(written), initializer(model, given.name).numpy():
                assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
                assert array.tobytes() == expected.tobytes()


def test_a_long_field_of_varints_is_decoded_in_stretches(ctx, tmp_path):
    values = np.random.default_rng(0).integers(-(2**63), 2**63, 100_003) >> np.arange(100_003) % 64
    given = helper.make_tensor("w", TensorProto.INT64, values.shape, values)
    model = load(ctx, write(holding(given), tmp_path / "m.onnx"))
    assert_array_equal(initializer(model).numpy(), values)


def test_float_data_is_mapped_like_raw_data(ctx, tmp_path):
    given = helper.make_tensor("w", TensorProto.FLOAT, (64, 64), weights(0).ravel())
    model = load(ctx, write(holding(given), tmp_path / "m.onnx"))
    assert ctx.stats().live_bytes == 0
    assert_array_equal(initializer(model).numpy(), weights(0))


def test_weights_at_odd_offsets_read_right_and_aligned(ctx, tmp_path):
    tensors = [tensor("w" * (i + 1), weights(i).astype("f8")) for i in range(8)]
    model = load(ctx, write(holding(*tensors), tmp_path / "m.onnx"))
    for i in range(8):
        array = initializer(model, "w" * (i + 1)).numpy()
        assert array.flags.aligned
        assert_array_equal(array, weights(i))


def test_descriptors_and_mappings_do_not_grow_with_the_tensors(ctx, tmp_path):
    def held():
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")) + sum(str(tmp_path) in line for line in maps)

    tensors = [tensor(f"w{i}", np.full(64, i, "f4")) for i in range(2000)]
    path = write(holding(*tensors), tmp_path / "m.onnx", "weights.bin")
    before = held()
    views = [blob.numpy() for blob in constants(load(ctx, path)).values()]
    assert [view[0] for view in views] == list(range(2000))
    assert held() <= before + 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04" + bytes(100), "archive"),
        (b"\x14\0\0\0ORTM" + bytes(100), r"\.ort format"),
        (b"just some words\n", "not an ONNX model"),
        (dense().SerializeToString().replace(b"MatMul", b"Mat\xe9ul"), "not UTF-8"),
        (bytes(1 << 20), "not an ONNX model"),
        (tensor("w", weights(0)).SerializeToString(), "not an ONNX model"),
    ],
    ids=["empty", "lfs", "html", "zip", "ort", "text", "latin-1", "zeros", "tensor"],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(ctx, tmp_path, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    assert_refused(ctx, tmp_path / "m.onnx", cause)


def test_a_file_cut_anywhere_is_refused(ctx, tmp_path):
    whole = holding(tensor("w", weights(0, (80,)))).SerializeToString()
    for size in range(1, len(whole)):
        (tmp_path / "m.onnx").write_bytes(whole[:size])
        assert_refused(ctx, tmp_path / "m.onnx", "truncated")


def test_a_short_read_is_no_damage(ctx, tmp_path, monkeypatch):
    path, pread = write(dense(), tmp_path / "m.onnx"), os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, start: pread(file, min(size, 7), start))
    assert_array_equal(initializer(load(ctx, path), "w1").numpy(), weights(1))


def test_a_pipe_is_refused_without_waiting_for_a_writer(ctx, tmp_path):
    os.mkfifo(tmp_path / "m.onnx")
    assert_refused(ctx, tmp_path / "m.onnx", "pipe")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "has 8 bytes"),
        ({"dims": [3], "raw_data": bytes(800)}, "has 800 bytes"),
        ({"dims": [3]}, "has 0 bytes"),
        ({"dims": [-1]}, "impossible shape"),
        ({"dims": [2**40, 2**40, 0]}, "impossible shape"),
        ({"dims": [1] * 65, "raw_data": bytes(4)}, "limit is 64"),
        ({"dims": [1], "int64_data": [1]}, "not stored in int64_data"),
        ({"dims": [300], "int32_data": [1] * 300}, "not stored in int32_data"),
        ({"dims": [2**40], "data_type": 7, "int64_data": [1] * 300}, "too little data"),
        ({"dims": [299], "data_type": 7, "int64_data": [1] * 300}, "has 2400 bytes"),
        ({"dims": [2], "data_type": 8, "string_data": [b"one"]}, "needs 2 strings"),
        ({"data_type": 0}, "unknown element type"),
        ({"data_type": 999}, "unknown element type"),
    ],
)
def test_a_tensor_that_contradicts_itself_is_named(ctx, tmp_path, fields, cause):
    bad = TensorProto(**{"name": "bad", "data_type": TensorProto.FLOAT} | fields)
    path = write(holding(tensor("good", weights(0)), bad), tmp_path / "m.onnx")
    assert_refused(ctx, path, f"tensor 'bad' .*{cause}")


def test_a_graph_with_an_undefined_or_twice_defined_value_is_refused(ctx, tmp_path):
    model = dense()
    model.graph.node[1].input[0] = "nowhere"
    assert_refused(ctx, write(model, tmp_path / "m.onnx"), "nothing defines 'nowhere'")
    model = dense()
    model.graph.node[1].output[0] = "t0"
    assert_refused(ctx, write(model, tmp_path / "m.onnx"), "'t0' is redeclared")


def test_subgraphs_nest_thirty_deep_and_not_without_end(ctx, tmp_path):
    from arena._graph.io.wire import header

    def nested(depth):
        graph = holding(tensor("w", weights(0))).graph.SerializeToString()
        for _ in range(depth):
            attribute = onnx.AttributeProto(name="body", type="GRAPH").SerializeToString()
            attribute += header(6, len(graph)) + graph
            node = header(5, len(attribute)) + attribute
            graph = header(1, len(node)) + node
        start = onnx.ModelProto(ir_version=10, opset_import=[{"version": 21}]).SerializeToString()
        (tmp_path / "m.onnx").write_bytes(start + header(7, len(graph)) + graph)
        return tmp_path / "m.onnx"

    assert_array_equal(constants(load(ctx, nested(30)))["w"].numpy(), weights(0))
    assert_refused(ctx, nested(5000), "nest more than 100 deep")


def with_entry(folder, key, value):
    path = write(holding(tensor("w", weights(0))), folder / "m.onnx", "weights.bin")
    model = onnx.load(path, load_external_data=False)
    next(e for e in model.graph.initializer[0].external_data if e.key == key).value = value
    path.write_bytes(model.SerializeToString())
    return path


def test_missing_or_short_data_names_tensor_and_file(ctx, tmp_path):
    path = write(dense(), tmp_path / "m.onnx", "weights.bin")
    os.truncate(tmp_path / "weights.bin", 20000)
    assert_refused(ctx, path, r"'w1' needs bytes 16384\.\.32768 of 'weights.bin', .* only 20000")
    (tmp_path / "weights.bin").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(ctx, path, "'weights.bin'.*git lfs pull")
    (tmp_path / "weights.bin").unlink()
    assert_refused(ctx, path, "'w0' is stored in 'weights.bin', which is missing")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("offset", "-4", "no count of bytes"),
        ("offset", "four", "no count of bytes"),
        ("length", "12", "is given 12"),
        ("location", "", "no file name"),
        ("location", ".", "not a regular file"),
    ],
)
def test_a_wrong_external_entry_is_refused(ctx, tmp_path, key, value, cause):
    assert_refused(ctx, with_entry(tmp_path, key, value), cause)


@pytest.mark.parametrize(
    "location", ["../other.bin", "sub/../../other.bin", "{}/other.bin", "link"]
)
def test_data_outside_the_models_folder_is_refused(ctx, tmp_path, location):
    (tmp_path / "other.bin").write_bytes(weights(0).tobytes())
    (tmp_path / "model").mkdir()
    (tmp_path / "model/link").symlink_to("../other.bin")
    path = with_entry(tmp_path / "model", "location", location.format(tmp_path))
    assert_refused(ctx, path, "outside the model's folder")


def test_a_model_in_a_hugging_face_cache_loads(ctx, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    write(dense(), blobs / "m.onnx", "m.onnx_data")
    for name, digest in ("m.onnx", "1a"), ("m.onnx_data", "2b"):
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../blobs/{digest}")
    assert_array_equal(initializer(load(ctx, snapshot / "m.onnx"), "w1").numpy(), weights(1))


@pytest.mark.parametrize("shared", [["m.onnx"], ["data"], ["m.onnx", "data"]])
def test_a_model_loads_from_the_shared_blobs_of_the_hubs_cache(ctx, tmp_path, shared):
    (tmp_path / "model").mkdir()
    write(dense(), tmp_path / "model/m.onnx", "data")
    snapshot = move_into_hub_cache(tmp_path / "model", tmp_path / "hub", shared)
    assert_array_equal(initializer(load(ctx, snapshot / "m.onnx"), "w1").numpy(), weights(1))
    blob = (snapshot / "data").resolve()
    blob.symlink_to(blob.rename(tmp_path / "hub/token"))
    assert_refused(ctx, snapshot / "m.onnx", "outside the model's folder")


def test_a_safetensors_file_is_named_as_such_and_not_as_damaged(ctx, tmp_path):
    arena.export.save_safetensors({"w": ctx.put(weights(0))}, tmp_path / "m.onnx")
    assert_refused(
        ctx, tmp_path / "m.onnx", r"is a safetensors file.*arena\.torch\.export.*weights="
    )


def test_a_model_replaced_during_the_load_is_not_mixed_with_the_old(ctx, tmp_path, monkeypatch):
    path, other = write(dense(0), tmp_path / "m.onnx"), write(dense(7), tmp_path / "other.onnx")
    pread = os.pread

    def replace_then_read(*args):
        if other.exists():
            other.replace(path)
        return pread(*args)

    monkeypatch.setattr(os, "pread", replace_then_read)
    with pytest.raises(arena.FormatError, match="was replaced"):
        load(ctx, path)
    assert ctx.stats().live_blobs == 0


def test_a_model_as_a_root_keeps_what_is_in_it_and_nothing_else(ctx, tmp_path):
    model = load(ctx, write(weights_everywhere(), tmp_path / "m.onnx"))
    blobs = constants(model)
    assert ctx.gc([model]).freed_blobs == 0
    # Taken out carelessly: the node is still in the use list of `x`, and still refers to `w`.
    matmul = model.graph[1]
    model.graph[2].replace_input_with(0, model.graph.inputs[0])
    model.graph.remove(matmul)
    del model.graph.initializers["w"]
    ctx.gc([model])
    assert [name for name, blob in blobs.items() if not blob.alive] == ["w"]


def test_a_blob_inside_a_plain_tensor_is_kept_too(ctx, tmp_path):
    model = load(ctx, write(dense(), tmp_path / "m.onnx"))
    blob = ctx.put(weights(9))
    model.graph.initializers["w0"].const_value = ir.Tensor(blob, ir.DataType.FLOAT)
    ctx.gc([model])
    assert blob.alive


def test_loading_frees_a_dropped_graph_without_a_full_collection(ctx, tmp_path):
    path, marks = write(dense(layers=10), tmp_path / "m.onnx"), weakref.WeakSet()
    load(ctx, path)
    gc.collect()
    full_collections = gc.get_stats()[2]["collections"]
    for _ in range(8):
        graph = load(ctx, path).graph
        marks.add(graph.meta.setdefault("mark", type("Mark", (), {})()))
        del graph
        assert len(marks) <= 2
    assert gc.get_stats()[2]["collections"] == full_collections
    assert gc.isenabled()


def test_a_deep_copy_shares_the_blobs_and_not_the_graph(ctx, tmp_path):
    model = load(ctx, write(dense(layers=300), tmp_path / "m.onnx"))
    twin = copy.deepcopy(copy.deepcopy([model]))[0]
    assert constants(twin) == constants(model)
    twin.graph.remove(twin.graph[-1])
    assert (len(twin.graph), len(model.graph)) == (599, 600)


def test_pickle_refuses_a_loaded_model_and_says_what_to_do(ctx, tmp_path):
    model = load(ctx, write(dense(layers=300), tmp_path / "m.onnx"))
    for refused in model, model.clone():
        with pytest.raises(TypeError, match=re.escape("arena.onnx.save")):
            pickle.dumps(refused)


def test_other_models_are_copied_as_before():
    model = ir.Model(ir.Graph([], [], nodes=[], name="plain"), ir_version=10)
    assert copy.copy(model).graph is model.graph


def test_a_blob_tensor_packs_narrow_types_and_checks_its_shape(ctx):
    values = np.array([1, -2, 3], ir.DataType.INT4.numpy())
    packed = BlobTensor(ctx.put(values))
    assert isinstance(packed, ir.TensorProtocol)
    assert (packed.dtype, packed.shape, packed.tobytes()) == (ir.DataType.INT4, [3], b"\xe1\x03")
    assert_array_equal(np.asarray(packed), values)
    with pytest.raises(ValueError, match="cannot hold"):
        BlobTensor(packed.blob, dtype=ir.DataType.INT4, shape=[5])


@pytest.mark.filterwarnings("ignore:Ignoring unknown external")  # From `ir.load`.
def test_weights_that_onnxruntime_saved_with_their_prepacked_form_load(ctx, tmp_path):
    options, path = onnxruntime.SessionOptions(), tmp_path / "packed.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    entry = options.add_session_config_entry
    entry("session.optimized_model_external_initializers_file_name", "packed.bin")
    entry("session.save_external_prepacked_constant_initializers", "1")
    onnxruntime.InferenceSession(dense().SerializeToString(), options)
    assert b"prepacked_0" in path.read_bytes()

    fold_file(ctx, path, tmp_path / "direct.onnx")
    save(load(ctx, path), tmp_path / "loaded.onnx")
    save(load(ctx, ir.load(path)), tmp_path / "given.onnx")
    for name in "direct.onnx", "loaded.onnx", "given.onnx":
        # Such an entry points into the old data file.
        assert b"prepacked" not in (tmp_path / name).read_bytes()
        assert_allclose(run(tmp_path / name), run(dense()), atol=1e-5)
