"""Each size is exactly the largest that onnxruntime produces, over every shape in the bounds."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from arena.plan import plan
from arena.plan._kernels import KERNEL_ERRORS
from tests.plan.support import (
    assert_same,
    check,
    every_shape,
    feeds_for,
    parse,
    reference,
    run,
    values,
)

END = 2**63 - 1
CONSTANTS = {
    **{f"c{n}": [n] for n in range(13)},
    **{f"m{n}": [-n] for n in range(1, 5)},
    "end": [END],
    "zero": 0,
    "one": 1,
    "three": 3,
    "back": -2,
}
LENGTH = "s = Shape<start=0, end=1>(x) n = Squeeze(s)"


def assert_exact(inputs, nodes, bounds, opset=20, outputs="float y", **constants):
    """Returns how many of the shapes were valid."""
    model = parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", opset, **CONSTANTS, **constants)
    session, planned = reference(model), plan(model, bounds)
    seen = []
    for lengths in every_shape(bounds):
        feeds, expected = feeds_for(model, **lengths), None
        with suppress(*KERNEL_ERRORS):
            expected = session.run(None, feeds)
        if expected is not None:
            assert_same(run(planned, feeds), expected)
            seen.append(expected[0].nbytes)
    assert not planned._steps.axis_unknowns
    if seen and "y" in planned.offsets:
        assert values(planned)["y"]["size"] == max(seen)
    return len(seen)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{LENGTH} k = Sub(c12, s) y = ConstantOfShape(k)",
        f"{LENGTH} k = Sub(c12, s) t = Concat<axis=0>(s, k) y = ConstantOfShape(t)",
        f"{LENGTH} k = Mod(s, c5) y = Tile(x, k)",
        f"{LENGTH} k = Sub(s, c7) a = Abs(k) y = ConstantOfShape(a)",
        f"{LENGTH} k = Sub(c3, s) q = Div(k, c2) a = Add(q, c6) y = ConstantOfShape(a)",
        f"{LENGTH} b = Less(s, c4) k = Where(b, c12, s) y = ConstantOfShape(k)",
        f"{LENGTH} b = Cast<to=9>(s) i = Cast<to=7>(b) k = Sub(c1, i) y = ConstantOfShape(k)",
        f"{LENGTH} k = Clip(s, one, three) p = Pow(k, c2) y = ConstantOfShape(p)",
        f"{LENGTH} f = Cast<to=1>(s) r = Sqrt(f) k = Cast<to=7>(r) y = ConstantOfShape(k)",
        f"{LENGTH} k = Sub(c12, s) p = Concat<axis=0>(c0, k) y = Pad(x, p)",
        f"{LENGTH} k = Neg(s) y = Slice(x, k, m1)",
        f"{LENGTH} k = Sub(s, c5) y = Slice(x, k, end)",
        f"{LENGTH} r = Range(n, three, back) y = Cast<to=1>(r)",
        f"{LENGTH} r = Range(one, n, three) y = Cast<to=1>(r)",
        f"{LENGTH} k = Min(s, c4) y, i = TopK(x, k)",
        f"{LENGTH} t = Concat<axis=0>(s, c3) p = ReduceProd(t) y = ConstantOfShape(p)",
        "n = Size(x) k = Unsqueeze(n, c0) y = Tile(x, k)",
        "a = Concat<axis=0>(x, x, x) t = Concat<axis=0>(m1, c3) r = Reshape(a, t) y = Neg(r)",
        "a, y = Split<num_outputs=2>(x)",
        "a = Slice(x, c1, end) b = Slice(x, c0, m1) y = Sub(a, b)",
    ],
)
def test_sizes_computed_from_a_length(nodes):
    assert assert_exact("float[n] x", nodes, {"n": (0, 12)}) >= 10


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[a] x, float[b] w", "y = Add(x, w)"),
        ("float[a] x, float[b] w", "s = Shape(w) e = Expand(x, s) y = Neg(e)"),
        ("float[a, 2, 3] x, float[b, 3, 1] w", "y = MatMul(x, w)"),
        ("float[a, b] x, float[b] w", "y = MatMul(x, w)"),
        ("float[a, 2] x, float[b, 2] w", "y = Gemm<transB=1>(x, w)"),
        ("float[a, 2] x, float[b, 2] w", 'y = Einsum<equation="ij,kj->ki">(x, w)'),
        ("float[a, 2] x, float[b, 3] w", 'y = Einsum<equation="...j,...i">(x, w)'),
        ("float[a, 2] x, float[b, 2] w", "y = Concat<axis=0>(x, w)"),
        ("float[a, b, 2] x", "f = Flatten<axis=2>(x) y = Neg(f)"),
        ("float[a, b, 2] x", "t = Concat<axis=0>(c0, m1) f = Reshape(x, t) y = Neg(f)"),
        ("float[a, 4, b, 2] x", "y = DepthToSpace<blocksize=2>(x)"),
        ("float[a, b, 4] x", "y = com.microsoft.BiasGelu(x, bias)"),
    ],
)
def test_sizes_from_two_independent_lengths(inputs, nodes):
    bias = np.ones(4, np.float32)
    assert assert_exact(inputs, nodes, {"a": (1, 3), "b": (1, 3)}, bias=bias) >= 7


def test_an_empty_operand_broadcasts_to_empty():
    assert assert_exact("float[a] x, float[b] w", "y = Mul(x, w)", {"a": (0, 2), "b": (0, 1)}) == 5


@pytest.mark.parametrize("scale", [0.1, 0.7, 1 / 3, 1.1, 2.0])
def test_float_scales_round_as_float32_does(scale):
    assert assert_exact("float[1, n] x", "y = Resize(x, , k)", {"n": (10, 40)}, k=[1.0, scale])
    nodes = "s = Shape(x) f = Cast<to=1>(s) g = Mul(f, k) h = Floor(g) t = Cast<to=7>(h)"
    assert assert_exact("float[n] x", f"{nodes} y = ConstantOfShape(t)", {"n": (1, 40)}, k=scale)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_the_aspect_ratio(policy):
    nodes = f'y = Resize<keep_aspect_ratio_policy="{policy}">(x, , , k)'
    assert assert_exact("float[h, w] x", nodes, {"h": (2, 7), "w": (2, 7)}, k=[9, 6]) == 36


@pytest.mark.parametrize(
    "nodes", ["y = DFT<onesided=1>(x)", "y = DFT(x, many)", "y = STFT(x, three, , four)"]
)
def test_signals(nodes):
    assert assert_exact("float[1, n, 1] x", nodes, {"n": (4, 12)}, four=4, many=16) == 9


def test_old_opsets_give_arguments_as_attributes():
    nodes = """a = Slice<starts=[1], ends=[-1]>(x) b = Pad<pads=[2, 3]>(a)
        c, d = Split(b) e = Unsqueeze<axes=[0]>(c) f = Squeeze<axes=[0]>(e) y, i = TopK<k=2>(f)"""
    assert assert_exact("float[n] x", nodes, {"n": (3, 9)}, opset=9) >= 4


INDEX = st.sampled_from([*range(-7, 8), END, -END - 1, 2**31 - 1])


@settings(max_examples=40)
@given(INDEX, INDEX, st.sampled_from([-3, -1, 1, 2]))
def test_any_slice(start, stop, stride):
    constants = {"a": [start], "b": [stop], "k": [stride]}
    assert assert_exact("float[n] x", "y = Slice(x, a, b, c0, k)", {"n": (0, 9)}, **constants)


@pytest.mark.ci
@settings(max_examples=80)
@given(
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2), st.integers(0, 1)),
    st.sampled_from(["VALID", "SAME_UPPER", "SAME_LOWER", (0, 0), (1, 0), (1, 1), (0, 2)]),
)
def test_any_window(op, numbers, padding):
    kernel, stride, dilation, ceil_mode = numbers
    options = [f"kernel_shape=[{kernel}], strides=[{stride}], dilations=[{dilation}]"]
    if isinstance(padding, str):
        options.append(f'auto_pad="{padding}"')
    else:
        options.append(f"pads={[min(pad, kernel - 1) for pad in padding]}")
    if "Pool" in op:
        options.append(f"ceil_mode={ceil_mode}")
    nodes = f"y = {op}<{', '.join(options)}>({'x' if 'Pool' in op else 'x, w'})"
    assert_exact("float[1, 1, n] x", nodes, {"n": (1, 10)}, w=np.ones((1, 1, kernel), np.float32))


STEPS = ["Add({}, {})", "Sub({}, {})", "Mul({}, {})", "Min({}, {})", "Max({}, {})", "Neg({})"]
STEPS += ["Div({}, c3)", "Div({}, m2)", "Mod({}, c5)", "Mod<fmod=1>({}, c4)", "Div({}, v1)"]


@pytest.mark.ci
@settings(max_examples=40)
@given(st.data())
def test_any_arithmetic_on_lengths(data):
    names, nodes = ["c7", "v0", "v1"], ["v0 = Shape(x)  v1 = Shape(w)"]
    for index in range(2, data.draw(st.integers(3, 7))):
        operands = [data.draw(st.sampled_from(names[::-1])) for _ in range(2)]
        nodes.append(f"v{index} = {data.draw(st.sampled_from(STEPS)).format(*operands)}")
        names.append(f"v{index}")
    nodes.append(f"k = Abs({names[-1]})  m = Min(k, most)  y = ConstantOfShape(m)")
    bounds = {"a": (0, 6), "b": (1, 4)}
    assert assert_exact("float[a] x, float[b] w", " ".join(nodes), bounds, most=[999]) == 28


def test_a_long_chain_of_roundings_stays_exact():
    nodes = " ".join(f"x{i + 1} = Resize(x{i}, , k)" for i in range(30))
    assert assert_exact("float[n] x0", f"{nodes} y = Neg(x30)", {"n": (20, 30)}, k=[1.05]) == 11


def test_padding_to_a_skip_connection_cancels_however_deep_the_net():
    pool = "MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>"
    down = [f"d{i + 1} = {pool}(d{i})" for i in range(5)]
    up = [
        f"""r{i} = Resize(u{i + 1}, , k)  a{i} = Shape(d{i})  b{i} = Shape(r{i})
        gap{i} = Sub(a{i}, b{i})  left{i} = Div(gap{i}, c2)  right{i} = Sub(gap{i}, left{i})
        pads{i} = Concat<axis=0>(left{i}, right{i})  u{i} = Pad(r{i}, pads{i})"""
        for i in reversed(range(5))
    ]
    nodes = " ".join([*down, "u5 = Neg(d5)", *up, "y = Add(u0, d0)"])
    assert assert_exact("float[1, 1, n] d0", nodes, {"n": (32, 70)}, k=[1.0, 1.0, 2.0]) == 39


@pytest.mark.parametrize(
    "nodes",
    [
        "m = Mul(f, half) r = Round(m) k = Cast<to=7>(r)",
        "r = Pow(f, half) k = Cast<to=7>(r)",
        "r = Sum(f, f) k = Cast<to=7>(r)",
        "d = Sub(c4, s) r = Sign(d) k = Add(r, c2)",
        "k = ScatterElements(pair, c1, c5)",
        "k = CumSum(pair, zero)",
        "k = CumSum<reverse=1>(pair, zero)",
        "r = CumSum<exclusive=1>(pair, zero) k = Add(r, c1)",
        "r = CumSum<exclusive=1, reverse=1>(pair, zero) k = Add(r, s)",
    ],
)
def test_other_ways_to_compute_a_length(nodes):
    start = "s = Shape(x)  f = Cast<to=1>(s)  pair = Concat<axis=0>(s, c3)"
    nodes = f"{start} {nodes} y = ConstantOfShape(k)"
    assert assert_exact("float[n] x", nodes, {"n": (0, 17)}, half=0.5) == 18


@pytest.mark.parametrize(
    "node",
    [
        "QLinearAdd(a, k, z, b, k, z, k, z)",
        "QLinearMul(a, k, z, b, k, z, k, z)",
        "QLinearConcat<axis=2>(k, z, a, k, z, b, k, z)",
        "QLinearAveragePool<kernel_shape=[2], strides=[2]>(a, k, z, k, z)",
        "QLinearAveragePool<kernel_shape=[2], strides=[3], pads=[1,1], ceil_mode=1>(a, k, z, k, z)",
    ],
)
def test_the_operators_that_onnxruntime_quantizes_to(node):
    inputs, bounds = "uint8[1, 2, n] a, uint8[1, 2, m] b", {"n": (2, 7), "m": (1, 3)}
    nodes = f"y = com.microsoft.{node}"
    assert assert_exact(inputs, nodes, bounds, outputs="uint8 y", k=0.5, z=np.uint8(1)) >= 8


def test_the_mask_of_an_old_dropout_has_its_operands_shape():
    nodes = "h, mask = Dropout(x)  y = Shape(mask)"
    assert assert_exact("float[n] x", nodes, {"n": (1, 4)}, 9, "int64 y") == 4


def test_a_range_of_doubles_rounds_its_distance():
    ends = {"a": np.array(-0.1), "b": np.array(6 * 0.1), "step": np.array(0.1)}
    assert assert_exact(
        "float[n] x", "y = Range(a, b, step)", {"n": (1, 1)}, 20, "double y", **ends
    )


def test_an_output_shape_may_leave_a_length_open():
    inputs, nodes = (
        "float[1, 1, n] x, float[1, 1, k] w",
        "y = ConvTranspose<output_shape=[-1]>(x, w)",
    )
    assert assert_exact(inputs, nodes, {"n": (1, 4), "k": (2, 3)}, opset=9) == 8


def test_a_quantised_table_may_have_a_dynamic_width():
    nodes = "y = com.microsoft.GatherBlockQuantized<block_size=16>(codes, c1, k)"
    inputs, scales = "uint8[2, n] codes", np.ones((2, 1), np.float32)
    assert assert_exact(inputs, nodes, {"n": (7, 8)}, k=scales) == 2


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ("y = Slice(x, m1, stop, c0, m1)", {}),
        (
            'y = Resize<axes=[-2, 1], keep_aspect_ratio_policy="not_larger">(x, , , k)',
            {"k": [2, 9]},
        ),
    ],
)
def test_a_length_is_measured_where_onnxruntime_departs_from_the_standard(nodes, constants):
    text = f"(float[n, 3] x, int64[1] stop) => (float y) {{ {nodes} }}"
    model = parse(text, **CONSTANTS, **constants)
    check(model, plan(model, {"n": (1, 4)}), feeds_for(model, n=4) | {"stop": np.array([END])})
