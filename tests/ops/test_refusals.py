"""Whatever a model hands the library, it gives the right result or an error."""

import os
import random

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from arena._targets.onnxruntime.ops import DOMAIN
from arena._targets.onnxruntime.ops.operators import Operator, Storage, attributes, function
from tests.ops.support import BFLOAT16, UNOPTIMISED, session

REFUSALS = errors.Fail, errors.InvalidArgument, errors.InvalidGraph, errors.NotImplemented
REFUSALS += (errors.RuntimeException,)
FLOATS = "f4", "f2", BFLOAT16
NUMBERS = -(1 << 63), -1, 0, 1, 2, 5, 15, 16, 17, 512, 1 << 31, (1 << 31) - 1, (1 << 63) - 1
ROUNDS = int(os.environ.get("ARENA_FUZZ_ROUNDS", 150))


class Node:
    """A random sound node. Its arrays are constants, or feeds of which nothing is declared."""

    def __init__(self, rng, operator=None):
        self.rng, numbers = rng, np.random.default_rng(rng.getrandbits(32))
        extras = (True,) if rng.random() < 0.25 else (False, *rng.choices([False, True], k=2))
        self.operator = operator = operator or Operator(rng.choice([*Storage]), *extras)
        n, k, rank = rng.choice([1, 5, 16, 37]), rng.choice([1, 7, 32, 70]), rng.choice([0, 1, 4])
        bits, block = rng.choice([4, 8]), rng.choice([16, 32, 256])
        leading = [rng.choice([0, 1, 2, 3, 9]) for _ in range(rng.randrange(3))]
        blocks, width = -(-k // block), min(n, 16)

        def floats(*shape, dtype="f4"):
            return numbers.standard_normal(shape).astype(dtype)

        def panels(length, *item):
            return -(-n // width), length, width, *item

        arrays = {
            "x": floats(*leading, k),
            "indices": numbers.integers(-n, n, leading, rng.choice(["i4", "i8"])),
            "values": floats(*panels(k), dtype=rng.choice(FLOATS)),
            "bits": floats(*panels(k), dtype=BFLOAT16).view("u2"),
            "codes": numbers.integers(0, 256, panels(blocks * block * bits // 32, 4), "u1"),
            "scales": floats(*panels(blocks), dtype=rng.choice(FLOATS[:2])) / 64,
            "zero_points": numbers.integers(0, 256, panels(-(-blocks * bits // 8)), "u1"),
            "down": floats(rank, k),
            "up": floats(rank, n),
            "scale": floats(rng.choice([1, n])),
            "bias": floats(n),
        }
        self.arrays = {name: np.asarray(arrays[name]) for name in operator.inputs}
        self.inputs, self.outputs = operator.inputs, ["y"]
        self.attrs = {"N": n, "K": k, "bits": bits, "block_size": block, "round_activations": 0}
        self.attrs |= {"alpha": rng.choice([1.0, -0.5])}

    def damage(self):
        rng = self.rng
        name, attribute = rng.choice([*self.arrays]), rng.choice([*self.attrs])
        array, shape = self.arrays[name], [*self.arrays[name].shape]
        match rng.randrange(10):
            case 0 | 1:
                self.attrs[attribute] = rng.choice(NUMBERS)
            case 2:
                self.attrs[attribute] = rng.choice([1.5, "text", [1, 2], 1, None])
            case 3 | 4 if shape:
                axis = rng.randrange(len(shape))
                shape[axis] = max(0, shape[axis] + rng.choice([-1, 1, -shape[axis]]))
                self.arrays[name] = np.ones(shape, array.dtype)
            case 5:
                shape = rng.choice([[], shape[1:], [1, *shape][-64:], ([1] * 64 + shape)[-64:]])
                self.arrays[name] = np.ones(shape, array.dtype)
            case 6:
                self.arrays[name] = np.ones(shape, rng.choice(["i1", "u1", "i4", "f2", "f8", "?"]))
            case 7:
                self.arrays[name] = np.full(shape, rng.choice(NUMBERS)).astype(array.dtype)
            case 8:
                self.inputs = [*self.inputs]
                self.inputs[rng.randrange(len(self.inputs)) :: 99] = [rng.choice(["", name])]
            case _:
                self.inputs = rng.choice([self.inputs[:-1] or [name], [*self.inputs, name]])
                self.outputs = rng.choice([["y"], ["y", "z"]])

    def run(self, *, library=True):
        attrs = {name: value for name, value in self.attrs.items() if value is not None}
        node = onnx.helper.make_node(self.operator.name, self.inputs, self.outputs, domain=DOMAIN)
        node.attribute.extend(onnx.helper.make_attribute(*pair) for pair in attrs.items())
        graph, feeds = onnx.GraphProto(name="g", node=[node], output=[{"name": "y"}]), {}
        for name, array in self.arrays.items():
            tensor = onnx.numpy_helper.from_array(array, name)
            if array.dtype == BFLOAT16 or self.rng.random() < 0.5:
                graph.initializer.append(tensor)
            else:
                graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, None))
                feeds[name] = array
        opsets = [{"domain": "", "version": 18}, {"domain": DOMAIN, "version": 1}]
        opsets.append({"domain": "com.microsoft", "version": 1})
        model = onnx.ModelProto(ir_version=10, graph=graph, opset_import=opsets)
        if not library:
            model.functions.append(function(self.operator, 18, [*attributes(18, **attrs)]))
        return session(model, library=library, level=UNOPTIMISED).run(None, feeds)[0]


def test_each_sound_node_gives_what_its_function_gives():
    for seed in range(ROUNDS // 2):
        node = Node(random.Random(seed))
        ours, defined = node.run(), node.run(library=False)
        assert (ours.dtype, ours.shape) == (defined.dtype, defined.shape), seed
        error = 1e-5 * max(1, np.abs(defined).max(initial=0))
        assert_allclose(ours, defined, rtol=0, atol=error, err_msg=f"{seed=}")


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_damaged_node_runs_or_is_refused():
    refused = 0
    for seed in range(ROUNDS):
        node = Node(random.Random(seed))
        for _ in range(node.rng.choice([1, 1, 2])):
            node.damage()
        try:
            node.run()
        except REFUSALS:
            refused += 1
    assert ROUNDS / 2 < refused < ROUNDS


EVERYTHING = Operator(Storage.Asymmetric, has_low_rank=True, has_bias=True)


@pytest.mark.parametrize("name", EVERYTHING.inputs)
def test_an_input_that_is_too_long_is_named(name):
    node = Node(random.Random(3), EVERYTHING)
    node.run()
    array = node.arrays[name]
    node.arrays[name] = np.ones((*array.shape[:-1], array.shape[-1] + 2), array.dtype)
    with pytest.raises(REFUSALS, match=f"of (the )?{name.replace('_', ' ')} (has|must)"):
        node.run()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("N", 0), ("K", 1 << 31), ("K", None), ("bits", 6), ("block_size", 48)],
        *[("round_activations", 2), ("alpha", 1)],
    ],
)
def test_a_bad_attribute_is_named(name, value):
    node = Node(random.Random(3), EVERYTHING)
    node.attrs[name] = value
    with pytest.raises(REFUSALS, match=f"{EVERYTHING.name}: [a-z ]*{name}"):
        node.run()
