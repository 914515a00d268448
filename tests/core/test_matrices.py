"""The layouts of docs/layouts.md, and the kernels that read them, against NumPy in doubles."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import arena
from arena._core import ffi, lib
from arena._heap import native
from arena._host import matrices, recipes
from arena._host.matrices import BFLOAT16, FLOAT16, FLOAT32
from arena._lazy import keys

FORMATS = {FLOAT32: lib.ARENA_FLOAT32, BFLOAT16: lib.ARENA_BFLOAT16, FLOAT16: lib.ARENA_FLOAT16}
SHAPES = [(1, 1), (3, 700), (16, 32), (17, 33), (130, 290)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f4")


def pointer(array, kind="char[]"):
    return ffi.NULL if array is None else ffi.from_buffer(kind, array.reshape(-1).view("u1"))


def floats(ctx, weights, dtype=FLOAT32):
    """The fields of an `arena_matrix`, and its weights in doubles."""
    values = matrices.panels(ctx.put(weights), dtype).numpy()
    fields = FORMATS[dtype], *weights.shape, pointer(values)
    return fields, weights.astype(dtype).astype("f8")


def packed(codes, bits):
    if bits == 4:
        codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
        return codes[:, ::2] | codes[:, 1::2] << 4
    return codes


def quantized(ctx, shape, bits, block=32, has_zeros=False, scale_type=FLOAT16, blank=()):
    """The same, from random operands of MatMulNBits. The `blank` inputs have weights of zero."""
    (outputs, inputs), rng = shape, np.random.default_rng([*shape, bits, block])
    blocks = -(-inputs // block)
    codes = rng.integers(0, 2**bits, (outputs, blocks * block), "u1")
    codes[:, blank] = 2 ** (bits - 1)
    zeros = rng.integers(0, 2**bits, (outputs, blocks), "u1") if has_zeros else 2 ** (bits - 1)
    scales = (normal(outputs, blocks) / 2**bits).astype(scale_type)
    stored = matrices.quantized_panels(
        ctx.put(packed(codes, bits).reshape(outputs, blocks, -1)),
        ctx.put(scales.astype("f4").reshape(-1)),
        ctx.put(packed(zeros, bits).reshape(-1)) if has_zeros else None,
        scale_type,
    )
    code_bytes, scale_bytes, zero_bytes = (
        pointer(None if each is None else each.numpy(), "uint8_t[]") for each in stored
    )
    kind = lib.ARENA_UINT8 if bits == 8 else lib.ARENA_UINT4
    fields = kind, *shape, code_bytes, block, FORMATS[scale_type], scale_bytes, zero_bytes
    centred = codes.reshape(outputs, blocks, block) - np.asarray(zeros, "f4")[..., None]
    weights = (centred * scales[..., None].astype("f4")).reshape(outputs, -1)
    return fields, weights[:, :inputs].astype("f8")


def every_format(ctx, shape):
    for dtype in FORMATS:
        yield floats(ctx, normal(*shape), dtype)
    for bits, block in itertools.product((8, 4), matrices.BLOCKS):
        yield quantized(ctx, shape, bits, block, block != 32, FLOAT32 if block == 64 else FLOAT16)


def product(fields, x, *, alpha=1, rounds=False, bias=None, down=None, up=None, scales=None):
    y = np.full((len(x), fields[1]), np.nan, x.dtype)
    rank = 0 if down is None else len(down)
    x, to, bias, *low_rank = (pointer(each, "float[]") for each in (x, y, bias, down, up, scales))
    call = ffi.new("arena_linear *", (fields, len(y), x, to, alpha, bias, rounds, rank, *low_rank))
    lib.arena_linear_run(
        call, ffi.NULL, ffi.new("char[]", lib.arena_linear_scratch(call, ffi.NULL))
    )
    return y


def gather(fields, indices):
    to = np.zeros((len(indices), fields[2]), FLOAT32)
    values = fields, len(indices), pointer(indices), indices.itemsize, pointer(to, "float[]")
    return lib.arena_gather_run(ffi.new("arena_gather *", values), ffi.NULL), to


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_the_stored_bytes_are_those_of_version_one(ctx):
    weights = np.arange(17 * 2, dtype="f4").reshape(17, 2)
    expected = [*range(0, 32, 2), *range(1, 32, 2), 32, *[0] * 15, 33, *[0] * 15]
    assert (
        matrices.panels(ctx.put(weights)).numpy().tobytes() == np.array(expected, "<f4").tobytes()
    )
    codes = ctx.put(np.arange(16, dtype="u1").reshape(2, 1, 8))
    stored = matrices.quantized_panels(codes, ctx.put(np.ones(2, "f4")), None).codes.numpy()
    assert stored.tobytes() == bytes([0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15])
    assert matrices.LAYOUT_VERSION == 1


@pytest.mark.parametrize("shape", SHAPES)
def test_a_product_is_right_in_every_format(ctx, instructions, shape):
    for fields, weights in every_format(ctx, shape):
        for rows in 1, 2, 9:
            x = normal(rows, shape[1])
            assert_allclose(product(fields, x), x @ weights.T, atol=1e-4)
            assert error(product(fields, x, rounds=True), x @ weights.T) < 0.012


@pytest.mark.parametrize("rank", [0, 1, 8, 300])
def test_the_low_rank_term_the_scales_and_the_bias(ctx, instructions, rank):
    fields, weights = quantized(ctx, (83, 70), 4)
    x, bias = normal(8, 70), normal(83, seed=1)
    down, up, scales = normal(rank, 70, seed=1) / 8, normal(rank, 83), normal(83)
    got = product(fields, x, alpha=-0.5, bias=bias, down=down, up=up, scales=scales)
    want = x @ (weights.T + down.T.astype("f8") @ up) * -0.5 * scales + bias
    assert error(got, want) < 1e-6


@pytest.mark.parametrize("rows", [0, 1, 1100])
@pytest.mark.parametrize("shape", [(0, 5), (20, 0), (20, 5)])
def test_any_side_may_be_empty_or_long(ctx, rows, shape):
    fields, weights = floats(ctx, normal(*shape))
    x, bias = normal(rows, shape[1]), normal(shape[0])
    assert_allclose(product(fields, x, bias=bias), x @ weights.T + bias, atol=1e-5)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_cpu(ctx, instructions, rounds):
    x = normal(15, 300) ** 5
    for fields, _ in every_format(ctx, (70, 300)):
        together, chosen = product(fields, x, rounds=rounds), native.instructions_in_use()
        native.use_instructions("reference")
        assert_array_equal(product(fields, x[7:8], rounds=rounds), together[7:8])
        native.use_instructions(chosen)


@pytest.mark.parametrize("size", [30, 1000, 1e6, -1e30])
@pytest.mark.parametrize(
    ("inputs", "large"),
    [(256, [7]), (256, [0, 1, 2, 40, 255]), (256, range(3, 256, 8)), (32, range(8)), (70, [69])],
)
def test_large_activations_do_not_spoil_their_neighbours(ctx, instructions, size, inputs, large):
    fields, weights = quantized(ctx, (64, inputs), 8, blank=list(large))
    x = normal(20, inputs)
    x[:, large] = size
    assert error(product(fields, x, rounds=True), x @ weights.T) < 0.008
    fields, weights = quantized(ctx, (64, inputs), 4, has_zeros=True)
    assert error(product(fields, x, rounds=True), x @ weights.T) < 0.008


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_rounding_follows_the_size_of_the_activations(ctx, instructions, size):
    (fields, weights), x = quantized(ctx, (32, 96), 8), normal(3, 96) * size
    assert error(product(fields, x, rounds=True), x @ weights.T) < 0.008


@pytest.mark.parametrize("bits", [8, 4])
def test_nan_and_infinity_go_through_and_stay_in_their_rows(ctx, instructions, bits):
    (fields, weights), x = quantized(ctx, (40, 100), bits), normal(6, 100)
    x[0, 3], x[1, 99], x[2, 50], x[3], x[4] = np.nan, np.inf, -np.inf, np.nan, 0
    with np.errstate(invalid="ignore"):
        want = (x[:, None] * weights).sum(2)
    assert_allclose(product(fields, x, rounds=True), want, atol=0.1)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_gather_gives_the_exact_weights(ctx, shape):
    indices = np.array([0, shape[0] - 1, -1, -shape[0], shape[0] // 2] * 30)
    for fields, weights in every_format(ctx, shape):
        for index_type in "i8", "i4":
            status, rows = gather(fields, indices.astype(index_type))
            assert status == -1
            assert_array_equal(rows, weights[indices].astype(FLOAT32))


@pytest.mark.parametrize("index", [17, -18, 2**62, -(2**63)])
def test_a_gather_names_an_index_out_of_range_and_writes_nothing(ctx, index):
    status, rows = gather(floats(ctx, normal(17, 4))[0], np.array([1, index, 99]))
    assert status == 1 and not rows.any()


def test_blocks_of_32_take_half_a_bit_more_than_their_codes(ctx):
    codes, scales = ctx.put(np.zeros((64, 4, 16), "u1")), ctx.put(np.ones((64, 4), "f4"))
    stored = matrices.quantized_panels(codes, scales, None, FLOAT16)
    assert stored.codes.nbytes + stored.scales.nbytes == 64 * 128 * 4.5 / 8
    assert matrices.panels(ctx.put(normal(2, 500))).nbytes == 2 * 500 * 4


@pytest.mark.parametrize("outputs", [1000, 1008])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_layout_streams_from_a_file_under_a_small_budget(tmp_path, outputs, is_transposed):
    weights = normal(outputs, 700)
    source = np.ascontiguousarray(weights.T if is_transposed else weights)
    source.tofile(tmp_path / "source")
    with arena.Context("512KiB") as ctx:
        blob = ctx.map_file(tmp_path / "source", "f4", source.shape)
        stored = matrices.panels((blob.T if is_transposed else blob) * 2, BFLOAT16)
        data = b"".join(chunk.tobytes() for chunk in stored.chunks())
    rows = np.frombuffer(data, BFLOAT16).reshape(stored.shape).transpose(0, 2, 1).reshape(-1, 700)
    assert_array_equal(rows[:outputs], (weights * 2).astype(BFLOAT16))


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (1, 9), (37, 9)])
def test_any_part_of_a_layout_can_be_read(ctx, shape):
    weights, width = normal(*shape), min(shape[0], 16)
    padded = np.pad(weights, [(0, -len(weights) % width), (0, 0)])
    expected = padded.reshape(-1, width, shape[1]).mT
    for blob in ctx.put(weights), ctx.put(weights.T.copy()).T:
        for part in np.s_[...], np.s_[-1], np.s_[:, 2:, 3:9], np.s_[..., -1], np.s_[::-1, ::2]:
            assert_array_equal(matrices.panels(blob)[part].numpy(), expected[part])


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_layout_has_a_key_with_no_cpu_in_it(ctx, monkeypatch, dtype):
    monkeypatch.setattr(keys, "_machine", lambda: pytest.fail("the key asked for the machine"))
    weights = ctx.put(normal(20, 64))
    assert recipes.key(matrices.panels(weights.T, dtype))
    codes = ctx.put(np.ones((20, 2, 16), "u1"))
    assert all(
        map(recipes.key, matrices.quantized_panels(codes, weights[:, :2], codes[:, 0, 0], dtype))
    )


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        *((value, BFLOAT16) for value in (-0.0, np.inf, 2.0**100, 2.0**-133)),
        *((value, FLOAT16) for value in (1 + 2**-10, 65504, 1023 * 2**-24)),
        *((value, FLOAT32) for value in (1 + 2**-11, 65600, 1023 * 2**-25, 2.0**-140, np.nan)),
    ],
)
def test_the_last_value_decides_the_narrowest_type(ctx, last, expected):
    weights = np.ones((400, 500), "f4")
    weights[-1, -1] = last
    assert matrices.narrowest_type(ctx.put(weights).T) == expected


def test_the_narrowest_type_is_among_those_asked_for_and_of_the_part_asked_about(ctx):
    weights = ctx.put(np.array([[1, 2.0**100], [2, 0.1]], "f4"))
    assert matrices.narrowest_type(weights[:, 0], among=(FLOAT16,)) == FLOAT16
    assert matrices.narrowest_type(weights[0], among=(FLOAT16,)) == FLOAT32
    assert matrices.narrowest_type(weights[0].broadcast_to((2, 2))) == BFLOAT16


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_widened_values_are_not_read(ctx, dtype):
    widened = ctx.put(normal(4, 6).astype(dtype)).T.astype("f4")[1:]
    assert matrices.narrowest_type(widened, lambda _: pytest.fail("it was read")) == dtype


def test_a_first_look_settles_that_ordinary_values_need_float32(ctx):
    seen = []

    def watch(values, *, out):
        seen.append(values.size)
        out[...] = values

    weights = recipes.Elementwise("watch", 1, watch)(ctx.put(normal(500, 500)), dtype="f4")
    assert matrices.narrowest_type(weights.T) == FLOAT32
    assert sum(seen) <= 2 * 256


def test_the_environment_chooses_the_instruction_set():
    script = "from arena._heap import native; print(native.instructions_in_use())"
    environment = os.environ | {"ARENA_INSTRUCTIONS": "reference"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "reference\n"
