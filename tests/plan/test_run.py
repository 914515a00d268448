import mmap
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import arena
from arena._graph.shapes.proven import STANDARD
from arena.plan import PlanError, plan
from tests.plan.support import Guarded, assert_same, check, feeds_for, parse, reference, run

BOUNDS = {"batch": (1, 4), "seq": (2, 16)}


@pytest.fixture(scope="module")
def model():
    return parse(
        """(float[batch, seq, 64] x, float[batch, seq, 1] mask) => (float[batch, seq, 64] y) {
            wt = Transpose(w)  h = MatMul(x, wt)  m = Mul(h, mask)  y = Tanh(m) }""",
        w=np.random.default_rng(0).normal(0, 0.1, (64, 64)).astype(np.float32),
    )


@pytest.fixture(scope="module")
def planned(model):
    return plan(model, BOUNDS)


@pytest.mark.parametrize("lengths", [(4, 16), (1, 2), (2, 9)])
def test_the_same_offsets_hold_for_a_smaller_batch(model, planned, lengths):
    feeds = feeds_for(model, **dict(zip(BOUNDS, lengths, strict=True)))
    memory = Guarded(planned.size)
    [y] = planned.run(feeds, memory.buffer, copy=False)
    assert_same([y], reference(model).run(None, feeds))
    assert y.ctypes.data == memory.buffer.ctypes.data + planned.offsets["y"]
    assert memory.intact


def test_outputs_outlive_the_next_run(model, planned):
    with mmap.mmap(-1, planned.size) as buffer:
        feeds = feeds_for(model, batch=4, seq=16)
        first = planned.run(feeds, buffer)
        planned.run(feeds_for(model, batch=3, seq=16), buffer)
    assert_same(first, reference(model).run(None, feeds))


def test_an_output_in_the_buffer_can_be_fed_back(model, planned):
    feeds, buffer = feeds_for(model, batch=4, seq=16), Guarded(planned.size).buffer
    [feeds["x"]] = planned.run(feeds, buffer, copy=False)
    expected = reference(model).run(None, feeds)
    assert_same(planned.run(feeds, buffer), expected)


def test_feeds_may_be_strided_misaligned_or_read_only(model, planned):
    feeds = feeds_for(model, batch=2, seq=3)
    expected = reference(model).run(None, feeds)
    mask = np.frombuffer(b"\0" + feeds["mask"].tobytes(), np.float32, offset=1).reshape(2, 3, 1)
    assert_same(run(planned, {"x": np.asfortranarray(feeds["x"]), "mask": mask}), expected)


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        # Fewer elements than the worst case, but one dimension is past its bound.
        ({"x": ones(5, 2, 64), "mask": ones(5, 2, 1)}, r"'batch' was planned for 1\.\.4"),
        ({"x": ones(1, 1, 64), "mask": ones(1, 1, 1)}, r"'seq' was planned for 2\.\.16"),
        ({"x": ones(1, 2, 64), "mask": ones(2, 2, 1)}, "'batch' is 1 in input 'x'"),
        ({"x": ones(1, 2, 65), "mask": ones(1, 2, 1)}, r"takes \['batch', 'seq', 64\]"),
        ({"x": ones(2, 64), "mask": ones(1, 2, 1)}, r"takes \['batch', 'seq', 64\]"),
        ({"x": np.ones((1, 2, 64)), "mask": ones(1, 2, 1)}, "must be float32, not float64"),
        ({"x": ones(1, 2, 64)}, "'mask' is not fed"),
        ({"x": ones(1, 2, 64), "masc": ones(1, 2, 1)}, "'masc' is not an input"),
    ],
)
def test_a_wrong_feed_is_refused_before_anything_is_written(planned, feeds, message):
    memory = Guarded(planned.size)
    with pytest.raises(PlanError, match=message):
        planned.run(feeds, memory.buffer)
    assert memory.untouched


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda buffer, size: buffer[: size - 1], "the plan needs"),
        (lambda buffer, size: buffer[16:], "aligned to 64"),
        (lambda buffer, size: buffer[::2], "contiguous"),
        (lambda buffer, size: memoryview(buffer).toreadonly(), "writable"),
    ],
)
def test_a_wrong_buffer_is_refused_before_anything_is_written(model, planned, spoil, message):
    memory = Guarded(2 * planned.size)
    with pytest.raises(PlanError, match=message):
        planned.run(feeds_for(model, batch=1, seq=2), spoil(memory.buffer, planned.size))
    assert memory.untouched


