"""How to make a node of each operator that onnxruntime is likely to run."""

import math

import numpy as np
import onnx

from tests.differential.cases import EXTREMES

RECIPES = {}


def recipe(names, domain=""):
    def register(function):
        RECIPES.update({f"{domain}.{name}".lstrip("."): function for name in names.split()})
        return function

    return register


def _type(g):
    if g.op in ("And", "Not", "Or", "Xor"):
        return "?"
    return "u4" if g.op.startswith("Bit") else "f4"


@recipe("""Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg NonZero Not Reciprocal Relu
    Round Selu Shrink Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu Bernoulli RandomNormalLike RandomUniformLike""")
@recipe("FastGelu Gelu QuickGelu", "com.microsoft")
def _unary(g):
    return g.node(g.data(g.shape(), _type(g)))


@recipe("""Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Xor""")
def _broadcasting(g):
    shape = g.shape()
    count = g.randint(1, 3) if g.op in ("Max", "Mean", "Min", "Sum") else 2
    dtype = "i4" if g.op in ("Equal", "Mod") else _type(g)
    return g.node(*(g.data(g.broadcastable(shape), dtype) for _ in range(count)), direction="LEFT")


@recipe("Where")
def _where(g):
    shape = g.shape()
    return g.node(*(g.data(g.broadcastable(shape), dtype, 0) for dtype in ("?", "f4", "f4")))


@recipe("Cast CastLike BitCast")
def _cast(g):
    return g.node(g.data(g.shape()), to=g.choice([1, 6, 7, 9]), target_type=g.data(g.shape(), "i4"))


@recipe("Clip Dropout")
def _scalar_options(g):
    low, ratio = (g.maybe(g.argument(0.5, "f4")) for _ in range(2))
    return g.node(g.data(g.shape()), min=low, ratio=ratio, outputs=g.randint(1, 2))


@recipe("ArgMax ArgMin Flatten Hardmax LogSoftmax LpNormalization Softmax Unique")
def _along_an_axis(g):
    shape = g.shape()
    axis = g.maybe(g.axis(len(shape) + (g.op == "Flatten")), 0.8)
    return g.node(g.data(shape), axis=axis, keepdims=g.flag(), outputs=g.randint(1, 4))


@recipe("CumProd CumSum")
def _running(g):
    shape = g.shape(1)
    return g.node(g.data(shape), g.argument(g.axis(len(shape))), reverse=g.flag())


@recipe("""MeanVarianceNormalization ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
    ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare""")
def _reduce(g):
    shape = g.shape()
    axes = g.maybe(g.argument(g.axes(len(shape))), 0.8)
    return g.node(g.data(shape), axes=axes, keepdims=g.flag(), noop_with_empty_axes=g.flag())


@recipe("Shape")
def _shape(g):
    start, end = (g.maybe(g.randint(-6, 6)) for _ in range(2))
    return g.node(g.data(g.shape()), start=start, end=end)


@recipe("Reshape")
def _reshape(g):
    shape = g.shape()
    kept = g.randint(0, len(shape))
    rest = g.sample(shape[kept:], len(shape) - kept)
    target = [g.choice([0, length]) for length in shape[:kept]]
    target += g.choice([rest, [math.prod(rest)], [1, *rest]])
    if target and g.chance(0.5):
        target[g.randrange(len(target))] = -1
    return g.node(g.data(shape), g.argument(target), allowzero=g.maybe(1, 0.3))


@recipe("Squeeze")
def _squeeze(g):
    shape = g.shape()
    axes = g.maybe(g.axes(len(shape)), 0.8)
    for axis in axes or ():
        shape[axis] = 1
    return g.node(g.data(shape), axes=g.argument(axes))


@recipe("Unsqueeze")
def _unsqueeze(g):
    rank = g.randint(1, 5)
    axes = g.axes(rank)
    return g.node(g.data([g.length() for _ in range(rank - len(axes))]), axes=g.argument(axes))


@recipe("Transpose")
def _transpose(g):
    shape = g.shape()
    return g.node(g.data(shape), perm=g.maybe(g.sample(range(len(shape)), len(shape)), 0.8))


@recipe("Concat")
def _concat(g):
    shape, parts = g.shape(1), []
    axis = g.axis(len(shape))
    for _ in range(g.randint(1, 3)):
        shape[axis] = g.length()
        parts.append(g.data(shape if g.chance(0.9) else [g.choice([0, 1, 2]) for _ in shape]))
    return g.node(*parts, axis=axis)


