/* The steps on rounded activations, for the instruction set of the file that includes this one. */
#pragma once

#include "linear/vector_floats.h"

INLINE Ints magnitudes(Floats values) {
    return (Ints)values & MAGNITUDE;
}

INLINE int64_t count_from(const float *x, int64_t whole, Floats rest, int32_t exponent) {
    const int32_t below = exponent * SMALLEST_NORMAL - 1;
    int64_t count = __builtin_popcount(lanes_above(magnitudes(rest), below));
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < whole; k += LANES) count +=
        __builtin_popcount(lanes_above(magnitudes(load(x + k)), below));
    return count;
}

/* The exponent of the bulk's level, or any lower one that makes no value an outlier either. */
INLINE int32_t level_of(const float *x, int64_t inputs) {
    const int64_t whole = inputs / LANES * LANES;
    const Floats rest = load_first(x + whole, inputs - whole);
    Ints largest = magnitudes(rest);
    int64_t nonzero = __builtin_popcount(lanes_above(largest, SMALLEST_NORMAL - 1));
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < whole; k += LANES) {
        largest = larger(largest, magnitudes(load(x + k)));
        nonzero += __builtin_popcount(lanes_above(magnitudes(load(x + k)), SMALLEST_NORMAL - 1));
    }
    const int64_t bulk = least(nonzero, nonzero / 8 + 8);
    const int32_t top = largest_lane(largest) / SMALLEST_NORMAL;
    if (top <= OUTLIER_BITS) return 1;
    /* The level is `low` or more, and below `high`. Most rows need one look. */
    int32_t low = top == INFINITE / SMALLEST_NORMAL ? top : top - OUTLIER_BITS + 1, high = low + 1;
    for (int32_t stride = 1; count_from(x, whole, rest, low) < bulk; stride *= 2)
        high = low, low = low > stride ? low - stride : 1;
    while (high - low > 1) {
        const int32_t middle = (low + high) / 2;
        *(count_from(x, whole, rest, middle) < bulk ? &high : &low) = middle;
    }
    return low;
}

INLINE void round_groups(int size, const float *x, int64_t inputs, const Rounded *given,
                         int64_t row) {
    const Rounded rounded = *given;
    const int64_t level = level_of(x, inputs) * (int64_t)SMALLEST_NORMAL;
    const int32_t below = (int32_t)least(level + OUTLIER_BITS * SMALLEST_NORMAL, INFINITE) - 1;
    int32_t *outliers = rounded.outliers + row * outlier_pitch(&rounded), count = 0;
    Group *group = group_at(&rounded, row, 0);

    for (int64_t first = 0; first < rounded.inputs; first += size, group += TILE_ROWS) {
        Floats values[GROUP / LANES];
        if (first + size <= inputs)
            EACH(v, size / LANES) values[v] = load(x + first + v * LANES);
        else
            EACH(v, size / LANES)
        values[v] = load_first(x + least(first + v * LANES, inputs), inputs - first - v * LANES);
        Ints largest = magnitudes(values[0]);
        EACH(v, size / LANES) largest = larger(largest, magnitudes(values[v]));
        if (__builtin_expect(lanes_above(largest, below) != 0, 0)) {
            uint32_t found = 0;
            largest = (Ints){0};
            EACH(v, size / LANES) {
                found |= lanes_above(magnitudes(values[v]), below) << v * LANES;
                values[v] = (Floats)((Ints)values[v] & (magnitudes(values[v]) <= below));
                largest = larger(largest, magnitudes(values[v]));
            }
            for (; found && level < INFINITE; found &= found - 1)
                outliers[++count] = (int32_t)first + __builtin_ctz(found);
        }
        const float range = float_of_bits((uint32_t)largest_lane(largest));
        Ints nearest[GROUP / LANES], sum = {0};
        EACH(v, size / LANES) sum += nearest[v] = nearest_ints(values[v] * codes_per_unit(range));
        EACH(i, size / 16)
        store_codes(group->codes + i * 16, nearest + i * PANEL_VECTORS, rounded.is_split);
        group->scale = level < INFINITE ? range * (1.0f / 127) : NAN;
        group->sum = sum_of_lanes(sum);
    }
    outliers[0] = count;
}

STEP void round_row(const float *x, int64_t inputs, const Rounded *rounded, int64_t row) {
    if (1 << rounded->group_bits == GROUP)
        round_groups(GROUP, x, inputs, rounded, row);
    else
        round_groups(GROUP / 2, x, inputs, rounded, row);
}

INLINE Ints splat_codes(const int8_t *four) {
    int32_t word;
    memcpy(&word, four, sizeof word);
    return (Ints){0} + word;
}

/* The integer sums of one group fill the registers, so the float sums of a large block stay in the
 * cache: a load and a store for every eight dot products. */
