"""A variant computes what the model does, as onnxruntime would, over mapped weights."""

import json
import os
from collections import Counter

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import arena
from arena._targets.onnxruntime import segments
from arena.cli import main
from tests.core.support import run_python
from tests.jit import support
from tests.jit.support import assert_runs_like, graph_of, layers, node, value, weight_files
from tests.onnx.builders import model_of, tensor, weights, weights_everywhere, write

REWRITTEN = {
    "convolutions": support.residual_convolutions,
    "odd channels": lambda: support.residual_convolutions(channels=20),
    "float16": support.half_precision,
    "quantised weights": lambda: support.quantised(activations=False),
    "quantised activations": lambda: support.quantised(activations=True),
}


def operators(graph):
    nodes = (each for each in graph.node if not each.output[0].startswith("arena.block_size"))
    return Counter((each.domain, each.op_type) for each in nodes if each.op_type != "Cast")


def optimised_by_onnxruntime(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return onnx.load(options.optimized_model_filepath).graph


@pytest.mark.ci
@pytest.mark.parametrize("segment_bytes", [1, 50_000, segments.SEGMENT_BYTES])
@pytest.mark.parametrize("kind", REWRITTEN)
def test_cuts_change_neither_results_nor_kernels(
    loader, tmp_path, monkeypatch, kind, segment_bytes
):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", segment_bytes)
    path = write(REWRITTEN[kind](), tmp_path / "m.onnx")
    variant = loader.compile(path, kernels="onnxruntime")
    assert_runs_like(variant.session(), path, atol=5e-3 if kind == "float16" else 1e-4)
    assert variant.path.stat().st_size < 16_000, "a weight is inside the graph"
    if segment_bytes == 1:
        assert any(each.name.startswith("/_1/") for each in graph_of(variant).initializer)
    if kind != "odd channels":
        assert operators(graph_of(variant)) == operators(optimised_by_onnxruntime(path))


@pytest.mark.parametrize(
    "build",
    [support.residual_convolutions, lambda: support.half_precision(256, 1)],
    ids=["many filters", "one matrix"],
)
def test_a_new_shape_does_not_rewrite_the_weights_again(loader, tmp_path, monkeypatch, build):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 50_000)
    path = write(build(), tmp_path / "m.onnx")
    first = loader.compile(path, dims={"batch": 1}, kernels="onnxruntime")
    monkeypatch.setattr("arena._targets.onnxruntime.building.optimize", None)
    second = loader.compile(path, dims={"batch": 3}, kernels="onnxruntime")
    assert weight_files(first) == weight_files(second)
    session = second.session()
    assert [each.shape[0] for each in (*session.get_inputs(), *session.get_outputs())] == [3, 3]
    assert_runs_like(session, path, atol=1e-4)


@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_narrow_matrices_of_arenas_kernels_cause_no_cut(loader, tmp_path, monkeypatch, narrow):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    monkeypatch.setattr("arena._targets.onnxruntime.restoring._read", None)
    model = support.layers()
    for each in model.graph.initializer:
        each.raw_data = np.frombuffer(each.raw_data, "f4").astype(narrow).astype("f4").tobytes()
    path = write(model, tmp_path / "m.onnx")
    variant = loader.compile(path, dims={"batch": 2}, kernels="arena")
    graph = graph_of(variant)
    assert sum(each.domain == "tensor_arena" for each in graph.node) == 3
    assert ("", "Shape") not in operators(graph) and len(segments.split(graph)) == 1
    assert_runs_like(variant.session(), path, atol=1e-4)


