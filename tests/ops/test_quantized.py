"""Models that come quantised are converted with no loss, or left."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.ops.support import (
    assert_runs_like,
    build,
    large_tensors,
    lowered,
    normal,
    operators,
    session,
)

N, K = 75, 272
IDS = np.array([[0, 74, -1], [-75, 16, 3]])


def random_bytes(*shape, below=256):
    return np.random.default_rng(shape).integers(below, size=shape, dtype=np.uint8)


def product(bits=4, block=32, extras="", level=0, opset=18, dtype="f4", **weights):
    blocks, kind = -(-K // block), {"f4": "float", "f2": "float16"}[dtype]
    form = f"N = {N}, K = {K}, bits = {bits}, block_size = {block}, accuracy_level = {level}"
    text = f"({kind}[n, {K}] x) => ({kind}[n, {N}] y)"
    text += f"{{ y = com.microsoft.MatMulNBits<{form}>(x, codes, scales{extras}) }}"
    usual = {
        "codes": random_bytes(N, blocks, block * bits // 8),
        "scales": normal(N * blocks, dtype=dtype) / 16,
        "zeros": random_bytes(N, -(-blocks * bits // 8)),
        "bias": normal(N, dtype=dtype),
    }
    return build(text, opset, **usual | weights)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [16, 32, 128, 256])
@pytest.mark.parametrize(
    ("extras", "kind"), [("", "Symmetric"), (', zeros, "", bias', "AsymmetricBias")]
)
def test_a_product(tmp_path, bits, block, extras, kind):
    source = product(bits, block, extras)
    model = lowered(source, tmp_path)
    assert operators(model) == [f"MatMul{kind}_v1"]
    assert_runs_like(source, model, {"x": normal(5, K)})


@pytest.mark.parametrize(("opset", "dtype"), [(9, "f4"), (11, "f4"), (11, "f2"), (21, "f2")])
def test_at_other_opsets_and_in_float16(tmp_path, opset, dtype):
    source = product(extras=", zeros", opset=opset, dtype=dtype)
    model = lowered(source, tmp_path)
    assert {*operators(model)} - {"Cast"} == {"MatMulAsymmetric_v1"}
    assert_runs_like(
        source, model, {"x": normal(5, K, dtype=dtype)}, 1e-5 if dtype == "f4" else 3e-3
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_only_the_library_rounds_activations_and_neither_swallows_nan(tmp_path, bits):
    x = normal(5, K)
    x[2, 40] = np.nan
    [exact] = session(product(bits), library=False).run(None, {"x": x})
    model = lowered(product(bits, level=4), tmp_path)
    [fast], [fallback] = (
        session(model, library=each).run(None, {"x": x}) for each in (True, False)
    )
    assert np.isnan(exact[2]).all()
    assert_allclose(fallback, exact, atol=1e-5 * np.nanmax(exact))
    assert_allclose(fast, exact, atol=2e-2 * np.nanmax(exact))
    assert np.nanmax(abs(fast - exact)) > 1e-4 * np.nanmax(exact)


def test_scales_take_two_bytes_only_where_that_is_exact(tmp_path):
    for fits in "f2", "f4":
        model = lowered(product(scales=normal(N * 9, fits=fits)), tmp_path)
        [scales] = [t for t in model.graph.initializer if t.name.endswith("scales")]
        assert len(scales.raw_data) == 80 * 9 * np.dtype(fits).itemsize


def test_equal_codes_keep_their_own_scales(tmp_path):
    call = f"com.microsoft.MatMulNBits<N = {N}, K = 64, bits = 4, block_size = 32>"
    text = f"(float[n, 64] x) => (float[n, {N}] y, float[n, {N}] z)"
    text += f"{{ y = {call}(x, codes, a)  z = {call}(x, codes, b) }}"
    source = build(text, codes=random_bytes(N, 2, 16), a=normal(N, 2), b=normal(N, 2, seed=1))
    model = lowered(source, tmp_path)
    assert operators(model) == ["MatMulSymmetric_v1"] * 2
    assert_runs_like(source, model, {"x": normal(3, 64)})


@pytest.mark.parametrize(
    "source",
    [
        product(bits=2),
        product(extras=", zeros", zeros=normal(N, 9)),
        product(extras=', "", order', order=np.arange(288, dtype="i4") % 9),
        product(scales=normal(N)),
        product(codes=random_bytes(N, 8, 16)),
        product(block=24),
    ],
    ids=["2 bits", "float zero points", "reordered", "few scales", "few codes", "odd block"],
)
def test_what_cannot_be_exact_or_is_malformed_is_left(tmp_path, source):
    assert operators(lowered(source, tmp_path)) == ["MatMulNBits"]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("width", "block"), [(96, 32), (70, 16), (75, 32), (1100, 512)])
@pytest.mark.parametrize("kind", ["uint8 8", "uint8 4", "uint4 4", "int4 4"])
def test_a_gather(tmp_path, kind, width, block, has_zeros):
    name, bits = kind.split()
    if name == "uint8":
        width += width % 2
        blocks = -(-width // block)
        codes = random_bytes(N, width * int(bits) // 8)
        zeros = random_bytes(N, -(-blocks * int(bits) // 8))
    else:
        blocks = -(-width // block)
        codes, zeros = (
            random_bytes(N, length, below=16).astype(getattr(ml_dtypes, name))
            for length in (width, blocks)
        )
    call = f"com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = {block}>"
    text = f"(int64[a, b] ids) => (float[a, b, {width}] y)"
    text += f"{{ y = {call}(codes, ids, scales{', zeros' * has_zeros}) }}"
    source = build(text, 21, codes=codes, scales=normal(N, blocks), zeros=zeros)
    model = lowered(source, tmp_path)
    assert operators(model) in (["GatherSymmetric_v1"], ["GatherAsymmetric_v1"])
    assert_runs_like(source, model, {"ids": IDS}, 0)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [96, 70])
def test_a_table_that_arena_quantised_is_one_set_of_codes(tmp_path, bits, width):
    text = f"""(int64[a, b] ids) => (float[a, b, {width}] rows, float[a, b, {N}] y) {{
        rows = Gather(table, ids)  y = MatMul(rows, head) }}"""
    table = normal(N, width)
    source = build(text, table=table, head=table.T)
    model = lowered(source, tmp_path, bits=bits)
    assert {"GatherSymmetric_v1", "MatMulSymmetric_v1"} <= {*operators(model)}
    assert len(large_tensors(model)) == 1
    assert_runs_like(source, model, {"ids": IDS}, 0.2)
    rows = (session(model, library=each).run(["rows"], {"ids": IDS}) for each in (True, False))
    assert_array_equal(*rows)
