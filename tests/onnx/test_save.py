import errno
import itertools
import os
import resource
import signal

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper

import arena
from arena.onnx import BlobTensor, constants, load, save
from tests.onnx.builders import (
    dense,
    holding,
    matrix,
    model_of,
    run,
    tensor,
    weights,
    weights_everywhere,
    write,
)

both_layouts = pytest.mark.parametrize("external", [False, True], ids=["inline", "external"])
UNKNOWN = b"\xc2\x3e\x05later"  # Field 1000.


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def round_trip(ctx, proto, folder):
    save(load(ctx, write(proto, folder / "in.onnx")).clone(), folder / "out.onnx")
    return onnx.load(folder / "out.onnx")


@both_layouts
def test_weights_are_written_wherever_they_are(ctx, tmp_path, external):
    model = load(ctx, write(weights_everywhere(), tmp_path / "in.onnx"))
    files = save(model, tmp_path / "out.onnx", external_data=external)
    assert [file.name for file in files] == ["out.onnx", "out.onnx.data"][: 1 + external]
    assert (files[0].stat().st_size < 4096) == external
    onnx.checker.check_model(files[0], full_check=True)
    assert_array_equal(run(files[0]), run(weights_everywhere()))
    assert_array_equal(run(onnx.load(files[0])), run(weights_everywhere()))


@both_layouts
def test_the_layout_of_the_input_is_the_default(ctx, tmp_path, external):
    model = load(ctx, write(dense(), tmp_path / "in.onnx", "in.bin" if external else None))
    save(model.clone(), str(tmp_path / "out.onnx"))
    assert (tmp_path / "out.onnx.data").exists() == external


@both_layouts
def test_large_weights_are_aligned(ctx, tmp_path, external):
    arrays = [np.random.default_rng(i).integers(0, 256, 8192 + i, "u1") for i in range(130)]
    tensors = [tensor(f"w{i}", array) for i, array in enumerate(arrays)]
    model = load(ctx, write(holding(*tensors), tmp_path / "in.onnx"))
    written = save(model, tmp_path / "out.onnx", external_data=external)[-1].read_bytes()
    assert {written.index(array.tobytes()) % 64 for array in arrays} == {0}
    assert len(written) <= 1.01 * (tmp_path / "in.onnx").stat().st_size
    saved = onnx.load(tmp_path / "out.onnx").graph.initializer
    assert [t.raw_data for t in saved] == [t.raw_data for t in tensors]


def test_shapes_stay_inside_a_model_with_external_data(ctx, tmp_path):
    node = helper.make_node("Reshape", ["x", "shape"], ["y"])
    proto = model_of([node], [tensor("shape", [-1, 64])])
    save(load(ctx, write(proto, tmp_path / "in.onnx", "in.bin")), tmp_path / "out.onnx")
    assert_array_equal(run(tmp_path / "out.onnx"), run(proto))


@both_layouts
def test_the_output_may_be_the_input_again_and_again(ctx, tmp_path, external):
    path = write(dense(), tmp_path / "m.onnx", "m.onnx.data" if external else None)
    model = load(ctx, path)
    save(model, path)
    first = contents(tmp_path)
    save(model, path)
    save(load(ctx, path), path)
    assert contents(tmp_path) == first
    assert len(first) == 1 + external
    assert_array_equal(run(path), run(dense()))


def test_the_data_of_a_renamed_input_is_not_overwritten(ctx, tmp_path):
    model = load(ctx, write(dense(), tmp_path / "backup.onnx", "m.onnx.data"))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="is part of the model"):
        save(model, tmp_path / "m.onnx")
    assert contents(tmp_path) == before


@both_layouts
def test_plain_and_lazy_tensors_are_written_too(ctx, tmp_path, external):
    model = ir.load(write(dense(layers=3), tmp_path / "in.onnx", "in.bin"))
    model.graph.initializers["w0"].const_value = ir.tensor(weights(0))
    model.graph.initializers["w1"].const_value = BlobTensor(ctx.put(weights(1).T).T)
    (tmp_path / "elsewhere").mkdir()
    path, *_ = save(model, tmp_path / "elsewhere/out.onnx", external_data=external)
    assert_array_equal(run(path), run(dense(layers=3)))