@recipe("Split")
def _split(g):
    shape, parts = g.shape(1), g.shape(1, 3)
    axis, is_given = g.axis(len(shape)), g.chance(0.5)
    shape[axis] = sum(parts) if is_given or g.chance(0.5) else len(parts) * g.length()
    how = {"split": g.argument(parts)} if is_given else {"num_outputs": len(parts)}
    return g.node(g.data(shape), axis=axis, outputs=len(parts), **how)


@recipe("Slice")
def _slice(g):
    shape, dtype = g.shape(1), g.choice(["i8", "i8", "i4"])
    axes = g.axes(len(shape), 1)
    extremes = [x for x in EXTREMES if np.iinfo(dtype).min <= x <= np.iinfo(dtype).max]

    def pick(usual, odd):
        return g.argument([g.choice(extremes if g.chance(odd) else usual) for _ in axes], dtype)

    return g.node(
        g.data(shape),
        starts=pick([0] * 8 + [*range(-8, 9)], 0.1),
        ends=pick(range(-8, 9), 0.4),
        axes=g.maybe(g.argument(axes, dtype), 0.8),
        steps=g.maybe(pick([1, 1, 1, -1, -1, 2, -2, 3], 0.05)),
    )


@recipe("Expand")
def _expand(g):
    shape = g.shape()
    return g.node(g.data(g.broadcastable(shape)), g.argument(g.broadcastable(shape)))


@recipe("Tile")
def _tile(g):
    shape = g.shape(0, 3)
    return g.node(g.data(shape), g.argument([g.length() for _ in shape]))


@recipe("Pad")
def _pad(g):
    shape = g.shape(1)
    axes = g.maybe(g.axes(len(shape))) if g.opset >= 18 else None
    pads = [g.choice([0, 0, 0, 1, 2, -1, -2]) for _ in 2 * (shape if axes is None else axes)]
    mode = g.choice([None, None, "constant", "reflect", "edge", "wrap"])
    return g.node(g.data(shape), pads=g.argument(pads), axes=g.argument(axes), mode=mode)


@recipe("ConstantOfShape")
def _constant_of_shape(g):
    value = onnx.numpy_helper.from_array(np.ones(1, g.choice(["f4", "i8", "?"])))
    return g.node(g.argument(g.shape()), value=g.maybe(value))


@recipe("RandomNormal RandomUniform")
def _random(g):
    return g.node(shape=g.shape())


@recipe("Multinomial")
def _multinomial(g):
    return g.node(g.data(g.shape(2, 2)), sample_size=g.maybe(g.length()), dtype=g.maybe(7))


@recipe("Range")
def _range(g):
    dtype = g.choice(["i8", "i8", "i4", "i2", "f4", "f8"])
    unit = g.choice([1, 0.1, 0.3]) if dtype[0] == "f" else 1
    ends = g.choice([0, g.randint(-9, 9)]), g.randint(-9, 12), g.choice([1, 1, 1, -1, 2, -3, 5])
    return g.node(*(g.argument(unit * number, dtype) for number in ends))


@recipe("Gather")
def _gather(g):
    shape = g.shape(1)
    axis = g.axis(len(shape))
    indices = g.data(g.shape(0, 2), "i8", -shape[axis], max(shape[axis] - 1, 0))
    indices.is_argument = g.chance(0.5)
    return g.node(g.data(shape), indices, axis=axis)


@recipe("GatherElements Scatter ScatterElements")
def _by_element(g):
    shape = g.shape(1)
    fewer = [g.randint(min(length, 1), length) for length in shape]
    indices = g.data(fewer, "i8", -1, 0)
    return g.node(g.data(shape), indices, updates=g.data(fewer), axis=g.axis(len(shape)))


@recipe("GatherND ScatterND")
def _by_coordinates(g):
    batch = g.shape(0, 1) if g.op == "GatherND" and g.opset >= 12 else []
    indexed, rest, picks = g.shape(1, 2), g.shape(0, 2), g.shape(0, 2)
    indices = g.data([*batch, *picks, len(indexed)], "i8", -1, 0)
    x = g.data(batch + indexed + rest)
    return g.node(x, indices, updates=g.data(picks + rest), batch_dims=len(batch))


@recipe("TensorScatter")
def _tensor_scatter(g):
    batch, heads, length, width = g.shape(4, 4)
    update = g.data([batch, heads, min(length, 2), width])
    return g.node(g.data([batch, heads, length, width]), update)


