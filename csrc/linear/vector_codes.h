/* Products of rounded rows with codes. See vector.h for who includes this. */
#pragma once

#include "linear/vector_floats.h"

INLINE Ints splat_codes(const int8_t *four) {
    int32_t word;
    memcpy(&word, four, sizeof word);
    return (Ints){0} + word;
}

/* The weights for one half of the 8 inputs from `k` on: their first 4, or at 4 bits the even ones.
 */
INLINE Weights weights_at(int bits, const char *values, int64_t k, int half) {
    if (bits == 8) return as_weights(bits, (Ints)load(values + k * ARENA_PANEL + half * LINE));
    return as_weights(bits, (Ints)load(values + k * ARENA_PANEL / 2) >> 4 * half & 0x0f0f0f0f);
}

/* The integer sums of one group fill the registers, so the float sums stay in the cache: a load and
 * a store for every eight dot products. With a branch in between, compilers spill them. */
INLINE void multiply_groups(int rows, int size, int bits, bool has_zero_points, const Tile *tile,
                            int v0, Ahead *ahead) {
    const int vectors = rounded_vectors(bits);
    const Strip *strip = tile->strip;
    const Group *groups = group_at(tile->rounded, tile->row, tile->first);
    const char *values[STRIP_VECTORS];
    EACH(v, vectors) values[v] = values_of(ARENA_UINT8, strip, v0 + v);
    float *sums = tile->sums + v0 * LANES;
    if (!tile->adds)
        EACH(r, rows) EACH(v, vectors) store(sums + r * STRIP + v * LANES, (Floats){0});

    for (int64_t k = tile->first, end = k + tile->count; k < end; k += size, groups += TILE_ROWS) {
        const int64_t block = k >> strip->block_bits;
        if (v0 % PANEL_VECTORS == 0) ask(ahead, vectors < PANEL_VECTORS ? PANEL_VECTORS : vectors);
        Floats scales[TILE_VECTORS];
        Ints dots[TILE_ROWS][TILE_VECTORS], zeros[TILE_VECTORS];
        EACH(v, vectors) scales[v] = scales_of(strip, v0 + v, block);
        if (has_zero_points) {
            EACH(v, vectors) zeros[v] = centre(bits) - zero_points_of(bits, strip, v0 + v, block);
            __asm__("" : "+m"(zeros));
        } else {
            EACH(v, vectors) zeros[v] = (Ints){0} + (centre(bits) - (1 << (bits - 1)));
        }
        __asm__("" : "+m"(scales), "+r"(sums)); /* These wait in memory, and only there. */

        EACH(r, rows)
        EACH(v, vectors) dots[r][v] = has_short_dots(bits) ? (Ints){0} : zeros[v] * groups[r].sum;
        EACH(i, size / 4) {
            Weights weights[TILE_VECTORS];
            EACH(v, vectors) weights[v] = weights_at(bits, values[v], k + i / 2 * 8, i % 2);
            EACH(r, rows) {
                const Ints four = splat_codes(groups[r].codes + 4 * i);
                EACH(v, vectors) dots[r][v] = add_dots(bits, dots[r][v], weights[v], four);
            }
        }
        EACH(r, rows) EACH(v, vectors) {
            if (has_short_dots(bits))
                dots[r][v] = whole_dots(bits, dots[r][v]) + zeros[v] * groups[r].sum;
            float *sum = sums + r * STRIP + v * LANES;
            store(sum, fused(as_floats(dots[r][v]), groups[r].scale * scales[v], load(sum)));
        }
    }
}

