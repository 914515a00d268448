"""IREE as the loader's target gives onnxruntime's answers, over the store's own pages."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import arena
from arena._targets.iree import target
from arena.jit import Loader
from tests.core.support import run_python
from tests.jit.support import assert_runs_like, layers, node, private_bytes, value, write_adapter
from tests.onnx.builders import model_of, tensor, weights, write

IREE = {"target": "iree"}


def test_shapes_share_their_weights_and_a_hit_loads_no_compiler(loader, tmp_path):
    path = write(layers(512, 2), tmp_path / "m.onnx")
    first = loader.compile(path, dims={"batch": 2}, name="two", **IREE)
    size = loader.store.stats().stored_bytes
    second = loader.compile(path, shapes={"x": (3, 512)}, **IREE)
    assert first.path.suffix == ".vmfb" and loader.store.stats().stored_bytes < 1.05 * size
    for variant in first, second, loader.open("two"):
        assert_runs_like(variant.session(), path, atol=1e-4)
    code = f"""
import arena, numpy
loader = arena.jit.Loader({str(loader.store.folder)!r})
variant = loader.compile({str(path)!r}, dims={{"batch": 2}}, target="iree")
(y,) = variant.session().run(["y"], {{"x": numpy.ones((2, 512), "f4")}})
print(variant.cached, y.shape, {{"iree.compiler", "onnx", "onnxruntime"}} & sys.modules.keys())
"""
    assert run_python(code).stdout == "True (2, 512) set()\n"


@pytest.mark.ci
def test_a_session_holds_no_weight_in_private_memory(loader, tmp_path):
    path = write(layers(1024, 4), tmp_path / "m.onnx")
    variant, feeds = loader.compile(path, dims={"batch": 16}, **IREE), {"x": weights(0, (16, 1024))}
    sessions, before = [variant.session()], private_bytes()
    sessions += (variant.session() for _ in range(4))
    assert len({session.run(None, feeds)[0].tobytes() for session in sessions}) == 1
    assert (private_bytes() - before) / 4 < 4 << 20


def test_small_weights_and_narrow_types_are_parameters_too(loader, tmp_path):
    nodes = [node("Cast", ["q"], ["w"], to=TensorProto.FLOAT), node("Mul", ["x", "w"], ["a"])]
    nodes.append(node("Add", ["a", "b"], ["y"]))
    codes = np.arange(2000).astype("u1")
    constants = [tensor("q", codes), tensor("b", weights(0, (2000,)))]
    model = model_of(nodes, constants, [value("x", [2, 2000])], [value("y", [2, 2000])])
    keep = arena.FoldPolicy(skip={"Cast"})
    variant = loader.compile(write(model, tmp_path / "m.onnx"), policy=keep, **IREE)
    assert_runs_like(variant.session(), model, atol=1e-4)


@pytest.mark.ci
def test_an_adapter_is_merged_and_open_shapes_run(loader, model, tmp_path):
    write_adapter(folder := tmp_path / "lora")
    expected = loader.compile(model, adapter=folder, kernels="onnxruntime")
    assert_runs_like(loader.compile(model, adapter=folder, **IREE).session(), expected.path)


@pytest.mark.ci
def test_run_takes_and_gives_what_onnxruntimes_does(loader, tmp_path):
    nodes = [
        node("Cast", ["n"], ["f"], to=TensorProto.DOUBLE),
        node("Mul", ["f", "factor"], ["wide"]),
        node("Greater", ["n", "limit"], ["flag"]),
        node("Cast", ["n"], ["byte"], to=TensorProto.UINT8),
    ]
    inputs = [value("n", [2], TensorProto.INT64), value("factor", [], TensorProto.DOUBLE)]
    kinds = {"wide": TensorProto.DOUBLE, "flag": TensorProto.BOOL, "byte": TensorProto.UINT8}
    outputs = [value(name, [2], kind) for name, kind in kinds.items()]
    model = model_of(nodes, [tensor("limit", 200)], inputs, outputs)
    variant = loader.compile(write(model, tmp_path / "m.onnx"), values={"factor": 0.1}, **IREE)
    session, n = variant.session(), np.array([200, 2**40 + 1])
    byte, wide, flag = session.run(["byte", "wide", "flag"], {"n": n})
    assert (byte.dtype, byte.tolist(), flag.tolist()) == ("u1", [200, 1], [False, True])
    assert wide.tolist() == (n * 0.1).tolist()
    assert [(each.name, each.type) for each in session.get_inputs()] == [("n", "tensor(int64)")]
    for names, feeds, words in [
        (None, {}, "'n' is missing"),
        (None, {"n": n, "factor": 1.0}, "no input 'factor'"),
        (["z"], {"n": n}, "no output 'z'"),
        (None, {"n": n[:1]}, r"int64\[2\], not int64\[1\]"),
        (None, {"n": n.astype("f8")}, "not float64"),
    ]:
        with pytest.raises(ValueError, match=words):
            session.run(names, feeds)
    with pytest.raises(ValueError, match="IREE takes neither"):
        variant.session(providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("option", [{"bits": 8}, {"kernels": "arena"}], ids=["bits", "kernels"])
def test_it_says_what_it_cannot_do(loader, model, option):
    with pytest.raises(ValueError, match=f'{next(iter(option))}.*target="onnxruntime"'):
        loader.compile(model, **option, **IREE)


def test_an_operator_that_it_cannot_compile_is_named_and_nothing_is_stored(loader, tmp_path, capfd):
    ends = [value("x", [1, 1, 4, 4])], [value("y", [1, 1, 3, 3])]
    model = model_of(
        [node("LpPool", ["x"], ["y"], kernel_shape=[2, 2], auto_pad="SAME_UPPER")], [], *ends
    )
    model.graph.output[0].type.tensor_type.ClearField("shape")
    with pytest.raises(arena.FormatError, match=r"IREE cannot.*LpPool"):
        loader.compile(write(model, tmp_path / "m.onnx"), name="pool", **IREE)
    assert loader.store.names() == [] and capfd.readouterr() == ("", "")


@pytest.mark.ci
def test_machine_code_is_refused_on_another_cpu(loader, tmp_path, monkeypatch):
    model = model_of([node("Neg", ["x"], ["y"])], [], [value("x", [2])], [value("y", [2])])
    onnx.save(model, path := tmp_path / "m.onnx")
    loader.compile(path, name="negate", **IREE)
    monkeypatch.setitem(target._machine(), "the CPU", "another")
    with pytest.raises(arena.FormatError, match="the CPU is not what it was compiled for"):
        Loader(loader.store.folder).open("negate").session()


def session_of(loader, tmp_path, nodes, constants, inputs, outputs):
    model = model_of(nodes, constants, inputs, outputs)
    return loader.compile(write(model, tmp_path / "m.onnx"), **IREE).session()


@pytest.mark.ci
def test_open_lengths_that_differ_are_refused_and_a_traced_one_is_not_believed(loader, tmp_path):
    nodes = [node("Add", ["a", "b"], ["sum"]), node("Concat", ["sum", "a"], ["y"], axis=0)]
    ends = [value("a", ["n"]), value("b", ["m"])], [value("y", [2])]
    session, a = session_of(loader, tmp_path, nodes, [], *ends), np.arange(3, dtype="f4")
    for feeds in {"a": a, "b": a[:1]}, {"a": a[:1], "b": a}, {"a": a, "b": a[:2]}:
        with pytest.raises(ValueError, match="compile with `shapes`"):
            session.run(None, feeds)
    assert session.run(None, {"a": a, "b": a})[0].tolist() == [0, 2, 4, 0, 1, 2]


@pytest.mark.ci
def test_a_wild_index_and_a_division_by_zero_fail_as_in_onnxruntime(loader, tmp_path):
    nodes = [
        node("Gather", ["x", "column"], ["a"], axis=-1, name="lookup"),
        node("GatherElements", ["x", "rows"], ["b"]),
        node("GatherND", ["x", "read"], ["c"]),
        node("ScatterND", ["x", "written", "c"], ["d"]),
        node("Div", ["x", "divisor"], ["e"]),
    ]
    sound = {"x": np.arange(12).reshape(3, 4), "column": -4, "rows": [[2, -3]], "divisor": -2}
    sound |= {"read": [[2, 3], [-3, -4]], "written": [[0, 1], [-1, 3]]}
    sound = {name: np.array(each) for name, each in sound.items()}
    inputs = [value(name, each.shape, TensorProto.INT64) for name, each in sound.items()]
    outputs = [value(name, None, TensorProto.INT64) for name in "abcde"]
    session = session_of(loader, tmp_path, nodes, [], inputs, outputs)
    for wrong, words in [
        ({"column": 10**12}, "Gather 'lookup', an index is out of range$"),
        ({"column": -5}, "Gather 'lookup'"),
        ({"rows": [[3, 0]]}, "GatherElements"),
        ({"read": [[0, 0], [3, 0]]}, "GatherND"),
        ({"written": [[0, 0], [0, 10**12]]}, "ScatterND"),
        ({"divisor": 0}, "divided by zero"),
    ]:
        with pytest.raises(ValueError, match=words):
            session.run(None, sound | wrong)
    expected = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, sound)
    np.testing.assert_equal(session.run(None, sound), expected)


@pytest.mark.ci
def test_a_reshape_of_open_lengths_gives_onnxruntimes_result(loader, tmp_path):
    shapes = {"a": [-1, 2], "b": [2, -1], "c": [0, 3, -1], "d": [3, -1, 4]}
    nodes = [node("Concat", ["x", "more"], ["both"], axis=1)]
    nodes += (node("Reshape", ["both", f"{name}.shape"], [name]) for name in shapes)
    nodes.append(node("Reshape", ["both", "shape"], ["e"]))
    constants = [tensor(f"{name}.shape", shape) for name, shape in shapes.items()]
    inputs = [value("x", ["m", "n"]), value("more", ["o", "p"])]
    inputs.append(value("shape", [2], TensorProto.INT64))
    outputs = [*(value(name, None) for name in shapes), value("e", [None, None])]
    session = session_of(loader, tmp_path, nodes, constants, inputs, outputs)
    feeds = {"x": weights(0, (4, 4)), "more": weights(1, (4, 2)), "shape": np.array([-1, 8])}
    for wrong, kind in ({"shape": [2, 3]}, "Reshape"), ({"more": feeds["more"][:3]}, "Concat"):
        with pytest.raises(ValueError, match=f"{kind}.*do not fit"):
            session.run(None, feeds | wrong)
    expected = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feeds)
    np.testing.assert_equal(session.run(None, feeds), expected)


@pytest.mark.parametrize("kind", ["Abs", "Clip"])
def test_other_nodes_that_would_misread_unsigned_integers_are_refused(loader, tmp_path, kind):
    ends = ([value(name, [2], TensorProto.UINT8)] for name in "xy")
    with pytest.raises(arena.FormatError, match=f"unsigned integers of a {kind}"):
        session_of(loader, tmp_path, [node(kind, ["x"], ["y"])], [], *ends)


def test_an_unsigned_division_and_a_model_without_outputs_are_refused(loader, tmp_path):
    x, y = (value(name, [2], TensorProto.UINT8) for name in "xy")
    model = model_of([node("Div", ["x", "by"], ["y"])], [tensor("by", np.uint8(130))], [x], [y])
    for words in "unsigned integers of a Div", "no output":
        with pytest.raises(arena.FormatError, match=words):
            loader.compile(write(model, tmp_path / "m.onnx"), **IREE)
        model.graph.ClearField("output")


@pytest.mark.ci
def test_a_forked_process_runs_and_compiles(tmp_path):
    path = write(layers(256, 1), tmp_path / "m.onnx")
    code = f"""
import arena, numpy, os, signal
loader = arena.jit.Loader({str(tmp_path / "store")!r})
compiled = lambda rows: loader.compile({str(path)!r}, dims={{"batch": rows}}, target="iree")
run = lambda session, rows: session.run(None, {{"x": numpy.ones((rows, 256), "f4")}})[0][0]
expected = run(session := compiled(64).session(), 64)
if not os.fork():
    signal.alarm(600)
    answers = run(session, 64), run(compiled(64).session(), 64), run(compiled(2).session(), 2)
    os._exit(not numpy.allclose(answers, expected, atol=1e-4))
print(os.wait()[1])
"""
    result = run_python(code)
    assert result.stdout == "0\n", result.stderr
