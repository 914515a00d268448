"""`load` of a model that is no file."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arena
from arena.onnx import constants, fold, load, save, session
from tests.onnx.builders import X, dense, run, weights, weights_everywhere, write

FORMS = {
    "bytes": lambda proto: proto.SerializeToString(),
    "bytearray": lambda proto: bytearray(proto.SerializeToString()),
    "message": lambda proto: proto,
    "onnx_ir": ir.serde.deserialize_model,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_weight_becomes_a_blob_and_the_given_model_stays_as_it_was(ctx, tmp_path, form):
    given = FORMS[form](weights_everywhere())
    before = str(given)
    model = load(ctx, given)
    assert ctx.stats().live_blobs == len(constants(model)) == 5
    fold(model)
    ctx.gc([model])
    assert save(model, tmp_path / "m.onnx") == (tmp_path / "m.onnx",)
    assert_allclose(run(tmp_path / "m.onnx"), run(weights_everywhere()), atol=1e-5)
    assert str(given) == before


def test_external_tensors_of_an_onnx_ir_model_are_mapped(ctx, tmp_path):
    model = load(ctx, ir.load(write(dense(), tmp_path / "m.onnx", "weights.bin")))
    assert ctx.stats().live_bytes == 0
    assert_array_equal(constants(model)["w1"].numpy(), weights(1))


def test_a_message_cannot_say_where_its_external_data_is(ctx, tmp_path):
    path = write(dense(), tmp_path / "m.onnx", "weights.bin")
    with pytest.raises(arena.FormatError, match=r"'weights.bin'.* Load the file"):
        load(ctx, onnx.load(path, load_external_data=False))


def test_damage_is_refused_and_leaves_no_blob(ctx):
    short = dense()
    short.graph.initializer[1].raw_data = bytes(2000)
    for given, cause in (
        (short, "'w1' has 2000 bytes"),
        (dense().SerializeToString()[:-9], "truncated"),
        (onnx.ModelProto(), "empty"),
    ):
        with pytest.raises(arena.FormatError, match=cause):
            load(ctx, given)
        assert ctx.stats().live_blobs == 0
    with pytest.raises(TypeError, match="not GraphProto"):
        load(ctx, dense().graph)


def test_fields_of_a_newer_onnx_survive(ctx, tmp_path):
    given, unknown = dense(), b"\xf8\x7f\x01"
    for message in given, given.graph, given.graph.initializer[0]:
        message.MergeFromString(unknown)
    save(load(ctx, given), tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    for message in saved, saved.graph, saved.graph.initializer[0]:
        assert message.SerializeToString().endswith(unknown)


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore")
def test_what_torch_exports_is_folded_and_run(ctx):
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).eval()
    x = torch.from_numpy(X["x"])
    expected = module(x).detach().numpy()
    program = torch.onnx.export(module, (x,), input_names=["x"], dynamo=True, optimize=False)
    model = load(ctx, program)
    with torch.no_grad():
        module[0].weight.zero_()  # The arena has a copy of its own.
    fold(model)
    assert_allclose(session(model).run(None, X)[0], expected, atol=1e-5)
    assert np.any(expected)