@recipe("OneHot")
def _one_hot(g):
    shape = g.shape(0, 3)
    depth = g.argument(g.choice([g.length(), [g.length()], 2.5]), g.choice(["i8", "f4"]))
    return g.node(g.data(shape, "i8"), depth, g.data([2]), axis=g.maybe(g.axis(len(shape) + 1)))


@recipe("TopK")
def _top_k(g):
    shape = g.shape(1)
    axis = g.axis(len(shape))
    k = g.randint(0, shape[axis])
    return g.node(g.data(shape), K=g.argument([k]), k=k, axis=axis, outputs=2)


@recipe("Compress")
def _compress(g):
    shape = g.shape(1)
    return g.node(g.data(shape), g.data([g.length()], "?", 0), axis=g.maybe(g.axis(len(shape))))


@recipe("Det EyeLike Trilu")
def _matrices(g):
    rows = g.length()
    batch = [] if g.op == "EyeLike" else g.shape(0, 2)
    x = g.data([*batch, rows, rows if g.op == "Det" else g.length()])
    return g.node(x, k=g.maybe(g.argument(g.randint(-2, 2))))


@recipe("ReverseSequence")
def _reverse_sequence(g):
    shape = g.shape(2)
    return g.node(g.data(shape), g.data([shape[1]], "i8", 0, 1))


def _factors(g):
    batch, (rows, inner, columns) = g.shape(0, 2), g.shape(3, 3)
    a = [*g.broadcastable(batch), rows, inner] if g.chance(0.85) else [inner]
    return a, [*g.broadcastable(batch), inner, columns] if g.chance(0.85) else [inner]


def _scale(g, dtype="u1"):
    return g.data([]), g.data([], dtype)


@recipe("MatMul MatMulInteger")
def _matmul(g):
    return g.node(*(g.data(shape, "f4" if g.op == "MatMul" else "u1") for shape in _factors(g)))


@recipe("FusedMatMul", "com.microsoft")
def _fused_matmul(g):
    operands, flags = [], {}
    for name, shape in zip("AB", _factors(g), strict=True):
        flags[f"trans{name}"], flags[f"transBatch{name}"] = g.flag(), g.maybe(1, 0.2)
        if flags[f"trans{name}"]:
            shape[-2:] = shape[-2:][::-1]
        if flags[f"transBatch{name}"]:
            shape = shape[-2:-1] + shape[:-2] + shape[-1:]
        operands.append(g.data(shape))
    return g.node(*operands, **flags)


@recipe("QLinearMatMul")
@recipe("QLinearAdd QLinearMul", "com.microsoft")
def _quantized_pair(g):
    shape = g.shape()
    a, b = _factors(g) if "Mat" in g.op else (g.broadcastable(shape), g.broadcastable(shape))
    return g.node(g.data(a, "u1"), *_scale(g), g.data(b, "u1"), *_scale(g), *_scale(g))


@recipe("DynamicQuantizeMatMul MatMulIntegerToFloat", "com.microsoft")
def _matmul_to_float(g):
    a, b = _factors(g)
    if g.op == "DynamicQuantizeMatMul":
        return g.node(g.data(a), g.data(b, "u1"), g.data([]))
    return g.node(g.data(a, "u1"), g.data(b, "u1"), g.data([]), g.data([]))


@recipe("Gemm")
def _gemm(g):
    (rows, inner, columns), flip_a, flip_b = g.shape(3, 3), g.flag(), g.flag()
    a = g.data([rows, inner][:: -1 if flip_a else 1])
    b = g.data([inner, columns][:: -1 if flip_b else 1])
    c = g.maybe(g.data(g.broadcastable([rows, columns])), 0.8)
    return g.node(a, b, c, transA=flip_a, transB=flip_b)


@recipe("Einsum")
def _einsum(g):
    lengths, batch = dict(zip("ijkB", g.shape(4, 4), strict=True)), g.maybe(g.shape(0, 2), 0.4)
    terms, operands = [], []
    for _ in range(g.randint(1, 3)):
        letters = g.choices("ijkB", k=g.randint(0, 3))
        shape = [1 if g.chance(0.1) else lengths[letter] for letter in letters]
        if batch is not None:
            at = g.randint(0, len(letters))
            letters.insert(at, "...")
            shape[at:at] = [1 if g.chance(0.2) else length for length in batch]
        terms.append("".join(letters))
        operands.append(g.data(shape))
    used = sorted(set("".join(terms)) - {"."})
    result = g.sample(used, g.randint(0, len(used))) + ["..."] * (batch is not None)
    arrow = " -> " + "".join(g.sample(result, len(result)))
    return g.node(*operands, equation=",".join(terms) + g.choice([arrow, arrow, ""]))


