"""With samples, rounding makes up for its errors, and the report says what is left of them."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import arena
from arena.onnx import quantize
from tests.onnx.builders import X, weights, weights_everywhere, write
from tests.onnx.transforms.support import op_types, outputs, refused

WIDTH = 64


def parsed(text, **arrays):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays.items())
    return proto


def matrices(count, width=WIDTH, dtype="f4"):
    random = np.random.default_rng(count)
    drawn = random.standard_normal((count, width, width)) / width**0.5
    return {f"w{at}": matrix.astype(dtype) for at, matrix in enumerate(drawn)}


def residual(gains, width=WIDTH, batch="n"):
    """Layers that each add their result to the stream, times a gain."""
    steps = (
        f"p{at} = MatMul(x{at}, w{at}) t{at} = Tanh(p{at}) s{at} = Mul(t{at}, g{at})"
        f" x{at + 1} = Add(x{at}, s{at})"
        for at in range(len(gains))
    )
    shape = f"float[{batch}, {width}]"
    text = f"({shape} x) => ({shape} y) {{ x0 = Identity(x) {' '.join(steps)}"
    factors = {f"g{at}": np.array(gain, "f4") for at, gain in enumerate(gains)}
    return parsed(
        f"{text} y = Identity(x{len(gains)}) }}", **matrices(len(gains), width), **factors
    )


def realistic(seed, count=4, rows=32, width=WIDTH):
    """Feeds whose channels go together, as real ones do."""
    random, mixing = np.random.default_rng(seed), weights(99, (6, width)) * 4
    drawn = random.standard_normal((count, rows, 6)) @ mixing
    return [{"x": (x + random.standard_normal(x.shape) / 20).astype("f4")} for x in drawn]


def numbers(output):
    if isinstance(output, list):
        return np.concatenate([*map(numbers, output)])
    return np.ravel([*output.values()] if isinstance(output, dict) else output).astype("f8")


def error_of(model, proto, feeds):
    found, expected = ([outputs(each, feed) for feed in feeds] for each in (model, proto))
    errors = []
    for pair in zip(zip(*found, strict=True), zip(*expected, strict=True), strict=True):
        ours, exact = (numbers([*each]) for each in pair)
        errors.append(np.linalg.norm(ours - exact) / np.linalg.norm(exact))
    return max(errors)


@pytest.fixture
def quantized(load):
    def make(proto, bits=4, **options):
        model = load(proto)
        return model, quantize(model, bits, **options)

    return make


def formats(model):
    tensors = [(each.dtype, each.shape) for each in model.graph.initializers.values()]
    return op_types(model), tensors


@pytest.mark.parametrize("bits, width, block", [(4, 64, 32), (8, 64, 16), (4, 75, 32)])
def test_samples_lower_the_error_on_other_inputs(quantized, bits, width, block):
    proto, samples = residual([0.3] * 4, width), realistic(0, width=width)
    plain, before = quantized(proto, bits, block=block)
    model, report = quantized(proto, bits, block=block, samples=iter(samples))
    unseen = realistic(1, width=width)
    assert error_of(model, proto, unseen) < 0.75 * error_of(plain, proto, unseen)
    assert before.error is None
    assert report.error == pytest.approx(error_of(model, proto, samples), rel=1e-3)
    assert formats(model) == formats(plain)


@pytest.mark.ci
def test_a_wide_matrix_is_rounded_in_spans_and_its_error_is_reported(quantized):
    w = weights(0, (2100, 24))
    proto = parsed("(float[n, 2100] x) => (float[n, 24] y) { y = MatMul(x, w) }", w=w)
    model, report = quantized(proto, samples=realistic(0, width=2100))
    (values,) = outputs(model, {"x": np.eye(2100, dtype="f4")})
    assert report.weights[0].error == pytest.approx(
        np.linalg.norm(values - w) / np.linalg.norm(w), rel=1e-4
    )
    assert report.error < report.weights[0].error / 2


POOR = {
    "one row": realistic(0, 1, 1),
    "zeros": [{"x": np.zeros((8, WIDTH), "f4")}],
    "no rows": [{"x": np.zeros((0, WIDTH), "f4")}],
    "constant": [{"x": np.ones((500, WIDTH), "f4")}],
    "a few rows of noise": [{"x": weights(0, (40, WIDTH))}],
    "another subspace": [{"x": weights(0, (500, 16)) @ weights(1, (16, WIDTH))}],
    "dead channels": [{"x": weights(0, (500, WIDTH)) * (np.arange(WIDTH) < 8)}],
    "huge": [{"x": weights(0, (100, WIDTH)) * 1e30}],
    "infinite": [{"x": np.full((2, WIDTH), np.inf, "f4")}],
}


@pytest.mark.parametrize("name", POOR)
def test_poor_samples_do_no_harm(quantized, name):
    proto, real = residual([0.3] * 4), [{"x": weights(5, (400, WIDTH)) * 5}]
    (plain, before), (model, after) = quantized(proto), quantized(proto, samples=POOR[name])
    assert all(
        new.error <= old.error for new, old in zip(after.weights, before.weights, strict=True)
    )
    assert error_of(model, proto, real) < 1.02 * error_of(plain, proto, real)


GRAPHS = {
    "gemm": "t = Transpose(x) h = Gemm <transA = 1, transB = 1> (t, w0) y = MatMul(h, w1)",
    "shared": "a = MatMul(x, w0) b = MatMul(a, w0) y = MatMul(b, w1)",
    "branches": """
        total = ReduceSum <keepdims = 0> (x) zero = Constant <value = float {0}> ()
        positive = Greater(total, zero)
        h = If(positive) <
            then_branch = a () => (float[n, 64] r) { r = MatMul(x, w0) },
            else_branch = b () => (float[n, 64] r) { q = MatMul(x, w2) r = Neg(q) }>
        y = MatMul(h, w1)""",
    "loop": """
        first = MatMul(x, w0) twice = Constant <value = int64 {2}> ()
        h = Loop(twice, "", first) <body = b (int64 i, bool go, float[n, 64] v)
            => (bool on, float[n, 64] u) { on = Identity(go) m = MatMul(v, w2) u = Add(m, v) }>
        y = MatMul(h, w1)""",
    "sequence": """
        h = MatMul(x, w0) both = SequenceConstruct(h, x) narrow = MatMul(x, w2)
        joined = ConcatFromSequence <axis = 0> (both) g = Concat <axis = 0> (joined, narrow)
        y = MatMul(g, w1)""",
    "bfloat16": """
        h = MatMul(x, w0) short = Cast <to = 16> (x) g = MatMul(h, w2) wide = Cast <to = 1> (short)
        s = Add(g, wide) y = MatMul(s, w1)""",
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.ci
def test_any_graph_can_be_cut_at_every_weight(quantized, monkeypatch, name):
    monkeypatch.setattr("arena.onnx.quantization._stages._PART_BYTES", 1)
    proto = parsed(f"(float[n, 64] x) => (float[m, 64] y) {{ {GRAPHS[name]} }}", **matrices(3))
    samples = [{"x": sign * feed["x"]} for feed in realistic(0, 2) for sign in (1, -1)]
    model, report = quantized(proto, samples=samples)
    assert report.error == pytest.approx(error_of(model, proto, samples), rel=1e-3)
    assert report.error < 0.95 * error_of(quantized(proto)[0], proto, samples)
    model, _ = quantized(proto, samples=samples, tolerance=0.02)
    assert error_of(model, proto, samples) <= 0.02


def test_weights_in_functions_and_constants_are_held_to_the_tolerance(quantized):
    model, report = quantized(weights_everywhere(), samples=[X], tolerance=0.03)
    assert report.error == pytest.approx(error_of(model, weights_everywhere(), [X]), rel=1e-3)
    assert 0 < report.error <= 0.03


@pytest.mark.parametrize(
    "kind, step",
    [
        ("seq(float[n, 64])", "SequenceConstruct(b, a)"),
        ("seq(map(int64, float))", f"ai.onnx.ml.ZipMap <classlabels_int64s = {[*range(64)]}> (b)"),
    ],
    ids=["sequence", "maps"],
)
def test_floats_in_a_sequence_are_held_to_the_tolerance(quantized, kind, step):
    steps = f"a = MatMul(x, w0) b = MatMul(a, w1) y = {step} z = Neg(x)"
    proto = parsed(f"(float[n, 64] x) => ({kind} y, float[n, 64] z) {{ {steps} }}", **matrices(2))
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    model, report = quantized(proto, samples=realistic(0), tolerance=0.02)
    assert 0.02 >= report.error == pytest.approx(error_of(model, proto, realistic(0)), rel=1e-3)


def test_float16_holds_a_tolerance_of_zero(quantized):
    steps = "a = MatMul(x, w0) b = Add(a, x) y = MatMul(b, w1)"
    proto = parsed(
        f"(float16[n, 64] x) => (float16[n, 64] y) {{ {steps} }}", **matrices(2, 64, "f2")
    )
    samples = [{"x": realistic(0)[0]["x"].astype("f2")}]
    model, report = quantized(proto, samples=samples, tolerance=0)
    assert report.error == error_of(model, proto, samples) == 0


def test_float16_and_a_tied_table(quantized):
    text = """(int64[n] ids) => (float16[n, 64] y) {
        h = Gather(w0, ids) g = MatMul(h, w1) y = Gemm <transB = 1> (g, w0) }"""
    proto, samples = parsed(text, **matrices(2, dtype="f2")), [{"ids": np.arange(8)}]
    model, report = quantized(proto, samples=samples)
    assert [weight.bits for weight in report.weights] == [8, 4]
    assert report.error == pytest.approx(error_of(model, proto, samples), rel=0.02)


@pytest.mark.ci
def test_the_tolerance_spends_its_bytes_on_the_weights_that_matter(quantized):
    gains = np.full(30, 0.01)
    gains[[3, 11, 20]] = 0.5
    proto, samples = residual(gains), realistic(0)
    loose = quantized(proto, samples=samples)[1]
    model, report = quantized(proto, samples=samples, tolerance=loose.error / 6)
    assert [at for at, weight in enumerate(report.weights) if weight.bits != 4] == [3, 11, 20, 29]
    assert report.error == pytest.approx(error_of(model, proto, samples), rel=1e-3)
    assert report.error <= loose.error / 6


def test_a_tighter_tolerance_goes_to_eight_bits_and_then_to_floats(quantized, caplog):
    proto, samples = residual([0.5, 0.4, 0.3, 0.2]), realistic(0)
    reports = [quantized(proto, samples=samples, tolerance=each)[1] for each in (1, 4e-3, 1e-3, 0)]
    assert [{weight.bits for weight in report.weights} for report in reports] == [
        {4, 8},
        {8},
        {8, None},
        {None},
    ]
    assert reports[-1].error == 0 and "nothing was quantised" in caplog.text


def test_rejected_trials_leave_no_blob(ctx, load):
    def blobs_added(**options):
        with ctx.speculate():
            model, before = load(residual([0.5] * 4)), ctx.stats()
            quantize(model, **options)
            return ctx.stats().live_blobs - before.live_blobs, ctx.stats().live_bytes

    assert blobs_added(bits=4, samples=realistic(0), tolerance=4e-3) == blobs_added(bits=8)


def test_a_tolerance_that_floats_cannot_hold_is_refused(ctx, load):
    text = "(float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w0) r = RandomNormalLike(h)"
    model = load(parsed(text + " y = Add(h, r) }", **matrices(1)))
    with refused(ctx, model, ValueError, "even with all weights as floats"):
        quantize(model, 4, samples=realistic(0), tolerance=0.01)


@pytest.mark.ci
def test_activations_stay_under_the_budget_and_progress_is_shown(tmp_path):
    proto, seen = residual([0.1] * 20, 128), []
    samples = realistic(0, 12, 1024, 128)
    with arena.Context(budget="4MiB", spill_dir=tmp_path) as ctx:
        model = arena.onnx.load(ctx, write(proto, tmp_path / "in.onnx"))

        def progress(done, total):
            seen.append((done / total, ctx.stats().live_bytes))

        quantize(model, 4, samples=samples, progress=progress)
        assert ctx.stats().peak_resident_bytes <= ctx.budget and ctx.stats().live_bytes < 1000
    shares, sizes = zip(*seen, strict=True)
    assert list(shares) == sorted(shares) and shares[-1] == 1 and len(set(shares)) > 10
    assert ctx.budget < max(sizes) < 1.1 * sum(feed["x"].nbytes for feed in samples)


def reused_buffer(feeds):
    buffer = np.empty_like(feeds[0]["x"])
    for feed in feeds:
        buffer[...] = feed["x"]
        yield {"x": buffer}


@pytest.mark.ci
def test_each_way_to_give_the_same_samples_gives_the_same_bytes(quantized, tmp_path):
    proto, feeds = residual([0.5] * 3, batch=32), realistic(0)
    stack = np.stack([feed["x"] for feed in feeds])
    np.savez(tmp_path / "stacked.npz", x=stack)
    np.savez_compressed(tmp_path / "rows.npz", x=np.asfortranarray(np.vstack(stack), ">f8"))
    np.savez(tmp_path / "unnamed.npz", *stack)
    np.save(tmp_path / "one.npy", stack)
    ways = [*tmp_path.glob("*.np?"), np.load(tmp_path / "stacked.npz"), reused_buffer(feeds)]
    ways += [feeds, [{"x": x.tolist()} for x in stack]]
    models = (quantized(proto, samples=each, tolerance=0.02)[0] for each in ways)
    assert len({ir.to_proto(model).SerializeToString() for model in models}) == 1
    ways[4].close()


ROWS = np.zeros((2, WIDTH), "f4")


@pytest.mark.parametrize(
    "options, error, cause",
    [
        ({"samples": []}, ValueError, "empty"),
        ({"samples": itertools.repeat({})}, ValueError, "over 65,536"),
        ({"samples": [ROWS]}, TypeError, "map input names to arrays, not ndarray"),
        ({"samples": 3}, TypeError, "iterable of feeds"),
        ({"samples": __file__}, arena.FormatError, "np.savez"),
        ({"samples": [{"x": ROWS}, {}]}, ValueError, r"samples\[1\].*lacks the input 'x'"),
        ({"samples": [{"x": ROWS, "label": 1}]}, ValueError, "'label'.*inputs are 'x'"),
        ({"samples": [{"x": ROWS[:, :9]}]}, ValueError, r"\[2, 9\], not \['n', 64\]"),
        ({"samples": [{"x": ROWS[0]}]}, ValueError, "shape"),
        ({"samples": [{"x": ROWS.astype(str)}]}, ValueError, "float32"),
        ({"samples": [{"x": ROWS * np.nan}]}, ValueError, "NaN"),
        ({"tolerance": 0.1}, ValueError, "needs samples"),
        ({"samples": [{"x": ROWS}], "tolerance": -1}, ValueError, "0 or more"),
    ],
)
def test_samples_that_do_not_fit_are_refused_before_any_work(ctx, load, options, error, cause):
    model = load(residual([1]))
    with refused(ctx, model, error, cause):
        quantize(model, 4, progress=lambda *_: pytest.fail("work began"), **options)


@pytest.mark.parametrize("ids, cause", [([0.5], "not those of int64"), ([64], r"samples\[1\]")])
def test_a_bad_index_is_refused(ctx, load, ids, cause):
    model = load(parsed("(int64[n] i) => (float[n, 64] y) { y = Gather(w0, i) }", **matrices(1)))
    with refused(ctx, model, ValueError, cause):
        quantize(model, 4, samples=[{"i": [3]}, {"i": ids}])
