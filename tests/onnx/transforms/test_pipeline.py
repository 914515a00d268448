"""From file to file: the command's options, and what the loader relies on."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper

import arena
from arena._host.recipes import key
from arena.cli import main
from arena.onnx import pipeline
from arena.onnx.options import Options
from tests.onnx.builders import FLOAT, model_of, tensor, weights, write
from tests.onnx.transforms.support import outputs, write_adapter

node, info = helper.make_node, helper.make_tensor_value_info
ALL = "--adapter lora --dim batch=2 --shape ids=2,5 --bits 8"


@pytest.fixture(autouse=True)
def beside_a_model(tmp_path, monkeypatch):
    """A table, a layer, and an output layer that is tied to the table."""
    monkeypatch.chdir(tmp_path)
    nodes = [
        node("Gather", ["embed.weight", "ids"], ["rows"]),
        node("Transpose", ["fc.weight"], ["fc"]),
        node("MatMul", ["rows", "fc"], ["hidden"]),
        node("Transpose", ["embed.weight"], ["head"]),
        node("MatMul", ["hidden", "head"], ["y"]),
    ]
    tensors = [tensor("embed.weight", weights(0, (2000, 128)))]
    tensors.append(tensor("fc.weight", weights(1, (128, 128))))
    ids, y = info("ids", TensorProto.INT64, ["batch", "seq"]), info("y", FLOAT, ["a", "b", "c"])
    write(model_of(nodes, tensors, [ids], [y]), "in.onnx")
    write_adapter(tmp_path / "lora", {"fc": (128, 128)})


@pytest.fixture
def fold(capfd):
    def run(options, *, fails=False):
        try:
            status = main(["fold", "in.onnx", "-o", "out.onnx", *options.split()])
        except SystemExit as exit:
            status = exit.code
        out, err = capfd.readouterr()
        assert (status != 0, len(err.splitlines())) == (fails, fails), err
        assert Path("out.onnx").exists() != fails
        return err if fails else out

    return run


def test_the_command_gives_what_the_three_calls_give(ctx, fold):
    report = json.loads(fold(f"{ALL} --budget 8MiB --json"))
    model = arena.onnx.load(ctx, "in.onnx")
    arena.onnx.merge_adapter(model, "lora")
    arena.onnx.specialize(model, dims={"batch": 2, "seq": 5})
    assert report["weights"] == arena.onnx.quantize(model, 8).to_dict()["weights"]
    written, feeds = onnx.load("out.onnx"), {"ids": np.arange(10).reshape(2, 5)}
    onnx.checker.check_model(written, full_check=True)
    assert [*written.graph.output] == [*ir.to_proto(model).graph.output]
    assert np.array_equal(outputs(written, feeds), outputs(model, feeds))
    assert not report["left"] and json.loads(fold("--json"))["left"]
    assert report["nodes_after"] == len(written.graph.node)
    assert report["bytes_after"] < report["output_bytes"] < 0.3 * report["input_bytes"]


def test_verify_reports_what_quantisation_changed(fold):
    coarse, fine = (json.loads(fold(f"{ALL} --bits {n} --verify --json")) for n in (4, 8))
    assert coarse["largest_difference"] > 4 * fine["largest_difference"] > 1e-3
    assert fine["largest_difference"] < 0.03 * fine["quantization"]["magnitude"]
    assert coarse["verification"]["difference"] < 1e-5
    summary = fold(f"{ALL} --verify")
    assert "2 weights to 8 bits" in summary and "quantisation changes outputs by up to" in summary


def test_verify_reports_an_output_whose_length_quantisation_changed(fold):
    w = weights(0, (64, 64))
    w[0] = 1000  # The other weights of its blocks become zeros.
    nodes = [node("Gather", ["w", "ids"], ["rows"]), node("NonZero", ["rows"], ["y"])]
    ids, y = info("ids", TensorProto.INT64, [4]), info("y", TensorProto.INT64, [2, "found"])
    write(model_of(nodes, [tensor("w", w.T)], [ids], [y]), "in.onnx")
    assert "outputs that it gives another length: 1" in fold("--bits 4 --verify")


def test_quantisation_does_not_hide_a_wrong_fold(fold, monkeypatch):
    def wrong_fold(program, *_, **__):
        program.main.constants[0].replace_data(program.main.constants[0].data * 1.001)
        return arena.FoldReport()

    monkeypatch.setattr(pipeline, "fold_program", wrong_fold)
    assert "verification failed" in fold("--adapter lora --bits 4 --verify", fails=True)


@pytest.mark.parametrize(
    "options",
    ["--dim batch=2,seq=5", "--dim=seq=5 --dim batch=02", "--shape ids=2x5", "--shape ids=[2,5]"],
)
def test_shapes_as_people_type_them(fold, options):
    fold(options)
    dims = onnx.load("out.onnx").graph.output[0].type.tensor_type.shape.dim
    assert [dim.dim_value for dim in dims] == [2, 5, 2000]


@pytest.mark.parametrize(
    "options, cause",
    [
        ("--dim sequence=5", "'batch', 'seq'"),
        ("--dim seq=1..8", "like seq=32"),
        ("--dim seq=-1", "like seq=32"),
        ("--dim seq=1 --dim seq=2", "both 1 and 2"),
        ("--shape ids=1,2,3", "cannot be [1, 2, 3]"),
        ("--shape 1,2", "like x=1,3,224,224"),
        ("--bits 3", "choose from 4, 8"),
        ("--adapter nowhere", "nowhere: No such file"),
        ("--adapter lora --adapter lora", "one folder"),
        ("--adapter lora -o lora/adapter_model.safetensors", "adapter_model.safetensors"),
    ],
)
def test_a_mistake_is_one_line_and_no_output(fold, options, cause):
    assert cause in fold(options, fails=True)


def test_only_what_is_needed_is_imported():
    code = f"""
