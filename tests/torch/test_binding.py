"""Binding, on graphs that are written here as the exporter would: none of this needs torch."""

import dataclasses
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import helper
from safetensors.numpy import save_file

import arena
from arena._graph.weightless import METADATA_KEY, Manifest, Pretrained
from arena.cli import main

WIDTH = 128
X = np.random.default_rng(0).standard_normal((3, WIDTH), "f4")
LAYERS = ["layers.0.weight", "layers.1.weight"]
CONFIG = {"model_type": "toy", "act": "none", "rope_theta": 100.0}
RULES = {"model_type": "toy", "section": "", "sections": []}
RULES["spellings"] = [
    {
        "accepted": {"act": ["none"], "rope_theta": [100.0], "rope_scaling": [None]},
        "required": ["rope_theta"],
    }
]


def pretrained(path=""):
    return [Pretrained(path, "body", [r"\.mask$"], RULES)]


def weights(names, seed=0, dtype="f4"):
    random = np.random.default_rng(seed)
    return {x: (random.standard_normal((WIDTH, WIDTH)) / 11).astype(dtype) for x in names}


def expected(*matrices):
    return np.linalg.multi_dot([X, *(matrix.astype("f4").T for matrix in matrices)])


@pytest.fixture
def graph(tmp_path):
    def write(names=LAYERS, **fields):
        def info(name, rows):
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [rows, WIDTH])

        values = ["x", *(f"y{index}" for index in range(len(names)))]
        nodes = [
            helper.make_node("Gemm", [before, name], [after], transB=1)
            for before, name, after in zip(values, names, values[1:], strict=False)
        ]
        inputs = [info("x", "batch"), *(info(name, WIDTH) for name in names)]
        body = helper.make_graph(nodes, "net", inputs, [info(values[-1], "batch")])
        model = helper.make_model(body, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
        manifest = dataclasses.replace(Manifest(names, [], [], {}, {}, [], []), **fields)
        helper.set_model_props(model, {METADATA_KEY: manifest.to_json()})
        onnx.save(model, tmp_path / "graph.onnx")
        return tmp_path / "graph.onnx"

    return write


@pytest.fixture
def checkpoint(tmp_path):
    def write(tensors, config=None, name="checkpoint"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        if config:
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    return write


@pytest.fixture
def answer(ctx):
    def run(path, source):
        model = arena.onnx.load(ctx, path)
        arena.onnx.bind(model, source)
        return arena.onnx.session(model).run(None, {"x": X})[0]

    return run


def assert_gives(found, *matrices):
    assert_allclose(found, expected(*matrices), atol=1e-4)


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", ml_dtypes.bfloat16])
def test_any_float_binds_and_stays_in_its_file(ctx, graph, checkpoint, dtype):
    tensors = weights(LAYERS, dtype=dtype)
    model = arena.onnx.load(ctx, graph())
    arena.onnx.bind(model, checkpoint(tensors))
    assert ctx.stats().resident_bytes < WIDTH * WIDTH
    assert [*model.graph.initializers] == LAYERS
    assert_gives(arena.onnx.session(model).run(None, {"x": X})[0], *tensors.values())


def test_shards_bind(graph, answer, tmp_path):
    tensors = weights(LAYERS)
    files = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(LAYERS, 1)}
    for name, file in files.items():
        save_file({name: tensors[name]}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_gives(answer(graph(), tmp_path), *tensors.values())


@pytest.mark.parametrize(
    ("ours", "models", "theirs", "others"),
    [
        ("net.", [], "", []),
        ("", [], "module.", []),
        ("", [], "backbone.", ["head.weight"]),
        ("", [], "", ["classifier.0.weight", "aux_head.weight", "pre_classifier.weight"]),
        ("", pretrained(), "body.", ["vocab_projector.weight", "body.layers.0.mask"]),
        ("body.", pretrained(), "", ["final.weight"]),
        ("model.body.", pretrained("model"), "body.", ["body.pooling.weight"]),
        ("", pretrained(), "body.encoder.", ["body.decoder.blocks.0.weight"]),
    ],
)
def test_a_prefix_and_an_unused_head_may_differ(
    graph, checkpoint, answer, ours, models, theirs, others
):
    tensors = weights(theirs + name for name in LAYERS)
    path = graph([ours + name for name in LAYERS], models=models)
    assert_gives(answer(path, checkpoint(tensors | weights(others), CONFIG)), *tensors.values())


@pytest.mark.parametrize("models", [[], pretrained()], ids=["plain", "transformers"])
@pytest.mark.parametrize(
    "extra", ["layers.2.weight", "layers.1.bias", "layers.0.weight_scale", "layers.0.head.weight"]
)
def test_an_extra_layer_is_refused(graph, checkpoint, answer, extra, models):
    with pytest.raises(arena.FormatError, match=f"graph lacks: '{extra}'"):
        answer(graph(models=models), checkpoint(weights([*LAYERS, extra]), CONFIG))


@pytest.mark.parametrize("extra", ["fc3.weight", "fc.weight", "norm.weight", "2.weight", "scale"])
def test_what_may_be_a_layer_of_a_plain_module_is_no_head(graph, checkpoint, answer, extra):
    names = ["fc1.weight", "fc2.weight"]
    with pytest.raises(arena.FormatError, match=f"graph lacks: '{extra}'"):
        answer(graph(names), checkpoint(weights([*names, extra])))


@pytest.mark.parametrize("extra", ["pre_logits.fc.weight", "conv_head.weight", "cls_token"])
def test_what_feeds_the_graphs_head_is_no_head(graph, checkpoint, answer, extra):
    names = ["body.weight", "head.weight"]
    with pytest.raises(arena.FormatError, match=f"graph lacks: '{extra}'"):
        answer(graph(names), checkpoint(weights([*names, extra])))


def test_an_unused_head_may_lie_beside_a_used_one(graph, checkpoint, answer):
    tensors = weights(["body.layer.weight", "cls.words.weight"])
    folder = checkpoint(tensors | weights(["cls.order.weight"]), CONFIG)
    assert_gives(answer(graph([*tensors], models=pretrained()), folder), *tensors.values())


def test_two_parts_that_both_fit_are_refused(graph, checkpoint, answer):
    tensors = weights(part + name for part in ("query.", "passage.") for name in LAYERS)
    with pytest.raises(arena.FormatError, match="fits in two ways"):
        answer(graph(models=pretrained()), checkpoint(tensors, CONFIG))


def test_names_that_saving_shifts_are_not_mixed(graph, checkpoint, answer):
    saved_as = {"norm1.weight": "norm0.weight", "norm2.weight": "norm1.weight"}
    path = graph([*saved_as], saved_as=saved_as)
    for names in saved_as, saved_as.values():
        tensors = weights(names)
        assert_gives(answer(path, checkpoint(tensors)), *tensors.values())


def test_old_names_bind(graph, checkpoint, answer):
    path = graph(["a.weight", "b.bias", "c.parametrizations.weight.original1"], models=pretrained())
    tensors = weights(["a.gamma", "b.beta", "c.weight_v"])
    assert_gives(answer(path, checkpoint(tensors, CONFIG)), *tensors.values())


def test_an_encoder_alone_finds_the_table_that_it_shares(graph, checkpoint, answer):
    path = graph(["embed_tokens.weight", "layers.0.weight"], models=pretrained())
    tensors = weights(["body.shared.weight", "body.encoder.layers.0.weight"])
    assert_gives(answer(path, checkpoint(tensors, CONFIG)), *tensors.values())


def test_an_optional_buffer_is_zeros_only_if_it_is_left_out(graph, checkpoint, answer):
    path, tensors = graph(zeros=LAYERS[1:]), weights(LAYERS)
    assert_gives(answer(path, checkpoint(tensors)), *tensors.values())
    assert not answer(path, checkpoint(weights(LAYERS[:1]))).any()


@pytest.mark.parametrize("ties", [{"ties": [LAYERS]}, {"tied_to": {LAYERS[1]: LAYERS[0]}}])
@pytest.mark.parametrize("saved", [LAYERS[:1], LAYERS[1:], LAYERS])
def test_a_tied_weight_is_one_constant(ctx, graph, checkpoint, ties, saved):
    (matrix,) = weights(["tied"]).values()
    model = arena.onnx.load(ctx, graph(**ties))
    arena.onnx.bind(model, checkpoint(dict.fromkeys(saved, matrix)))
    assert len(model.graph.initializers) == 1
    assert_gives(arena.onnx.session(model).run(None, {"x": X})[0], matrix, matrix)


def test_only_transformers_lets_a_checkpoint_undo_a_tie(graph, checkpoint, answer):
    folder = checkpoint(tensors := weights(LAYERS))
    assert_gives(answer(graph(tied_to={LAYERS[1]: LAYERS[0]}), folder), *tensors.values())
    with pytest.raises(arena.FormatError, match="differ, and are one weight"):
        answer(graph(ties=[LAYERS]), folder)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (None, "lacks 'layers.1.weight'"),
        (np.zeros((2, WIDTH), "f4"), r"'layers.1.weight' is \[2, 128\], where .* \[128, 128\]"),
        (np.zeros((WIDTH, WIDTH), "i1"), "'layers.1.weight' is int8"),
        (np.zeros((WIDTH, WIDTH), ml_dtypes.float8_e4m3fn), "'layers.1.weight' is float8"),
    ],
)
def test_a_wrong_weight_is_named_and_the_model_stays(ctx, graph, checkpoint, second, message):
    tensors = weights(LAYERS[:1]) | ({} if second is None else {LAYERS[1]: second})
    model = arena.onnx.load(ctx, graph())
    with pytest.raises(arena.FormatError, match=message):
        arena.onnx.bind(model, checkpoint(tensors))
    arena.onnx.bind(model, checkpoint(weights(LAYERS), name="right"))
    assert [value.name for value in model.graph.inputs] == ["x"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (CONFIG | {"act": "relu"}, 'act is "relu", where the graph has "none"'),
        (CONFIG | {"model_type": "other"}, "model_type"),
        ({"model_type": "toy"}, "rope_theta is left at its default"),
        (CONFIG | {"rope_parameters": {"rope_theta": 5}}, "rope_theta is 5"),
        (CONFIG | {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        (None, "no config.json"),
    ],
)
def test_another_configuration_is_refused(graph, checkpoint, answer, config, message):
    with pytest.raises(arena.FormatError, match=message):
        answer(graph(models=pretrained()), checkpoint(weights(LAYERS), config))


def test_a_file_is_checked_against_the_configuration_beside_it(graph, checkpoint, answer):
    path, tensors = graph(models=pretrained()), weights(LAYERS)
    assert_gives(answer(path, checkpoint(tensors) / "model.safetensors"), *tensors.values())
    with pytest.raises(arena.FormatError, match="act is"):
        answer(path, checkpoint(tensors, CONFIG | {"act": "relu"}) / "model.safetensors")


def test_a_graph_that_has_weights_takes_no_checkpoint(ctx, graph, checkpoint):
    model, folder = arena.onnx.load(ctx, graph()), checkpoint(weights(LAYERS))
    arena.onnx.bind(model, folder)
    with pytest.raises(arena.FormatError, match=r"another exporter.*arena\.torch\.export"):
        arena.onnx.bind(model, folder)


def test_every_tool_says_that_the_weights_are_missing(ctx, graph, tmp_path, capsys):
    model = arena.onnx.load(ctx, path := graph())
    for call in (
        lambda: arena.onnx.fold(model),
        lambda: arena.onnx.quantize(model, bits=8),
        lambda: arena.onnx.specialize(model, dims={"batch": 1}),
        lambda: arena.onnx.session(model),
        lambda: arena.onnx.verify(model, model),
        lambda: arena.onnx.constants(model),
        lambda: arena.onnx.fold_file(ctx, path, tmp_path / "out.onnx"),
        lambda: arena.jit.Loader(tmp_path / "store").compile(path),
    ):
        with pytest.raises(ValueError, match=r"no weights.*'layers\.0\.weight'.*weights="):
            call()
    out = ["-o", str(tmp_path / "out.safetensors")]
    for command in ["plan"], ["inspect"], ["fold", *out], ["export", *out]:
        assert main([*command, str(path)]) != 0
        assert "no weights" in capsys.readouterr().err
    with pytest.raises(Exception, match=r"layers\.0\.weight"):
        onnxruntime.InferenceSession(path).run(None, {"x": X})


def test_the_key_has_the_checkpoints_content_and_not_its_place(graph, checkpoint, tmp_path):
    path, loader = graph(models=pretrained()), arena.jit.Loader(tmp_path / "store")
    for name, seed, is_hit in ("a", 0, False), ("b", 0, True), ("a", 1, False):
        tensors = weights(LAYERS, seed)
        variant = loader.compile(path, weights=checkpoint(tensors, CONFIG, name))
        assert variant.cached == is_hit
        assert_gives(variant.session().run(None, {"x": X})[0], *tensors.values())
    with pytest.raises(arena.FormatError, match="act is"):
        loader.compile(path, weights=checkpoint(tensors, CONFIG | {"act": "relu"}, "a"))


def test_bfloat16_is_not_widened_in_the_store(graph, checkpoint, tmp_path):
    tensors = weights(LAYERS, dtype=ml_dtypes.bfloat16)
    loader = arena.jit.Loader(tmp_path / "store")
    variant = loader.compile(graph(), weights=checkpoint(tensors), kernels="arena")
    assert_gives(variant.session().run(None, {"x": X})[0], *tensors.values())
    sizes = [file.stat().st_size for file in variant.path.parent.iterdir()]
    assert 2 * WIDTH * WIDTH <= max(sizes) < 3 * WIDTH * WIDTH


def test_the_commands_take_weights_and_need_no_torch(graph, checkpoint, tmp_path):
    tensors = weights(LAYERS)
    given = [str(graph()), "--weights", str(checkpoint(tensors))]
    assert main(["fold", *given, "--verify", "-o", str(tmp_path / "out.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    assert_gives(session.run(None, {"x": X})[0], *tensors.values())
    command = ["compile", *given, "--store", str(tmp_path / "store")]
    assert main(command) == 0
    hit = f"from arena.cli import main; assert main({command}) == 0; import sys; "
    hit += "assert not {'onnx', 'torch'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", hit], check=True)