INLINE void multiply_rounded_block(int rows, int vectors, int bits, const Tile *tile, int v0,
                                   Ahead *ahead) {
    const Strip *strip = tile->strip;
    const int size = 1 << tile->rounded->group_bits;
    const Group *groups = group_at(tile->rounded, tile->row, tile->first);
    const char *values[STRIP_VECTORS];
    EACH(v, vectors) values[v] = values_of(ARENA_UINT8, strip, v0 + v);

    const bool is_small = rows * vectors <= 4;
    float *to = tile->sums + v0 * LANES;
    Floats sums[TILE_ROWS][STRIP_VECTORS];
    if (!tile->adds) EACH(r, rows) EACH(v, vectors) store(to + r * STRIP + v * LANES, (Floats){0});
    if (is_small) EACH(r, rows) EACH(v, vectors) sums[r][v] = load(to + r * STRIP + v * LANES);

    for (int64_t k = tile->first, end = k + tile->count; k < end; groups += TILE_ROWS) {
        const int64_t block = k >> strip->block_bits;
        ask(ahead, vectors);
        Ints dots[TILE_ROWS][STRIP_VECTORS];
        EACH(r, rows) EACH(v, vectors) dots[r][v] = (Ints){0};
        const int8_t *codes = groups->codes, *stop = codes + size;
        do {
            EACH(half, 2) {
                Weights weights[STRIP_VECTORS];
                EACH(v, vectors) {
                    const Ints words =
                        (Ints)load(values[v] + k * bits * 2 + (bits == 8) * half * LINE);
                    weights[v] =
                        as_weights(bits, bits == 8 ? words : words >> 4 * half & 0x0f0f0f0f);
                }
                EACH(r, rows) {
                    const Ints four = splat_codes(codes + r * sizeof(Group) + 4 * half);
                    EACH(v, vectors) dots[r][v] = add_dots(bits, dots[r][v], weights[v], four);
                }
            }
            k += 8, codes += 8;
        } while (codes < stop);
        EACH(r, rows) EACH(v, vectors) dots[r][v] = whole_dots(bits, dots[r][v]);

        if (__builtin_expect(strip->zero_points[0] != NULL, 0)) {
            EACH(v, vectors) {
                const Ints zeros = zero_points_of(bits, strip, v0 + v, block) - centre(bits);
                EACH(r, rows) dots[r][v] -= zeros * groups[r].sum;
            }
        } else if (centre(bits) != 1 << (bits - 1)) {
            EACH(r, rows) EACH(v, vectors) dots[r][v] -= ((Ints){0} + groups[r].sum) << (bits - 1);
        }
        Floats scales[STRIP_VECTORS];
        EACH(v, vectors) scales[v] = scales_of(strip, v0 + v, block);
        EACH(r, rows) {
            const Floats scale = splat(groups[r].scale);
            EACH(v, vectors) {
                float *sum = to + r * STRIP + v * LANES;
                const Floats dot = __builtin_convertvector(dots[r][v], Floats);
                if (is_small)
                    sums[r][v] = fused(dot, scale * scales[v], sums[r][v]);
                else
                    store(sum, fused(dot, scale * scales[v], load(sum)));
            }
        }
        __asm__("" : "+r"(to)); /* or the compiler keeps a second copy of the sums on the stack */
    }
    if (is_small) EACH(r, rows) EACH(v, vectors) store(to + r * STRIP + v * LANES, sums[r][v]);
}

INLINE void multiply_rounded_strip(int rows, int bits, const Tile *tile) {
    /* One row waits for memory, which is fastest when it is read in order: a panel at a time. */
    const int vectors = rows == 1 ? PANEL_VECTORS : rounded_vectors(rows);
    Ahead ahead = tile->ahead;
    for (int panel = 0; panel < tile->strip->panels; panel += vectors / PANEL_VECTORS)
        multiply_rounded_block(rows, vectors, bits, tile, panel * PANEL_VECTORS, &ahead);
}

STEP void multiply_rounded(const Tile *tile) {
    if (tile->strip->format == ARENA_UINT8) {
        WITH_ROWS(tile->rows, multiply_rounded_strip, 8, tile)
    } else {
        WITH_ROWS(tile->rows, multiply_rounded_strip, 4, tile)
    }
}

INLINE void add_outliers_at(int bits, const Tile *tile) {
    const Strip *strip = tile->strip;
    for (int row = 0; row < tile->rows; row++) {
        const Rounded *rounded = tile->rounded;
        const int32_t *outliers = rounded->outliers + (tile->row + row) * outlier_pitch(rounded);
        for (int32_t i = 1; i <= outliers[0]; i++) {
            const int64_t input = outliers[i], block = input >> strip->block_bits;
            const Floats factor = splat(tile->x[row * tile->x_pitch + input]);
            EACH(v, STRIP_VECTORS) {
                const Floats weights =
                    dequantize(bits, values_of(ARENA_UINT8, strip, v), input,
                               zero_points_of(bits, strip, v, block), scales_of(strip, v, block));
                float *sum = tile->sums + row * STRIP + v * LANES;
                store(sum, fused(factor, weights, load(sum)));
            }
        }
    }
}

STEP void add_outliers(const Tile *tile) {
    if (tile->strip->format == ARENA_UINT8)
        add_outliers_at(8, tile);
    else
        add_outliers_at(4, tile);
}
