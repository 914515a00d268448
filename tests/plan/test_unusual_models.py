"""What onnxruntime runs from a file, a plan runs too."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import arena
from arena.plan import PlanError, plan
from tests.plan.support import assert_same, feeds_for, parse, run


@pytest.fixture
def check_file(ctx, tmp_path):
    def check(proto, feeds, bounds=None):
        expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
        onnx.save(proto, tmp_path / "model.onnx")
        planned = plan(arena.onnx.load(ctx, tmp_path / "model.onnx"), bounds or {})
        assert_same(run(planned, feeds), expected)

    return check


def sparse(indices):
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    return onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [2, 3])


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
@pytest.mark.parametrize("kind", ["initializer", "default", "overridden", "node"])
def test_a_sparse_constant_is_read_as_a_dense_one(check_file, kind, indices):
    inputs = "float[2,3] x" + ", float[2,3] w" * (kind in ("default", "overridden"))
    proto = ir.to_proto(parse(f"({inputs}) => (float y) {{ y = Add(x, w) }}"))
    tensor = sparse(np.array(indices))
    if kind == "node":
        proto.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], ["w"], sparse_value=tensor)
        )
    else:
        proto.graph.sparse_initializer.append(tensor)
    check_file(proto, dict.fromkeys("xw" if kind == "overridden" else "x", np.ones((2, 3), "f4")))


@pytest.mark.parametrize("call", ["com.microsoft.Gelu(x)", "ai.onnx.ml.Binarizer(x)"])
def test_a_domain_need_not_be_imported(check_file, call):
    model = parse(f"(float[n, 4] x) => (float y) {{ y = {call} }}")
    del model.opset_imports["com.microsoft"]
    check_file(ir.to_proto(model), feeds_for(model, n=2), {"n": (1, 2)})


def test_a_split_may_have_thousands_of_lengths(check_file):
    parts = ", ".join(f"p{index}" for index in range(1100))
    text = f"(float[1100] x) => (float p1099) {{ {parts} = Split(x, lengths) }}"
    model = parse(text, lengths=[1] * 1100)
    check_file(ir.to_proto(model), feeds_for(model))


def test_a_node_may_have_megabytes_of_attributes():
    model = parse("(float[2] x) => (float[2] y) { y = local.Custom(x) }")
    model.graph[0].attributes["table"] = ir.AttrTensor("table", ir.Tensor(np.zeros(3 << 20, "f4")))
    assert plan(model, {}).size == 64


def test_a_branch_may_have_weights_of_its_own(check_file):
    branch = "g () => (float[999] t) { t = Add(x, w) }"
    text = (
        f"(float[999] x) => (float y) {{ y = If(c) <then_branch={branch}, else_branch={branch}> }}"
    )
    model = parse(text, c=False)
    proto = ir.to_proto(model)
    for index, attribute in enumerate(proto.graph.node[0].attribute):
        attribute.g.initializer.append(onnx.numpy_helper.from_array(np.full(999, index, "f4"), "w"))
    check_file(proto, feeds_for(model))


def test_an_input_that_is_also_an_output_keeps_its_own_shape(check_file):
    proto = ir.to_proto(parse("(float[n] x) => (float y) { y = Neg(x) }"))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("x", 1, ["other"]))
    check_file(proto, {"x": np.ones(3, "f4")}, {"n": (1, 4)})


def test_shapes_are_computed_at_an_opset_that_onnxruntime_does_not_know_yet():
    model = parse(
        """(float[2, 3] x) => (float y) {
            s = Shape(x)  t = Concat<axis=0>(s, seven)  y = ConstantOfShape(t) }""",
        onnx.defs.onnx_opset_version(),
        seven=[7],
    )
    assert run(plan(model, {}), feeds_for(model))[0].shape == (2, 3, 7)


def test_a_missing_kernel_is_not_blamed_on_the_data():
    text = "() => (float y) { t = Erf(k)  s = Cast<to=7>(t)  y = ConstantOfShape(s) }"
    with pytest.raises(PlanError, match="no bound: onnxruntime cannot compute Erf node 't'"):
        plan(parse(text, k=np.array([1], np.int32), opset=9), {})


KEPT_AFTER_A_RUN = """
import mmap, numpy as np
from arena._host.c_heap import _private_bytes
from arena.plan import plan
from tests.plan.support import parse

call = "com.microsoft.MatMulNBits<K=1024, N=1024, bits=4, block_size=32, accuracy_level=4>"
nodes = " ".join(f"x{i + 1} = {call}(x{i}, codes, scales)" for i in range(40))
weights = {"codes": np.ones((1024, 32, 16), "u1"), "scales": np.zeros((1024, 32), "f4")}
planned = plan(parse(f"(float[1, 1024] x0) => (float x40) {{ {nodes} }}", **weights), {})
before = _private_bytes()
planned.run({"x0": np.ones((1, 1024), "f4")}, mmap.mmap(-1, planned.size))
print(_private_bytes() - before)
"""


@pytest.mark.ci
def test_the_scratch_memory_of_kernels_does_not_pile_up(pytestconfig):
    command = [sys.executable, "-c", KEPT_AFTER_A_RUN]
    assert int(subprocess.check_output(command, cwd=pytestconfig.rootpath)) < 48 << 20


def test_a_node_that_crashes_onnxs_inference_is_refused():
    text = "(float[1,4,5] x, int64[2,2,1] at) => (float y) { y = GatherND<batch_dims=-2>(x, at) }"
    with pytest.raises(PlanError, match="cannot plan GatherND"):
        plan(parse(text), {})
