import numpy as np
import pytest

import arena
from arena._graph.editing import editing
from arena._graph.shapes import Inference
from arena.onnx._fold import fold_program
from tests.onnx.fold.support import assert_same_outputs, model, normal, run

INDICES = {"zero": [0], "one": [1], "two": [2], "heads": [2, 3], "rest": [-1]}


def test_known_lengths_fold_beside_unknown_ones(fold):
    text = """(float[N,4,6] x) => (int64[1] y) {
        r = Relu(x)
        s = Shape(r)
        a = Gather(s, one)
        b = Gather(s, two)
        y = Mul(a, b) }"""
    folded = fold(model(text, **INDICES))
    assert (folded.ops, folded["y"].tolist()) == ([], [24])


def test_a_reshape_that_keeps_unknown_lengths_needs_no_arithmetic(fold):
    text = """(float[B,S,4] x) => (float[B,S,2,3] y) {
        s = Shape(x)
        lead = Slice(s, zero, two)
        target = Concat<axis=0>(lead, heads)
        m = MatMul(x, w)
        y = Reshape(m, target) }"""
    before = model(text, w=normal(4, 6), **INDICES)
    folded = fold(before)
    assert folded.ops == ["MatMul", "Reshape"]
    for shape in (1, 5, 4), (0, 5, 4), (3, 0, 4):
        assert_same_outputs(before, folded.proto, {"x": normal(*shape)})


def test_equal_names_of_dimensions_prove_nothing(fold):
    text = "(float[N,N] x, float[N,N] z) => (float[N,N] y) { s = Shape(z)  y = Reshape(x, s) }"
    before = model(text)
    assert_same_outputs(before, fold(before).proto, {"x": normal(2, 6), "z": normal(4, 3)})


def test_stale_declarations_are_not_believed(fold):
    text = "(float[N,3] x) => (int64[2] y) <float[1,3] r> { r = Relu(x)  y = Shape(r) }"
    assert fold(model(text), runs=False).ops == ["Relu", "Shape"]


@pytest.mark.parametrize(
    ("given", "declared", "believed"),
    [("2,3", "2,8", True), ("N,3", "N,8", True), ("N,3", "2,8", False), ("N,M", "K,7", False)],
)
def test_an_unknown_operator_is_believed_unless_it_looks_stale(fold, given, declared, believed):
    text = f"""(float[{given}] x) => (int64[1] y) <float[{declared}] r> {{
        r = local.Custom(x)
        y = Shape<start=1>(r) }}"""
    assert ("Shape" not in fold(model(text), runs=False).ops) == believed


@pytest.mark.parametrize("declared", ["1,7", "N,7"])
def test_an_unknown_operator_is_not_believed_once_inputs_are_fixed(fold, declared):
    text = f"""(float[N,M] x) => (int64[1] y) <float[{declared}] r> {{
        r = local.Custom(x)
        y = Shape<start=1>(r) }}"""
    loaded = fold.load(model(text))
    arena.onnx.specialize(loaded, dims={"N": 2, "M": 5})
    assert "Shape" in fold(fold.proto(loaded), runs=False).ops


def test_a_length_that_may_be_broadcast_is_not_taken_for_either_operand(fold):
    text = """(float[A] x, float[B] z) => (int64[3] y) {
        m = Add(x, z)
        a = Shape(x)
        b = Shape(z)
        c = Shape(m)
        y = Concat<axis=0>(a, b, c) }"""
    before = model(text)
    after = fold(before).proto
    for a, b in (1, 4), (4, 1):
        assert_same_outputs(before, after, {"x": normal(a), "z": normal(b)})


@pytest.mark.parametrize("length", range(3, 8))
@pytest.mark.parametrize(
    "call",
    [
        "MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[1], strides=[3], ceil_mode=1>(x)",
        'MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
        'ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, w)',
        'Resize(x, "", scales)',
    ],
)
def test_a_folded_shape_is_the_one_that_the_runtime_gives(fold, call, length):
    text = f"(float[1,1,{length}] x) => (int64[3] y) {{ r = {call}  y = Shape(r) }}"
    fold(model(text, w=normal(1, 1, 2), scales=np.float32([1, 1, 1.4])))


