"""Seeded random models with If and Loop, inputs for them, and options that fix those inputs.

They have the faults of real exports. Two lengths may share a name, an output's names may be false,
and a branch or a loop's body that does not run on the feeds may not fit their shapes.
"""

import itertools
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

_ROWS = 96  # Of a table.
_NAMES = "batch", "seq", "past", "past + 1", "past + seq", "other", None


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: dict  # For every input, also those that `options` turn into constants.
    options: dict  # `dims`, `shapes` and `values`, which agree with the feeds.

    @property
    def open_feeds(self):
        """The feeds of the model once `options` have fixed its inputs."""
        return {name: x for name, x in self.feeds.items() if name not in self.options["values"]}

    def expected(self):
        """What onnxruntime gives without its optimiser. None if false names defeat even that."""
        try:
            return session(self.model, optimise=False).run(None, self.feeds)
        except Exception:  # onnxruntime's errors have no common base.
            return None

    def check(self, fixed, expected):
        """A session of the fixed model gives `expected`, and declares no false length."""
        tolerance = 3e-2 if self.feeds["x"].dtype == np.float16 else 1e-4
        found = fixed.run(None, self.open_feeds)
        for declared, got, want in zip(fixed.get_outputs(), found, expected, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            for said, length in zip(declared.shape, want.shape, strict=False):
                assert not isinstance(said, int) or said == length, (declared.shape, want.shape)
            if want.dtype.kind == "f":
                assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=1))
            else:
                assert_array_equal(got, want)


def session(model, *, optimise):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def random_case(seed, *, all_fit=False):
    """With `all_fit`, every branch and body could run on the feeds."""
    return _Builder(seed, all_fit).case()


class _Tensor(NamedTuple):
    """Floats of the shape [batch, length, width]."""

    name: str
    length: int  # On the feeds.