@recipe("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
@recipe("QuantizeLinear DequantizeLinear", "com.microsoft")
def _quantize(g):
    shape, dtype = g.shape(), g.choice(["u1", "i1"])
    if g.op == "DynamicQuantizeLinear":
        return g.node(g.data(shape), outputs=3)
    axis = g.maybe(g.axis(len(shape))) if shape and g.opset >= 13 else None
    each = [] if axis is None else [shape[axis]]
    x = g.data(shape, "f4" if g.op == "QuantizeLinear" else dtype)
    return g.node(x, g.data(each), g.maybe(g.data(each, dtype), 0.8), axis=axis)


@recipe("MatMulNBits", "com.microsoft")
def _matmul_n_bits(g):
    inner, columns, bits = g.choice([5, 16, 32, 40]), g.randint(1, 5), g.choice([4, 8])
    blocks, dtype = -(-inner // 16), g.choice(["f4", "f4", "f2"])
    a, codes = g.data([*g.shape(0, 3), inner], dtype), g.data([columns, blocks, 2 * bits], "u1")
    scales = g.data([columns, blocks], dtype)
    return g.node(a, codes, scales, K=inner, N=columns, bits=bits, block_size=16)


@recipe("GatherBlockQuantized", "com.microsoft")
def _gather_block_quantized(g):
    rows, blocks, bits = g.shape(1, 2), g.randint(1, 2), g.choice([None, 4, 8])
    codes = g.data([*rows, blocks * 2 * (bits or 4)], "u1")
    scales = g.data([*rows, blocks], g.choice(["f4", "f2"]))
    axes = {"gather_axis": g.maybe(0), "quantize_axis": g.choice([None, -1, len(rows)])}
    indices = g.data(g.shape(0, 2), "i8", -1, 0)
    return g.node(codes, indices, scales, bits=bits, block_size=16, **axes)


@recipe("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_normalization(g):
    shape = g.shape(1)
    axis = g.maybe(g.axis(len(shape)))
    scale = g.data(g.choice([shape[-1 if axis is None else axis :], g.broadcastable(shape)]))
    outputs = g.choice([1, 1, 2, 3]) if g.op == "LayerNormalization" else 1
    return g.node(g.data(shape), scale, axis=axis, outputs=outputs)


@recipe("BiasGelu SkipLayerNormalization SkipSimplifiedLayerNormalization", "com.microsoft")
def _with_a_row(g):
    shape = g.shape(2, 3)
    if g.op == "BiasGelu":
        return g.node(g.data(shape), g.data(shape[-1:]))
    skip = g.data(g.choice([shape, g.broadcastable(shape)]))
    case = g.node(g.data(shape), skip, g.data(shape[-1:]), outputs=g.choice([1, 4]))
    case.left_out = (1, 2)
    return case


@recipe("BatchNormalization GroupNormalization InstanceNormalization")
def _channel_normalization(g):
    shape, is_batch = g.shape(2), g.op == "BatchNormalization"
    rows = [g.data(shape[1:2]) for _ in range(4 if is_batch else 2)]
    training = g.maybe(1, 0.2) if is_batch and g.opset >= 14 else None
    options = {"num_groups": g.choice([1, shape[1]]), "training_mode": training}
    return g.node(g.data(shape), *rows, outputs=3 if training else 1, **options)


@recipe("GRU LSTM RNN")
def _recurrent(g):
    (steps, batch, width), hidden = g.shape(3, 3), g.randint(1, 3)
    direction = g.choice([None, "forward", "reverse", "bidirectional"])
    rows = [1 + (direction == "bidirectional"), hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[g.op]]
    operands = g.data([steps, batch, width]), g.data([*rows, width]), g.data([*rows, hidden])
    options = {"hidden_size": hidden, "direction": direction, "layout": g.maybe(0)}
    return g.node(*operands, outputs=g.randint(1, 3), **options)


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(g):
    shape = g.shape(2)
    labels = g.data([shape[0], *shape[2:]], "i8", 0, 0)
    reduction = g.choice([None, "none", "none", "sum"])
    return g.node(g.data(shape), labels, reduction=reduction, outputs=g.randint(1, 2))


@recipe("NonMaxSuppression")
def _non_max_suppression(g):
    batch, boxes, classes = g.shape(3, 3)
    most = g.maybe(g.argument([g.length()]), 0.8)
    return g.node(g.data([batch, boxes, 4]), g.data([batch, classes, boxes]), most)
