"""Shape rules for attention, and for the forms that onnxruntime's optimiser gives it.

onnxruntime's own inference of these reads a dynamic length as 0, or passes on the old cache's.
"""

from __future__ import annotations

import math

from arena.plan import _sizes as sizes
from arena.plan._graph import DependsOnData, Step
from arena.plan._shapes import Shapes, rule
from arena.plan._spans import Size

_FIRST_WITHOUT_KERNEL = 25  # From this opset on, onnxruntime runs the definition of Attention.


def _in_heads(shape: list[Size], heads: int) -> list[Size]:
    """As batch, heads, length and the width of a head."""
    if len(shape) == 4:
        return shape
    batch, length, width = shape
    return [batch, heads, length, sizes.floor_divide(width, heads)]


def _attend(step: Step, query_heads: int, shared_heads: int, past_input: int) -> Shapes:
    """The result, the keys and values with their cache, and the scores."""
    batch, heads, queries, _ = _in_heads(step.shape(0), query_heads)
    key, value = (_in_heads(step.shape(index), shared_heads) for index in (1, 2))
    if step.op == "Attention" and step.opset >= _FIRST_WITHOUT_KERNEL:
        if len({len(tensor.shape) for tensor in step.operands[:3]}) > 1:
            raise ValueError("its queries, keys and values differ in rank")
        if len(step.shape()) == 3 and key[:3] != value[:3]:  # values are cut like the keys
            rows = sizes.simplify(math.prod(key[:3]))
            value = [*key[:3], sizes.floor_divide(step.operands[2].count, rows)]
    if step.input(past_input):
        key[2] += step.shape(past_input)[2]
        value[2] += step.shape(past_input + 1)[2]
    flat = len(step.shape()) == 3
    return [
        [batch, queries, heads * value[3]] if flat else [batch, heads, queries, value[3]],
        key,
        value,
        [batch, heads, queries, key[2]],
    ]


@rule("Attention")
def _standard(step: Step) -> Shapes:
    return _attend(step, step.attribute("q_num_heads"), step.attribute("kv_num_heads"), 4)


@rule("com.microsoft.MultiHeadAttention")
def _multi_head(step: Step) -> Shapes:
    if not step.input(2) or step.input(8):  # packed operands, or a cache that is allocated ahead
        raise DependsOnData  # which leaves it to onnxruntime's inference
    return _attend(step, step.required("num_heads"), step.required("num_heads"), 6)


@rule("com.microsoft.GroupQueryAttention")
def _grouped(step: Step) -> Shapes:
    (batch, length, width), past, [total] = step.shape(), step.input(3), step.argument(6)
    if past and past.dtype != step.operands[0].dtype:  # a quantised cache
        raise DependsOnData
    heads, shared = step.required("num_heads"), step.required("kv_num_heads")
    is_packed = not step.input(1)
    size = sizes.floor_divide(width, heads + 2 * shared * is_packed)
    # A cache that was allocated ahead keeps its length.
    cache = [batch, shared, sizes.maximum(total, past.shape[2] if past else 0), size]
    return [[batch, length, heads * size], cache, cache, [batch, heads, length, total]]


@rule("com.microsoft.Attention")
def _with_projections(step: Step) -> Shapes:
    if step.flag("past_present_share_buffer"):
        raise DependsOnData
    (batch, length, _), heads = step.shape(), step.required("num_heads")
    *_, width = step.attribute("qkv_hidden_sizes") or [sizes.floor_divide(step.shape(1)[1], 3)]
    total = length + (step.shape(4)[3] if step.input(4) else 0)
    return [[batch, length, width], [2, batch, heads, total, sizes.floor_divide(width, heads)]]


@rule("com.microsoft.EmbedLayerNormalization")
def _embedding(step: Step) -> Shapes:
    (batch, length), (_, width) = step.shape(0), step.shape(2)
    return [[batch, length, width], [batch], [batch, length, width]]


@rule("com.microsoft.SkipLayerNormalization com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_normalization(step: Step) -> Shapes:
    shape = step.shape()
    return [shape, [*shape[:-1], 1], [*shape[:-1], 1], shape]
