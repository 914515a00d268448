"""Deltas reach the right weights, or nothing changes. `test_peft` asks the real library."""

import json

import ml_dtypes
import numpy as np
import onnx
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
            record = f"linear(%x, %p_{name.replace('.', '_')})"
            product.metadata_props.add(key="pkg.torch.onnx.fx_node", value=record)
        is_as_saved = style in ("named", "gemm")
        tensors.append(tensor(name, w) if is_as_saved else tensor(product.input[1], w.T))
        nodes.append(product)
    return model_of(nodes, tensors)


def assert_computes(model, *matrices):
    expected = np.linalg.multi_dot([X["x"], *(matrix.T for matrix in matrices)])
    assert_allclose(outputs(model, X)[0], expected, atol=2e-5)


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
def test_two_layers_with_one_weight_are_parted(load, folder, tmp_path, style):
    proto = layers(style, seeds=(0, 0))
    proto.graph.node[1].input[1] = proto.graph.initializer[0].name
    model = load(proto)
    first, second = write_adapter(folder, SQUARE), write_adapter(tmp_path / "b", SQUARE, seed=1)
    merge_adapter(model, folder)
    merge_adapter(model, tmp_path / "b")
    assert_computes(model, weights(0) + first[Q] + second[Q], weights(0))


def test_one_weight_for_nodes_of_no_known_module_is_refused(ctx, load, folder):
    proto = layers("gemm")
    proto.graph.node[1].input[1] = f"model.{Q}.weight"
    model = load(proto)
    write_adapter(folder, SQUARE)
    with refused(ctx, model, ValueError, "does not say which modules"):
        merge_adapter(model, folder)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_second_call_is_told_from_another_module(load, folder, seed):
    model = load(layers("script", (Q, f"{Q}_1"), (0, seed)))
    merged = weights(0) + write_adapter(folder, SQUARE)[Q]
    merge_adapter(model, folder)
    assert_computes(model, merged, weights(1) if seed else merged)


TABLE, IDS = weights(0, (100, 64)), {"ids": np.array([1, 99])}


def tied(is_copied):
    """A table, and an output layer that reads it or the exporter's transposed copy of it."""
    nodes = [node("Gather", ["embed.weight", "ids"], ["rows"], name="/embed/Gather")]
    tensors = [tensor("embed.weight", TABLE)]
    if is_copied:
        tensors.append(tensor("onnx::MatMul_1", TABLE.T))
    else:
        nodes.append(node("Transpose", ["embed.weight"], ["onnx::MatMul_1"]))
    nodes.append(node("MatMul", ["rows", "onnx::MatMul_1"], ["y"], name="/head/MatMul"))
    interface = [info("ids", TensorProto.INT64, [2])], [info("y", FLOAT, [2, 100])]
    return model_of(nodes, tensors, *interface)


def assert_ends(model, table, head):
    assert_allclose(outputs(model, IDS)[0], table[IDS["ids"]] @ head.T, atol=1e-5)


@pytest.mark.parametrize("is_copied", [False, True])
def test_a_delta_changes_only_its_own_end_of_a_tied_table(load, folder, tmp_path, is_copied):
    model = load(tied(is_copied))
    head = TABLE + write_adapter(folder, {"head": (100, 64)})["head"]
    merge_adapter(model, folder)
    assert_ends(model, TABLE, head)
    table = TABLE + write_adapter(tmp_path / "b", {"embed": (64, 100)})["embed"].T
    merge_adapter(model, tmp_path / "b")
    assert_ends(model, table, head)


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("modules_to_save", [None, ["embed"]])
def test_a_saved_table_is_tied_unless_peft_copied_it(load, folder, is_copied, modules_to_save):
    model, table = load(tied(is_copied)), weights(1, TABLE.shape)
    write_adapter(folder, {}, extra={"embed.weight": table}, modules_to_save=modules_to_save)
    merge_adapter(model, folder)
    assert_ends(model, table, TABLE if modules_to_save else table)


def test_a_table_that_was_saved_untrained_stays_one_tensor(load, folder):
    model = load(tied(is_copied=False))
    write_adapter(folder, {}, extra={"embed.weight": TABLE, "head.weight": TABLE})
    merge_adapter(model, folder)
    assert [*constants(model)] == ["embed.weight"]


@pytest.mark.parametrize(
    "saved, cause",
    [
        ({"embed.weight": weights(1, (104, 64))}, r"'embed.weight' is \[104, 64\].*vocabulary"),
        ({"head.bias": np.ones(100, "f4")}, "'head.bias' has no weight"),
        ({"embed.weight": TABLE, "other.weight": 2 * TABLE}, "'other.weight' is not in the model"),
    ],
)
def test_a_saved_tensor_with_no_place_is_refused_by_name(ctx, load, folder, saved, cause):
    model = load(tied(is_copied=False))
    write_adapter(folder, {}, extra=saved)
    with refused(ctx, model, ValueError, cause):
        merge_adapter(model, folder)


