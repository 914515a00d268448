"""A small model cannot ask for much work, and a large one takes no more than its size."""

import sys

import numpy as np
import pytest

from arena.plan import PlanError, plan
from tests.plan.support import feeds_for, parse, run, values

BOUNDS = {"a": (1, 999), "b": (1, 999)}


def test_calls_earn_little_arithmetic():
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    bodies = [f"t = local.F{i + 1}(x)  y = local.F{i + 1}(t)" for i in range(9)]
    bodies.append('k = Constant<value_floats=[1.01, 0.99]>()  y = Resize(x, "", k)')
    functions = " ".join(f"{header} F{i}(x) => (y) {{ {body} }}" for i, body in enumerate(bodies))
    model = parse(f"(float[a, b] x) => (float y) {{ y = local.F0(x) }} {functions}")
    with pytest.raises(PlanError, match="too much to follow"):
        plan(model, BOUNDS)


@pytest.mark.parametrize(
    ("start", "link", "last", "reason"),
    [
        ("Shape(x)", "Mul({0}, {0})", "Expand(x, v60)", "has no bound"),
        ("Neg(x)", "Concat<axis=0>({0}, {0})", "Neg(v60)", "longer than 64 bits"),
        ("Cast<to=7>(x)", "Gather({0}, {0})", "Cast<to=1>(v60)", "65 axes; the limit is 64"),
    ],
)
def test_what_doubles_at_each_node_is_refused(start, link, last, reason):
    links = " ".join(f"v{i + 1} = {link.format(f'v{i}')}" for i in range(60))
    with pytest.raises(PlanError, match=reason):
        plan(parse(f"(float[a, b] x) => (float y) {{ v0 = {start} {links} y = {last} }}"), BOUNDS)


def test_costly_arithmetic_on_data_is_given_up_and_lengths_are_still_followed():
    masks = " ".join(f"m{i} = Equal(p, q)" for i in range(3))
    model = parse(
        f"""(int64[8, 8] p, int64[8, 8] q, int64[1] n) => (bool m0, bool m1, bool m2, float y) {{
            {masks}  twice = Add(n, n)  y = ConstantOfShape(twice) }}"""
    )
    assert values(plan(model, {"n": (1, 4)}))["y"]["size"] == 32


def calls(count):
    header = '<domain: "local", opset_import: ["": 20]>'
    nodes = " ".join(f"v{i + 1} = local.F{i}(v{i})" for i in range(count))
    functions = (f"{header} F{i}(x) => (y) {{ t = Neg(x)  y = Abs(t) }}" for i in range(count))
    return f"(float[n] v0) => (float v{count}) {{ {nodes} }} {' '.join(functions)}"


def branches(count):
    branch = "g () => (float[n] u) {{ t = Neg(v{0})  u = Abs(t) }}"
    node = f"v{{1}} = If(yes) <then_branch={branch}, else_branch={branch}>"
    nodes = " ".join(node.format(i, i + 1) for i in range(count))
    return f"(float[n] v0) => (float v{count}) {{ {nodes} }}"


def measured_parts(count):
    parts = [f"v{i}" for i in range(count)]
    nodes = " ".join(f"{part} = NonZero(x)" for part in parts)
    return f"(float[n] x) => (int64 y) {{ {nodes}  y = Concat<axis=1>({', '.join(parts)}) }}"


def python_calls(model):
    """Unlike time, their number does not depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        run(plan(model, {"n": (1, 4)}, seconds=0), feeds_for(model, n=2))
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("text", [calls, branches, measured_parts])
def test_work_grows_with_the_nodes(text):
    _warm, few, many = (python_calls(parse(text(n), yes=np.True_)) for n in (2, 40, 160))
    assert many < 4.4 * few


def test_a_value_of_more_bytes_than_can_be_addressed_is_named():
    model = parse("(float[a, b] x) => (float y) { y = Tile(x, times) }", times=[2**30] * 2)
    with pytest.raises(PlanError, match=r"'y' can take \d+ bytes"):
        plan(model, BOUNDS)
