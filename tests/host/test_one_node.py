import ml_dtypes
import numpy as np
import onnx
import pytest

from arena._host import one_node


def run(kind, x, **attributes):
    declared = onnx.helper.make_tensor_value_info(
        "x", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), None
    )
    node = onnx.helper.make_node(kind, ["x"], ["y"], **attributes)
    return one_node.run(one_node.session(one_node.model(node, [declared], [("", 25)])), {"x": x})[0]


@pytest.mark.parametrize("shape", [(3, 5), (0, 3), ()])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "int4", "uint2"])
def test_types_that_numpy_lacks_go_in_and_come_out(name, shape):
    x = np.random.default_rng(0).integers(0, 4, shape).astype(getattr(ml_dtypes, name))
    y = run("Transpose", x)
    assert (y.dtype, y.shape, y.tolist()) == (x.dtype, x.T.shape, x.T.tolist())


def test_plain_results_outlive_their_session():
    assert run("Neg", np.arange(6.0)[::2]).tolist() == [0, -2, -4]
    assert run("Cast", np.array(7), to=onnx.TensorProto.STRING).tolist() == "7"


def test_a_missing_kernel_is_one_of_the_errors():
    with pytest.raises(one_node.errors(), match="NOT_IMPLEMENTED"):
        run("Identity", np.zeros(2, ml_dtypes.int4))
