"""Shape rules for attention, and for the forms that onnxruntime's optimiser gives it."""

from __future__ import annotations

from arena._graph.ir import Dim, Op, Shape, Value, unknown
from arena._graph.shapes.lengths import (
    Unknowable,
    entries,
    product,
    shape_of,
    total,
    with_length,
)

_FIRST_WITHOUT_KERNEL = 25  # From this opset on, onnxruntime runs the definition of Attention.
# The attributes of GroupQueryAttention that do not change how its cache is laid out.
_PLAIN_CACHE = {"causal", "do_rotary", "kv_num_heads", "local_window_size", "num_heads"}
_PLAIN_CACHE |= {"rotary_interleaved", "scale", "smooth_softmax", "softcap"}


def _share(width: Dim, parts: int) -> Dim:
    return width // parts if type(width) is int and parts > 0 else unknown()


def _in_heads(x: Value | None, heads: int) -> Shape:
    """As batch, heads, length and the width of a head."""
    if len(shape := shape_of(x)) == 4:
        return shape
    batch, length, width = shape
    return batch, heads, length, _share(width, heads)


def _attended(query: Value, queries: Shape, values: Shape) -> Shape:
    batch, heads, length, _ = queries
    if len(shape_of(query)) == 4:
        return batch, heads, length, values[3]
    return batch, length, product([heads, values[3]])


def _cached(new: Shape, past: Value | None) -> Shape:
    return with_length(new, 2, total([new[2], shape_of(past)[2] if past else 0]))


def standard(op: Op, query: Value, key: Value, value: Value, *rest: Value | None) -> list[Shape]:
    queries = _in_heads(query, op.attrs.get("q_num_heads", 0))
    keys, values = (_in_heads(x, op.attrs.get("kv_num_heads", 0)) for x in (key, value))
    if op.opset >= _FIRST_WITHOUT_KERNEL:
        if len({len(shape_of(x)) for x in (query, key, value)}) > 1:
            raise Unknowable
        if len(shape_of(value)) == 3 and keys[:3] != values[:3]:
            values = (*keys[:3], unknown())  # They are cut like the keys.
    _, past_key, past_value = (*rest, None, None, None)[:3]
    return [_attended(query, queries, values), _cached(keys, past_key), _cached(values, past_value)]


def multi_head(op: Op, query: Value, *rest: Value | None) -> list[Shape]:
    key, value, _, _, _, past_key, past_value, past_length = (*rest, *[None] * 8)[:8]
    queries, keys, values = (_in_heads(x, op.attrs["num_heads"]) for x in (query, key, value))
    result = _attended(query, queries, values)
    if past_length or len(shape_of(key)) == 4:
        return [result]
    return [result, _cached(keys, past_key), _cached(values, past_value)]


def grouped(op: Op, query: Value, key: Value | None, *rest: Value | None) -> list[Shape]:
    (batch, length, width), (_, past, _, _, wanted) = shape_of(query), rest[:5]
    heads, shared = op.attrs["num_heads"], op.attrs["kv_num_heads"]
    size = _share(width, heads if key else heads + 2 * shared)  # Or all three are packed in one.
    result = batch, length, width if key else product([heads, size])
    if set(op.attrs) - _PLAIN_CACHE or (past and past.dtype != query.dtype):
        return [result]
    [needed], room = entries(wanted) or [None], shape_of(past)[2] if past else 0
    # A cache that was allocated ahead keeps its length.
    cached = max(needed, room) if type(needed) is int and type(room) is int else unknown()
    return [result, *[(batch, shared, cached, size)] * 2]


def with_projections(op: Op, x: Value, weights: Value, *_: Value | None) -> list[Shape]:
    batch, length, _width = shape_of(x)
    widths = op.attrs.get("qkv_hidden_sizes")
    return [(batch, length, total(widths[2:3]) if widths else _share(shape_of(weights)[1], 3))]


def embedding(op: Op, *inputs: Value | None) -> list[Shape]:
    (batch, length), (_, width) = shape_of(inputs[0]), shape_of(inputs[2])
    return [(batch, length, width)]