def test_shapes_that_depend_on_big_constants_fold_in_a_later_round(fold):
    text = """(float[1] x) => (int64[1] y) {
        found = NonZero(mask)
        n = Shape<start=1>(found)
        e = Expand(x, n)
        y = Shape(e) }"""
    assert fold(model(text, mask=np.arange(9000) % 3 == 0))["y"].tolist() == [3000]


def test_shapes_are_followed_through_each_call_on_its_own(fold):
    text = """(float[N,2,3] a, float[4,5,6] b) => (int64[2] s, int64[3] t, int64[3] open) {
        p = local.Outer<order=[0,2,1]>(a)  s = Shape<start=1>(p)  open = Shape(p)
        q = local.Outer<order=[2,1,0]>(b)  t = Shape(q) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <order> (x) => (y) {
            r = local.Inner(x)  y = Transpose<perm: ints=@order>(r) }
        <domain: "local", opset_import: ["": 18]> Inner (x) => (y) {
            shape = Shape(x)  r = Relu(x)  y = Expand(r, shape) }"""
    folded = fold(model(text))
    assert folded.ops == ["Outer", "Shape"]
    assert (folded["s"].tolist(), folded["t"].tolist()) == ([3, 2], [6, 5, 4])


@pytest.mark.parametrize(("body", "left"), [("Neg(x)", []), ("local.Custom(x)", ["F", "Shape"])])
def test_a_stale_declaration_of_a_calls_result_is_not_believed(fold, body, left):
    text = f"""(float[4,3] x) => (int64[2] y) <float[1,3] r> {{ r = local.F(x)  y = Shape(r) }}
        <domain: "local", opset_import: ["": 18, "local": 1]> F (x) => (y) {{ y = {body} }}"""
    folded = fold(model(text), runs=False)
    assert folded.ops == left
    assert left or folded["y"].tolist() == [4, 3]


def test_an_attribute_that_a_function_only_passes_on_tells_no_shape(fold):
    text = """(float[2,3] x) => (int64[2] y) { y = local.Outer<exact=0>(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <exact> (x) => (y) {
            r = local.Inner<exact: int=@exact>(x)  y = Shape(r) }
        <domain: "local", opset_import: ["": 18]> Inner <exact> (x) => (y) {
            to = Constant<value_ints=[0,3]>()  y = Reshape<allowzero: int=@exact>(x, to) }"""
    assert run(fold(model(text)).proto, {"x": normal(2, 3)})[0].tolist() == [2, 3]


END = 2**63 - 1


@pytest.mark.parametrize("opset", [10, 11, 13])
@pytest.mark.parametrize(("start", "end"), [(1, END), (-1, END), (0, 2), (0, -1)])
def test_a_slice_of_a_dynamic_axis_stays(fold, opset, start, end):
    text = "(float[1,N] x) => (float[1,M] y) { cut = Slice(x, a, b, one)  y = Relu(cut) }"
    before = model(text, opset=opset, a=[start], b=[end], one=[1])
    assert_same_outputs(before, fold(before).proto, {"x": normal(1, 5)})


@pytest.mark.parametrize("last", ["Shape(flipped)", "Slice(flipped, zero, two)"])
def test_a_backward_slice_to_the_largest_integer_is_not_taken_for_empty(fold, last):
    text = f"""(int64[4] x) => (int64[N] y) {{
        flipped = Slice(x, rest, end, zero, rest)  y = {last} }}"""
    before = model(text, end=[END], **INDICES)
    assert_same_outputs(before, fold(before).proto, {"x": np.arange(4)})


@pytest.mark.parametrize(
    ("opset", "call", "is_believed"),
    [(6, "Relu(x)", True), (6, "Add(x, x)", False), (28, "Gemm(x, x)", True)],
)
def test_a_shape_is_believed_only_for_a_tested_definition(fold, opset, call, is_believed):
    text = f"(float[3,3] x) => (int64[2] y) {{ r = {call}  y = Shape(r) }}"
    assert (fold(model(text, opset=opset), runs=False).ops == []) == is_believed


