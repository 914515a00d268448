"""A small model cannot ask for much time or memory."""

import numpy as np
import pytest

import arena
from tests.onnx.fold.support import CheckedFold, model, normal

HUGE = 1 << 28
CONSTANTS = {
    "pixel": np.ones((1, 1, 1), "f"),
    "image": np.ones((1, 1, 2, 2), "f"),
    "one": np.ones(1, "f"),
    "integer": np.ones(1, "i8"),
    "nothing": np.ones((0, 1), "i8"),
    "long": [HUGE],
    "square": [HUGE, HUGE],
    "hollow": [HUGE * 4096, 0],
    "corner": [2, 2],
    "origin": [0, 0],
    "depth": HUGE,
    "pair": np.float32([0, 1]),
    "tokens": [1, 1, 1 << 14, 1],
    "column": [1, 1, 1 << 14, 1],
    "row": [1, 1, 1, 1 << 14],
    "vector": [1 << 14],
    "region": np.float32([[0, 0, 2e4, 2e4]]),
    "zero": [0],
    "cancelling": [0, 0, HUGE, 0, 0, -HUGE],
    "bytes": np.ones((1, 1), "u1"),
    "scales": np.ones((1, 1), "f"),
}


@pytest.mark.parametrize(
    "nodes",
    [
        f"y = Conv<pads=[{HUGE},{HUGE}], strides=[{HUGE}]>(pixel, pixel)",
        f"y = ConvInteger<pads=[{HUGE},0], strides=[{HUGE}]>(q, q)",
        f"y = Conv<pads=[{HUGE},0], dilations=[{HUGE}]>(pixel, two)",
        f"y = ConvTranspose<pads=[{HUGE},0], strides=[{HUGE}]>(two, pixel)",
        f'y = MaxPool<kernel_shape=[2], dilations=[{HUGE}], auto_pad="SAME_UPPER">(pixel)',
        f"y = LRN<size={HUGE}>(image)",
        'y = Pad<mode="edge">(pixel, cancelling)',
        "c = Expand(one, square)  t = Trilu(c)  y = Slice(t, origin, corner)",
        "c = Expand(one, hollow)  y = Trilu(c)",
        "c = Expand(integer, long)  y = Reshape(one, c)",
        "c = Expand(integer, long)  y = ReduceSum(one, c)",
        "c = Expand(integer, long)  y = Div(nothing, c)",
        "c = Expand(integer, long)  d = Mod(c, c)  y = Gather(d, zero)",
        "c = Expand(one, long)  d = Cast<to=7>(c)  y = Gather(d, zero)",
        "c = Expand(zero, long)  d = Gather(one, c)  y = Gather(d, zero)",
        "n = Squeeze(zero)  i = Squeeze(integer)  r = Range(n, depth, i)  y = Gather(r, zero)",
        "y = OneHot(nothing, depth, pair)",
        f"y = Split<num_outputs={HUGE}>(pair)",
        "c = Expand(one, long)  h = Cast<to=10>(c)  s = Sign(h)  y = Gather(s, zero)",
        "c = Expand(one, tokens)  y = Attention(c, c, c)",
        'c = Expand(one, column)  y = Resize<mode="linear">(c, "", "", row)',
        'c = Expand(one, vector)  y = Einsum<equation="i,j,i,j->">(c, c, c, c)',
        "y = RoiAlign(image, region, zero)",
        f"y = QuantizeLinear<block_size={HUGE}>(scales, scales, bytes)",
        f"""y = TfIdfVectorizer<mode="TF", min_gram_length=1, max_gram_length=2, ngram_indexes=[0],
            max_skip_count={HUGE * 64}, ngram_counts=[0], pool_int64s=[1]>(zero)""",
    ],
)
def test_a_few_numbers_cannot_ask_for_huge_work(fold, ctx, nodes):
    arrays = CONSTANTS | {"q": np.ones((1, 1, 1), "u1"), "two": np.ones((1, 1, 2), "f")}
    loaded = fold.load(model(f"() => (float[N] y) {{ {nodes} }}", opset=23, **arrays))
    assert {left.reason for left in arena.onnx.fold(loaded).left} & {"work", "undefined"}
    assert ctx.stats().peak_resident_bytes < 1 << 20


@pytest.mark.parametrize(
    "call", ["Unique<axis=0>(rows)", "GRU<hidden_size=1>(steps, gates, gates)"]
)
def test_an_empty_operand_does_not_end_the_process(fold, call):
    arrays = {"rows": normal(4, 0), "steps": normal(3, 0, 1), "gates": normal(1, 3, 1)}
    before = model(f"() => (float[A,B] y) {{ y = {call} }}", **arrays)
    assert [left.reason for left in arena.onnx.fold(fold.load(before)).left] == ["undefined"]


def test_a_string_cannot_double_for_ever(fold):
    nodes = "".join(f"s{i + 1} = StringConcat(s{i}, s{i}) " for i in range(40))
    text = f"() => (bool[1] y) {{ {nodes} y = Equal(s40, s0) }}"
    folded = fold(model(text, opset=20, s0=np.array(["ab"], object)), runs=False)
    assert ("StringConcat", "work") in folded.left


