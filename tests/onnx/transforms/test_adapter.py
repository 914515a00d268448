"""Deltas reach the right weights, or nothing changes. `test_peft` asks the real library."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, helper

import arena
from arena.onnx import constants, merge_adapter
from tests.onnx.builders import FLOAT, X, model_of, tensor, weights
from tests.onnx.transforms.support import outputs, refused, write_adapter

node, info = helper.make_node, helper.make_tensor_value_info
Q, K = "layers.0.q", "layers.1.q"
SQUARE = {Q: (64, 64)}


def layers(style="named", modules=(Q, K), seeds=(0, 1)):
    """Linear layers in a row, as one of the exporters would write them."""
    nodes, tensors = [], []
    names = ["x", *(f"h{i}" for i in range(1, len(modules))), "y"]
    for i, (module, seed) in enumerate(zip(modules, seeds, strict=True)):
        w, name = weights(seed), f"model.{module}.weight"
        operand = {"named": f"t{i}", "script": f"onnx::MatMul_{i}", "dynamo": f"val_{i}"}
        product = node("MatMul", [names[i], operand.get(style, name)], [names[i + 1]])
        if style == "named":
            nodes.append(node("Transpose", [name], [f"t{i}"]))
        elif style == "gemm":
            product = node("Gemm", product.input, product.output, transB=1)
        elif style == "script":
            product.name = "/model/{}/{}/MatMul".format(*module.rsplit(".", 1))
        elif style == "dynamo":
            scopes = repr(["", "model", f"model.{module}", "linear"])
            product.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
        is_as_saved = style in ("named", "gemm")
        tensors.append(tensor(name, w) if is_as_saved else tensor(product.input[1], w.T))
        nodes.append(product)
    return model_of(nodes, tensors)


def assert_computes(model, *matrices):
    expected = np.linalg.multi_dot([X["x"], *(matrix.T for matrix in matrices)])
    assert_allclose(outputs(model, X)[0], expected, atol=2e-5)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "adapter"


@pytest.mark.parametrize("style", ["named", "gemm", "conv1d", "script", "dynamo"])
def test_a_square_weight_is_found_and_turned_the_right_way(ctx, load, folder, style):
    model = load(layers(style))
    deltas = write_adapter(folder, SQUARE, lora_alpha=8, fan_in_fan_out=style == "conv1d")
    merge_adapter(model, folder, scale=0.25)
    assert ctx.stats().live_bytes < 1024
    ctx.gc(model)
    assert_computes(model, weights(0) + 0.5 * deltas[Q], weights(1))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_patterns_and_rslora_set_each_modules_scale(load, folder, dtype):
    patterns = {
        "rank_pattern": {r"1\.q": 16, "q": 4},
        "alpha_pattern": {"^layers.0.q": 3, "s.1.q": 9},
    }
    shapes = {Q: (64, 64, 4), K: (64, 64, 16)}
    deltas = write_adapter(folder, shapes, dtype=dtype, r=2, use_rslora=True, **patterns)
    model = load(layers())
    merge_adapter(model, folder)
    assert_computes(model, weights(0) + 1.5 * deltas[Q], weights(1) + deltas[K])


def test_adapters_merge_in_turn_and_a_clone_keeps_its_weights(load, folder, tmp_path):
    first, second = write_adapter(folder, SQUARE), write_adapter(tmp_path / "b", SQUARE, seed=1)
    base = load(layers("script"))
    model = base.clone()
    merge_adapter(model, folder)
    arena.onnx.fold(model)
    merge_adapter(model, str(tmp_path / "b" / "adapter_config.json"), scale=-1)
    assert_computes(model, weights(0) + first[Q] - second[Q], weights(1))
    assert_computes(base, weights(0), weights(1))


def test_a_default_and_a_float16_weight_keep_their_form(load, folder):
    proto = layers("gemm")
    proto.graph.input.append(info(f"model.{Q}.weight", FLOAT, [64, 64]))
    proto.graph.initializer[1].CopyFrom(tensor(f"model.{K}.weight", weights(1).astype("f2")))
    proto.graph.node[1].input[1] = "wide"
    proto.graph.node.insert(0, node("Cast", [f"model.{K}.weight"], ["wide"], to=FLOAT))
    model, deltas = load(proto), write_adapter(folder, SQUARE | {K: (64, 64)})
    merge_adapter(model, folder)
    half = constants(model)[f"model.{K}.weight"].numpy()
    assert len(model.graph.inputs) == 2 and half.dtype == np.float16
    assert_allclose(half, weights(1) + deltas[K], atol=1e-3)
    assert_computes(model, weights(0) + deltas[Q], half)


@pytest.mark.parametrize("module", [Q, K])
def test_weights_that_were_merely_equal_part_again(load, folder, module):
    proto = layers("script", seeds=(0, 0))
    del proto.graph.initializer[1]
    proto.graph.node.insert(0, node("Identity", ["onnx::MatMul_0"], ["onnx::MatMul_1"]))
    model, deltas = load(proto), write_adapter(folder, {module: (64, 64)})
    merge_adapter(model, folder)
    assert_computes(model, *(weights(0) + deltas.get(each, 0) for each in (Q, K)))


@pytest.mark.parametrize("style", ["script", "dynamo"])
def test_one_weight_for_two_layers_is_refused(ctx, load, folder, style):
    proto = layers(style, seeds=(0, 0))
    proto.graph.node[1].input[1] = proto.graph.initializer[0].name
    model = load(proto)
    write_adapter(folder, SQUARE)
    with refused(ctx, model, ValueError, f"serves both 'model.{Q}' and 'model.{K}'"):
        merge_adapter(model, folder)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_second_call_is_told_from_another_module(load, folder, seed):
    model = load(layers("script", (Q, f"{Q}_1"), (0, seed)))
    merged = weights(0) + write_adapter(folder, SQUARE)[Q]
    merge_adapter(model, folder)
    assert_computes(model, merged, weights(1) if seed else merged)


@pytest.mark.parametrize("module", ["embed", "head"])
def test_a_tied_table_and_the_exporters_copy_of_it_change_together(load, folder, module):
    table, ids = weights(0, (100, 64)), np.array([1, 99])
    nodes = [node("Gather", ["embed.weight", "ids"], ["rows"])]
    nodes.append(node("MatMul", ["rows", "onnx::MatMul_1"], ["y"], name="/head/MatMul"))
    tensors = [tensor("embed.weight", table), tensor("onnx::MatMul_1", table.T)]
    interface = [info("ids", TensorProto.INT64, [2])], [info("y", FLOAT, [2, 100])]
    model = load(model_of(nodes, tensors, *interface))
    delta = write_adapter(folder, {module: (64, 100) if module == "embed" else (100, 64)})[module]
    merge_adapter(model, folder)
    table += delta.T if module == "embed" else delta
    assert_allclose(outputs(model, {"ids": ids})[0], table[ids] @ table.T, atol=1e-5)


@pytest.mark.parametrize(
    "shapes, cause",
    [
        ({"layers.2.q": (64, 64)}, r"'layers.2.q' has no weight.*'model.layers.0.q'"),
        ({"ayers.0.q": (64, 64)}, "'ayers.0.q' has no weight"),
        ({"q": (64, 64)}, "'q' fits several weights: 'model.layers.0.q', 'model.layers.1.q'"),
        ({f"big.model.{K}": (64, 64)}, f"both fit 'model.{K}'"),
        ({Q: (64, 32)}, rf"'{Q}' has a delta of \[64, 32\]"),
        ({Q: (64, 64, 2)}, "has rank 2, and the configuration says 4"),
    ],
)
def test_a_delta_that_does_not_fit_merges_nothing(ctx, load, folder, shapes, cause):
    model = load(layers())
    write_adapter(folder, {K: (64, 64)} | shapes)
    with refused(ctx, model, ValueError, cause):
        merge_adapter(model, folder)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"use_dora": True}, "use_dora.*DoRA"),
        ({"modules_to_save": ["score"]}, "modules_to_save.*'score'"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changed base"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"use_rslora": "false"}, "true or false"),
        ({"alpha_pattern": {"(": 1}}, "broken pattern"),
        ({"extra": {f"base_model.model.{Q}.base_layer.bias": np.ones(64)}}, "base_layer.bias"),
        ({"extra": {f"base_model.model.{K}.lora_A.weight": np.ones((4, 64))}}, "needs.*lora_B"),
        ({"extra": {"attn.base_layer.out_proj.lora_A.weight": np.ones(1)}}, "MultiheadAttention"),
        ({"dtype": "i1"}, "is int8"),
    ],
)
def test_what_is_more_than_deltas_is_refused_by_name(ctx, load, folder, options, cause):
    model = load(layers())
    write_adapter(folder, SQUARE, **options)
    with refused(ctx, model, arena.FormatError, cause):
        merge_adapter(model, folder)


@pytest.mark.parametrize("style", ["named", "script"])
def test_a_quantised_base_is_refused(ctx, load, folder, style):
    model = load(layers(style))
    arena.onnx.quantize(model, 8)
    write_adapter(folder, SQUARE)
    with refused(ctx, model, ValueError, f"'{Q}'.*already quantised"):
        merge_adapter(model, folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_as_windows_saves_it(load, folder, encoding):
    deltas, config = write_adapter(folder, SQUARE), folder / "adapter_config.json"
    text = json.dumps(json.loads(config.read_text()) | {"r": 4.0, "rank_pattern": None}, indent=1)
    config.write_text(text, encoding, newline="\r\n")
    model = load(layers())
    merge_adapter(model, folder)
    assert_computes(model, weights(0) + deltas[Q], weights(1))


def test_a_wrong_folder_says_what_to_do(ctx, load, folder):
    model = load(layers())
    with refused(ctx, model, FileNotFoundError, "a folder that PEFT saved"):
        merge_adapter(model, folder)
    write_adapter(folder, SQUARE)
    with refused(ctx, model, ValueError, "finite"):
        merge_adapter(model, folder, scale=float("inf"))
    with refused(ctx, model, arena.FormatError, "Did you mean.*adapter'"):
        merge_adapter(model, folder.parent)
    (folder / "adapter_config.json").write_text("{")
    with refused(ctx, model, arena.FormatError, "adapter_config.json is not valid JSON.*line 1"):
        merge_adapter(model, folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with refused(ctx, model, arena.FormatError, "is a pickle.*safe_serialization"):
        merge_adapter(model, folder)