def test_a_shape_rule_that_is_wrong_cannot_write_outside_the_buffer(monkeypatch):
    monkeypatch.setitem(STANDARD, "Tile", STANDARD["Relu"])
    model = parse("(float[16] x) => (float[?] y) { y = Tile(x, k) }", k=[50])
    with pytest.raises(PlanError, match="Tile node 'y' failed"):
        run(plan(model, {}), feeds_for(model))


def test_a_limit_that_is_too_small_cannot_write_outside_the_buffer(monkeypatch):
    monkeypatch.setattr("arena.plan._lifetimes.largest", lambda *factors: 16)
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }")
    with pytest.raises(PlanError, match="past its planned size"):
        run(plan(model, {"n": (1, 500)}), feeds_for(model, n=500))


def test_a_failed_kernel_is_named_and_the_plan_still_works():
    model = parse("(float[4] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    planned = plan(model, {})
    with pytest.raises(PlanError, match="Gather node 'y' failed"):
        run(planned, {"x": ones(4), "i": np.array([4])})
    check(model, planned, {"x": ones(4), "i": np.array([3])})


def test_a_reshape_that_does_not_fit_fails_as_in_onnxruntime():
    model = parse("(float[n] x) => (float[?, 2] y) { y = Reshape(x, s) }", s=[-1, 2])
    with pytest.raises(PlanError, match=r"shape \[3\] cannot become"):
        run(plan(model, {"n": (1, 4)}), {"x": ones(3)})


def test_a_default_can_be_overridden_unless_a_shape_rests_on_it():
    text = "(float[2] w, int64[1] k) => (float[?] y) { t = Neg(w)  y = Tile(t, k) }"
    model = parse(text, w=[1.0, 2.0], k=[2])
    planned = plan(model, {})
    check(model, planned, {})
    check(model, planned, {"w": ones(2), "k": np.array([2])})
    with pytest.raises(PlanError, match="rests on the default of 'k'"):
        run(planned, {"k": np.array([3])})


def test_a_model_with_no_intermediates_needs_no_bytes():
    planned = plan(parse("(float[2] x) => (float[2] x, float w, float[2] x) {}", w=3.0), {})
    assert planned.size == 0
    assert [y.tolist() for y in planned.run({"x": ones(2)}, bytearray())] == [[1, 1], 3, [1, 1]]


def test_empty_and_rank_0_tensors_work():
    model = parse("(float[n] x, float k) => (float[n] y, float z) { y = Mul(x, k)  z = Neg(k) }")
    check(model, plan(model, {"n": (0, 3)}), feeds_for(model, n=0))


def test_narrow_types_keep_their_bytes():
    model = parse(
        """(float[n] x) => (bfloat16[n] b, int4[n] q, float[5] d) {
            b = Cast<to=16>(x)  q = QuantizeLinear<output_dtype=22>(x, k)
            d = DequantizeLinear(w, k) }""",
        opset=21,
        k=0.5,
        w=np.array([-8, -1, 0, 3, 7], ml_dtypes.int4),
    )
    planned = plan(model, {"n": (1, 257)})
    b, q, d = run(planned, {"x": np.array([1, -2, 3], np.float32)})
    assert (b.dtype, q.dtype) == (ml_dtypes.bfloat16, ml_dtypes.int4)
    assert (b.tolist(), q.tolist(), d.tolist()) == ([1, -2, 3], [2, -4, 6], [-4, -0.5, 0, 1.5, 3.5])


def test_threads_share_a_plan(model, planned):
    feeds = [feeds_for(model, batch=1 + index % 4, seq=2 + index % 15) for index in range(40)]
    session = reference(model)
    with ThreadPoolExecutor(4) as pool:
        for one, outputs in zip(feeds, pool.map(lambda f: run(planned, f), feeds), strict=True):
            assert_same(outputs, session.run(None, one))


@pytest.mark.parametrize("folded", [False, True])
def test_a_plan_is_a_root_for_its_weights(ctx, tmp_path, model, folded):
    ir.save(model, tmp_path / "model.onnx")
    loaded = arena.onnx.load(ctx, tmp_path / "model.onnx")
    if folded:
        arena.onnx.fold(loaded)
    planned = plan(loaded, BOUNDS)
    assert ("wt" in planned.offsets) != folded
    ctx.gc([planned])
    check(model, planned, feeds_for(model, batch=2, seq=5))


@pytest.mark.parametrize("shape", ["3", "n, 3", "2, n, 3"])
@pytest.mark.parametrize("other_use", ["Neg(x)", "Neg(t)", "Identity(t)", "MatMul(w, t)"])
def test_a_product_with_a_transposed_weight_is_right(shape, other_use):
    nodes = f"t = Transpose(w)  y = MatMul(x, t)  z = {other_use}"
    weight = np.arange(15, dtype=np.float32).reshape(5, 3)
    model = parse(f"(float[{shape}] x) => (float y, float z) {{ {nodes} }}", w=weight)
    planned = plan(model, {"n": (0, 4)} if "n" in shape else {})
    for n in (0, 4):
        check(model, planned, feeds_for(model, n=n))


@pytest.mark.parametrize("index", [[0, 0, 0], [7]], ids=["refused", "failed in a kernel"])
def test_an_error_does_not_keep_the_buffer_from_closing(index):
    model = parse("(int64[n] i) => (float y) { y = Gather(w, i) }", w=[1.0, 2.0])
    planned = plan(model, {"n": (1, 2)})
    with pytest.raises(PlanError), mmap.mmap(-1, planned.size) as buffer:
        planned.run({"i": np.array(index)}, buffer)


def test_lists_take_the_type_of_their_input_unless_that_changes_an_integer():
    model = parse("(float[2] x, int32[1] i) => (float y) { y = Gather(x, i) }")
    planned = plan(model, {})
    assert run(planned, {"x": [0.1, 0.2], "i": [1]})[0] == np.float32(0.2)
    for wrong in ([0.5], [2**32]):
        with pytest.raises(PlanError, match="'i' must be int32"):
            run(planned, {"x": [0.1, 0.2], "i": wrong})


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("kept", [0, 1], ids=["truncated", "overwritten"])
def test_a_file_that_is_written_to_under_a_plan_changes_no_answer(ctx, tmp_path, kept, has_run):
    weight = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    model = parse("(float[2, 512] x) => (float y) { y = MatMul(x, w) }", w=weight)
    ir.save(model, path := tmp_path / "model.onnx")
    planned, feeds = plan(arena.onnx.load(ctx, path), {}), feeds_for(model)
    before = run(planned, feeds) if has_run else None
    path.write_bytes(bytes(kept * path.stat().st_size))
    if has_run:
        assert_same(run(planned, feeds), before)
    else:
        with pytest.raises(arena.FormatError, match="Load it again"):
            run(planned, feeds)


def test_a_data_file_that_onnx_ir_mapped_may_be_overwritten_after_the_first_run(tmp_path, model):
    ir.save(model, tmp_path / "model.onnx", external_data="data")
    planned = plan(ir.load(tmp_path / "model.onnx"), BOUNDS)
    run(planned, feeds := feeds_for(model, batch=1, seq=2))
    (tmp_path / "data").write_bytes(bytes((tmp_path / "data").stat().st_size))
    check(model, planned, feeds)


def test_a_4_bit_product_does_not_round_its_activations():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 256, (8, 1, 16), np.uint8), np.ones((8, 1), np.float32)
    call = "com.microsoft.MatMulNBits<K=32, N=8, bits=4, block_size=32, accuracy_level=4>"
    text = f"(float[2, 32] x) => (float y) {{ y = {call}(x, codes, scales) }}"
    model = parse(text, codes=codes, scales=scales)
    feeds, weight = feeds_for(model), np.stack([codes & 15, codes >> 4], -1).reshape(8, 32) - 8.0
    np.testing.assert_allclose(*run(plan(model, {}), feeds), feeds["x"] @ weight.T, atol=1e-3)
