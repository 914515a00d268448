"""ONNX's own node tests with their inputs made constant, and a verdict on a folder's output."""

import re
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

# onnx's default. A few cases ask for less, which only a fused operator can give.
_ATOL = 1e-7
_NEEDS_FUSED_PRECISION = re.compile(r"test_logsoftmax_.*float16.*_expanded")


def cases():
    """Each test as `(case, model)`. Inputs that are not tensors cannot be constant, and stay."""
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        collected = collect_testcases()
    for case in collected:
        if _NEEDS_FUSED_PRECISION.match(case.name):
            continue
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        model.ir_version = max(model.ir_version, 4)
        del model.graph.input[:]
        for declared, given in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
            if declared.type.HasField("tensor_type"):
                tensor = numpy_helper.from_array(_array(given), declared.name)
                model.graph.initializer.append(tensor)
            else:
                model.graph.input.append(declared)
        yield case, model


def verdict(case, folded):
    """ "right" if every output is the expected constant, "wrong" if one is another, or "left"."""
    constants = {tensor.name: tensor for tensor in folded.graph.initializer}
    for node in folded.graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    names = [output.name for output in folded.graph.output]
    if names != [output.name for output in case.model.graph.output]:
        return "wrong"
    for name, expected in zip(names, case.data_sets[0][1], strict=True):
        if name in constants and not _matches(case, _array(constants[name]), _array(expected)):
            return "wrong"
    return "right" if constants.keys() >= {*names} else "left"


def _array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def _matches(case, actual, expected):
    if expected.dtype.kind in "OSU":
        return actual.tolist() == expected.tolist()
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(actual, expected)
    rtol = (
        max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    )  # As onnx does.
    with np.errstate(all="ignore"):
        wide = actual.astype(complex), expected.astype(complex)
        return np.allclose(*wide, rtol=rtol, atol=max(case.atol, _ATOL), equal_nan=True)
