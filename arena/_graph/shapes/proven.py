"""The rule of each operator, and the opsets at which the constant folder believes it.

`tests/onnx/fold/test_proven_shapes.py` compares each entry of `STANDARD` and `CONTRIBUTED` with
onnxruntime, on generated nodes of each of its definitions. It fails for one without evidence.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from arena._graph.schemas import schema_of
from arena._graph.shapes import arithmetic, attention, movement, spatial
from arena._graph.shapes.lengths import Rule

OLDEST_OPSET, NEWEST_OPSET = 7, 28


def _each(rule: Rule | None, names: str) -> dict[str, Rule | None]:
    return dict.fromkeys(names.split(), rule)


# None stands for onnx's own inference, which takes longer and follows fewer unknown lengths.
STANDARD: dict[str, Rule | None] = {
    **_each(
        arithmetic.unchanged,
        """Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli BitCast BitwiseNot Cast CastLike Ceil Celu
        Clip Cos Cosh CumProd CumSum DequantizeLinear Dropout Elu Erf Exp EyeLike Floor Gelu
        GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN
        LeakyRelu Log LRN MeanVarianceNormalization Mish Neg Not QuantizeLinear RandomNormalLike
        RandomUniformLike Reciprocal Relu ReverseSequence RotaryEmbedding Round Scatter
        ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan
        Tanh TensorScatter ThresholdedRelu Trilu""",
    ),
    **_each(
        arithmetic.elementwise,
        """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
        LessOrEqual Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor""",
    ),
    **_each(
        arithmetic.reduce,
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare""",
    ),
    **_each(arithmetic.along_an_axis, "Hardmax LogSoftmax LpNormalization Softmax"),
    **_each(arithmetic.arg_reduce, "ArgMax ArgMin"),
    **_each(arithmetic.matmul, "MatMul MatMulInteger QLinearMatMul"),
    **_each(arithmetic.normalization, "BatchNormalization LayerNormalization RMSNormalization"),
    **_each(spatial.conv, "Conv ConvInteger QLinearConv"),
    **_each(spatial.global_pool, "GlobalAveragePool GlobalLpPool GlobalMaxPool"),
    **_each(spatial.pool, "AveragePool LpPool MaxPool"),
    **_each(spatial.resize, "Resize Upsample"),
    **_each(spatial.taper, "BlackmanWindow HammingWindow HannWindow"),
    "AffineGrid": spatial.affine_grid,
    "Attention": attention.standard,
    "CenterCropPad": spatial.center_crop_pad,
    "Col2Im": spatial.col2im,
    "Compress": arithmetic.compress,
    "Concat": movement.concat,
    "ConstantOfShape": movement.constant_of_shape,
    "ConvTranspose": spatial.conv_transpose,
    "DepthToSpace": spatial.depth_to_space,
    "DFT": spatial.dft,
    "DynamicQuantizeLinear": arithmetic.dynamic_quantize,
    "Einsum": arithmetic.einsum,
    "Expand": movement.expand,
    "Flatten": movement.flatten,
    "Gather": movement.gather,
    "GatherElements": movement.gather_elements,
    "GatherND": movement.gather_nd,
    "Gemm": arithmetic.gemm,
    "MaxUnpool": spatial.unpool,
    "MelWeightMatrix": spatial.mel_weight_matrix,
    "NonMaxSuppression": arithmetic.non_max_suppression,
    "NonZero": arithmetic.non_zero,
    "OneHot": movement.one_hot,
    "Pad": movement.pad,
    "Range": arithmetic.range_,
    "Reshape": movement.reshape,
    "Shape": movement.shape,
    "Size": movement.size,
    "Slice": movement.slice_,
    "SpaceToDepth": spatial.space_to_depth,
    "Split": movement.split,
    "Squeeze": movement.squeeze,
    "STFT": spatial.stft,
    "Tile": movement.tile,
    "TopK": arithmetic.top_k,
    "Transpose": movement.transpose,
    "Unique": arithmetic.unique,
    "Unsqueeze": movement.unsqueeze,
    **_each(None, "Det GridSample GRU LSTM MaxRoiPool Multinomial RNN RoiAlign"),
    **_each(None, "RandomNormal RandomUniform"),
}

