"""Random graphs give the same outputs in onnxruntime, folded and unfolded.

Set ARENA_RANDOM_GRAPHS to try more of them. A test's id is the seed that replays it.
"""

import os
import random

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.onnx.fold.support import assert_same_outputs, feeds_for, normal

BATCH = 7  # No other length is a multiple of it, so it marks the axis that is dynamic.
UNARY = ["Neg", "Abs", "Relu", "Tanh", "Sigmoid", "Identity", "Dropout", "Softsign", "Erf"]
BINARY = ["Add", "Sub", "Mul", "Max", "Min", "Sum"]


class Builder:
    """Grows a valid graph of floats, one node at a time, keeping track of shapes."""

    def __init__(self, rng, shapes, prefix):
        self.rng, self.shapes, self.prefix = rng, dict(shapes), prefix
        self.nodes, self.initializers = [], []

    def name(self):
        return f"{self.prefix}{len(self.nodes)}_{len(self.initializers)}"

    def node(self, op, *inputs, shape=None, **attributes):
        name = self.name()
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def constant(self, array):
        tensor = numpy_helper.from_array(np.asarray(array), self.name())
        if self.rng.random() < 0.3:
            return self.node("Constant", value=tensor)
        self.initializers.append(tensor)
        return tensor.name

    def weight(self, shape):
        fill = self.rng.choice([None, None, None, 0, 1])
        array = normal(*shape, seed=self.rng.randrange(2))
        name = self.constant(array if fill is None else np.full_like(array, fill))
        self.shapes[name] = tuple(shape)
        return name

    def lengths(self, x, axes):
        """A shape tensor with these axes of `x`, or literal lengths in brackets."""
        shape = self.node("Shape", x)
        parts = [
            self.constant(axis)
            if isinstance(axis, list)
            else self.node("Gather", shape, self.constant([axis]))
            for axis in axes
        ]
        return self.node("Concat", *parts, axis=0)

    def partner(self, shape):
        """A value that broadcasts to `shape`."""
        alike = [name for name, other in self.shapes.items() if other == shape]
        if self.rng.random() < 0.5:
            return self.rng.choice(alike)
        tail = shape[self.rng.randint(0, len(shape)) :]
        return self.weight([1 if d == BATCH or self.rng.random() < 0.4 else d for d in tail])

    def grow(self, steps):
        for _ in range(steps):
            names = list(self.shapes)
            x = self.rng.choice(names[-3:] if self.rng.random() < 0.6 else names)
            self.step(x, self.shapes[x])

    def step(self, x, shape):
        rng, rank = self.rng, len(shape)
        axis = rng.randrange(rank) if rank else None
        fixed = rank and shape[axis] != BATCH
        before, after = (shape[:axis], shape[axis + 1 :]) if rank else ((), ())
        small = np.prod(shape) < 20000
        match rng.randrange(17):
            case 0:
                self.node(rng.choice(UNARY), x, shape=shape)
            case 1 | 2:
                self.node(rng.choice(BINARY), *rng.sample([x, self.partner(shape)], 2), shape=shape)
            case 3 if rank:
                perm = rng.sample(range(rank), rank)
                self.node("Transpose", x, perm=perm, shape=[shape[i] for i in perm])
            case 4 if rank:
                order = rng.choice([list(range(rank)), rng.sample(range(rank), rank)])
                axes = [[-1] if i == axis and rng.random() < 0.5 else i for i in order]
                self.node("Reshape", x, self.lengths(x, axes), shape=[shape[i] for i in order])
            case 5 if rank < 4:
                at = rng.randint(0, rank)
                self.node("Unsqueeze", x, self.constant([at]), shape=[*shape[:at], 1, *shape[at:]])
            case 6 if rank:
                op = "Squeeze" if shape[axis] == 1 else rng.choice(["ReduceMean", "ReduceMax"])
                keep = {} if op == "Squeeze" else {"keepdims": 0}
                self.node(op, x, self.constant([axis - rank]), shape=before + after, **keep)
            case 7 if fixed:
                start, end, step = rng.choice([(0, 2**63 - 1, 1), (-1, -999, -1), (0, 2, 1)])
                bounds = (self.constant([n]) for n in (start, end, axis, step))
                length = len(range(shape[axis])[start:end:step])
                self.node("Slice", x, *bounds, shape=[*before, length, *after])
            case 8 if fixed and small:
                other = rng.choice([name for name, s in self.shapes.items() if s == shape])
                self.node("Concat", x, other, axis=axis, shape=[*before, 2 * shape[axis], *after])
            case 9 if fixed:
                picks = [rng.randrange(-shape[axis], shape[axis]) for _ in range(3)]
                self.node("Gather", x, self.constant(picks), axis=axis, shape=[*before, 3, *after])
            case 10 if rank and small:
                filler = self.node("Expand", self.weight([]), self.node("Shape", x), shape=shape)
                self.node("Where", self.constant(rng.random() < 0.5), filler, x, shape=shape)
            case 11 if rank >= 2 and shape[-1] != BATCH:
                product = self.node(
                    "MatMul", x, self.weight([shape[-1], 4]), shape=[*shape[:-1], 4]
                )
                self.node("Add", product, self.weight([4]), shape=self.shapes[product])
            case 12 if rank >= 3 and shape[1] != BATCH:
                op, channels = rng.choice(["Conv", "ConvTranspose"]), shape[1]
                w = self.weight([channels, channels, *[1] * (rank - 2)])
                layer = self.node(op, x, w, shape=shape)
                statistics = [self.weight([channels]) for _ in range(3)]
                variance = self.constant(np.full(channels, 2, "f"))
                self.node("BatchNormalization", layer, *statistics, variance, shape=shape)
            case 13 if len(self.prefix) < 3:
                condition = rng.choice(["flag", self.constant(rng.random() < 0.5)])
                branches = {
                    f"{side}_branch": self.body(side[0], shape) for side in ("then", "else")
                }
                self.node("If", condition, shape=shape, **branches)
            case 14 if len(self.prefix) < 2:
                body = self.body("l", shape, loops=True)
                self.node("Loop", self.constant(2), self.constant(True), x, body=body, shape=shape)
            case 15:
                wide = self.node("Cast", x, to=rng.choice([TensorProto.DOUBLE, TensorProto.FLOAT]))
                self.node("Identity", self.node("Cast", wide, to=TensorProto.FLOAT), shape=shape)
            case 16:
                self.weight(rng.choice([(), (3,), (2, 3), (1, 4, 1), (2, 48, 48), (80, 60)]))

    def body(self, letter, shape, loops=False):
        prefix = self.prefix + letter
        carried = {f"{prefix}_carried": shape} if loops else {}
        inner = Builder(self.rng, self.shapes | carried, prefix)
        inner.grow(4)
        last = [name for name, other in inner.shapes.items() if other == shape][-1]
        inputs, outputs = [], [declare(inner.node(self.rng.choice(["Identity", "Tanh"]), last))]
        if loops:
            going = declare(f"{prefix}_going", TensorProto.BOOL, [])
            inputs = [declare(f"{prefix}_trip", TensorProto.INT64, []), going, declare(*carried)]
            outputs.insert(0, declare(inner.node("Identity", going.name), TensorProto.BOOL, []))
        return helper.make_graph(inner.nodes, prefix, inputs, outputs, inner.initializers)