HALVES = {f"model.{half}.{Q}": (64, 64) for half in ("encoder", "decoder")}


@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_a_root_picks_the_half_that_was_exported(ctx, load, folder, half):
    model, deltas = load(layers()), write_adapter(folder, HALVES)
    with refused(ctx, model, ValueError, "adapter_root.*'model.decoder', 'model.encoder'"):
        merge_adapter(model, folder)
    with refused(ctx, model, ValueError, "no module lies under the root 'model.encode'"):
        merge_adapter(model, folder, root="model.encode")
    merge_adapter(model, folder, root=f"model.{half}")
    assert_computes(model, weights(0) + deltas[f"model.{half}.{Q}"], weights(1))


def test_a_root_leaves_out_nothing_that_was_exported_with_it(ctx, load, folder):
    model = load(layers(modules=(f"model.decoder.{Q}", "head")))
    deltas = write_adapter(folder, HALVES | {"head": (64, 64)})
    with refused(ctx, model, ValueError, "the model's names say 'model.decoder'"):
        merge_adapter(model, folder, root="model.encoder")
    merge_adapter(model, folder, root="model.decoder")
    assert_computes(model, weights(0) + deltas[f"model.decoder.{Q}"], weights(1) + deltas["head"])


@pytest.mark.parametrize(
    "ours, theirs, is_saved",
    [("fc", "head", False), ("fc", "head", True), (f"enc.{K}", f"model.encoder.{K}", False)],
)
def test_a_root_leaves_out_nothing_that_a_wrapper_renamed(
    ctx, load, folder, tmp_path, ours, theirs, is_saved
):
    proto, inside = layers(modules=(f"decoder.{Q}", ours)), {f"model.decoder.{Q}": (64, 64)}
    onnx.save(proto, path := tmp_path / "model.onnx")
    write_adapter(folder, inside)
    with arena.jit.Loader(tmp_path / "store") as loader:
        variant = loader.compile(path, adapters=[folder], adapter_root="model.decoder")
    if is_saved:
        write_adapter(folder, inside, extra={f"{theirs}.weight": weights(2)})
    else:
        write_adapter(folder, inside | {theirs: (64, 64)})
    with pytest.raises(ValueError, match="no slot"):
        variant.adapter(folder)
    with refused(ctx, model := load(proto), ValueError, f"may be the model's 'model.{ours}'"):
        merge_adapter(model, folder, root="model.decoder")


def test_a_root_spares_a_module_that_the_export_never_calls(ctx, load, folder):
    """A decoder that is given its cache has no use for the key layer of its cross-attention."""
    model = load(layers(modules=("own.k", "cross.q")))
    deltas = write_adapter(folder, {f"decoder.{x}": (64, 64) for x in ("own.k", "cross.k")})
    merge_adapter(model, folder, root="decoder")
    assert_computes(model, weights(0) + deltas["decoder.own.k"], weights(1))
    write_adapter(folder, {f"decoder.{x}": (64, 64) for x in ("own.k", "other.k")})
    with refused(ctx, model, ValueError, "'decoder.other.k' has no weight"):
        merge_adapter(model, folder, root="decoder")
    model = load(layers(modules=("own.k", "cross.q", "cross.k.inner"), seeds=(0, 1, 2)))
    write_adapter(folder, {f"decoder.{x}": (64, 64) for x in ("own.k", "cross.k")})
    with refused(ctx, model, ValueError, "'decoder.cross.k' has no weight"):
        merge_adapter(model, folder, root="decoder")


def test_a_root_does_not_hide_a_saved_table_that_may_be_tied_to_it(ctx, load, folder):
    model = load(tied(is_copied=False))
    write_adapter(folder, {"decoder.head": (100, 64)}, extra={"shared.weight": 2 * TABLE})
    with refused(ctx, model, ValueError, "'shared.weight' lies outside the root"):
        merge_adapter(model, folder, root="decoder")


def test_a_path_that_only_ends_alike_needs_the_callers_word(ctx, load, folder):
    model, deltas = load(layers(modules=(f"inner.{Q}", "head"))), write_adapter(folder, SQUARE)
    with refused(ctx, model, ValueError, 'with the root ""'):
        merge_adapter(model, folder)
    merge_adapter(model, folder, root="")
    assert_computes(model, weights(0) + deltas[Q], weights(1))


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.node[0].attribute.append(helper.make_attribute("alpha", 2.0)),
        lambda graph: graph.node[0].metadata_props.add(
            key="pkg.onnxscript.rewriter.rule_name", value="FuseBatchNormIntoGemm"
        ),
    ],
)
def test_a_layer_that_has_absorbed_a_factor_is_refused(ctx, load, folder, change):
    proto = layers("gemm")
    change(proto.graph)
    model = load(proto)
    write_adapter(folder, SQUARE)
    with refused(ctx, model, ValueError, "factor folded into it.*before any optimiser"):
        merge_adapter(model, folder)


