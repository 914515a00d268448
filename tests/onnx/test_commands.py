import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper

import arena.onnx
from arena.cli import main
from tests.onnx.builders import X, dense, holding, model_of, run, tensor, weights, write

ROOT = Path(__file__).parents[2]


@pytest.fixture
def arena_says(tmp_path, monkeypatch, capfd):
    """Run the command in a folder that holds `in.onnx`, and give what it printed."""
    monkeypatch.chdir(tmp_path)
    write(dense(), tmp_path / "in.onnx")

    def says(line, *, fails=False):
        before = set(tmp_path.iterdir())
        status = main(line.split())
        out, err = capfd.readouterr()
        assert (status != 0, len(err.splitlines())) == (fails, fails), err
        assert not fails or set(tmp_path.iterdir()) == before
        return err if fails else out

    return says


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_fold_writes_an_equal_model_and_a_summary(arena_says):
    summary = arena_says("fold in.onnx -o out.onnx --verify")
    for fact in "4 -> 2", "2 Transpose", "outputs differ by at most", "out.onnx", "peak memory":
        assert fact in summary
    assert_allclose(run("out.onnx"), run(dense()), atol=1e-5)


def test_json_is_the_whole_report(arena_says):
    report = json.loads(arena_says("fold in.onnx -o out.onnx --json --external-data"))
    assert report["folded"] == {"Transpose": 2}
    assert report["files"] == ["out.onnx", "out.onnx.data"]
    assert report["input_bytes"] == Path("in.onnx").stat().st_size
    assert report["output_bytes"] == sum(Path(file).stat().st_size for file in report["files"])


def test_operators_are_named_in_any_case_and_a_typo_is_caught(arena_says):
    assert "the policy skips Transpose" in arena_says(
        "fold in.onnx -o out.onnx --skip add,TRANSPOSE"
    )
    assert operators("out.onnx").count("Transpose") == 2
    assert "Did you mean Transpose?" in arena_says("fold in.onnx -o b --skip Transpos", fails=True)


@pytest.mark.parametrize(
    ("option", "left"), [("", 2), ("--allowance 2mb", 1), ("--force ConstantOfShape", 1)]
)
def test_the_policy_decides_about_growth(arena_says, option, left):
    nodes = [
        helper.make_node("ConstantOfShape", ["shape"], ["big"], value=tensor("", np.ones(1, "f4"))),
        helper.make_node("Gather", ["big", "x"], ["y"]),
    ]
    rows = helper.make_tensor_value_info("x", onnx.TensorProto.INT64, ["batch"])
    write(model_of(nodes, [tensor("shape", [4096, 64])], [rows]), "in.onnx")
    arena_says(f"fold in.onnx -o out.onnx --verify {option}")
    assert len(operators("out.onnx")) == left


def test_results_past_the_budget_are_spilled(arena_says):
    nodes = [helper.make_node("Softmax", [f"w{i}"], [f"s{i}"]) for i in range(12)]
    nodes += [helper.make_node("Add", ["x", f"s{i}"], [f"a{i}"]) for i in range(12)]
    nodes.append(helper.make_node("Sum", [f"a{i}" for i in range(12)], ["y"]))
    proto = model_of(nodes, [tensor(f"w{i}", weights(i, (4096, 64))) for i in range(12)])
    write(proto, "in.onnx")
    arena_says("fold in.onnx -o out.onnx --budget 8MiB")
    assert "Softmax" not in operators("out.onnx")
    feeds = {"x": weights(0, (4096, 64))}
    assert_allclose(run("out.onnx", feeds), run(proto, feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fold missing.onnx -o out.onnx", "missing.onnx: No such file"),
        ("fold . -o out.onnx", "several ONNX models: broken.onnx, in.onnx"),
        ("fold in.onnx -o nowhere/out.onnx", "nowhere"),
        ("fold in.onnx -o . --external-data", "folder"),
        ("fold in.onnx -o out.onnx --budget lots", "lots"),
        ("fold in.onnx -o out.onnx --allowance lots", "lots"),
        ("fold in.onnx -o out.onnx --budget 1MiB --spill-dir nowhere", "nowhere"),
        ("fold in.onnx -o out.onnx --inputs in.onnx", "numpy.savez"),
        ("fold broken.onnx -o out.onnx", "broken.onnx: its graph is not valid"),
        ("inspect broken.onnx", "broken.onnx: its graph is not valid"),
    ],
)
def test_a_mistake_is_one_line_and_no_output(arena_says, line, cause):
    write(model_of([helper.make_node("Relu", ["nowhere"], ["y"])]), "broken.onnx")
    assert cause in arena_says(line, fails=True)


def test_no_librarys_warning_joins_the_one_line(tmp_path):
    path = write(model_of([helper.make_node("Relu", ["nowhere"], ["y"])]), tmp_path / "m.onnx")
    argv = [sys.executable, "-m", "arena", "fold", path, "-o", path]
    stderr = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True).stderr
    assert stderr == f"error: {path}: its graph is not valid: nothing defines 'nowhere'\n"


@pytest.mark.parametrize("damage", [1.01, np.nan])
def test_verify_stops_a_wrong_fold_before_it_is_written(arena_says, monkeypatch, damage):
    def wrong_fold(program, *_, **__):
        weight = program.main.constants[0]
        weight.replace_data(weight.data * damage)
        return arena.FoldReport()

    monkeypatch.setattr("arena.onnx.pipeline.fold_program", wrong_fold)
    assert "output 'y' differs" in arena_says("fold in.onnx -o out.onnx --verify", fails=True)


