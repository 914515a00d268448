"""A model's functions are planned as if each call were spelt out."""

import numpy as np
import onnx_ir as ir
import pytest

from arena.plan import PlanError, plan
from tests.plan.support import check, feeds_for, parse


def calling(nodes, *functions, opset=20):
    header = f'<domain: "local", opset_import: ["": {opset}, "local": 1]>'
    graph = f"(float[n, 3] x) => (float y) {{ {nodes} }}"
    return parse(" ".join([graph, *(header + function for function in functions)]), yes=True)


@pytest.mark.parametrize(
    ("nodes", "functions"),
    [
        (
            "t = local.F(x)  y = local.F(t)",
            ["F(a) => (b) { t = local.G(a)  b = Add(t, a) }", "G(a) => (b) { b = Sin(a) }"],
        ),
        (
            "t = local.F<along=1>(x)  y = local.F(t)",
            ["F<along: int = 0>(a) => (b) { b = Concat<axis: int = @along>(a, a) }"],
        ),
        ("y = local.F(x)", ["F<flat>(a) => (b) { b = Flatten<axis: int = @flat>(a) }"]),
        ("y = local.F(x)", ["F(a, low) => (b) { b = Clip(a, low) }"]),
        ("y, unused = local.F(x)", ["F(a) => (b, c) { c = Neg(a)  b = Abs(c) }"]),
        (
            "t = local.F(x, yes)  y = local.F(t, yes)",
            [
                """F(a, c) => (b) { b = If(c) <
                then_branch = g () => (float[m, 3] t) <float k = {2}> { t = Mul(a, k) },
                else_branch = g () => (float[m, 3] t) { t = Neg(a) }> }"""
            ],
        ),
    ],
    ids=["nested", "default", "no attribute", "no input", "unused output", "branch"],
)
def test_calls_give_what_onnxruntime_gives(nodes, functions):
    model = calling(nodes, *functions)
    before = ir.to_proto(model)
    check(model, plan(model, {"n": (1, 4)}), feeds_for(model, n=3))
    assert ir.to_proto(model) == before


def test_a_function_may_have_another_opset_if_its_operators_mean_the_same():
    model = calling("y = local.F(x)", "F(a) => (b) { b = Relu(a) }", opset=18)
    check(model, plan(model, {"n": (1, 4)}), feeds_for(model, n=3))


def test_a_standard_operator_wins_over_a_function_of_its_name():
    model = parse("""(float[2] x) => (float y) { y = Relu(x) }
        <domain: "", opset_import: ["": 20]> Relu(a) => (b) { b = Neg(a) }""")
    check(model, plan(model, {}), {"x": np.float32([1, -1])})


def chain(length, body):
    functions = [f"F{i}(a) => (b) {{ {body.format(f'local.F{i + 1}')} }}" for i in range(length)]
    return calling("y = local.F0(x)", *functions, f"F{length}(a) => (b) {{ b = Sin(a) }}")


def passing_on_a_long_list(depth):
    call = "local.F{}<list: ints = @list>"
    body = "F{0}<list>(a) => (b) {{ t = {1}(a)  b = {1}(t) }}"
    functions = [body.format(i, call.format(i + 1)) for i in range(depth)]
    last = f"F{depth}<list>(a) => (b) {{ b = local.Custom<list: ints = @list>(a) }}"
    return calling(f"y = local.F0<list = {[0] * 9999}>(x)", *functions, last)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (calling("y = local.F(x)", "F(a) => (b) { b = local.F(a) }"), "in a cycle"),
        (calling("y = local.F(x)", "F(a) => (b) { b = Relu(a) }", opset=13), "another definition"),
        (calling("y = local.F(x, x)", "F(a) => (b) { b = Relu(a) }"), "more inputs or outputs"),
        (chain(60, "t = {0}(a)  b = {0}(t)"), "over 128 times as large"),
        (passing_on_a_long_list(9), "over 128 times as large"),
        (chain(150, "b = {}(a)"), "nest over 100 deep"),
    ],
)
def test_a_function_that_cannot_be_inlined_is_refused(model, reason):
    with pytest.raises(PlanError, match=f"functions.*{reason}"):
        plan(model, {"n": (1, 4)})
