"""Folds of big weights are recipes with keys, which stream under a small budget."""

import numpy as np
import pytest

import arena
from arena._host.recipes import key
from arena.onnx._fold import activations, arithmetic
from tests.onnx.fold.support import Folder, assert_same_outputs, model, normal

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
        *(f"r = Reshape(w, groups)  y = Reduce{kind}(r, last)" for kind in REDUCTIONS),
    ],
)
def test_a_fold_of_a_weight_larger_than_the_budget_is_lazy_and_has_a_key(tmp_path, nodes):
    before = model(f"() => (float[A,B] y) {{ {nodes} }}", w=normal(ROWS, COLUMNS), **CONSTANTS)
    with arena.Context(budget="2MiB") as ctx:
        fold = Folder(ctx, tmp_path)
        arena.onnx.fold(loaded := fold.load(before))
        assert only_blob(loaded).operands and key(only_blob(loaded))
        assert_same_outputs(before, fold.proto(loaded), {})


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