class _Builder:
    def __init__(self, seed, all_fit):
        self.all_fit = all_fit
        self.random = np.random.default_rng(seed)
        self.dtype = np.dtype(self.pick(["f4", "f4", "f2"]))
        self.type = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.batch, self.width = self.pick([1, 2, 3]), self.pick([24, 64, 80])
        self.seq, self.past = self.pick([1, 2, 5, 8]), self.pick([0, 0, 1, 3, 8])
        self.names = (f"v{index}" for index in itertools.count())
        self.inputs, self.feeds, self.weights, self.matrices = [], {}, [], []
        self.nodes, self.notes, self.pool = [], [], []
        self.depth, self.runs = 0, True

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share):
        return self.random.random() < share

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def input(self, name, array, dims):
        self.feeds[name] = array = np.asarray(array)
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, dims))
        return name

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), next(self.names)))
        return self.weights[-1].name

    def node(self, kind, *inputs, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        names = [next(self.names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def declared(self, name):
        dims = [self.pick(["batch", "batch", "seq", None]), self.pick(_NAMES), self.width]
        return helper.make_tensor_value_info(name, self.type, dims)

    def length_of(self, x):
        return self.node("Gather", self.node("Shape", x.name), 1)

    def matrix(self):
        if not self.matrices or self.chance(0.7):
            array = self.normal(self.width, self.width, scale=self.width**-0.5)
            self.matrices.append(self.constant(array))
        return self.pick(self.matrices)

    def case(self):
        b, width = self.batch, self.width
        past = self.pick(["past", "past", "seq"])
        self.input("x", self.normal(b, self.seq, width), ["batch", "seq", width])
        self.input("cache", self.normal(b, self.past, width), ["batch", past, width])
        self.input("ids", self.random.integers(_ROWS, size=(b, self.seq)), ["batch", "seq"])
        self.input("gain", self.normal(self.pick([1, b])), ["batch"])
        self.pool = [_Tensor("x", self.seq), _Tensor("cache", self.past)]
        made = self.grow(self.random.integers(3, 9))
        results = dict.fromkeys([made[-1], self.pick(made), self.pick(made)])
        outputs = [self.declared(self.node("Identity", x.name)) for x in results]
        buckets = self.buckets(self.pick(self.pool))
        outputs.append(helper.make_tensor_value_info(buckets, TensorProto.INT64, ["seq"]))
        graph = helper.make_graph(
            self.nodes, "main", self.inputs, outputs, self.weights, value_info=self.notes
        )
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("local", 1)]
        body = [helper.make_node("Add", ["a", "b"], ["s"]), helper.make_node("Tanh", ["s"], ["c"])]
        mix = helper.make_function("local", "Mix", ["a", "b"], ["c"], body, opsets[:1])
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=[mix])
        return Case(model, self.feeds, self.options())

    def options(self):
        bearers = {}  # For each name, its length in each input.
        for info in self.inputs:
            shape = self.feeds[info.name].shape
            for dim, length in zip(info.type.tensor_type.shape.dim, shape, strict=True):
                if dim.dim_param:
                    bearers.setdefault(dim.dim_param, {})[info.name] = length
        share = self.pick([0.3, 0.7, 1])
        dims = {name: max(each.values()) for name, each in bearers.items() if self.chance(share)}
        spelt = {name for name in self.feeds if self.chance(share / 2)}
        values = {name: x for name, x in self.feeds.items() if name != "x" and self.chance(0.2)}
        for _ in bearers:  # Where a name has two lengths, one cannot stand for the other.
            for name, each in bearers.items():
                if len({*each.values()}) > 1 and (name in dims or {*each} & {*spelt, *values}):
                    spelt |= {*each}
        shapes = {name: x.shape for name, x in self.feeds.items() if name in spelt}
        return {"dims": dims, "shapes": shapes, "values": values}

    def grow(self, count):
        layers = [self.unary, self.binary, self.binary, self.concat, self.slice, self.matmul]
        layers += [self.gemm, self.conv, self.embed, self.positions, self.scale, self.last]
        layers += [self.branch, self.branch, self.loop] * (2 - self.depth)
        for _ in range(count):
            x = self.pool[-1] if self.chance(0.5) else self.pick(self.pool)
            self.pool.append(self.pick(layers)(x))
            if self.chance(0.1):
                self.notes.append(self.declared(self.pool[-1].name))
        return self.pool[-count:]

    def filled(self, x):
        """`x`, unless it is empty and the node to come will run."""
        return x if x.length or not self.runs else self.pool[0]

    def unary(self, x):
        return x._replace(name=self.node(self.pick(["Neg", "Tanh", "Relu", "Identity"]), x.name))

    def binary(self, x):
        y = self.pick([y for y in self.pool if y.length in (x.length, 1) or not self.runs])
        kind, domain = self.pick([("Add", ""), ("Sub", ""), ("Mix", "local")])
        return x._replace(name=self.node(kind, x.name, y.name, domain=domain))

    def concat(self, x):
        y = self.pick(self.pool)
        return _Tensor(self.node("Concat", x.name, y.name, axis=1), x.length + y.length)

    def slice(self, x):
        start, end = self.pick([(0, 2), (1, 2**63 - 1), (-1, 2**63 - 1), (0, -1)])
        name = self.node("Slice", x.name, [start], [end], [1])
        return _Tensor(name, len(range(x.length)[start:end]))

    def last(self, x):
        x = self.filled(x)
        if x.length == 1 or (not self.runs and self.chance(0.5)):
            row = self.node("Squeeze", x.name, [1])
        else:
            index = self.node("Sub", self.length_of(x), 1) if self.runs else 6
            row = self.node("Gather", x.name, index, axis=1)
        return _Tensor(self.node("Unsqueeze", row, [1]), 1)

    def scale(self, x):
        return x._replace(name=self.node("Mul", x.name, self.node("Unsqueeze", "gain", [1, 2])))

    def matmul(self, x):
        x, matrix = self.filled(x), self.matrix()
        matrix = self.node("Transpose", matrix) if self.chance(0.3) else matrix
        return x._replace(name=self.node("MatMul", x.name, matrix))

    def gemm(self, x):
        x = self.filled(x)
        rows = self.node("Reshape", x.name, [-1, self.width])
        y = self.node(
            "Gemm", rows, self.matrix(), self.normal(self.width), transB=self.pick([0, 1])
        )
        like = x if self.runs else self.pick(self.pool)
        return x._replace(name=self.node("Reshape", y, self.node("Shape", like.name)))

    def conv(self, x):
        x, width = self.filled(x), self.width
        image = self.node("Transpose", x.name, perm=[0, 2, 1])
        pad = 1 if self.runs and x.length < 3 else self.pick([0, 1])
        if x.length < 3 and x not in self.pool[:2]:
            pad = 1  # onnx would infer a negative length, on which onnxruntime ends the process.
        y = self.node("Conv", image, self.normal(width, width, 3, scale=0.08), pads=[pad, pad])
        y = self.node("Mul", y, self.normal(width, 1)) if self.chance(0.5) else y
        return _Tensor(self.node("Transpose", y, perm=[0, 2, 1]), max(0, x.length - 2 + 2 * pad))

    def embed(self, _):
        return _Tensor(self.node("Gather", self.normal(_ROWS, self.width), "ids"), self.seq)

    def positions(self, x):
        table = self.normal(max(_ROWS, x.length) if self.runs else 2, self.width)
        rows = self.node("Gather", table, self.node("Range", 0, self.length_of(x), 1))
        return x._replace(name=self.node("Add", x.name, rows))

    def buckets(self, x):
        """Positions on a logarithmic scale, where the last bit of a float decides an integer."""
        base = np.float32(self.pick([2, 3, 5, 10]))
        places = self.node("Cast", self.node("Range", 0, self.length_of(x), 1), to=1)
        logs = self.node("Log", self.node("Pow", base, places))
        steps = self.node(
            self.pick(["Floor", "Ceil"]), self.node("Div", logs, self.node("Log", base))
        )
        return self.node("Cast", self.node("Min", steps, np.float32(30)), to=TensorProto.INT64)

    def subgraph(self, runs, finish, inputs=(), carried=()):
        """A graph of a few layers. `finish` makes its outputs from the last of them."""
        outer = self.nodes, self.notes, self.pool, self.runs
        self.nodes, self.notes, self.pool = [], [], [*self.pool, *carried]
        self.depth, self.runs = self.depth + 1, self.runs and (runs or self.all_fit)
        last = self.grow(self.random.integers(1, 4))[-1]
        outputs = finish(last)
        graph = helper.make_graph(
            self.nodes, next(self.names), inputs, outputs, value_info=self.notes
        )
        self.nodes, self.notes, self.pool, self.runs = outer
        self.depth -= 1
        return graph, last

    def branch(self, x):
        if self.chance(0.6):
            taken, shape = self.chance(0.5), self.pick([(), (1,)])
            flag = self.input(next(self.names), np.full(shape, taken), shape)
        else:
            bound = self.pick([0, 1, 4])
            taken, flag = x.length > bound, self.node("Greater", self.length_of(x), bound)

        def finish(last):
            return [self.declared(self.node("Identity", last.name))]

        (yes, a), (no, b) = self.subgraph(taken, finish), self.subgraph(not taken, finish)
        name = self.node("If", flag, then_branch=yes, else_branch=no)
        return _Tensor(name, (a if taken else b).length)

    def loop(self, x):
        trips, grows = self.pick([0, 1, 3]), self.chance(0.5)
        count = self.input(next(self.names), trips, []) if self.chance(0.6) else trips
        index, going, state = itertools.islice(self.names, 3)
        info = helper.make_tensor_value_info
        inputs = [info(index, TensorProto.INT64, []), info(going, TensorProto.BOOL, [])]

        def finish(last):
            if grows:
                new = self.node("Concat", state, last.name, axis=1)
            else:
                small = self.node("Mul", last.name, self.dtype.type(0.05))
                new = self.node("Add", state, self.node("ReduceSum", small, [1]))
            return [info(self.node("Identity", going), TensorProto.BOOL, []), self.declared(new)]

        carried = [] if grows else [_Tensor(state, x.length)]
        body, last = self.subgraph(trips > 0, finish, [*inputs, self.declared(state)], carried)
        name = self.node("Loop", count, True, x.name, body=body)
        return _Tensor(name, x.length + grows * trips * last.length)