@pytest.mark.parametrize("nodes", ["y = StringConcat(c, c)", "y, n = StringSplit(c)"])
def test_a_long_string_is_not_spelled_out_many_times(fold, nodes):
    text = f"() => (string[N] z) {{ c = Expand(s, many)  {nodes}  z = Gather(y, zero) }}"
    arrays = {"s": np.array(["a " * 2000], object), "many": [100_000], "zero": [0]}
    assert "work" in dict(fold(model(text, opset=20, **arrays), runs=False).left).values()


def test_a_pattern_that_backtracks_is_matched_in_linear_time(fold):
    text = '() => (bool[1] y) { y = RegexFullMatch<pattern="(a+)+b">(s) }'
    assert fold(model(text, opset=20, s=np.array(["a" * 60], object)))["y"].tolist() == [False]


def test_a_tree_with_a_cycle_is_left(fold):
    text = """() => (float[1,1] y) { y = ai.onnx.ml.TreeEnsembleRegressor<
        n_targets=1, nodes_treeids=[0,0], nodes_nodeids=[0,1], nodes_featureids=[0,0],
        nodes_modes=["BRANCH_LEQ","BRANCH_LEQ"], nodes_values=[1.0,1.0],
        nodes_truenodeids=[1,0], nodes_falsenodeids=[1,0]>(w) }"""
    before = model(text, w=normal(1, 1))
    before.opset_import.add(domain="ai.onnx.ml", version=3)
    assert fold(before, runs=False).left == [("TreeEnsembleRegressor", "unsupported")]


def test_many_nodes_share_the_memory_that_one_may_spell_out(fold):
    each = "a{i} = Add(c, k{i})  r{i} = ReduceMax(a{i}) "
    nodes = "".join(each.format(i=i) for i in range(20))
    text = f"""() => (float[1] y) {{
        c = ConstantOfShape(n)  {nodes}  y = Sum({", ".join(f"r{i}" for i in range(20))}) }}"""
    steps = {f"k{i}": np.float32(i + 1) for i in range(20)}
    folded = fold(model(text, n=[3 << 20], **steps), runs=False)
    assert 0 < folded.left.count(("ReduceMax", "work")) < 20


def test_many_endless_loops_share_the_steps_that_two_may_take(fold):
    loop = """y{i} = Loop("", yes, w) <body = b (int64 i, bool go, float c) => (bool go, float d) {{
        d = Neg(c) }}> """
    outputs = ", ".join(f"float y{i}" for i in range(8))
    text = f"() => ({outputs}) {{ {''.join(loop.format(i=i) for i in range(8))} }}"
    report = fold(model(text, yes=True, w=np.float32(1)), runs=False, work=1 << 24).report
    assert ["used up" in left.detail for left in report.left] == [False] * 2 + [True] * 6


def recipe_length(blob):
    seen, to_do = set(), [blob]
    while to_do:
        to_do += {*to_do.pop().operands} - seen
        seen.update(to_do)
    return len(seen)


def test_no_reader_of_a_long_chain_runs_all_of_it(fold):
    nodes = "".join(f"c{i + 1} = Add(c{i}, one) " for i in range(300))
    outputs = ", ".join(f"float[5000] c{i + 1}" for i in range(300))
    loaded = fold.load(
        model(f"() => ({outputs}) {{ {nodes} }}", c0=normal(5000), one=np.float32(1))
    )
    arena.onnx.fold(loaded, arena.FoldPolicy(allowance=1 << 30))
    blobs = [value.const_value.blob for value in loaded.graph.outputs]
    assert max(map(recipe_length, blobs)) < 70
    np.testing.assert_allclose(blobs[-1].numpy(), normal(5000) + 300, rtol=1e-5)


def test_a_chain_with_one_reader_stays_lazy_however_long(tmp_path):
    nodes = "".join(f"c{i + 1} = Neg(c{i}) " for i in range(300))
    before = model(f"() => (float[N] c300) {{ {nodes} }}", c0=normal(300_000))
    with arena.Context(budget="1MiB") as ctx:
        assert CheckedFold(ctx, tmp_path)(before, runs=False).ops == []


def test_a_huge_step_is_not_read_in_endless_arrangements(fold, ctx):
    step = "a{i} = Slice(c{i}, n{i}, end)  b{i} = Slice(c{i}, zero, m{i})  c{j} = Add(a{i}, b{i}) "
    nodes = "".join(step.format(i=i, j=i + 1) for i in range(12))
    text = (
        f"() => (float[1] y) {{ e = Expand(one, end)  c0 = Neg(e)  {nodes} y = Gather(c12, zero) }}"
    )
    bounds = {f"{name}{i}": [sign << i] for i in range(12) for name, sign in (("n", 1), ("m", -1))}
    folded = fold(model(text, one=normal(1), end=[HUGE], zero=[0], **bounds), runs=False)
    assert "work" in dict(folded.left).values()
    assert ctx.stats().peak_resident_bytes < 1 << 20


def test_many_factors_fuse_into_one_product(fold):
    nodes = "".join(f"v{i + 1} = Mul(v{i}, k) " for i in range(50))
    text = f"(float[2,80] x) => (float[2,80] v50) {{ v0 = Gemm(x, w)  {nodes} }}"
    before = model(text, w=normal(80, 80), k=np.float32(1.01))
    arena.onnx.fold(loaded := fold.load(before))
    assert recipe_length(loaded.graph.initializers["w"].const_value.blob) < 5
    assert fold(before).ops == ["Gemm"]