def contradictions(fold, proto):
    inference = Inference()
    with editing(fold.load(proto), None) as program:
        fold_program(program, None, None, inference=inference)
    return list(inference.contradictions.values())


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("Add(x, z)", "shapes [2, 3, 4] and [2, 5, 3] do not broadcast"),
        ("Expand(x, heads)", "shapes [2, 3, 4] and [2, 3] do not broadcast"),
        ("MatMul(x, z)", "shapes [2, 3, 4] and [2, 5, 3] cannot be multiplied"),
        ("Reshape(x, heads)", "shape [2, 3, 4] cannot become [2, 3]"),
        ("Concat<axis=1>(x, z)", "shapes [2, 3, 4] and [2, 5, 3] cannot be joined along axis 1"),
        ("Split(x, one)", "a length of 2 cannot be split into [1]"),
        ("Squeeze(x, one)", "axes [1] of shape [2, 3, 4] are not of length 1"),
        ("Gather(x, two)", "index 2 is outside a length of 2"),
        ("Conv(x, z)", "its weights take 5 channels, not 3"),
        ("Conv<dilations=[2]>(x, x)", "a kernel that reaches over 7 does not fit a length of 4"),
    ],
)
def test_a_node_that_cannot_run_is_a_contradiction(fold, call, reason):
    proto = model(f"(float[2,3,4] x, float[2,5,3] z) => (float[N] y) {{ y = {call} }}", **INDICES)
    assert contradictions(fold, proto) == [reason]


def test_ranks_and_lengths_that_double_at_each_node_become_unknown(fold):
    ranks = " ".join(f"r{i + 1} = Gather(r{i}, r{i})" for i in range(60))
    lengths = " ".join(f"s{i} = Shape(t{i})  t{i + 1} = Tile(t{i}, s{i})" for i in range(60))
    text = f"(int64[1,1] r0, int64[3] t0) => (int64[1] y, int64[1] z) {{ {ranks} {lengths}"
    folded = fold(model(f"{text} y = Shape(r60)  z = Shape(t60) }}"), runs=False)
    assert (folded.ops.count("Gather"), folded.ops.count("Tile")) == (60, 60)


def test_an_empty_operand_of_another_rank_makes_no_contradiction(fold):
    text = "(float[1,0,2,2] e, float[1,2,2] x, float[3,2,2] z) => (float[A,B,C] y)"
    assert not contradictions(fold, model(text + "{ y = Concat<axis=-3>(e, x, z) }"))


@pytest.mark.parametrize(("room", "cached"), [(5, 7), (64, 64)])
def test_shapes_are_followed_through_onnxruntimes_attention(fold, room, cached):
    text = f"""(float[1,2,32] q, float[1,2,16] k, float[1,1,{room},16] past, int32[1] last)
        => (int64[3] s, int64[4] t) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, k, past, past, last, total)
        s = Shape(y)  t = Shape(values) }}"""
    proto = model(text, total=np.int32(7))
    proto.opset_import.add(domain="com.microsoft", version=1)
    folded = fold(proto, runs=False)
    assert (folded["s"].tolist(), folded["t"].tolist()) == ([1, 2, 32], [1, 1, cached, 16])


@pytest.mark.parametrize(
    "call",
    ["GatherND<batch_dims=-2>(x, at)", "GatherND<batch_dims=-2>(w, at)", "Unique<axis=1>(e)"],
)
def test_a_node_that_crashes_the_libraries_stays(fold, call):
    constants = {"w": normal(1, 4, 5), "at": np.zeros((2, 2, 1), np.int64), "e": normal(1, 1, 0, 3)}
    proto = model(f"(float[1,4,5] x) => (float[N] y) {{ y = {call} }}", **constants)
    loaded = fold.load(proto)
    arena.onnx.fold(loaded)
    assert len(loaded.graph) == 1


@pytest.mark.parametrize(
    ("nodes", "is_known"),
    [
        ("y = Less(n, zero)", True),
        ("y = Less(n, one)", False),
        ("less = Sub(n, two)  y = Less(less, zero)", False),  # A difference is no length.
        ("d = Sub(n, n)  y = Equal(d, zero)", True),
        ("a = Add(n, one)  b = Add(n, two)  y = Equal(a, b)", False),
        ("m = Min(n, rest)  y = Equal(m, rest)", True),
        ("m = Min(n, two)  y = Equal(m, two)", False),
    ],
)
def test_arithmetic_on_an_unknown_length_folds_only_where_it_is_certain(fold, nodes, is_known):
    before = model(f"(float[N] x) => (bool[1] y) {{ n = Shape(x)  {nodes} }}", **INDICES)
    folded = fold(before)
    assert (folded.ops == []) == is_known
    for length in range(4):
        assert_same_outputs(before, folded.proto, {"x": normal(length)})
