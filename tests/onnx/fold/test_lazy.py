"""Folds of big weights are recipes with keys, which stream under a small budget."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import arena
from arena._host.recipes import key
from arena.onnx._fold import activations, arithmetic
from arena.onnx.options import Options
from arena.onnx.pipeline import transform_file
from tests.onnx.fold.support import CheckedFold, assert_same_outputs, model, normal

ROWS, COLUMNS = 600, 1000
CONSTANTS = {
    "a": normal(ROWS, 4),
    "b": normal(4, COLUMNS),
    "row": normal(1, COLUMNS),
    "thin": normal(COLUMNS, 16),
    "picks": np.random.default_rng(0).integers(-ROWS, ROWS, 500),
    "pads": [1, 0, 2, 3],
    "cuts": [-1, 2, 0, -3],
    "fill": np.float32(-1.5),
    "one": 1,
    "groups": [ROWS * 10, COLUMNS // 10],
    "last": [1],
}
REDUCTIONS = ["L1", "L2", "Max", "Mean", "Min", "Sum", "SumSquare"]


def only_blob(loaded):
    assert len(loaded.graph) == 0
    return loaded.graph.outputs[0].const_value.blob


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat<axis=0>(w, row, row)",
        "y = Concat<axis=1>(a, w)",
        "y = Gather(w, picks)",
        "y = Gather<axis=1>(w, picks)",
        "y = Pad(w, pads, fill)",
        "y = Pad(w, cuts)",
        'y = Pad<mode="reflect">(w, pads)',
        "p = MatMul(a, b)  s = Add(w, p)  y = Transpose(s)",
        "y = Gemm<alpha=0.5, beta=2.0>(a, b, w)",
        "y = MatMul(w, thin)",
        "y = Trilu<upper=0>(w, one)",
        "r = Reshape(w, groups)  n = ReduceL2(r, last)  y = Div(r, n)",
        "y = Erf(w)",
        "y = Softmax(w)",
        "y = CumSum(w, one)",
        "y = PRelu(w, row)",
        "y = QuantizeLinear(w, fill)",
        *(f"r = Reshape(w, groups)  y = Reduce{kind}(r, last)" for kind in REDUCTIONS),
    ],
)
def test_a_fold_of_a_weight_larger_than_the_budget_is_lazy_and_has_a_key(tmp_path, nodes):
    before = model(f"() => (float[A,B] y) {{ {nodes} }}", w=normal(ROWS, COLUMNS), **CONSTANTS)
    if "Quantize" in nodes:
        before.graph.output[0].type.tensor_type.elem_type = TensorProto.UINT8
    with arena.Context(budget="2MiB") as ctx:
        fold = CheckedFold(ctx, tmp_path)
        arena.onnx.fold(loaded := fold.load(before))
        assert only_blob(loaded).operands and key(only_blob(loaded))
        assert_same_outputs(before, fold.proto(loaded), {})


def test_a_step_of_onnxruntime_has_one_value_and_a_key_of_its_own(fold):
    def folded(call, slope):
        before = model(f"() => (float[A,B] y) {{ y = {call} }}", w=normal(601, 999), slope=slope)
        arena.onnx.fold(loaded := fold.load(before))
        return only_blob(loaded)

    calls = ["Selu(w)", "Selu<alpha=2.0>(w)", "Celu(w)", "PRelu(w, slope)"]
    blobs = [folded(call, np.float32(2)) for call in calls] + [folded(calls[-1], np.float32(3))]
    assert len({*map(key, blobs)}) == len(blobs)
    assert key(folded(calls[0], np.float32(5))) == key(blobs[0])
    assert np.array_equal(blobs[0][5::7, 3:].numpy(), blobs[0].numpy()[5::7, 3:])


@pytest.mark.parametrize(
    ("nodes", "w"),
    [
        ("e = Erf(w)  y = Transpose(e)", normal(ROWS, COLUMNS)),
        ("y = CumSum(w, one)", np.arange(ROWS * COLUMNS).reshape(ROWS, -1) + 2**53),
    ],
)
def test_rows_that_are_read_again_or_need_a_check_are_stored(fold, nodes, w):
    before = model(f"() => (float[A,B] y) {{ {nodes} }}", w=w, one=1)
    before.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(w.dtype)
    arena.onnx.fold(loaded := fold.load(before))
    blob = only_blob(loaded)
    assert not (blob.operands[0] if blob.operands else blob).operands
    assert_same_outputs(before, fold.proto(loaded), {}, tolerance=0)


@pytest.mark.parametrize(
    "nodes", ["y = Selu<gamma=3e38>(w)", "e = Selu<gamma=3e38>(w)  y = Neg(e)"]
)
def test_rows_that_overflow_are_left(fold, nodes):
    before = model(f"() => (float[A,B] y) {{ {nodes} }}", w=normal(ROWS, COLUMNS))
    assert fold(before, runs=False).left == [("Selu", "non-finite")]


def test_every_elementwise_kernel_has_a_key(ctx):
    floats, integers = ctx.put(normal(5000)), ctx.put(np.arange(1, 5001) % 3 + 1)
    flags = ctx.put(normal(5000) > 0)
    for kind, kernel in arithmetic.KERNELS.items():
        x = flags if kind in ("And", "Not", "Or", "Xor") else floats
        operands = {
            "Cast": lambda: kernel(floats, to=10),  # noqa: B023
            "DequantizeLinear": lambda: kernel(integers, np.array(2, "f"), np.array(1)),  # noqa: B023
            "Where": lambda: kernel(flags, floats, np.array(0, "f")),  # noqa: B023
        }
        x = integers if kind.startswith("Bitwise") else x
        is_unary = kind in activations.KERNELS or kind in arithmetic._UNARY or kind == "Clip"
        result = operands[kind]() if kind in operands else kernel(*[x] * (1 if is_unary else 2))
        assert key(result), kind


@pytest.mark.parametrize("source", ["w", "ConstantOfShape(n)", "Neg(w)"])
@pytest.mark.parametrize("size", [300, 5000])
def test_a_constant_that_is_rounded_through_float16_folds_in_full(fold, source, size):
    text = f"""(float[1] x) => (float[N] y) {{
        c = {"Identity(w)" if source == "w" else source}
        half = Cast<to=10>(c)
        back = Cast<to=1>(half)
        y = Sum(x, back, w) }}"""
    assert fold(model(text, w=normal(size), n=[size]), tolerance=1e-3).ops == ["Sum"]


def test_small_products_and_reductions_need_no_library(fold, monkeypatch):
    monkeypatch.delattr("arena.onnx._fold.libraries.compute")
    text = """() => (int64[1] n, float[2,1] y) {
        n = ReduceProd(shape)  p = MatMul(w, w)  g = Pad(p, pads)  y = ReduceL2(g, last) }"""
    assert fold(model(text, shape=[2, 3], w=normal(2, 2), pads=[0, 1, 0, 0], last=[1])).ops == []


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Add(w, twin)",
        "p = MatMul(a, b)  y = Add(w, p)",
        "i = Cast<to=7>(w)  r = Mod(i, three)  y = Cast<to=1>(r)",
        "h = Cast<to=16>(w)  s = Sign(h)  y = Cast<to=1>(s)",
        "r = Reshape(w, groups)  y = ReduceMax(r, last)",
        "n = ReduceL2(w, last)  y = Div(w, n)",
        "p = Gemm(x, w)  y = Mul(p, huge)",
    ],
)
def test_a_fold_with_remembered_answers_reads_no_weight(ctx, tmp_path, monkeypatch, nodes):
    w, answers, streamed = normal(ROWS, COLUMNS), {}, []
    given = CONSTANTS | {"w": w, "twin": w, "three": 3, "huge": np.float32(1e9)}
    path = tmp_path / "model.onnx"
    onnx.save(model(f"(float[N,{ROWS}] x) => (float[A,B] y) {{ {nodes} }}", **given), path)

    def remembered(blob):
        question = key(blob, lambda leaf: b"")
        assert question
        if question not in answers:
            answers[question] = blob.numpy().copy()
        return answers[question]

    def folded(**dims):
        variant = transform_file(ctx, path, Options.of(dims=dims), memo=remembered)
        assert not variant.report.left
        return [key(weight.data, lambda leaf: b"") for weight in variant.weights]

    first, known, chunks = folded(), len(answers), arena.Blob.chunks
    monkeypatch.setattr(arena.Blob, "chunks", lambda x: streamed.append(x.nbytes) or chunks(x))
    assert folded(N=2) == first and None not in first
    assert len(answers) == known > 0
    assert sum(streamed) < w.nbytes / 20