def declare(name, dtype=TensorProto.FLOAT, shape=None):
    return helper.make_tensor_value_info(name, dtype, shape)


def random_model(seed):
    rng = random.Random(seed)
    shapes = {"x": (BATCH, 3, 4), "z": rng.choice([(BATCH, 3, 4), (BATCH, 1), (4, 4)])}
    builder = Builder(rng, shapes, "v")
    builder.weight((3, 4))
    builder.grow(rng.randint(5, 40))

    def typed(name):
        return declare(name, shape=["N" if d == BATCH else d for d in builder.shapes[name]])

    names = list(builder.shapes)[2:]
    outputs = dict.fromkeys([names[-1], *rng.choices(names, k=4)])
    inputs = [*map(typed, shapes), declare("flag", TensorProto.BOOL, [])]
    graph = helper.make_graph(
        builder.nodes, "random", inputs, [*map(typed, outputs)], builder.initializers
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ARENA_RANDOM_GRAPHS", 80))))
def test_a_random_graph_computes_the_same_when_folded(fold, seed):
    before = random_model(seed)
    allowance = [0, 1 << 16][seed % 2]
    folded = fold(before, allowance=allowance, tolerance=1e-3)
    other_feeds = feeds_for(before, length=1) | {"flag": np.array(False)}
    assert_same_outputs(before, folded.proto, other_feeds, tolerance=1e-3)
    tiny_constants = 128 * folded.report.nodes_before
    assert folded.report.bytes_after <= folded.report.bytes_before + allowance + tiny_constants
