"""Small models for the tests of loading and saving, and an independent way to run them."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FLOAT = TensorProto.FLOAT
SIDE = 64
X = {"x": np.linspace(-1, 1, 2 * SIDE, dtype="f4").reshape(2, SIDE)}


def weights(seed, shape=(SIDE, SIDE)):
    return np.random.default_rng(seed).standard_normal(shape, "f4") / 8


def tensor(name, array):
    return numpy_helper.from_array(np.asarray(array), name)


def matrix(name):
    return helper.make_tensor_value_info(name, FLOAT, ["batch", SIDE])


def model_of(nodes, initializers=(), inputs=None, outputs=None, functions=(), domains=()):
    inputs = [matrix("x")] if inputs is None else inputs
    graph = helper.make_graph(nodes, "g", inputs, outputs or [matrix("y")], initializers)
    opsets = [helper.make_opsetid("", 21), *(helper.make_opsetid(name, 1) for name in domains)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets, functions=functions)


def holding(*tensors):
    """A model that does nothing with these initializers."""
    return model_of([helper.make_node("Identity", ["x"], ["y"])], tensors)


def dense(seed=0, layers=2):
    """MatMuls by transposed weights."""
    names = ["x", *(f"h{i}" for i in range(1, layers)), "y"]
    nodes = []
    for i in range(layers):
        nodes.append(helper.make_node("Transpose", [f"w{i}"], [f"t{i}"]))
        nodes.append(helper.make_node("MatMul", [names[i], f"t{i}"], [names[i + 1]]))
    return model_of(nodes, [tensor(f"w{i}", weights(seed + i)) for i in range(layers)])


def weights_everywhere():
    """A weight as an initializer, in a Constant, in two branches under one name, in a function."""

    def branch(name, seed):
        node = helper.make_node("MatMul", ["b", "inner"], [name])
        return helper.make_graph([node], name, [], [matrix(name)], [tensor("inner", weights(seed))])

    def constant(name, seed):
        return helper.make_node("Constant", [], [name], value=tensor(name, weights(seed)))

    body = [constant("k", 5), helper.make_node("MatMul", ["i", "k"], ["o"])]
    function = helper.make_function("local", "F", ["i"], ["o"], body, [helper.make_opsetid("", 21)])
    branches = {"then_branch": branch("yes", 3), "else_branch": branch("no", 4)}
    nodes = [
        constant("c", 2),
        helper.make_node("MatMul", ["x", "w"], ["a"]),
        helper.make_node("MatMul", ["a", "c"], ["b"]),
        helper.make_node("ReduceMax", ["x"], ["top"], keepdims=0),
        helper.make_node("Cast", ["top"], ["flag"], to=TensorProto.BOOL),
        helper.make_node("If", ["flag"], ["d"], **branches),
        helper.make_node("F", ["d"], ["y"], domain="local"),
    ]
    return model_of(nodes, [tensor("w", weights(1))], functions=[function], domains=["local"])


def write(model, path, location=None):
    """Save a copy of `model`, with every tensor in the file `location` if there is one."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    options = {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(copy, path, **({"save_as_external_data": True, **options} if location else {}))
    return path


def run(model, feeds=X):
    """The first output of a message or a file, in onnxruntime."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source).run(None, feeds)[0]
