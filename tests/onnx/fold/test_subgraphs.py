import numpy as np
import pytest

from tests.onnx.fold.support import assert_same_outputs, model, normal

BRANCHES = """(float[3,2] x, bool given) => (float[3,2] y) {{
    first = If({condition}) <
        then_branch = t () => (float[3,2] out) {{ n = Transpose(w)  out = Add(x, n) }},
        else_branch = e () => (float[3,2] out) {{ n = Neg(w)  out = Transpose(n) }}>
    n = Relu(first)
    out = Neg(u)
    y = Mul(n, out) }}"""


def test_bodies_are_folded_and_keep_the_outer_constants_they_need(fold):
    before = model(BRANCHES.format(condition="given"), w=normal(2, 3), u=normal(2))
    folded = fold(before)
    assert folded.ops == ["If", "Add", "Relu", "Mul"]
    assert [tensor.name for tensor in folded.proto.graph.initializer] == ["out_outer"]
    assert_same_outputs(before, folded.proto, {"x": normal(3, 2), "given": np.array(False)})


@pytest.mark.parametrize(("other", "transposes"), [("u", 0), ("w", 1)])
def test_an_outer_weight_pays_for_a_fold_only_if_nothing_else_reads_it(fold, other, transposes):
    text = f"""(float[200,200] x, bool k) => (float[200,200] y) {{
        y = If(k) <then_branch = t () => (float[200,200] p) {{ n = Transpose(w)  p = Add(x, n) }},
                   else_branch = e () => (float[200,200] q) {{ q = Add(x, {other}) }}> }}"""
    folded = fold(model(text, w=normal(200, 200), u=normal(200, 200, seed=1)))
    assert folded.ops.count("Transpose") == transposes


@pytest.mark.parametrize(("known", "ops"), [(True, ["Add", "Relu", "Mul"]), (False, [])])
def test_a_known_branch_takes_the_place_of_its_if(fold, known, ops):
    text = BRANCHES.format(condition="known")
    assert fold(model(text, w=normal(2, 3), u=normal(2), known=known)).ops == ops


LOOP = """(float[2] x) => (float[N] y, float[T,2] all) {{
    y, all = Loop({trips}, yes, {start}) <body = b (int64 i, bool go, float[2] c)
                                    => (bool on, float[M] next, float[2] each) {{
        on = Identity(go)
        each = Neg(w)
        n = Shape(c)
        f = Cast<to=1>(n)
        next = Concat<axis=0>(c, f, w) }}> }}"""


def test_what_a_loop_carries_is_not_taken_for_constant_or_of_fixed_shape(fold):
    looping = model(LOOP.format(trips="three", start="x"), three=3, yes=True, w=normal(2))
    looping.graph.node[0].attribute[0].g.input[2].type.tensor_type.shape.dim[0].dim_param = "K"
    assert fold(looping).ops == ["Loop", "Identity", "Shape", "Cast", "Concat"]


def test_a_loop_over_constants_is_computed(fold):
    looping = model(LOOP.format(trips="three", start="w"), three=3, yes=True, w=normal(2))
    assert fold(looping, runs=False)["y"][2::3].tolist() == [2, 5, 8]


@pytest.mark.parametrize("step", ["Neg(c)", "Identity(c)", "Concat<axis=0>(c, c)"])
def test_a_loop_that_never_ends_is_left(fold, step):
    text = f"""() => (float[N] y) {{
        y = Loop("", yes, w) <body = b (int64 i, bool go, float[K] c) => (bool go, float[M] next) {{
            next = {step} }}> }}"""
    endless = model(text, yes=True, w=normal(2))
    assert fold(endless, runs=False, work=1 << 27).left == [("Loop", "work")]


def test_a_scan_over_constants_honours_axes_and_directions(fold):
    text = """() => (float[3] y, float[3,4] all) {
        y, all = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
                      scan_output_axes=[1],
            body = b (float[3] sum, float[3] item) => (float[3] next, float[3] each) {
                next = Add(sum, item)
                each = Neg(next) }>(start, w) }"""
    assert fold(model(text, start=normal(3), w=normal(3, 4))).ops == []


