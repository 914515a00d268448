/* The steps on floats. See vector.h for who includes this. */
#pragma once

#include <math.h>

/* Loops over registers. Unrolled, their arrays never reach memory. */
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0, end_ = (count); i < end_; i++)
#define UNROLLED _Pragma("GCC unroll 4")

enum { PANEL_VECTORS = ARENA_PANEL / LANES, STRIP_VECTORS = STRIP / LANES };

INLINE Floats load(const void *from) {
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

/* With zeros after `count` floats. */
INLINE Floats load_first(const float *from, int64_t count) {
    Floats vector = {0};
    for (int64_t i = 0; i < least(count, LANES); i++) vector[i] = from[i];
    return vector;
}

INLINE void store(void *to, Floats vector) {
    memcpy(to, &vector, sizeof vector);
}

INLINE Floats splat(float value) {
    return value - (Floats){0}; /* + would lose a -0 */
}

INLINE Floats as_floats(Ints values) {
    return __builtin_convertvector(values, Floats);
}

INLINE Floats load_floats(arena_format format, const char *from, int64_t index) {
    if (format == ARENA_FLOAT32) return load(from + index * 4);
    return format == ARENA_FLOAT16 ? load_halves(from + index * 2) : load_bfloats(from + index * 2);
}

/* The functions below read vector `v` of a strip, counted across its panels. */
INLINE Floats scales_of(const Strip *strip, int v, int64_t block) {
    const int64_t index = block * ARENA_PANEL + v % PANEL_VECTORS * LANES;
    const char *scales = strip->scales[v / PANEL_VECTORS];
    return strip->scale_format == ARENA_FLOAT16 ? load_halves(scales + index * 2)
                                                : load(scales + index * 4);
}

INLINE Ints zero_points_of(int bits, const Strip *strip, int v, int64_t block) {
    const uint8_t *panel = strip->zero_points[v / PANEL_VECTORS];
    if (!panel) return (Ints){0} + (1 << (bits - 1));
    const Ints bytes =
        load_bytes(panel + (block * bits >> 3) * ARENA_PANEL + v % PANEL_VECTORS * LANES);
    return bits == 8 ? bytes : bytes >> (int)(block & 1) * 4 & 15;
}

INLINE const char *values_of(arena_format format, const Strip *strip, int v) {
    const int item = has_codes(format) ? 4 : bits_of(format) / 8;
    return strip->values[v / PANEL_VECTORS] + v % PANEL_VECTORS * LANES * item;
}

INLINE Floats dequantize(int bits, const char *codes, int64_t input, Ints zeros, Floats scales) {
    const Ints words = (Ints)load(codes + (input * bits >> 5) * LINE);
    const Ints centred = (words >> (int)(input * bits & 31) & ((1 << bits) - 1)) - zeros;
    return as_floats(centred) * scales;
}

/* The requests that go with one chunk or group of so many vectors. */
INLINE void ask(Ahead *ahead, int vectors) {
    for (int64_t i = ahead->count * vectors / PANEL_VECTORS; i > 0; i--, ahead->next += ahead->step)
        prefetch_line(ahead->next, ahead->is_non_temporal);
}

/* `rows` by `vectors` sums in registers, from vector `v0` on. With no rows, it unpacks. */
INLINE void multiply_block(int rows, int vectors, arena_format format, const Tile *tile, int v0,
                           Ahead *ahead, float *unpacked) {
    const Strip *strip = tile->strip;
    const int bits = bits_of(format);
    const int64_t pitch = format == ARENA_FLOAT32 ? strip->pitch : ARENA_PANEL * bits / 8;
    const int64_t x_pitch = tile->x_pitch, first = tile->first, end = first + tile->count;
    const float *x = tile->x;
    const char *values[STRIP_VECTORS];
    Floats sums[TILE_ROWS][STRIP_VECTORS], weights[STRIP_VECTORS], scales[STRIP_VECTORS];
    Ints zeros[STRIP_VECTORS];
    EACH(v, vectors) values[v] = values_of(format, strip, v0 + v);
    EACH(r, rows) EACH(v, vectors) sums[r][v] = (Floats){0};

    for (int64_t k = first; k < end;) {
        ask(ahead, vectors);
        if (has_codes(format)) {
            EACH(v, vectors) scales[v] = scales_of(strip, v0 + v, k >> strip->block_bits);
            EACH(v, vectors) zeros[v] = zero_points_of(bits, strip, v0 + v, k >> strip->block_bits);
        }
        for (const int64_t stop = least(end, k + CHUNK); k < stop; k++, x++) {
            EACH(v, vectors) {
                weights[v] = has_codes(format) ? dequantize(bits, values[v], k, zeros[v], scales[v])
                                               : load_floats(format, values[v] + k * pitch, 0);
                const int64_t row = (v0 + v) / PANEL_VECTORS * ARENA_RUN + k - first;
                if (!rows)
                    store(unpacked + row * ARENA_PANEL + v % PANEL_VECTORS * LANES, weights[v]);
            }
            EACH(r, rows) {
                const Floats factor = splat(x[r * x_pitch]);
                EACH(v, vectors) sums[r][v] = fused(factor, weights[v], sums[r][v]);
            }
        }
    }
    float *to = tile->sums + v0 * LANES;
    const int64_t to_pitch = tile->sums_pitch;
    if (tile->adds)
        EACH(r, rows) EACH(v, vectors) sums[r][v] += load(to + r * to_pitch + v * LANES);
    EACH(r, rows) EACH(v, vectors) store(to + r * to_pitch + v * LANES, sums[r][v]);
}

INLINE void multiply_strip(int rows, int vectors, arena_format format, const Tile *tile,
                           float *unpacked) {
    Ahead ahead = tile->ahead;
    for (int panel = 0; panel < tile->strip->panels; panel += vectors / PANEL_VECTORS)
        multiply_block(rows, vectors, format, tile, panel * PANEL_VECTORS, &ahead, unpacked);
}

/* Fewer rows leave registers for more chains, which hide each other's latency. */
INLINE int float_vectors(int rows) {
    const int wanted = rows == 1 ? 8 : rows == 2 ? 2 * TILE_VECTORS : TILE_VECTORS;
    return wanted < STRIP_VECTORS ? wanted : STRIP_VECTORS;
}

INLINE void multiply_float32(int rows, const Tile *tile) {
    const int panels = tile->strip->panels, at_once = float_vectors(rows) / PANEL_VECTORS;
    if (at_once > 1 && panels == 1)
        multiply_strip(rows, PANEL_VECTORS, ARENA_FLOAT32, tile, NULL);
    else if (at_once > 2 && panels == 2)
        multiply_strip(rows, 2 * PANEL_VECTORS, ARENA_FLOAT32, tile, NULL);
    else
        multiply_strip(rows, float_vectors(rows), ARENA_FLOAT32, tile, NULL);
}

INLINE void multiply_packed(int rows, const Tile *tile, float *unpacked) {
    const int vectors = rows ? float_vectors(rows) : PANEL_VECTORS;
    switch (tile->strip->format) {
    case ARENA_BFLOAT16: multiply_strip(rows, vectors, ARENA_BFLOAT16, tile, unpacked); break;
    case ARENA_FLOAT16: multiply_strip(rows, vectors, ARENA_FLOAT16, tile, unpacked); break;
    case ARENA_UINT8: multiply_strip(rows, vectors, ARENA_UINT8, tile, unpacked); break;
    default: multiply_strip(rows, vectors, ARENA_UINT4, tile, unpacked);
    }
}

STEP void multiply(const Tile *tile) {
    if (tile->strip->format == ARENA_FLOAT32) {
        switch (tile->rows) { /* each with a constant */
        case 1: multiply_float32(1, tile); break;
        case 2: multiply_float32(2, tile); break;
        case 3: multiply_float32(3, tile); break;
        case 4: multiply_float32(4, tile); break;
        case 5: multiply_float32(5, tile); break;
        default: multiply_float32(TILE_ROWS, tile);
        }
    } else if (tile->rows == 1) {
        multiply_packed(1, tile, NULL);
    } else {
        multiply_packed(PACKED_ROWS, tile, NULL);
    }
}

/* Past the last row, that one is computed again and not stored. */
STEP void multiply_doubles(const Tile *tile) {
    const Strip *strip = tile->strip;
    const int vectors = TILE_VECTORS;
    for (int v0 = 0; v0 < strip->panels * PANEL_VECTORS; v0 += vectors) {
        const float *x[TILE_ROWS];
        Doubles sums[TILE_ROWS][STRIP_VECTORS], weights[STRIP_VECTORS];
        EACH(r, TILE_ROWS) x[r] = tile->x + least(r, tile->rows - 1) * tile->x_pitch;
        EACH(r, TILE_ROWS) EACH(v, vectors) sums[r][v] = (Doubles){0};
        for (int64_t k = 0; k < tile->count; k++) {
            EACH(v, vectors)
            weights[v] = (Doubles)load(values_of(ARENA_FLOAT32, strip, v0 + v) + k * strip->pitch);
            EACH(r, TILE_ROWS) {
                const Doubles factor = double_at(x[r] + 2 * k) - (Doubles){0};
                EACH(v, vectors) sums[r][v] = fused_doubles(factor, weights[v], sums[r][v]);
            }
        }
        EACH(r, TILE_ROWS) EACH(v, vectors) {
            if (r >= tile->rows) continue;
            float *to = tile->sums + r * tile->sums_pitch + (v0 + v) * LANES;
            store(to, (Floats)(tile->adds ? sums[r][v] + (Doubles)load(to) : sums[r][v]));
        }
    }
}

STEP void unpack(const Tile *tile, float *to) {
    multiply_packed(0, tile, to);
}

INLINE void project_onto(int count, const float *x, const float *down, int64_t inputs, float *to) {
    Floats sums[8][PANEL_VECTORS];
    EACH(r, count) EACH(v, PANEL_VECTORS) sums[r][v] = (Floats){0};
    int64_t k = 0;
    for (; k + ARENA_PANEL <= inputs; k += ARENA_PANEL) EACH(v, PANEL_VECTORS)
    EACH(r, count)
    sums[r][v] =
        fused(load(x + k + v * LANES), load(down + r * inputs + k + v * LANES), sums[r][v]);
    EACH(r, count) {
        if (k < inputs) {
            float chains[ARENA_PANEL];
            EACH(v, PANEL_VECTORS) store(chains + v * LANES, sums[r][v]);
            for (int64_t i = k; i < inputs; i++)
                chains[i - k] = fmaf(x[i], down[r * inputs + i], chains[i - k]);
            EACH(v, PANEL_VECTORS) sums[r][v] = load(chains + v * LANES);
        }
        EACH(v, PANEL_VECTORS / 2) sums[r][v] += sums[r][v + PANEL_VECTORS / 2];
        EACH(v, PANEL_VECTORS / 4) sums[r][v] += sums[r][v + PANEL_VECTORS / 4];
        to[r] = add_in_halves(sums[r][0]);
    }
}

STEP void project(const float *x, const float *down, int64_t inputs, int64_t rank, float *to) {
    enum { AT_ONCE = 8 / PANEL_VECTORS };
    int64_t r = 0;
    for (; r + AT_ONCE <= rank; r += AT_ONCE)
        project_onto(AT_ONCE, x, down + r * inputs, inputs, to + r);
    for (; r < rank; r++) project_onto(1, x, down + r * inputs, inputs, to + r);
}

STEP void finish(const Results *given) {
    const Results results = *given;
    for (int64_t row = 0; row < results.rows; row++) {
        const float *sums = results.sums + row * STRIP;
        float *y = results.y + row * results.y_pitch;
        int64_t i = 0;
        for (; i + LANES <= results.columns; i += LANES)
            store(y + i, fused(load(sums + i), load(results.factors + i), load(results.bias + i)));
        for (; i < results.columns; i++) y[i] = fmaf(sums[i], results.factors[i], results.bias[i]);
    }
}
