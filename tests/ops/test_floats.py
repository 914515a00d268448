"""Products and gathers of float matrices give the source's results, with the library or not."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import arena
from arena._graph.editing import reading
from arena._host import recipes
from arena._targets.onnxruntime.ops.lowering import lower
from tests.ops.support import (
    BFLOAT16,
    assert_runs_like,
    build,
    large_tensors,
    lowered,
    normal,
    operators,
    session,
)

PRODUCT = "(float[n, 70] x) => (float[n, 75] y) { y = MatMul(x, w) }"
X, W = normal(5, 70), normal(70, 75)
IDS = np.array([[0, 74, -1], [-75, 16, 3]])


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12, 13, 18, 23])
@pytest.mark.parametrize("fits", ["f4", "f2", BFLOAT16])
def test_a_tied_table_is_stored_once_in_its_narrowest_type_at_any_opset(tmp_path, opset, fits):
    text = """(int64[a, b] ids) => (float[a, b, 70] rows, float[a, b, 75] y) {
        t = Transpose(w)  rows = Gather(t, ids)  p = MatMul(rows, w)  y = Add(p, bias) }"""
    source = build(text, opset, 4, w=normal(70, 75, fits=fits), bias=normal(75))
    model = lowered(source, tmp_path)
    onnx.checker.check_model(model, full_check=True)
    assert [kind[:6] for kind in operators(model)] == ["Gather", "MatMul"]
    assert [array.nbytes for array in large_tensors(model)] == [80 * 70 * np.dtype(fits).itemsize]
    assert_runs_like(source, model, {"ids": IDS})


@pytest.mark.parametrize("opset", [11, 18])
def test_every_bfloat16_survives(tmp_path, opset):
    table = (np.arange(1 << 16, dtype=np.uint32) << 16).view("f4").reshape(256, 256)
    source = build(
        "(int32[n] i) => (float[n, 256] y) { y = Gather(w, i) }", opset, w=table[[0] * 256]
    )
    model = lowered(source, tmp_path)
    panels = table.reshape(16, 16, 256).transpose(0, 2, 1)  # Only a bound checkpoint brings NaN.
    model.graph.initializer[0].raw_data = (panels.view("u4") >> 16).astype("u2").tobytes()
    for library in True, False:
        [result] = session(model, library=library).run(None, {"i": np.arange(256, dtype="i4")})
        assert_array_equal(result, table)
        assert_array_equal(np.signbit(result[table == 0]), [False, True])


@pytest.mark.parametrize("shape", [(70,), (0, 70), (1, 70), (2, 0, 70), (2, 3, 9, 70)])
def test_any_number_of_rows_and_axes(tmp_path, shape):
    source = build("(float x) => (float y) { p = MatMul(x, w)  y = Add(b, p) }", w=W, b=normal(75))
    for value in *source.graph.input, *source.graph.output:
        value.type.tensor_type.ClearField("shape")
    model = lowered(source, tmp_path)
    assert operators(model) == ["MatMulFloatBias_v1"]
    assert_runs_like(source, model, {"x": normal(*shape)})


@pytest.mark.parametrize(("inputs", "outputs"), [(5000, 1), (1, 5000), (300, 15), (257, 17)])
def test_any_width(tmp_path, inputs, outputs):
    text = f"(float[n, {inputs}] x) => (float[n, {outputs}] y) {{ y = MatMul(x, w) }}"
    source = build(text, w=normal(inputs, outputs))
    model = lowered(source, tmp_path)
    assert operators(model) == ["MatMulFloat_v1"]
    assert_runs_like(source, model, {"x": normal(3, inputs)})


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize(
    ("attributes", "addend"),
    [
        ("alpha = 1.0", (75,)),
        ("transA = 1, transB = 1, alpha = -0.3", (1, 75)),
        ("beta = 0.5", (75,)),
        ("beta = 0.0", (75,)),
        ("beta = 3.0, alpha = 2.0", (5, 75)),
        ("transB = 1", (5, 1)),
        ("alpha = 1.5", ()),
    ],
)
def test_gemm(tmp_path, opset, attributes, addend):
    text = f"(float[a, b] x, float{[*addend] or ''} c) => (float[m, 75] y)"
    text += f"{{ y = Gemm<{attributes}>(x, w, c) }}"
    source = build(text, opset, w=W.T if "transB" in attributes else W)
    model = lowered(source, tmp_path)
    assert "Gemm" not in operators(model)
    feeds = {"x": X.T if "transA" in attributes else X, "c": np.asarray(normal(*addend))}
    assert_runs_like(source, model, feeds)


@pytest.mark.parametrize("shape", [(1,), (5, 75), (1, 1, 75), (1, 75)])
def test_an_add_is_taken_in_only_if_it_is_a_bias(tmp_path, shape):
    rank = "1, " * (len(shape) == 3)
    text = f"(float[5, 70] x) => (float[{rank}5, 75] y) {{ p = MatMul(x, w)  y = Add(p, b) }}"
    source = build(text, w=W, b=normal(*shape))
    model = lowered(source, tmp_path)
    assert ("Add" not in operators(model)) == (shape == (1, 75))
    assert_runs_like(source, model, {"x": X})


@pytest.mark.parametrize(
    "rest",
    [
        "y = MatMul(x, w)  z = Add(y, b)",
        "p = MatMul(x, w)  y = Add(p, b)  z = Relu(p)",
        "p = MatMul(x, w)  y = Add(p, p)  z = Relu(y)",
        "p = MatMul(x, w)  q = MatMul(x, v)  y = Add(p, q)  z = Add(y, b)",
    ],
)
def test_a_product_that_others_read_keeps_its_value(tmp_path, rest):
    text = f"(float[n, 70] x) => (float[n, 75] y, float[n, 75] z) {{ {rest} }}"
    source = build(text, w=W, v=W + 1, b=normal(75))
    assert_runs_like(source, lowered(source, tmp_path), {"x": X})


@pytest.mark.parametrize("opset", [11, 18])
def test_a_float16_model(tmp_path, opset):
    text = """(int64[n] ids) => (float16[n, 70] rows, float16[n, 75] y) {
        rows = Gather(w, ids)  y = Gemm<transB = 1, alpha = 0.1, beta = 2.0>(rows, w, b) }"""
    source = build(text, opset, w=normal(75, 70, dtype="f2"), b=normal(75, dtype="f2"))
    model = lowered(source, tmp_path)
    assert [array.dtype for array in large_tensors(model)] == ["f2"]
    assert_runs_like(source, model, {"ids": IDS[1]}, 2e-3)


@pytest.mark.parametrize(
    "nodes",
    [
        "p = MatMul(x, w)  y = Mul(p, small)",
        "p = Gemm<alpha = 2.0, beta = 0.5>(x, w, b)  y = Tanh(p)",
        "p = MatMul(x, w)  r = Relu(p)  y = MatMul(r, v)",
        "p = MatMul(x, w)  t = Transpose(p)  s = Mul(t, small)  y = Transpose(s)",
        "s = Mul(x, large)  t = Transpose(s)  p = Gemm<transA = 1>(t, w)  y = Tanh(p)",
        "p = MatMul(x, w)  s = Sub(p, b)  n = LayerNormalization(s, b)  y = MatMul(n, v)",
        "p = MatMul(x, w)  l, r = Split<num_outputs = 2>(p)  s = Div(l, r)  y = Abs(s)",
    ],
)
def test_a_float16_model_keeps_the_range_that_it_has_in_onnxruntime(tmp_path, nodes):
    weights = {"w": abs(W) * 400, "v": W.T / 1000, "b": normal(75), "small": 1e-3, "large": 1e3}
    weights = {name: np.asarray(value, "f2") for name, value in weights.items()}
    source = build(f"(float16[4, 70] x) => (float16[?, ?] y) {{ {nodes} }}", **weights)
    feeds = {"x": (abs(X[:4]) * 400).astype("f2")}
    assert np.isfinite(session(source, library=False).run(None, feeds)).all()
    assert_runs_like(source, lowered(source, tmp_path), feeds, 3e-3)


def test_a_float16_cache_is_not_widened(tmp_path):
    text = """(float16[n, 70] x, float16[m, 75] past) => (float16[?, 75] present) {
        p = MatMul(x, w)  present = Concat<axis = 0>(past, p) }"""
    model = lowered(build(text, w=W.astype("f2")), tmp_path)
    assert operators(model) == ["Cast", "MatMulFloat_v1", "Cast", "Concat"]


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "f2"), ("float", "f4")])
def test_a_float16_matrix_stays_narrow_between_nodes_that_run_in_float32(tmp_path, kind, dtype):
    text = f"""({kind}[n, 70] x) => ({kind}[n, 75] y) {{
        a = Erf(x)  p = MatMul(a, w)  q = Add(p, b)  y = Erf(q) }}"""
    source = build(text, w=W.astype("f2").astype(dtype), b=normal(75, dtype=dtype))
    model = lowered(source, tmp_path)
    assert_runs_like(source, model, {"x": X.astype(dtype)}, 3e-3)
    session(model, save_to=tmp_path / "optimised.onnx")
    optimised = onnx.load(tmp_path / "optimised.onnx")
    [product] = (node for node in optimised.graph.node if node.op_type.startswith("MatMul"))
    types = {tensor.name: tensor.data_type for tensor in optimised.graph.initializer}
    assert types[product.input[1]] == onnx.TensorProto.FLOAT16


def test_one_matrix_serves_float32_and_float16(tmp_path):
    text = """(float[n, 70] x, float16[n, 70] h) => (float[n, 75] y, float16[n, 75] z) {
        wide = Cast<to = 1>(w)  y = MatMul(x, wide)  z = MatMul(h, w) }"""
    source = build(text, w=W.astype("f2"))
    model = lowered(source, tmp_path)
    assert operators(model) == ["MatMulFloat_v1", "Cast", "MatMulFloat_v1", "Cast"]
    assert_runs_like(source, model, {"x": X, "h": X.astype("f2")}, 2e-3)


def test_nan_and_infinity_go_through(tmp_path):
    x = X.copy()
    x[1, 3], x[2, 69] = np.nan, np.inf
    source = build(PRODUCT, w=W)
    assert_runs_like(source, lowered(source, tmp_path), {"x": x})


def test_a_table_that_the_exporter_stored_twice_is_stored_once(tmp_path):
    text = """(int64[a, b] ids) => (float[a, b, 75] y, float[a, b, 75] z) {
        rows = Gather(table, ids)  y = MatMul(rows, head)  z = MatMul(rows, other) }"""
    other = W.copy()
    other[0, 0] += 1
    source = build(text, table=W.T, head=W, other=other)
    model = lowered(source, tmp_path)
    assert len(large_tensors(model)) == 2
    assert_runs_like(source, model, {"ids": IDS})


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize("index", [75, 79, -76, 1 << 40])
def test_an_index_in_the_padding_or_past_it_is_an_error(tmp_path, library, index):
    text = "(int64[n] i) => (float[n, 70] y) { y = Gather(w, i) }"
    model = lowered(build(text, w=normal(75, 70, fits=BFLOAT16)), tmp_path)
    with pytest.raises(Exception, match=r"out of (data )?bounds"):
        session(model, library=library).run(None, {"i": np.array([0, index])})


@pytest.mark.parametrize(
    ("text", "weight"),
    [
        ("(float[n, 8] x) => (float[n, 8] y) { y = MatMul(x, w) }", normal(8, 8)),
        ("(float[n, 70] x, float[70, 75] w) => (float[n, 75] y) { y = MatMul(x, w) }", W),
        ("(float[n, 70] x) => (float[n, 75] y, float[70, 75] w) { y = MatMul(x, w) }", W),
        ("(float[70, 70] x) => (float[70, 75] y) { p = MatMul(x, w)  y = Sub(p, w) }", W),
        ("(double[n, 70] x) => (double[n, 75] y) { y = MatMul(x, w) }", W.astype("f8")),
        ("(float[n, 70] x) => (float[2, n, 75] y) { y = MatMul(x, w) }", normal(2, 70, 75)),
        ("(int64[n] i) => (float[n, 75] y) { y = Gather(w, i) }", W),
    ],
    ids=["tiny", "overridable", "an output", "needed plain", "double", "batched", "only gathered"],
)
def test_what_would_gain_nothing_is_left(tmp_path, text, weight):
    source = build(text, w=weight)
    model = lowered(source, tmp_path)
    assert operators(model) == operators(source) and not model.functions


@pytest.mark.parametrize("condition", [True, False])
def test_in_subgraphs(tmp_path, condition):
    text = """(bool c, float[n, 70] x) => (float[n, 75] y) {
        y = If(c) <
            then_branch = a () => (float[n, 75] r) { p = MatMul(x, w)  r = Add(p, b) },
            else_branch = b () => (float[n, 75] s) { s = MatMul(x, inner) }> }"""
    source = build(text, w=W, b=normal(75))
    inner = onnx.numpy_helper.from_array(W + 1, "inner")
    source.graph.node[0].attribute[1].g.initializer.append(inner)
    model = lowered(source, tmp_path)
    assert operators(model) == ["If", "MatMulFloatBias_v1", "MatMulFloat_v1"]
    assert_runs_like(source, model, {"c": np.array(condition), "x": X})


def test_in_a_loop(tmp_path):
    text = """(int64 count, float[?, 70] x) => (float[?, 70] y) {
        y = Loop(count, "", x) <body = b (int64 i, bool go, float[?, 70] h)
            => (bool more, float[?, 70] next) { more = Identity(go)  next = MatMul(h, w) }> }"""
    source = build(text, w=normal(70, 70))
    model = lowered(source, tmp_path)
    assert "MatMulFloat_v1" in operators(model)
    assert_runs_like(source, model, {"count": np.array(3), "x": X})


def test_a_model_that_calls_the_standard_domain_by_its_long_name(tmp_path):
    source = build(PRODUCT, w=W)
    source.opset_import[0].domain = "ai.onnx"
    model = lowered(source, tmp_path)
    assert operators(model) == ["MatMulFloat_v1"]
    assert_runs_like(source, model, {"x": X})


def test_onnxruntime_fuses_the_gelu_of_torch_export_after_a_product(tmp_path):
    text = """(float[n, 70] x) => (float[n, 75] y) {
        p = MatMul(x, w)  d = Div(p, root)  e = Erf(d)  s = Add(e, one)
        h = Mul(half, s)  y = Mul(p, h) }"""
    source = build(text, w=W, root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5))
    model = lowered(source, tmp_path)
    assert_runs_like(source, model, {"x": X})
    session(model, save_to=tmp_path / "optimised.onnx")
    assert operators(onnx.load(tmp_path / "optimised.onnx")) == ["MatMulFloat_v1", "Gelu"]


def test_in_a_function_that_holds_its_matrix(tmp_path):
    text = """(float[n, 70] x) => (float[n, 75] y) { y = local.Layer(x) }
        <domain: "local", opset_import: ["": 18]>
        Layer (a) => (b) { w = Constant<value = float {0}>()  b = MatMul(a, w) }"""
    source = build(text)
    source.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(W))
    model = lowered(source, tmp_path)
    assert "MatMulFloat_v1" in operators(model) + operators(model.functions[0])
    assert_runs_like(source, model, {"x": X})


def test_in_a_function_that_is_given_its_matrix(tmp_path):
    text = """(float[n, 70] x) => (float[n, 75] y, float[n, 75] z) {
            y = local.Layer(x, w)  z = local.Layer(x, v) }
        <domain: "local", opset_import: ["": 18]>
        Layer (a, rows) => (b) { columns = Transpose(rows)  b = MatMul(a, columns) }"""
    source = build(text, w=W.T, v=W.T + 1)
    model = lowered(source, tmp_path)
    assert operators(model).count("MatMulFloat_v1") == 2
    assert_runs_like(source, model, {"x": X})


def test_in_a_function_whose_caller_leaves_the_addend_out(tmp_path):
    text = """(float[n, 70] x) => (float[n, 75] y, float[n, 75] z) {
            y = local.Layer(x)  z = local.Layer(x, y) }
        <domain: "local", opset_import: ["": 18]>
        Layer (a, c) => (b) { w = Constant<value = float {0}>()  b = Gemm(a, w, c) }"""
    source = build(text)
    source.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(W))
    assert_runs_like(source, lowered(source, tmp_path), {"x": X})


def test_a_model_from_before_functions_gains_no_inputs(tmp_path):
    text = "(float[n, 70] x, float[70, 75] w, float[75] b) => (float[n, 75] y)"
    source = build(text + "{ p = MatMul(x, w)  y = Mul(p, b) }", 8, 3, w=W, b=normal(75))
    model = lowered(source, tmp_path)
    assert "MatMulFloat_v1" in operators(model)
    assert [value.name for value in model.graph.input] == ["x"]
    assert_runs_like(source, model, {"x": X})


def test_lowering_again_changes_nothing(tmp_path):
    source = build(PRODUCT, w=W)
    once = lowered(source, tmp_path)
    twice = lowered(once, tmp_path)
    assert twice.graph.node == once.graph.node and len(twice.functions) == 1
    assert_runs_like(source, twice, {"x": X})


def test_onnxruntime_learns_the_shapes_and_their_names(tmp_path):
    text = """(int64[batch, 3] ids) => (float y) {
        rows = Gather(w, ids)  t = Transpose(w)  y = MatMul(rows, t) }"""
    source = build(text, w=W.T)
    source.graph.output[0].type.tensor_type.ClearField("shape")
    model = lowered(source, tmp_path)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    model.graph.ClearField("value_info")
    assert session(model).get_outputs()[0].shape == ["batch", 3, 75]


def test_a_length_without_a_name_stays_unknown_and_the_rank_is_kept(tmp_path):
    text = "(float[?, 70] x, float[5, 1] c) => (float y, float z)"
    source = build(text + "{ p = MatMul(x, w)  y = Relu(p)  z = Mul(p, c) }", w=W)
    for output in source.graph.output:
        output.type.tensor_type.ClearField("shape")
    model = lowered(source, tmp_path)
    assert [output.shape for output in session(model).get_outputs()] == [[None, 75], [5, 75]]
    assert_runs_like(source, model, {"x": X, "c": normal(5, 1)})


def test_a_matrix_has_one_key_whatever_reads_it_and_is_read_only_through_memo(tmp_path):
    keys, questions = set(), []

    def memo(blob):
        questions.append(blob.size)
        return blob.numpy()

    for text in PRODUCT, "(float[1, 70] x) => (float[1, 75] y) { y = Gemm<alpha = 2.0>(x, w) }":
        onnx.save(build(text, w=normal(70, 75, fits=BFLOAT16)), tmp_path / "model.onnx")
        with arena.Context() as ctx, reading(ctx, tmp_path / "model.onnx") as program:
            lower(program, memo)
            [constant] = program.main.constants
            assert recipes.origin(constant.data) == "lazy"
            keys.add(recipes.key(constant.data))
    assert len(keys) == 1 and None not in keys
    assert 0 < max(questions) <= 2


def test_threads_do_not_change_a_bit(tmp_path):
    text = "(float[n, 300] x) => (float[n, 700] y) { y = MatMul(x, w) }"
    model, feeds = lowered(build(text, w=normal(300, 700)), tmp_path), {"x": normal(70, 300)}
    assert_array_equal(*(session(model, threads=n).run(None, feeds)[0] for n in (1, 3)))


SLOT = """(float[n, 70] x, float[r, 70] down, float[r, 75] up, float[s] scale, float[75] bias)
    => (float[n, 75] y) {
        p = MatMul(x, w)  t = Transpose<perm = [1, 0]>(down)  narrow = MatMul(x, t)
        u = MatMul(narrow, up)  both = Add(p, u)  scaled = Mul(both, scale)
        y = Add(scaled, bias) }"""


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 3e-3)])
@pytest.mark.parametrize(("rank", "scales"), [(0, 1), (3, 1), (8, 75)])
def test_an_adapters_slot_joins_its_product(tmp_path, dtype, tolerance, rank, scales):
    source = build(
        SLOT.replace("float", "float16" if dtype == "f2" else "float"), w=W.astype(dtype)
    )
    model = lowered(source, tmp_path)
    assert [kind for kind in operators(model) if kind != "Cast"] == ["MatMulFloatLowRankBias_v1"]
    shapes = {"x": (5, 70), "down": (rank, 70), "up": (rank, 75), "scale": (scales,), "bias": (75,)}
    feeds = {name: normal(*shape, seed=1, dtype=dtype) for name, shape in shapes.items()}
    assert_runs_like(source, model, feeds, tolerance)


@pytest.mark.parametrize(
    "change",
    [
        ("MatMul(x, t)", "MatMul(other, t)"),
        ("float[r, 75] up", "float[r, 1] up"),
        ("float[s] scale", "float[s, 1] scale"),
    ],
)
def test_what_only_looks_like_a_slot_does_not(tmp_path, change):
    text = SLOT.replace(*change).replace("(float[n, 70] x", "(float[n, 70] other, float[n, 70] x")
    assert "MatMulFloat_v1" in operators(lowered(build(text, w=W), tmp_path))