def test_a_merge_never_lets_an_inner_name_hide_an_outer_one(fold):
    text = """(float[2] x) => (float[2] y) {
        same = Identity(x)
        y = Loop(two, yes, w) <body = b (int64 i, bool go, float[2] x) => (bool on, float[2] z) {
            on = Identity(go)
            z = Sub(x, same) }> }"""
    folded = fold(model(text, two=2, yes=True, w=normal(2)))
    assert folded.ops == ["Identity", "Loop", "Identity", "Sub"]
    assert folded.proto.graph.node[1].attribute[0].g.input[2].name == "x"


FUNCTION = """
    <domain: "local", opset_import: ["": 18]> Scale <slope> (x) => (y) {
        two = Constant<value_float = 2.0>()
        three = Constant<value_float = 3.0>()
        six = Mul(two, three)
        minus = Neg(six)
        given = LeakyRelu<alpha: float = @slope>(minus)
        y = Mul(x, given) }"""


def test_a_function_is_folded_as_far_as_it_is_the_same_for_every_call(fold):
    text = """(float[2] x) => (float[2] y) {
        a = local.Scale<slope=0.5>(x)
        y = local.Scale<slope=0.25>(a) }"""
    [function] = fold(model(text + FUNCTION)).proto.functions
    assert [node.op_type for node in function.node] == ["Constant", "LeakyRelu", "Mul"]


def test_a_call_on_constants_is_computed(fold):
    text = "() => (float[2] y) { y = local.Scale<slope=0.5>(w) }"
    folded = fold(model(text + FUNCTION, w=normal(2)))
    assert (folded.ops, len(folded.proto.functions)) == ([], 0)


def test_sequences_fold_on_the_way_to_a_tensor_and_are_left_otherwise(fold):
    text = """(int64 i) => (float[3] y, float[3] z) {
        rows = SplitToSequence<keepdims=0>(w)
        y = SequenceAt(rows, one)
        z = SequenceAt(rows, i) }"""
    folded = fold(model(text, w=normal(4, 3), one=1))
    assert folded.ops == ["SplitToSequence", "SequenceAt"]
    assert folded.left == [("SplitToSequence", "unsupported")]


def test_a_loop_counts_in_the_rank_that_its_body_declares(fold):
    text = """() => (int64[3,1] counts, bool[3,1] flags) {
        counts, flags = Loop(n, go) <
            body = b (int64[1] i, bool[1] c) => (bool[1] d, int64[1] count, bool[1] flag) {
                d = Identity(c)  count = Identity(i)  flag = Identity(c) }> }"""
    assert fold(model(text, n=np.int64(3), go=[True])).ops == []


def test_a_body_folds_what_is_computed_outside_it(fold):
    text = """(float[2,100] x, bool c) => (float[2,100] y) {
        outer = Neg(w)
        y = If(c) <
            then_branch = t () => (float[2,100] a) { u = Transpose(outer)  a = MatMul(x, u) },
            else_branch = e () => (float[2,100] a) { a = Relu(x) }> }"""
    assert sorted(fold(model(text, w=normal(100, 100))).ops) == ["If", "MatMul", "Relu"]


def test_a_call_that_leaves_out_an_optional_argument_is_folded(fold):
    text = """() => (float[4] y) { y = local.F(w) }
        <domain: "local", opset_import: ["": 18]> F (x, low) => (y) { y = Clip(x, low) }"""
    assert fold(model(text, w=normal(4))).ops == []


def test_a_sequence_whose_rank_is_disputed_is_left(fold):
    text = """() => (float[A,B] y) {
        s = SplitToSequence<axis=1, keepdims=0>(w, one)  y = SequenceAt(s, one) }"""
    assert fold(model(text, w=normal(2, 4), one=1)).left == [("SplitToSequence", "undefined")]
