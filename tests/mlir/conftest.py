import importlib

import numpy as np
import pytest

import arena
from tests.mlir.modules import assert_same_bits, folded_both_ways, new_context


@pytest.fixture(params=["iree.compiler.ir", "jaxlib.mlir.ir"])
def ir(request):
    """Each build of the bindings, inside a fresh MLIR context."""
    yield from _inside_context(request.param)


@pytest.fixture
def iree():
    yield from _inside_context("iree.compiler.ir")


@pytest.fixture
def like_stablehlo(ctx, ir):
    from jaxlib.mlir import ir as reference
    from jaxlib.mlir.dialects import stablehlo

    def compare(text, result, *operands, rtol=0):
        text = text if text.startswith('"') else f"stablehlo.{text}"
        ours, dense = folded_both_ways(ctx, ir, text, result, operands, "stablehlo")
        with new_context(reference):
            (value,) = stablehlo.eval_module(reference.Module.parse(str(dense)), [])
            expected = arena.mlir.blob(ctx, value).numpy()
        if rtol:
            np.testing.assert_allclose(ours, expected, rtol=rtol, strict=True)
        else:
            assert_same_bits(ours, expected)

    return compare


def _inside_context(name):
    ir = importlib.import_module(name)
    with new_context(ir), ir.Location.unknown():
        yield ir