def test_cuts_keep_what_describes_the_model(loader, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    model = support.residual_convolutions(blocks=2)
    model.graph.doc_string, model.doc_string, model.model_version = "Takes BGR.", "A net.", 3
    helper.set_model_props(model, {"labels": "cat,dog"})
    found = loader.compile(write(model, tmp_path / "m.onnx")).session().get_modelmeta()
    assert (found.graph_description, found.description) == ("Takes BGR.", "A net.")
    assert (found.version, found.custom_metadata_map) == (3, {"labels": "cat,dog"})


def test_cuts_keep_subgraphs_defaults_and_early_outputs(loader, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "SEGMENT_BYTES", 1)
    model = support.residual_convolutions(blocks=2)
    graph = model.graph

    def branch(op):
        return helper.make_graph([node(op, ["h0"], [op])], op, [], [value(op, None)])

    graph.node.append(
        node("If", ["flag"], ["z"], then_branch=branch("Neg"), else_branch=branch("Abs"))
    )
    for name, dtype in ("flag", TensorProto.BOOL), ("unread", TensorProto.BOOL):
        graph.input.append(value(name, [], dtype))
        graph.initializer.append(tensor(name, True))
    graph.output.extend(value(name, ["batch", 32, 6, 6]) for name in ("z", "r0", "x"))
    path = write(model, tmp_path / "m.onnx")
    session = loader.compile(path).session()
    assert_runs_like(session, path, atol=1e-4)
    feeds = support.feeds_for(session) | {"flag": np.array(False)}
    assert (session.run(["z"], feeds)[0] >= 0).all()


@pytest.mark.parametrize("location", [None, "weights.bin"])
def test_weights_in_branches_and_functions(loader, tmp_path, location):
    variant = loader.compile(write(weights_everywhere(), tmp_path / "m.onnx", location))
    assert_runs_like(variant.session(), weights_everywhere())


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("side", [33, 101])
def test_packed_bytes_are_aligned_whatever_the_size(loader, tmp_path, side, bits):
    path = write(layers(side), tmp_path / "m.onnx")
    variant = loader.compile(path, bits=bits, kernels="onnxruntime")
    fields = [entry for each in graph_of(variant).initializer for entry in each.external_data]
    packed = [entry.value.split("|")[1] for entry in fields if entry.key == "prepacked_0"]
    assert len(packed) == {None: 3, 4: 2 * (side > 33), 8: 0}[bits]
    assert [int(span.split(";")[0]) % 64 for span in packed] == [0] * len(packed)

    model = arena.onnx.load(loader.context, path)
    arena.onnx.fold(model)
    if bits:
        arena.onnx.quantize(model, bits)
    arena.onnx.save(model, path)
    loader.context.gc([])
    assert_runs_like(variant.session(), path)


def one_weight_two_kernels(side=1024):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Gemm", ["a", "w"], ["y"], transB=1)]
    shape = ["batch", side]
    constants = [tensor("w", weights(0, (side, side)))]
    return model_of(nodes, constants, [value("x", shape)], [value("y", shape)])


@pytest.mark.ci
@pytest.mark.parametrize(
    ("build", "bits"),
    [
        (lambda: layers(1024, 2), None),
        (lambda: layers(1024, 8), 8),
        (one_weight_two_kernels, None),
        (lambda: support.residual_convolutions(256, 2), None),
        (lambda: support.half_precision(1024, 2), None),
        (lambda: support.quantised(1024, 8, activations=True), None),
    ],
    ids=["float", "8 bits", "two kernels", "convolutions", "float16", "quantised"],
)
def test_a_session_holds_no_weight_in_private_memory(loader, tmp_path, kernels, build, bits):
    """Each model has at least 8 MiB in the form that onnxruntime reads."""
    path = write(build(), tmp_path / "m.onnx")
    variant = loader.compile(path, bits=bits, kernels=kernels)
    sessions = [variant.session() for _ in range(2)]
    before = support.private_bytes()
    sessions += (variant.session() for _ in range(4))
    assert (support.private_bytes() - before) / 4 < 4 << 20


def test_a_fixed_batch_stores_no_matrix_again(loader, tmp_path, kernels):
    """onnxruntime then joins a MatMul and its Add into a Gemm."""
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Add", ["a", "b"], ["y"])]
    constants = [tensor("w", weights(0, (64, 2048))), tensor("b", weights(1, (2048,)))]
    ends = [value("x", ["batch", 4, 64])], [value("y", ["batch", 4, 2048])]
    path = write(model_of(nodes, constants, *ends), tmp_path / "m.onnx")
    first = loader.compile(path, kernels=kernels)
    second = loader.compile(path, dims={"batch": 1}, kernels=kernels)
    assert weight_files(first) == weight_files(second)
    assert_runs_like(second.session(), path)


def test_the_path_is_an_ordinary_model(loader, model):
    variant = loader.compile(model, dims={"batch": 2}, name="shipped")
    code = f"""
import numpy, onnxruntime
x = {{"x": numpy.ones((2, 80), "f4")}}
paths = {str(variant.path)!r}, {str(model)!r}
ours, theirs = (onnxruntime.InferenceSession(path).run(None, x)[0] for path in paths)
print(numpy.allclose(ours, theirs, atol=1e-5), "arena" in sys.modules)
"""
    run = run_python(code)
    assert (run.stdout, run.stderr) == ("True False\n", "")


def test_a_model_with_an_unknown_operator_is_left_to_its_session(loader, tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Mine", ["a"], ["y"], domain="custom")]
    path = write(
        model_of(nodes, [tensor("w", weights(0))], domains=["custom"]), tmp_path / "m.onnx"
    )
    variant = loader.compile(path, kernels="onnxruntime")
    assert [each.op_type for each in onnx.load(variant.path).graph.node] == ["MatMul", "Mine"]
    with pytest.raises(Exception, match="Mine"):
        variant.session()


def test_progress_only_rises_and_ends_at_the_total(loader, model):
    calls = []
    loader.compile(model, progress=lambda *call: calls.append(call))
    assert len(calls) > 5 and calls == sorted(set(calls)) and calls[-1] == (1000, 1000)


def test_weights_larger_than_the_budget_are_streamed(tmp_path):
    path = write(layers(1024, 2), tmp_path / "m.onnx")
    with arena.jit.Loader(tmp_path / "store", budget="2MiB") as loader:
        variant = loader.compile(path, name="streamed")
        assert loader.context.stats().peak_resident_bytes <= 2 << 20
    assert_runs_like(variant.session(), path, atol=1e-4)


def test_the_command_prints_the_path(model, tmp_path, capsys):
    command = ["compile", str(model), "--store", str(tmp_path / "s"), "--dim", "batch=4"]
    assert main([*command, "--name", "four"]) == 0
    path = capsys.readouterr().out.rstrip("\n")
    arena.Store(tmp_path / "s").gc()
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [4, 80]
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out).items() >= {"path": path, "cached": True}.items()


def test_a_weight_and_its_first_rows_stay_two_weights(loader, tmp_path):
    nodes = [
        node("Slice", ["w", "start", "end"], ["top"]),
        node("MatMul", ["x", "w"], ["a"]),
        node("MatMul", ["a", "top"], ["y"]),
    ]
    constants = [tensor("w", weights(0, (160, 80))), tensor("start", [0]), tensor("end", [80])]
    model = model_of(nodes, constants, [value("x", ["batch", 160])], [value("y", ["batch", 80])])
    policy = arena.FoldPolicy(force={"Slice"})
    variant = loader.compile(
        write(model, tmp_path / "m.onnx"), policy=policy, kernels="onnxruntime"
    )
    assert [each.op_type for each in graph_of(variant).node] == ["MatMul", "MatMul"]
    assert_runs_like(variant.session(), model)


@pytest.mark.parametrize("name", ["plain", "linked", "hard link", "\udcff", "a b\n'é"])
def test_weights_are_packed_wherever_the_model_lies(loader, tmp_path, name):
    folder = tmp_path / name
    folder.mkdir()
    path = write(one_weight_two_kernels(80), tmp_path / "m.onnx")
    link = {"linked": os.symlink, "hard link": os.link}.get(name, os.rename)
    link(path, folder / "m.onnx")
    variant = loader.compile(folder / "m.onnx", kernels="onnxruntime")
    assert b"prepacked_1" in variant.path.read_bytes()
    assert_runs_like(variant.session(), one_weight_two_kernels(80))
