"""arena's own kernels against onnxruntime's: each definition, each type, and odd values."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import arena
from arena._host import one_node
from arena.onnx._fold import arithmetic, layout, reduction
from tests.onnx.fold.support import model

ROUNDS = int(os.environ.get("ARENA_KERNEL_ROUNDS", 1))
KINDS = sorted(layout.KERNELS | arithmetic.KERNELS | reduction.KERNELS | {"Resize": None})
NAMES = [
    "FLOAT",
    "DOUBLE",
    "FLOAT16",
    "BFLOAT16",
    "INT8",
    "UINT8",
    "INT16",
    "INT32",
    "UINT32",
    "INT64",
    "UINT64",
    "BOOL",
]
TYPES = [onnx.TensorProto.DataType.Value(name) for name in NAMES]
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2}


class Draw:
    """Random operands. Half the draws hold values at the edges of their type."""

    def __init__(self, rng, dtype, rows):
        self.rng, self.dtype, self.rows = rng, dtype, rows
        self.is_odd = rng.random() < 0.5

    def __call__(self, *shape, dtype=None):
        dtype, shape = np.dtype(dtype or self.dtype), shape or (self.rows, 6)
        x = (self.rng.standard_normal(shape) * 4).astype(np.int64 if dtype.kind in "iu" else "f8")
        x = np.asarray(np.abs(x) if dtype.kind == "u" else x > 0 if dtype.kind == "b" else x)
        x = x.astype(dtype)
        if self.is_odd and dtype.kind != "b" and x.size:
            edges = [-0.0, 0.0, 0.5, 2.5, np.inf, -np.inf, np.nan, 1e-3, 300.0]
            if dtype.kind in "iu":
                edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max // 3, 1]
            x.flat[self.rng.integers(x.size, size=4)] = self.rng.choice(np.array(edges, dtype), 4)
        return x

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, count, low, high):
        return self.rng.integers(low, high + 1, count)

    def scalar(self):
        return self(1).reshape(())


def arguments(kind, draw):
    """Inputs and attributes by name, of which each definition takes those that it has."""
    pick, ints, rows = draw.pick, draw.ints, draw.rows
    axis, flag = pick(0, 1, -1, -2), pick(0, 1)
    image = draw(rows, 8, 2, 4)
    bound = lambda: np.array([pick(-(2**63), -99, -2, 0, 1, 4, 99, 2**63 - 1) for _ in "ab"])  # noqa: E731
    pair = {"A": draw(), "B": pick(draw(), draw(6), draw.scalar())}
    if kind in ("Div", "Mod") and pair["B"].dtype.kind in "iu":  # Or onnxruntime may crash.
        pair["B"] = np.where(np.isin(pair["B"], (0, -1)), 3, pair["B"]).astype(draw.dtype)
    special = {
        "Cast": {"to": pick(*TYPES)},
        "Clip": {"min": pick(None, draw.scalar()), "max": pick(None, draw.scalar())},
        "Concat": {"inputs": [draw(), draw(), draw()], "axis": axis},
        "ConstantOfShape": {"input": np.array([rows, 6]), "value": draw(1)},
        "DepthToSpace": {"input": image, "blocksize": 2, "mode": pick("DCR", "CRD")},
        "DequantizeLinear": {"x_scale": draw(6, dtype="f4"), "x_zero_point": pick(None, draw(6))},
        "Elu": {"alpha": pick(None, -0.5, 2.0)},
        "Expand": {"shape": np.array(pick([1], [2, 1, 1], [0, 1, 6]))},
        "Flatten": {"axis": pick(0, 2, -1)},
        "Gather": {"indices": ints(pick((), 0, 5, (2, 4)), -3, 2), "axis": axis},
        "Gemm": {
            "A": draw(6, rows) if flag else draw(),
            "B": draw(6, 6),
            "transA": flag,
            "C": pick(draw(6), draw(rows, 1)),
            "alpha": pick(1.0, 0.5),
            "transB": pick(0, 1),
            "beta": pick(None, 0.0, -2.0),
        },
        "HardSigmoid": {"alpha": pick(None, -0.5), "beta": pick(None, 2.0)},
        "LeakyRelu": {"alpha": pick(None, -0.5, 2.0)},
        "MatMul": {"B": pick(draw(6), draw(6, 2), draw(2, 6, 3))},
        "Mod": {"fmod": flag},
        "Pad": {
            "pads": ints(4, -flag, 2),
            "mode": pick("constant", "edge", "reflect", "wrap"),
            "constant_value": pick(None, draw.scalar()),
            "axes": pick(None, np.array([-1, 0])),
            "value": 1.5,
        },
        "Pow": {"Y": pick(draw(6), np.array(pick(2, 3, 0), draw.dtype))},
        "Range": {
            name: np.array(pick(*values)).astype(draw.dtype)
            for name, values in [("start", (0, 9)), ("limit", (0, 7 * rows)), ("delta", (1, 3, -2))]
        },
        "Reshape": {"shape": np.array(pick([-1], [0, 2, -1], [3, -1, 1]))},
        "Resize": {
            "X": draw(1, rows, 5, 6),
            "sizes": np.array([1, rows, *ints(2, 1, 12)]),
            "mode": pick("linear", "cubic"),
            "cubic_coeff_a": pick(None, -0.5),
            "coordinate_transformation_mode": pick(
                None, "pytorch_half_pixel", "align_corners", "asymmetric"
            ),
        },
        "Slice": {
            "starts": bound(),
            "ends": bound(),
            "axes": pick(None, np.array([-1, 0])),
            "steps": pick(None, np.array([pick(1, -1, 2), pick(-3, 2**62)])),
        },
        "SpaceToDepth": {"input": image, "blocksize": 2, "mode": pick("DCR", "CRD")},
        "Split": {"axis": 1, "split": np.array(pick([6, 0], [2, 4]))},
        "Squeeze": {"data": draw(1, rows, 1, 6), "axes": pick(None, np.array([-2]))},
        "Tile": {"repeats": ints(2, 0, 2)},
        "Transpose": {"data": image, "perm": pick(None, draw.rng.permutation(4))},
        "Trilu": {"k": pick(None, np.array(pick(-9, -1, 2, 2**40))), "upper": flag},
        "Unsqueeze": {"axes": np.array(pick([0], [3, 0], [-1, 1]))},
        "Where": {"condition": draw(6, dtype=bool)},
    }
    common = {name: draw() for name in ("X", "Y", "x", "input", "data")} | pair
    if kind in ("Acosh", "Log", "Sqrt"):  # What gives a NaN is left.
        common = {name: np.abs(x) + x.dtype.type(1) for name, x in common.items()}
    elif kind in ("Acos", "Asin", "Atanh"):
        common = {name: x / x.dtype.type(32) for name, x in common.items()}
    common["data_0"] = [draw(), draw(), draw()]
    if kind.startswith("Reduce"):
        common |= {"axes": pick(None, np.array([axis]), np.array([1, 0])), "keepdims": flag}
    return common | special.get(kind, {})


def node_of(schema, given, tag):
    operands = []
    for formal in schema.inputs:
        x = given.get(formal.name)
        operands += x if type(x) is list else [x]
    while operands[-1] is None:
        operands.pop()
    names = ["" if x is None else f"{tag}_{index}" for index, x in enumerate(operands)]
    outputs = [f"{tag}_y{index}" for index in range(2 if schema.name == "Split" else 1)]
    node = helper.make_node(schema.name, names, outputs)
    for name, declared in schema.attributes.items():
        if (x := given.get(name)) is not None:
            if declared.type == declared.type.TENSOR:
                x = numpy_helper.from_array(x)
            elif isinstance(x, np.ndarray):
                x = float(x) if declared.type == declared.type.FLOAT else x.tolist()
            node.attribute.append(helper.make_attribute(name, x))
    return node, {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name}


def witnessed(schema, opset, rng, rows):
    """Random nodes that onnxruntime runs, with their operands and its results."""
    allowed = {kind for each in schema.type_constraints for kind in each.allowed_type_strs}
    for name, kind in zip(NAMES, TYPES, strict=True):
        if f"tensor({name.lower()})" not in allowed:
            continue
        draw = Draw(rng, helper.tensor_dtype_to_np_dtype(kind), rows)
        node, feeds = node_of(schema, arguments(schema.name, draw), name)
        types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
        inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
        try:
            session = one_node.session(one_node.model(node, inputs, [("", opset)]))
            yield node, feeds, one_node.run(session, feeds)
        except one_node.errors():
            continue


def assert_close(actual, expected, case):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case
    if expected.dtype.kind in "biu":
        assert np.array_equal(actual, expected), case
    else:
        tolerance = TOLERANCE.get(expected.dtype.name, 1e-5)
        wide = actual.astype(np.float64), expected.astype(np.float64)
        assert np.allclose(*wide, rtol=tolerance, atol=tolerance * 30, equal_nan=True), case


@pytest.mark.ci
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [3, pytest.param(900, marks=pytest.mark.ci)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_kernel_gives_what_onnxruntime_does_or_nothing(fold, kind, rows):
    rng, folded = np.random.default_rng([rows, *kind.encode()]), 0
    schemas = {
        max(7, schema.since_version): onnx.defs.get_schema(kind, max(7, schema.since_version))
        for schema in onnx.defs.get_all_schemas_with_history()
        if (schema.name, schema.domain) == (kind, "")
    }
    for opset, schema in sorted(schemas.items()):
        for _ in range(ROUNDS):
            cases = list(witnessed(schema, opset, rng, rows))
            graph = helper.make_graph(
                [node for node, _, _ in cases],
                "kernels",
                [],
                [onnx.ValueInfoProto(name=name) for node, _, _ in cases for name in node.output],
                [numpy_helper.from_array(x, n) for _, feeds, _ in cases for n, x in feeds.items()],
            )
            proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
            policy = arena.FoldPolicy(allowance=1 << 24, force={"DequantizeLinear"})
            arena.onnx.fold(loaded := fold.load(proto), policy)
            constants = loaded.graph.initializers
            for node, feeds, results in cases:
                for name, expected in zip(node.output, results, strict=True):
                    if name in constants:
                        actual = constants[name].const_value.numpy()
                        assert_close(actual, expected, (opset, node, feeds, actual, expected))
                        folded += 1
    assert folded


@pytest.mark.parametrize(
    "nodes", ["g = Range(zero, ten, tenth)  r = Div(g, tenth)", "r = Pow(bases, ten)"]
)
def test_floats_that_become_indices_round_as_in_onnxruntime(fold, nodes):
    numbers = {"zero": 0, "ten": 10, "tenth": 0.1, "bases": range(60)}
    constants = {name: np.array(x, np.float32) for name, x in numbers.items()}
    before = model(f"() => (int64[N] y) {{ {nodes}  y = Cast<to=7>(r) }}", **constants)
    assert fold(before).ops == []
