"""Fixed inputs, against onnxruntime, on graphs with If and Loop and with careless names."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from numpy.testing import assert_allclose

import arena
from tests.onnx.fold.support import model, nodes_of, normal
from tests.onnx.random_models import Case, random_case, session


def fixed(ctx, case):
    """Checks a case, with onnxruntime's optimiser and without. Gives the fixed model."""
    expected = case.expected()
    loaded = arena.onnx.load(ctx, case.model)
    arena.onnx.specialize(loaded, **case.options)
    proto = ir.to_proto(loaded)
    onnx.checker.check_model(proto)
    for optimise in False, True:
        case.check(session(proto, optimise=optimise), expected)
    return proto


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.ci)])
def test_random_models_keep_their_results(ctx, seeds):
    cases = {seed: case for seed in seeds if (case := random_case(seed)).expected() is not None}
    assert len(cases) > 0.9 * len(seeds)
    for seed, case in cases.items():
        print("seed", seed)
        with ctx.speculate():
            fixed(ctx, case)


def test_no_shape_is_hidden_from_a_node_that_can_run(ctx):
    for seed in range(12):
        case = random_case(seed, all_fit=True)
        loaded = arena.onnx.load(ctx, case.model)
        arena.onnx.specialize(loaded, **case.options)
        assert "Where" not in {node.op_type for node in loaded.graph.all_nodes()}, seed


def decoder(later, functions=""):
    text = f"""(float[batch, seq, 8] x, float[batch, past, 8] cache, bool flag)
        => (float[batch, seq, 8] y) {{
            y = If<then_branch = later () => (float[?, ?, ?] p) {{ {later} }},
                   else_branch = first () => (float[?, ?, ?] q) {{ q = Neg(x) }}>(flag) }}"""
    return model(text + functions, one=[1], first=0, gain=normal(5, 8), table=normal(3, 8))


def first_step(proto):
    feeds = {"x": normal(2, 5, 8), "cache": normal(2, 0, 8), "flag": np.array(False)}
    return Case(proto, feeds, {"dims": {"batch": 2, "seq": 5, "past": 0}, "values": {}})


@pytest.mark.parametrize(
    "later",
    [
        "p = Add(x, cache)",
        "g = Unsqueeze(gain, one)  p = Concat<axis=2>(x, g)",
        "g = Gather<axis=1>(cache, first)  p = Unsqueeze(g, one)",
        'p = Einsum<equation="abc,abc->abc">(x, cache)',
        "s = Shape(cache)  z = ConstantOfShape(s)  p = Add(z, gain)",
        """s = Shape<start=1, end=2>(x)  n = Squeeze(s)  k = Squeeze(one)  r = Range(first, n, k)
           g = Gather(table, r)  p = Add(x, g)""",
    ],
)
def test_a_branch_that_the_shapes_do_not_fit_fails_only_if_it_runs(ctx, later):
    case = first_step(decoder(later))
    proto = fixed(ctx, case)
    again = fixed(ctx, case._replace(model=proto, options={"values": {}}))
    assert len([*nodes_of(again.graph)]) <= len([*nodes_of(proto.graph)])
    opened = session(proto, optimise=True)
    with pytest.raises(Exception, match="running If node"):
        opened.run(None, case.feeds | {"flag": np.array(True)})


def test_such_a_branch_may_be_in_a_function(ctx):
    text = """(float[batch, seq, 8] x, float[batch, past, 8] cache, bool flag) => (float[?,?,?] y)
        { y = local.Either(x, cache, flag) }
        <domain: "local", opset_import: ["": 18]> Either (a, b, c) => (d) {
            d = If<then_branch = t () => (float[?,?,?] p) { p = Add(a, b) },
                   else_branch = e () => (float[?,?,?] q) { q = Neg(a) }>(c) }"""
    fixed(ctx, first_step(model(text)))


def test_an_output_declares_only_proven_lengths(ctx):
    case = first_step(decoder("p = Concat<axis=1>(x, x)"))
    assert session(fixed(ctx, case), optimise=False).get_outputs()[0].shape == [2, None, 8]


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": {"x": (3, 4), "gain": (1, 4)}},
        {"dims": {"n": 3}, "shapes": {"gain": (1, 4)}},
        {"shapes": {"x": (3, 4)}, "values": {"gain": normal(1, 4)}},
    ],
)
def test_two_lengths_may_have_one_name(ctx, options):
    proto = model("(float[n, 4] x, float[n, 4] gain) => (float[n, 4] y) { y = Mul(x, gain) }")
    case = Case(proto, {"x": normal(3, 4), "gain": normal(1, 4)}, {"values": {}} | options)
    opened = session(fixed(ctx, case), optimise=True)
    assert opened.get_outputs()[0].shape == [3, 4]
    assert_allclose(opened.run(None, case.open_feeds)[0], normal(3, 4) * normal(1, 4))