import sys
from arena.onnx.options import adapter_files
assert "onnx" not in sys.modules
from arena.cli import main
assert main("fold in.onnx -o out.onnx {ALL}".split()) == 0
assert "onnx_ir" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_another_shape_has_the_same_recipes_and_reads_no_weight(ctx):
    answers, steps = {}, []

    def recipe(blob):
        return key(blob, lambda leaf: str(leaf.shape).encode())  # Each leaf has its own shape.

    def remembered(blob):
        if recipe(blob) not in answers:
            answers[recipe(blob)] = blob.numpy().copy()
        return answers[recipe(blob)]

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def recipes(seq, **more):
        options = Options.of(adapter="lora", dims={"batch": 1, "seq": seq}, bits=4)
        variant = pipeline.transform_file(ctx, "in.onnx", options, memo=remembered, **more)
        return [recipe(weight.data) for weight in variant.weights]

    first = recipes(1, progress=lambda done, total: steps.append(done / total))
    assert steps == sorted(steps) and steps[-1] == 1
    assert len(first) == 6 and None not in first and ctx.stats().live_bytes < 1024
    before = bytes_read()
    assert recipes(32) == first and len(answers) == 4
    assert bytes_read() - before < 500_000


def test_equal_options_have_equal_keys():
    def key_of(**options):
        return repr(Options.of(**options).described())

    assert key_of(dims={"a": 1, "b": np.int8(2)}, shapes={}) == key_of(dims={"b": 2, "a": 1})
    assert key_of(values={"x": np.ones(2, ">f4")}) == key_of(values={"x": np.ones(4, "f4")[::2]})
    values = [0.0, -0.0, [0.0], 0, False, "0", ["a", "b"], ["ab", ""]]
    others = [{}, {"bits": 4}, {"dims": {"x": 1}}, {"shapes": {"x": [1]}}]
    keys = [key_of(**options) for options in (*others, *({"values": {"x": v}} for v in values))]
    assert len(set(keys)) == len(keys)