def test_a_model_with_a_freed_weight_writes_nothing(ctx, tmp_path):
    model = load(ctx, write(dense(), tmp_path / "m.onnx"))
    before = contents(tmp_path)
    ctx.gc([])
    with pytest.raises(arena.StaleBlobError):
        save(model, tmp_path / "m.onnx")
    assert contents(tmp_path) == before


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from messages_in(child)


def test_metadata_doc_strings_and_unknown_operators_survive(ctx, tmp_path):
    proto = weights_everywhere()
    strings = helper.make_tensor("words", TensorProto.STRING, [2], [b"a\0", b"\xff" * 300])
    proto.graph.initializer.append(strings)
    proto.graph.node.append(helper.make_node("Mystery", ["words"], ["z"], domain="local", k=[1.5]))
    for message in list(messages_in(proto)):
        if hasattr(message, "doc_string"):
            message.doc_string = f"about a {type(message).__name__}"
        if hasattr(message, "metadata_props"):
            message.metadata_props.add(key="kind", value="é")
    proto.metadata_props.add(key="author", value="comes after kind")
    assert round_trip(ctx, proto, tmp_path) == proto


def test_an_unknown_field_survives_in_any_message(ctx, tmp_path):
    proto = weights_everywhere()
    proto.metadata_props.add(key="k", value="v")
    for message in list(messages_in(proto)):
        message.MergeFromString(UNKNOWN)
    save(load(ctx, write(proto, tmp_path / "in.onnx")), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == proto


def test_what_onnx_ir_cannot_hold_survives(ctx, tmp_path):
    def sparse(name):
        return helper.make_sparse_tensor(tensor(name, np.ones(2, "f4")), tensor("", [3, 5]), [64])

    score = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    scores = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, score))
    nodes = [
        helper.make_node("Constant", [], ["c"], sparse_value=sparse("c")),
        helper.make_node("Sum", ["x", "c", "s"], ["y"]),
        helper.make_node("ZipMap", ["y"], ["z"], domain="ai.onnx.ml", classlabels_int64s=range(64)),
        helper.make_node("Constant", [], ["bytes"], value_strings=[b"\xff", b"ok"]),
        helper.make_node("Constant", [], ["lookalike"], value_string="arena.opaque:00"),
    ]
    outputs = [matrix("y"), helper.make_value_info("z", scores)]
    proto = model_of(nodes, outputs=outputs, domains=["ai.onnx.ml"])
    proto.graph.sparse_initializer.append(sparse("s"))
    proto.training_info.add().algorithm.CopyFrom(dense().graph)
    assert round_trip(ctx, proto, tmp_path) == proto


def old_and_new(ctx, folder, external):
    """A model on disk, and one to replace it whose graph gives nonsense over the old weights."""
    (folder / "out").mkdir()
    path = write(dense(0, 2), folder / "out/m.onnx", "m.onnx.data" if external else None)
    return path, load(ctx, write(dense(5, 3), folder / "new.onnx"))


@pytest.mark.ci
@both_layouts
def test_a_save_killed_at_any_step_leaves_the_old_model_or_the_new(ctx, tmp_path, external):
    def die_at(step):
        calls = itertools.count()

        def fatal(function):
            def call(*args, **options):
                if next(calls) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **options)

            return call

        for name in "link", "replace", "rename", "unlink", "pwrite":
            setattr(os, name, fatal(getattr(os, name)))

    expected = {run(dense(0, 2)).tobytes(): "old", run(dense(5, 3)).tobytes(): "new"}
    seen = []
    for step in itertools.count():
        (tmp_path / str(step)).mkdir()
        path, _ = old_and_new(ctx, tmp_path / str(step), external)
        if (child := os.fork()) == 0:
            try:
                model = load(arena.Context(), tmp_path / str(step) / "new.onnx")
                die_at(step)
                save(model, path, external_data=external)
            finally:
                os._exit(0)
        killed = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        seen.append(expected[run(onnx.load(path)).tobytes()])
        save(load(ctx, path), path)
        assert not list(path.parent.glob("m.onnx.data.*"))
        if not killed:
            break
    assert seen == sorted(seen, reverse=True)
    assert (seen[0], seen[-1]) == ("old", "new")