# Definitions that onnxruntime has no kernel for, by the opset that brought the first of them.
_NO_WITNESS_FROM = {
    **dict.fromkeys(["Bernoulli", "RandomNormalLike", "RandomUniformLike"], 22),
    **dict.fromkeys(["Multinomial", "RandomNormal", "RandomUniform"], 22),
    **dict.fromkeys(["GlobalLpPool", "MaxRoiPool", "RoiAlign"], 22),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], 28),
}


class Contributed(NamedTuple):
    """One of onnxruntime's own operators, which onnx has no schema for."""

    rule: Rule
    typed_as: int  # The input that has the type of the results that the rule gives a shape for.


def _microsoft(names: str, rule: Rule, typed_as: int = 0) -> dict[tuple[str, str], Contributed]:
    return {("com.microsoft", name): Contributed(rule, typed_as) for name in names.split()}


CONTRIBUTED = {
    ("", "SimplifiedLayerNormalization"): Contributed(arithmetic.normalization, typed_as=1),
    **_microsoft("Attention", attention.with_projections),
    **_microsoft("BiasGelu FastGelu Gelu QuickGelu RotaryEmbedding", arithmetic.unchanged),
    **_microsoft("DequantizeLinear", arithmetic.unchanged, typed_as=1),
    **_microsoft("DynamicQuantizeMatMul", arithmetic.matmul),
    **_microsoft("EmbedLayerNormalization", attention.embedding, typed_as=2),
    **_microsoft("FusedConv", spatial.conv),
    **_microsoft("FusedMatMul", arithmetic.fused_matmul),
    **_microsoft("GatherBlockQuantized", movement.gather_block_quantized, typed_as=2),
    **_microsoft("GroupQueryAttention", attention.grouped),
    **_microsoft("MatMulIntegerToFloat", arithmetic.matmul, typed_as=2),
    **_microsoft("MatMulNBits", arithmetic.matmul_n_bits),
    **_microsoft("MultiHeadAttention", attention.multi_head),
    **_microsoft("QLinearAdd QLinearMul", arithmetic.quantized_elementwise),
    **_microsoft("QuantizeLinear", arithmetic.unchanged, typed_as=2),
    **_microsoft("SkipLayerNormalization", arithmetic.skip_normalization),
    **_microsoft("SkipSimplifiedLayerNormalization", arithmetic.skip_normalization),
}

# These serve only a plan, which has the kernel confirm each shape when it runs.
_UNPROVEN: dict[tuple[str, str], Rule] = {
    ("", "DeformConv"): spatial.conv,
    ("", "NegativeLogLikelihoodLoss"): arithmetic.loss,
    ("", "SoftmaxCrossEntropyLoss"): arithmetic.loss,
    ("com.microsoft", "QLinearAveragePool"): spatial.pool,
    ("com.microsoft", "QLinearConcat"): movement.quantized_concat,
}


def rule_of(domain: str, kind: str) -> Rule | None:
    """Whether it is proven or not."""
    if contributed := CONTRIBUTED.get((domain, kind)):
        return contributed.rule
    return _UNPROVEN.get((domain, kind)) or (None if domain else STANDARD.get(kind))


@functools.lru_cache(maxsize=4096)
def is_proven(kind: str, opset: int) -> bool:
    """Whether a standard operator has a definition at `opset` that it has at a tested one."""
    schema, oldest = schema_of(kind, "", opset), schema_of(kind, "", OLDEST_OPSET)
    if kind not in STANDARD or schema is None or schema.deprecated:
        return False
    first = oldest.since_version if oldest else OLDEST_OPSET
    return first <= schema.since_version < _NO_WITNESS_FROM.get(kind, NEWEST_OPSET + 1)
