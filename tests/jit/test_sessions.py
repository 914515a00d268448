"""Options and providers mean what they do in onnxruntime, and no CPU gets another's layout."""

import pickle
import shutil
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import GraphOptimizationLevel

import arena
from arena._targets.onnxruntime import machine, sessions
from arena.jit import Loader
from tests.core.support import run_python
from tests.jit import support
from tests.jit.support import assert_runs_like, node, value, weight_files
from tests.onnx.builders import model_of, tensor, weights, write

OTHER_PROVIDER = "AzureExecutionProvider"


def convolution(outputs, inputs, group=1, dtype="f4"):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        node("Cast", ["x"], ["a"], to=kind),
        node("Conv", ["a", "w"], ["b"], group=group),
        node("Cast", ["b"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    constants = [tensor("w", weights(0, (outputs, inputs // group, 7, 7)).astype(dtype))]
    ends = [value("x", ["batch", inputs, 7, 7])], [value("y", ["batch", outputs, 1, 1])]
    return model_of(nodes, constants, *ends)


def graph_run_by(session):
    return onnx.load(session._model_path, load_external_data=False).graph


@pytest.mark.parametrize(
    "form",
    [(32, 32), (44, 20), (64, 3), (64, 64, 64), (64, 64, 2), (32, 32, 1, "f2")],
    ids=["blocks", "padded", "first layer", "depthwise", "groups", "float16"],
)
def test_another_provider_needs_neither_the_source_nor_a_second_copy(loader, tmp_path, form):
    path = write(convolution(*form), tmp_path / "m.onnx")
    variant = loader.compile(path)
    path.unlink()
    session = variant.session(providers=[OTHER_PROVIDER, sessions.CPU])
    assert_runs_like(session, convolution(*form), atol=5e-3 if "f2" in form else 1e-4)
    assert {each.domain for each in graph_run_by(session).node} == {""}
    (file,) = weight_files(variant)
    assert loader.store.stats().stored_bytes < file.stat().st_size + 4096


def test_a_provider_that_is_not_installed_changes_nothing(loader, model):
    variant = loader.compile(model)
    with warnings.catch_warnings(action="ignore"):
        session = variant.session(providers=["CUDAExecutionProvider", sessions.CPU])
    assert session._model_path == str(variant.path)


def test_a_provider_that_configure_adds_is_used(loader, model):
    variant = loader.compile(model)
    session = variant.session(configure=lambda options: options.add_provider(OTHER_PROVIDER, {}))
    assert session.get_providers() == [OTHER_PROVIDER, sessions.CPU]
    assert_runs_like(session, model)


@pytest.mark.parametrize(
    "configure",
    [
        lambda o: o.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1"),
        lambda o: o.add_session_config_entry("session.disable_quant_qdq", "1"),
        lambda o: setattr(o, "graph_optimization_level", GraphOptimizationLevel.ORT_ENABLE_BASIC),
        lambda o: setattr(o, "graph_optimization_level", GraphOptimizationLevel.ORT_DISABLE_ALL),
    ],
    ids=["accuracy", "no fusion", "basic", "none"],
)
def test_options_that_steer_the_optimiser_are_obeyed(loader, tmp_path, kernels, configure):
    codes = np.random.default_rng(0).integers(-127, 128, (128, 128), "i1")
    codes[3] = 0
    nodes = [node("DequantizeLinear", ["q", "s"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    constants = [tensor("q", codes), tensor("s", np.full(128, 0.01, "f4"))]
    model = model_of(nodes, constants, [value("x", [2, 128])], [value("y", [2, 128])])
    x = weights(1, (2, 128))
    x[:, 3] = 1000  # Rounded activations would lose its neighbours.
    variant = loader.compile(write(model, tmp_path / "m.onnx"), kernels=kernels)
    (y,) = variant.session(configure=configure).run(None, {"x": x})
    np.testing.assert_allclose(y, x @ (codes * 0.01), atol=1e-4)


def test_a_length_that_configure_fixes_is_fixed(loader, model):
    def configure(options):
        options.add_free_dimension_override_by_name("batch", 3)

    assert loader.compile(model).session(configure=configure).get_inputs()[0].shape == [3, 80]


def test_a_weight_that_configure_would_replace_is_refused(loader, model):
    other = onnxruntime.OrtValue.ortvalue_from_numpy(weights(9, (80, 80)))
    for configure in (
        lambda options: options.add_initializer("layers.0.proj.weight", other),
        lambda options: options.add_external_initializers(["layers.0.proj.weight"], [other]),
    ):
        with pytest.raises(ValueError, match="make it an input"):
            loader.compile(model).session(configure=configure)


def test_options_for_running_keep_the_optimised_graph_and_print_nothing(loader, model, capfd):
    def configure(options):
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")

    variant = loader.compile(model)
    session = variant.session(configure=configure)
    assert session.get_session_options().intra_op_num_threads == 1
    assert session._model_path == str(variant.path) and capfd.readouterr() == ("", "")


def test_a_named_variant_opens_on_another_cpu_with_no_source(loader, tmp_path, monkeypatch):
    path = write(convolution(32, 32), tmp_path / "m.onnx")
    made = loader.compile(path, name="net")
    path.unlink()
    monkeypatch.setitem(sessions.runtime(), "the CPU", "another")
    session = Loader(loader.store.folder).open("net").session()
    assert (session._model_path != str(made.path)) == (machine.block_size() > 1)
    assert_runs_like(session, convolution(32, 32), atol=1e-4)
    with pytest.raises(KeyError):
        loader.open("other")


@pytest.mark.ci
def test_the_file_is_right_or_refused_on_a_cpu_with_avx2_alone(loader, tmp_path):
    path = write(convolution(32, 32), tmp_path / "m.onnx")
    variant = loader.compile(path)
    code = f"""
import numpy, onnxruntime
def run(path):
    return onnxruntime.InferenceSession(path).run(None, {{"x": numpy.ones((1, 32, 7, 7), "f4")}})
try:
    print(numpy.allclose(run({str(variant.path)!r}), run({str(path)!r}), atol=1e-4))
except Exception as error:
    print("compiled for another CPU" in str(error))
"""
    command = [shutil.which("qemu-x86_64"), "-cpu", "Haswell", sys.executable, "-c", code]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "True\n"


def test_a_pickled_variant_runs_in_another_process_and_holds_its_files(loader, model):
    variant = loader.compile(model, bits=8)
    code = f"""
import numpy, pickle
variant = pickle.loads({pickle.dumps(variant)!r})
print(variant.session().run(None, {{"x": numpy.ones((1, 80), "f4")}})[0].sum())
"""
    (y,) = variant.session().run(None, {"x": np.ones((1, 80), "f4")})
    assert run_python(code).stdout == f"{y.sum()!s}\n"
    sent = pickle.dumps(variant)
    twin = pickle.loads(sent)
    del variant
    loader.store.gc()
    assert twin.session().get_inputs()[0].name == "x" and twin.report.weights
    del twin
    loader.store.gc()
    with pytest.raises(arena.FormatError, match="compile the variant again"):
        pickle.loads(sent)


def test_convolutions_in_and_around_a_branch_are_optimised(loader, tmp_path):
    """onnxruntime's optimiser gives results in both graphs the same names."""
    model = support.residual_convolutions(blocks=2)

    def branch(name, nodes):
        return onnx.helper.make_graph(nodes, name, [], [value(name, None)])

    twice = [node("Conv", ["h0", "v"], ["once"]), node("Conv", ["once", "w"], ["deep"])]
    branches = {"then_branch": branch("deep", twice)}
    filters = (tensor(name, weights(9, (32, 32, 3, 3))) for name in "vw")
    branches["then_branch"].initializer.extend(filters)
    branches["else_branch"] = branch("flat", [node("Neg", ["h0"], ["flat"])])
    model.graph.node.append(node("If", ["flag"], ["z"], **branches))
    model.graph.input.append(value("flag", [], onnx.TensorProto.BOOL))
    model.graph.initializer.append(tensor("flag", True))
    model.graph.output.append(value("z", ["batch", 32, "h", "w"]))
    variant = loader.compile(write(model, tmp_path / "m.onnx"))
    assert_runs_like(variant.session(), model, atol=1e-4)
    assert any(each.domain for each in support.graph_of(variant).node), "it is not optimised"
