"""Passes may inline a model's functions, and add their own."""

import onnx
import pytest

from arena._graph.calls import inline_calls
from arena._graph.editing import reading
from arena._graph.io.writing import write
from arena._graph.to_proto import to_proto
from tests.onnx.fold.support import assert_same_outputs, feeds_for, model, nodes_of, normal

HEAD = '<domain: "local", opset_import: ["": 18, "local": 1]>'
LAYER = f"""
    {HEAD} Layer <slope> (x, w) => (y, same) {{
        p = MatMul(x, w)  y = local.Leak<by: float = @slope>(p)  same = Identity(x) }}
    {HEAD} Leak <by> (x) => (y) {{
        two = Constant<value_float = 2.0>()  r = LeakyRelu<alpha: float = @by>(x)
        y = Mul(r, two) }}
"""


@pytest.fixture
def edited(ctx, tmp_path):
    def edited(before, edit):
        onnx.save(before, path := tmp_path / "model.onnx")
        with reading(ctx, path) as program:
            edit(program)
            write(to_proto(program), tmp_path / "edited.onnx", [], external_data=False)
        after = onnx.load(tmp_path / "edited.onnx")
        onnx.checker.check_model(after)
        assert_same_outputs(before, after, feeds_for(before))
        return after

    return edited


def kinds(proto):
    return [node.op_type for node in nodes_of(proto.graph)]


def test_only_wanted_calls_are_inlined_and_a_function_goes_with_its_last_call(edited):
    text = """(float[n, 64] x) => (float[n, 64] y, float[n, 64] z) {
        a, b = local.Layer<slope = 0.5>(x, w)  y, z = local.Layer<slope = 0.25>(a, w) }"""
    before, inner = model(text + LAYER, w=normal(64, 64)), ["MatMul", "LeakyRelu", "Mul"]
    after = edited(before, lambda p: inline_calls(p, lambda op: op.attrs["slope"] == 0.5))
    assert kinds(after) == [*inner, "Layer"]
    after = edited(before, lambda program: inline_calls(program, lambda _: True))
    assert (kinds(after), len(after.functions)) == ([*inner, *inner, "Identity"], 0)


def test_a_call_that_comes_to_a_subgraph_stays(edited):
    text = f"""(float[n] x) => (float[n] y) {{ y = local.Either(x, flag) }}
        {HEAD} Either (x, c) => (y) {{ y = If<then_branch = t () => (float[n] p) {{ p = Neg(x) }},
            else_branch = e () => (float[n] q) {{ q = Abs(x) }}>(c) }}"""
    after = edited(model(text, flag=True), lambda program: inline_calls(program, lambda _: True))
    assert kinds(after) == ["Either"]


def test_an_added_function_is_written_once_and_makes_no_weight_an_input(edited):
    function = onnx.parser.parse_function(
        '<domain: "tensor_arena", opset_import: ["": 18]> Flip (x) => (y) { y = Neg(x) }'
    )
    text = "(float[4] x, float[4] w) => (float[4] y) { y = Add(x, w) }"
    after = model(text, ir_version=3, w=normal(4))
    for _ in range(2):
        after = edited(after, lambda program: program.add_function(function))
        assert ([each.node for each in after.functions], after.ir_version) == ([function.node], 8)
        assert [info.name for info in after.graph.input] == ["x"]