def test_verify_gives_both_models_the_same_random_numbers(arena_says):
    proto = dense()
    proto.graph.node[-1].output[0] = "clean"
    proto.graph.node.append(helper.make_node("RandomNormalLike", ["clean"], ["noise"]))
    proto.graph.node.append(helper.make_node("Add", ["clean", "noise"], ["y"]))
    write(proto, "in.onnx")
    assert "verified" in arena_says("fold in.onnx -o out.onnx --verify")
    assert not onnx.load("out.onnx").graph.node[-2].attribute


def test_verify_asks_for_inputs_that_it_cannot_guess(arena_says):
    nodes = [helper.make_node("Reshape", ["x", "shape"], ["y"])]
    write(model_of(nodes, [tensor("shape", [6, 64])]), "in.onnx")
    assert "--inputs" in arena_says("fold in.onnx -o out.onnx --verify", fails=True)
    np.savez("real.npz", x=np.tile(X["x"], (3, 1)))
    assert "verified" in arena_says("fold in.onnx -o out.onnx --inputs real.npz")


def test_inspect_finds_the_largest_the_duplicates_and_the_unused(arena_says):
    proto = dense()
    almost = weights(0)
    almost[-1, -1] += 1
    extra = {"copy": weights(0), "almost": almost, "other type": weights(0).view("i4")}
    extra["large"] = weights(1, (100, 64))
    proto.graph.initializer.extend(tensor(name, array) for name, array in extra.items())
    write(proto, "in.onnx")
    facts = json.loads(arena_says("inspect in.onnx --json"))
    largest = {"name": "large", "dtype": "float", "shape": [100, 64], "bytes": 25600}
    assert facts["largest"][0] == largest
    assert facts["duplicates"] == [{"names": ["w0", "copy"], "wasted_bytes": 16384}]
    assert {constant["name"] for constant in facts["unused"]} == extra.keys()
    assert facts["fold"]["bytes_after"] == 2 * 16384
    assert "duplicates, 16.0 KiB wasted" in arena_says("inspect in.onnx")


def test_a_tensors_name_cannot_steer_the_terminal(arena_says):
    write(holding(tensor("\x1b[2Jname\n", weights(0))), "in.onnx")
    assert r"\x1b[2Jname\n" in arena_says("inspect in.onnx")


@pytest.mark.ci
@pytest.mark.parametrize("name", ["minilm", "minilm-quantized", "piper"])
def test_a_real_model_folds_to_the_same_outputs(arena_says, capfd, name):
    from benchmarks import models

    Path("real.onnx").symlink_to(models.path(name))
    capfd.readouterr()  # What a first download printed is not the command's.
    report = json.loads(arena_says("fold real.onnx -o out.onnx --verify --json"))
    assert report["nodes_after"] < report["nodes_before"]
    assert report["output_bytes"] <= 1.01 * report["input_bytes"]
    onnx.checker.check_model("out.onnx")


@pytest.mark.parametrize("command", ["inspect in.onnx", "fold in.onnx -o out.onnx"])
def test_nodes_out_of_order_are_accepted_and_a_cycle_is_named(arena_says, command):
    nodes = [helper.make_node("Neg", ["a"], ["y"]), helper.make_node("Identity", ["x"], ["a"])]
    write(model_of(nodes), "in.onnx")
    assert "2 -> 1" in arena_says(command)
    nodes[1].input[0] = "y"
    write(model_of(nodes), "in.onnx")
    assert "in.onnx: the model's nodes read from each other" in arena_says(command, fails=True)


def test_an_output_that_ends_in_a_slash_is_a_folder(arena_says):
    assert "Is a folder" in arena_says("fold in.onnx -o new/", fails=True)


@pytest.mark.parametrize(("allowance", "nodes"), [("10%", 3), ("60.5%", 2)])
def test_the_allowance_may_be_a_share_of_the_model(arena_says, allowance, nodes):
    tied = dense()
    tied.graph.node[3].input[1] = "w0"
    tied.graph.node.pop(2)
    write(tied, "in.onnx")
    arena_says(f"fold in.onnx -o out.onnx --allowance {allowance}")
    assert len(operators("out.onnx")) == nodes


def write_a_file_for_each(count, shape):
    proto = holding(*(tensor(f"w{i}", weights(i, shape)) for i in range(count)))
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(proto, "in.onnx", save_as_external_data=True, **options)


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 200, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_small_tensors_in_files_of_their_own_need_few_descriptors(arena_says, few_descriptors, ctx):
    write_a_file_for_each(400, (3, 5))
    blobs = arena.onnx.constants(arena.onnx.load(ctx, "in.onnx"))
    assert_allclose(blobs["w399"].numpy(), weights(399, (3, 5)), rtol=0)


def test_the_command_opens_more_data_files_than_the_soft_limit(arena_says, few_descriptors, ctx):
    write_a_file_for_each(300, (128, 128))
    with pytest.raises(OSError, match="ulimit -n"):
        arena.onnx.load(ctx, "in.onnx")
    assert "300 constants" in arena_says("inspect in.onnx")
