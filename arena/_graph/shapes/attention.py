"""Shape rules for attention, and for the forms that onnxruntime's optimiser gives it.

onnxruntime's own inference of these reads a dynamic length as 0, or passes on the old cache's.
"""

from __future__ import annotations

import math

from arena._graph.ir import Op, Shape, Value
from arena._graph.shapes.algebra import Algebra
from arena._graph.shapes.lengths import Shapes, Unknowable, padded, shape_of, with_lengths

_FIRST_WITHOUT_KERNEL = 25  # From this opset on, onnxruntime runs the definition of Attention.
# The attributes of GroupQueryAttention that do not change how its cache is laid out.
_PLAIN_CACHE = {"causal", "do_rotary", "kv_num_heads", "local_window_size", "num_heads"}
_PLAIN_CACHE |= {"rotary_interleaved", "scale", "smooth_softmax", "softcap"}


def _in_heads(alg: Algebra, x: Value | None, heads: int) -> Shape:
    """As batch, heads, length and the width of a head."""
    if len(shape := shape_of(x)) == 4:
        return shape
    batch, length, width = shape
    return batch, heads, length, alg.floor_divide(width, heads)


def _cached(new: Shape, past: Value | None) -> Shape:
    return with_lengths(new, {2: new[2] + shape_of(past)[2]}) if past else new


def _attended(alg: Algebra, query: Value, queries: Shape, keys: Shape, values: Shape) -> Shapes:
    """The result, the keys and values, and the scores."""
    (batch, heads, length, _), is_flat = queries, len(shape_of(query)) == 3
    result = (batch, length, heads * values[3]) if is_flat else (batch, heads, length, values[3])
    return [result, keys, values, alg.disputed_shape((batch, heads, length, keys[2]))]


def standard(alg: Algebra, op: Op, *inputs: Value | None) -> Shapes:
    query, key, value, _, past_key, past_value = padded(inputs, 6)
    queries = _in_heads(alg, query, op.attrs.get("q_num_heads", 0))
    keys, values = (_in_heads(alg, x, op.attrs.get("kv_num_heads", 0)) for x in (key, value))
    if op.opset >= _FIRST_WITHOUT_KERNEL:
        if len({len(shape_of(x)) for x in (query, key, value)}) > 1:
            raise ValueError("its queries, keys and values differ in rank")
        if len(shape_of(value)) == 3 and keys[:3] != values[:3]:  # They are cut like the keys.
            width = alg.floor_divide(alg.count(value), alg.simplify(math.prod(keys[:3])))
            values = (*keys[:3], alg.disputed(width))
    return _attended(alg, query, queries, _cached(keys, past_key), _cached(values, past_value))


def multi_head(alg: Algebra, op: Op, *inputs: Value | None) -> Shapes:
    query, key, value, _, _, _, past_key, past_value, past_length = padded(inputs, 9)
    if not value:
        raise Unknowable  # It is packed with the queries or the keys.
    queries, keys, values = (_in_heads(alg, x, op.attrs["num_heads"]) for x in (query, key, value))
    shapes = _attended(alg, query, queries, _cached(keys, past_key), _cached(values, past_value))
    is_disputed = len(shape_of(key)) == 4 and not alg.follows_onnxruntime
    return shapes[:1] if past_length or is_disputed else shapes


def grouped(alg: Algebra, op: Op, *inputs: Value | None) -> Shapes:
    query, key, _, past, _, _, wanted = padded(inputs, 7)
    batch, length, width = shape_of(query)
    heads, shared = op.attrs["num_heads"], op.attrs["kv_num_heads"]
    size = alg.floor_divide(width, heads if key else heads + 2 * shared)  # Or all three in one.
    result = batch, length, width if key else heads * size
    is_disputed = set(op.attrs) - _PLAIN_CACHE and not alg.follows_onnxruntime
    if is_disputed or (past and past.dtype != query.dtype):
        return [result]
    [total] = alg.elements(wanted) if wanted and wanted.static_shape is not None else [None]
    if total is None:
        return [result, *[(batch, shared, alg.measured(), size)] * 2]
    # A cache that was allocated ahead keeps its length.
    cache = batch, shared, alg.maximum(total, shape_of(past)[2] if past else 0), size
    return [result, cache, cache, alg.disputed_shape((batch, heads, length, total))]


def with_projections(alg: Algebra, op: Op, *inputs: Value | None) -> Shapes:
    x, weights, _, _, past = padded(inputs, 5)
    (batch, length, _), heads = shape_of(x), op.attrs["num_heads"]
    widths = op.attrs.get("qkv_hidden_sizes")
    width = widths[2] if widths else alg.floor_divide(shape_of(weights)[1], 3)
    if op.attrs.get("past_present_share_buffer") or not alg.follows_onnxruntime:
        return [(batch, length, width)]
    total = length + (shape_of(past)[3] if past else 0)
    return [(batch, length, width), (2, batch, heads, total, alg.floor_divide(width, heads))]


def embedding(alg: Algebra, op: Op, *inputs: Value | None) -> Shapes:
    (batch, length), (_, width) = shape_of(inputs[0]), shape_of(inputs[2])
    result = batch, length, width
    return [result, alg.disputed_shape((batch,)), alg.disputed_shape(result)]