def test_a_call_that_was_fused_over_a_copy_of_the_weight_is_refused(ctx, load, folder):
    proto = layers("script", (Q, f"{Q}_1"), (0, 0))
    proto.graph.node[1].op_type, proto.graph.node[1].domain = "FusedMatMul", "com.microsoft"
    proto.opset_import.add(domain="com.microsoft", version=1)
    model = load(proto)
    write_adapter(folder, SQUARE)
    with refused(ctx, model, ValueError, "also read by FusedMatMul.*before any optimiser"):
        merge_adapter(model, folder)


def test_a_root_does_not_take_a_fused_layer_for_one_that_is_never_called(ctx, load, folder):
    proto = layers("script", ("own.k", "cross.q", "cross.k"), (0, 1, 2))
    proto.graph.node[2].op_type, proto.graph.node[2].domain = "FusedMatMul", "com.microsoft"
    proto.opset_import.add(domain="com.microsoft", version=1)
    model = load(proto)
    write_adapter(folder, {f"decoder.{x}": (64, 64) for x in ("own.k", "cross.k")})
    with refused(ctx, model, ValueError, "'decoder.cross.k' has no weight"):
        merge_adapter(model, folder, root="decoder")


def test_a_call_that_the_fold_has_computed_ahead_is_refused(ctx, load, folder, tmp_path):
    nodes = [node("Gemm", ["x", "fc.weight"], ["a"], name="/fc/Gemm", transB=1)]
    nodes.append(node("Gemm", ["row", "fc.weight"], ["b"], name="/fc_1/Gemm", transB=1))
    nodes.append(node("Max", ["a", "b"], ["y"]))
    tensors = [tensor("fc.weight", weights(0)), tensor("row", weights(1, (1, 64)))]
    model = load(model_of(nodes, tensors))
    arena.onnx.fold(model)
    arena.onnx.save(model, tmp_path / "folded.onnx")
    write_adapter(folder, {"fc": (64, 64)})
    for each in model, arena.onnx.load(ctx, tmp_path / "folded.onnx"):
        with refused(ctx, each, ValueError, "computed ahead, by a fold"):
            merge_adapter(each, folder)


def test_rows_that_torchscript_has_looked_up_ahead_are_noticed(ctx, load, folder):
    def with_constant(rows):
        proto = tied(is_copied=True)
        proto.graph.initializer.append(tensor("onnx::Add_2", rows))
        proto.graph.node.insert(1, node("Add", ["rows", "onnx::Add_2"], ["sum"], name="/Add"))
        proto.graph.node[2].input[0] = "sum"
        return load(proto)

    write_adapter(folder, {"embed": (64, 100)})
    merge_adapter(with_constant(weights(1, (2, 64))), folder)
    model = with_constant(TABLE[5:7])
    with refused(ctx, model, ValueError, "computed ahead, in 'onnx::Add_2'"):
        merge_adapter(model, folder)


@pytest.mark.parametrize(
    "shapes, cause",
    [
        ({"layers.2.q": (64, 64)}, r"'layers.2.q' has no weight.*'model.layers.0.q'"),
        ({"ayers.0.q": (64, 64)}, "'ayers.0.q' has no weight"),
        ({"q": (64, 64)}, "'q' has no weight"),
        ({f"big.model.{K}": (64, 64)}, "would fit 'big'"),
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
        ({"use_dora": True}, "needs.*lora_magnitude_vector"),
        ({"trainable_token_indices": [1]}, "trained tokens"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*changed base"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"use_rslora": "false"}, "true or false"),
        ({"alpha_pattern": {"(": 1}}, "broken pattern"),
        ({"target_modules": "("}, "target_modules has the broken pattern"),
        ({"exclude_modules": 3}, "exclude_modules must be a pattern or a list"),
        ({"extra": {f"base_model.model.{Q}.lora_E": np.ones(64)}}, "lora_E' is no part"),
        ({"extra": {f"base_model.model.{K}.lora_A.weight": np.ones((4, 64))}}, "needs.*lora_B"),
        ({"extra": {"attn.base_layer.out_proj.lora_A.weight": np.ones(1)}}, "MultiheadAttention"),
        ({"extra": {"norm.weight": np.array([1, np.nan])}}, "'norm.weight' has NaN"),
        ({"extra": {"norm.weight": np.array([np.inf], "f2")}}, "NaN or infinity"),
        ({"dtype": "i1"}, "is int8"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(ctx, load, folder, options, cause):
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