/* One row waits for memory, which is fastest when it is read in order: a panel at a time. */
INLINE void multiply_rounded_row(int size, int bits, const Tile *tile) {
    const Strip *strip = tile->strip;
    const bool is_non_temporal = tile->ahead.is_non_temporal,
               has_zero_points = strip->zero_points[0];
    const int scale_bytes = ARENA_PANEL * bits_of(strip->scale_format) / 8;
    for (int panel = 0; panel < strip->panels; panel++) {
        const Group *group = group_at(tile->rounded, tile->row, tile->first);
        const char *values = strip->values[panel];
        float *to = tile->sums + panel * ARENA_PANEL;
        Floats sums[PANEL_VECTORS];
        EACH(v, PANEL_VECTORS) sums[v] = tile->adds ? load(to + v * LANES) : (Floats){0};
        for (int64_t k = tile->first, end = k + tile->count; k < end;
             k += size, group += TILE_ROWS) {
            const int64_t block = k >> strip->block_bits;
            const char *later = values + k * bits * 2 + ROW_AHEAD;
            EACH(i, size * bits / 32) prefetch_line(later + i * LINE, is_non_temporal);
            prefetch_line(strip->scales[panel] + block * scale_bytes + ROW_AHEAD / 8,
                          is_non_temporal);
            /* The address of a page takes longer to find than a line. */
            prefetch_line((const char *)((uintptr_t)(later + 3 * ROW_AHEAD) & -(uintptr_t)4096),
                          is_non_temporal);
            Ints dots[2][STRIP_VECTORS]; /* two chains, each half as long */
            EACH(half, 2) EACH(v, PANEL_VECTORS) dots[half][v] = (Ints){0};
            EACH(i, size / 8) EACH(half, 2) EACH(v, PANEL_VECTORS) {
                const Weights weights = weights_at(bits, values + v * LANES * 4, k + 8 * i, half);
                const Ints four = splat_codes(group->codes + 8 * i + 4 * half);
                dots[half][v] = add_dots(bits, dots[half][v], weights, four);
            }
            EACH(v, PANEL_VECTORS) {
                const int in_strip = panel * PANEL_VECTORS + v;
                Ints dot = whole_dots(bits, dots[0][v]) + whole_dots(bits, dots[1][v]);
                if (has_zero_points)
                    dot +=
                        (centre(bits) - zero_points_of(bits, strip, in_strip, block)) * group->sum;
                else
                    dot += (centre(bits) - (1 << (bits - 1))) * group->sum;
                sums[v] = fused(as_floats(dot), group->scale * scales_of(strip, in_strip, block),
                                sums[v]);
            }
        }
        EACH(v, PANEL_VECTORS) store(to + v * LANES, sums[v]);
    }
}

/* To keep the code small, a tile may compute more rows than it has. Their memory exists. */
INLINE void multiply_rounded_at(int bits, const Tile *tile) {
    const bool has_whole_groups = 1 << tile->rounded->group_bits == GROUP;
    if (tile->rows == 1) {
        if (has_whole_groups)
            multiply_rounded_row(GROUP, bits, tile);
        else
            multiply_rounded_row(GROUP / 2, bits, tile);
        return;
    }
    Ahead ahead = tile->ahead;
    for (int v = 0; v < tile->strip->panels * PANEL_VECTORS; v += rounded_vectors(bits)) {
        if (!has_whole_groups)
            multiply_groups(TILE_ROWS, GROUP / 2, bits, true, tile, v, &ahead);
        else if (tile->strip->zero_points[0])
            multiply_groups(TILE_ROWS, GROUP, bits, true, tile, v, &ahead);
        else if (tile->rows > 4)
            multiply_groups(TILE_ROWS, GROUP, bits, false, tile, v, &ahead);
        else if (tile->rows > 2)
            multiply_groups(4, GROUP, bits, false, tile, v, &ahead);
        else
            multiply_groups(2, GROUP, bits, false, tile, v, &ahead);
    }
}

STEP void multiply_rounded(const Tile *tile) {
    if (tile->strip->format == ARENA_UINT8)
        multiply_rounded_at(8, tile);
    else
        multiply_rounded_at(4, tile);
}

INLINE void add_outliers_at(int bits, const Tile *tile) {
    const Strip *strip = tile->strip;
    const Rounded *rounded = tile->rounded;
    for (int row = 0; row < tile->rows; row++) {
        const Outlier *outlier = rounded->outliers + (tile->row + row) * most_outliers(rounded);
        for (int32_t left = rounded->outlier_counts[tile->row + row]; left; left--, outlier++) {
            const int64_t input = outlier->input, block = input >> strip->block_bits;
            const Floats factor = splat(outlier->value);
            Floats weights[STRIP_VECTORS];
            EACH(v, STRIP_VECTORS)
            weights[v] =
                dequantize(bits, values_of(ARENA_UINT8, strip, v), input,
                           zero_points_of(bits, strip, v, block), scales_of(strip, v, block));
            float *sums = tile->sums + row * STRIP;
            EACH(v, STRIP_VECTORS)
            store(sums + v * LANES, fused(factor, weights[v], load(sums + v * LANES)));
        }
    }
}

STEP void add_outliers(const Tile *tile) {
    if (tile->strip->format == ARENA_UINT8)
        add_outliers_at(8, tile);
    else
        add_outliers_at(4, tile);
}
