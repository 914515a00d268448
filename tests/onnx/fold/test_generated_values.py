"""Generated nodes of constants fold to what onnxruntime computes, in each of the fold's ways."""

import random
import sys

import numpy as np
import pytest

import arena
from arena._graph.data import read
from arena._graph.editing import reading
from arena._host.recipes import key
from arena.onnx._fold import evaluate, fold_program, rows
from tests.differential.recipes import RECIPES
from tests.differential.witness import EFFORTS, versions, witness_fixture  # noqa: F401

TYPES = ["f4"] * 5 + ["f8", "f2", "f2", "i8", "i4", "i1", "u1", "u8"]
EDGES = [-0.0, 0.0, 0.5, -1, 1, 2.5, 1e-3, 100, np.inf, -np.inf, np.nan]


@pytest.fixture(params=["as small tensors", "as weights"])
def way(request, monkeypatch):
    """Small operands take the way of big ones, which is through recipes and groups of rows."""
    if request.param == "as weights":
        for name, module in [*sys.modules.items()]:
            if name.startswith(("arena.onnx._fold", "arena._graph")) and "SMALL" in vars(module):
                monkeypatch.setattr(module, "SMALL", 8)
        monkeypatch.setattr(evaluate, "_MOST_WHOLE_BYTES", 0)
        monkeypatch.setattr(rows, "GROUP_BYTES", 64)


def vary(case):
    """The recipes are made for shapes, and fill their operands with a few small floats."""
    chooser = random.Random(case.label)
    rng, dtype = np.random.default_rng(chooser.getrandbits(32)), np.dtype(chooser.choice(TYPES))
    has_edges, is_signed = chooser.random() < 0.3, chooser.random() < 0.7 and dtype.kind != "u"
    for x in case.named.values():
        if x.array.dtype == np.float32 and not x.is_argument:
            values = rng.uniform(-1 if is_signed else 0.1, 1, x.array.shape)
            values = np.array(values * chooser.choice([1, 5] if dtype.kind == "f" else [9, 100]))
            if has_edges and dtype.kind == "f" and values.size:
                values.flat[rng.integers(values.size, size=2)] = rng.choice(EDGES, 2)
            x.array = values.astype(dtype)
    return case


def is_close(actual, expected):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    tolerance = 1e-2 if expected.dtype == np.float16 else 1e-4
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    return np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)


def verdict(fold, case, expected):
    """Either "right", or "left", or what is wrong with the folded results."""
    fold.path.unlink(missing_ok=True)
    fold.path.write_bytes(case.model({}).SerializeToString())
    with reading(fold.ctx, fold.path) as program:
        fold_program(program, arena.FoldPolicy(force={"DequantizeLinear"}))
        for output, array in zip(program.main.outputs, expected, strict=True):
            if output.data is None:
                return "left"
            if not is_close(read(output.data), array):
                operands = [x.array for x in case.named.values()]
                return f"{case} of {operands}: gives {array}, and folded {read(output.data)}"
            if isinstance(output.data, arena.Blob) and not key(output.data):
                return f"{case}: its recipe has no key"
    return "right"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("effort", EFFORTS[1:])
def test_a_folded_value_is_onnxruntimes(fold, witness, way, effort):
    verdicts = []
    for name in (name for name in RECIPES if "." not in name):
        opsets = [opset for group in versions(name) for opset in group]
        for case, _ in witness.cases(name, opsets, effort):
            unshaped = dict.fromkeys(vary(case).named)
            if expected := witness.run(case.model(unshaped), case.feeds(unshaped)):
                verdicts.append(verdict(fold, case, expected))
    faults = [each for each in verdicts if each not in ("right", "left")]
    assert not faults, "\n".join(faults[:20])
    assert verdicts.count("right") > 0.8 * len(verdicts)
