"""Nodes of attention, and of what onnxruntime's optimiser puts around it."""

from tests.differential.recipes import recipe


@recipe("Attention")
def _attention(g):
    batch, queries, keys, past, width, value_width, shared = g.numbers(7, 1, 3)
    heads = shared * g.randint(1, 2)
    shapes = [heads, queries, width], [shared, keys, width], [shared, keys, value_width]
    options = {}
    if g.chance(0.5):
        shapes = [[length, count * size] for count, length, size in shapes]
        options = {"q_num_heads": heads, "kv_num_heads": shared}
    if g.chance(0.5):
        options["past_key"] = g.data([batch, shared, past, width])
        options["past_value"] = g.data([batch, shared, past, value_width])
        options["outputs"] = g.randint(3, 4)
    return g.node(*(g.data([batch, *shape]) for shape in shapes), **options)


@recipe("RotaryEmbedding")
@recipe("RotaryEmbedding", "com.microsoft")
def _rotary_embedding(g):
    batch, heads, length, half = g.numbers(4, 1, 3)
    is_flat = g.chance(0.5)
    x = g.data([batch, length, heads * 2 * half] if is_flat else [batch, heads, length, 2 * half])
    caches, positions = [g.data([4, half]), g.data([4, half])], g.data([batch, length], "i8")
    operands = [positions, *caches] if g.domain else [*caches, positions]
    return g.node(x, *operands, num_heads=heads if is_flat and not g.domain else None)


@recipe("Attention", "com.microsoft")
def _attention_with_projections(g):
    batch, length, past, width, heads, size, value_size = g.numbers(7, 1, 3)
    has_past = g.chance(0.4)
    sizes = None if has_past else g.maybe([heads * size, heads * size, heads * value_size])
    columns = sum(sizes or [3 * heads * size])
    operands = [g.data([batch, length, width]), g.data([width, columns]), g.data([columns]), None]
    operands.append(g.data([2, batch, heads, past, size]) if has_past else None)
    return g.node(*operands, num_heads=heads, qkv_hidden_sizes=sizes, outputs=1 + has_past)


@recipe("MultiHeadAttention", "com.microsoft")
def _multi_head_attention(g):
    batch, queries, keys, past, heads, size, value_size = g.numbers(7, 1, 3)
    operands, outputs = [g.data([batch, queries, heads * size])], 1
    if g.chance(0.25):
        operands += [g.data([batch, heads, keys, last]) for last in (size, value_size)]
    else:
        operands += [g.data([batch, keys, heads * last]) for last in (size, value_size)]
        outputs = g.choice([1, 3])
        if g.chance(0.5):
            operands += [None] * 3 + [g.data([batch, heads, past, size]) for _ in range(2)]
    return g.node(*operands, num_heads=heads, outputs=outputs)


@recipe("GroupQueryAttention", "com.microsoft")
def _group_query_attention(g):
    (length, shared), past, size = g.numbers(2, 1, 3), g.randint(0, 3), g.choice([8, 16])
    batch, heads = 1 if past and length > 1 else g.randint(1, 2), shared * g.randint(1, 2)
    counts = g.choice([[heads, shared, shared], [heads + 2 * shared, None, None]])
    operands = [count and g.data([batch, length, count * size]) for count in counts]
    room = g.choice([past, past, past + length + 2])  # A cache may be allocated ahead.
    is_cached = past or g.chance(0.7)
    operands += [g.data([batch, shared, room, size]) if is_cached else None for _ in range(2)]
    last = g.data([batch], "i4", past + length - 1, past + length - 1)
    total = g.argument(g.choice([past + length, [past + length]]), "i4")
    return g.node(*operands, last, total, num_heads=heads, kv_num_heads=shared, outputs=3)


@recipe("EmbedLayerNormalization", "com.microsoft")
def _embed_layer_normalization(g):
    batch, length, width = g.numbers(3, 1, 3)
    tokens = [g.data([batch, length], "i4") for _ in range(2)]
    tables = [g.data([4, width]) for _ in range(3)]
    return g.node(*tokens, *tables, g.data([width]), g.data([width]), outputs=g.randint(2, 3))