@both_layouts
def test_any_later_save_clears_a_killed_ones_copy_unless_its_input_needs_it(
    ctx, tmp_path, external
):
    copy = tmp_path / "m.onnx.data.0123abcd.tmp"
    renamed = write(dense(), tmp_path / "renamed.onnx", copy.name)
    path, *_ = save(load(ctx, renamed), tmp_path / "m.onnx", external_data=external)
    assert_array_equal(run(renamed), run(dense()))
    renamed.unlink()
    save(load(ctx, path), path, external_data=external)
    assert not copy.exists()


def test_a_link_to_the_input_is_another_model_and_may_not_take_its_data(ctx, tmp_path):
    source = write(dense(), tmp_path / "in.onnx", "link.onnx.data")
    (tmp_path / "link.onnx").symlink_to(source)
    with pytest.raises(ValueError, match="is part of the model"):
        save(load(ctx, source), tmp_path / "link.onnx")


@pytest.mark.parametrize("failing", range(4))
def test_a_failed_rename_brings_back_the_old_files(ctx, tmp_path, monkeypatch, failing):
    path, model = old_and_new(ctx, tmp_path, external=True)
    before, calls, replace = contents(path.parent), itertools.count(), os.replace

    def unreliable(*args):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")
        replace(*args)

    monkeypatch.setattr(os, "replace", unreliable)
    with pytest.raises(OSError, match="Input/output"):
        save(model, path, external_data=True)
    assert contents(path.parent) == before


@both_layouts
@pytest.mark.parametrize("room", [0, 100, 20_000, 49_000])
def test_a_full_disk_leaves_the_old_files_and_nothing_else(ctx, tmp_path, external, room):
    path, model = old_and_new(ctx, tmp_path, external)
    before, limits = contents(path.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"m\.onnx"):
            save(model, path, external_data=external)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(path.parent) == before
    save(model, path, external_data=external)
    assert_array_equal(run(path), run(dense(5, 3)))


@pytest.mark.ci
def test_a_model_over_2_gib_gets_external_data(ctx, tmp_path):
    model = load(ctx, write(holding(tensor("w", weights(0))), tmp_path / "in.onnx"))
    row = weights(1, (1 << 16,))
    huge = BlobTensor(ctx.put(row).broadcast_to((8200, 1 << 16)))
    model.graph.initializers.add(ir.Value(name="huge", const_value=huge))
    with pytest.raises(ValueError, match="over 2 GiB"):
        save(model, tmp_path / "out.onnx", external_data=False)
    path, data = save(model, tmp_path / "out.onnx")
    loaded = constants(load(ctx, path))
    data.unlink()
    assert_array_equal(loaded["huge"][-1].numpy(), row)
    assert_array_equal(loaded["w"].numpy(), weights(0))


def test_a_model_that_another_writer_saves_meanwhile_is_never_mixed_in(ctx, tmp_path, monkeypatch):
    path, replace = tmp_path / "out.onnx", os.replace
    answers = [run(dense(seed)) for seed in (0, 7)]

    def checked_replace(source, target):
        replace(source, target)
        assert any(np.array_equal(run(path), answer) for answer in answers)

    def overtake(done, total):
        if not path.exists():
            save(load(ctx, dense(7)), path, external_data=True)
            monkeypatch.setattr(os, "replace", checked_replace)

    save(load(ctx, dense(0)), path, external_data=True, progress=overtake)
    assert_array_equal(run(path), answers[0])
    assert sorted(os.listdir(tmp_path)) == ["out.onnx", "out.onnx.data"]
