/* Rounds a row of x to 8 bits, as reference.c defines it. See vector.h for who includes this. */
#pragma once

#include "linear/vector_floats.h"

INLINE Ints magnitudes(Floats values) {
    return (Ints)values & MAGNITUDE;
}

/* Lane i of the result is the largest lane of `vectors[i]`, or their sum. It uses them up. */
INLINE Ints reduce_each(Ints vectors[LANES], bool is_sum) {
    EACH(level, __builtin_ctz(LANES)) EACH(i, LANES / 2 >> level) {
        const Ints a = vectors[2 * i], b = vectors[2 * i + 1];
        vectors[i] =
            is_sum ? even_lanes(a, b) + odd_lanes(a, b) : larger(even_lanes(a, b), odd_lanes(a, b));
    }
    return vectors[0];
}

INLINE int32_t reduce(Ints vector, bool is_sum) {
    EACH(level, __builtin_ctz(LANES)) {
        const Ints even = even_lanes(vector, vector), odd = odd_lanes(vector, vector);
        vector = is_sum ? even + odd : larger(even, odd);
    }
    return vector[0];
}

/* A comparison gives -1 where it holds. */
INLINE int64_t count_from(const float *x, int64_t whole, Floats rest, int32_t exponent) {
    const int32_t below = exponent * SMALLEST_NORMAL - 1;
    Ints counts = (Ints)(magnitudes(rest) > below);
    UNROLLED for (int64_t k = 0; k < whole; k += LANES) counts +=
        (Ints)(magnitudes(load(x + k)) > below);
    return -reduce(counts, true);
}

/* The exponent of the bulk's level, or any lower one that makes no value an outlier either. */
INLINE int32_t level_of(const float *x, int64_t inputs, int headroom) {
    const int64_t whole = inputs / LANES * LANES;
    const Floats rest = load_first(x + whole, inputs - whole);
    Ints largest = magnitudes(rest), counts = (Ints)(largest >= SMALLEST_NORMAL);
    UNROLLED for (int64_t k = 0; k < whole; k += LANES) {
        largest = larger(largest, magnitudes(load(x + k)));
        counts += (Ints)(magnitudes(load(x + k)) >= SMALLEST_NORMAL);
    }
    const int64_t bulk = bulk_of(-reduce(counts, true));
    const int32_t top = reduce(largest, false) / SMALLEST_NORMAL;
    if (top <= headroom) return 1;
    /* The level is `low` or more, and below `high`. Most rows need one or two looks. */
    int32_t low = top == INFINITE / SMALLEST_NORMAL ? top : top - headroom + 1, high = low + 1;
    for (int32_t stride = 1; count_from(x, whole, rest, low) < bulk; stride *= 2)
        high = low, low = low > stride ? low - stride : 1;
    while (high - low > 1) {
        const int32_t middle = (low + high) / 2;
        *(count_from(x, whole, rest, middle) < bulk ? &high : &low) = middle;
    }
    return low;
}

/* Up to LANES groups at once, so that each has a lane for its range, its scale and its sum. */
INLINE void round_groups(int size, const float *x, const float *next_row, int count, int32_t below,
                         bool is_split, Group *groups) {
    Ints each[LANES];
    EACH(g, LANES) each[g] = (Ints){0};
    for (int g = 0; g < count; g++) {
        Ints largest = {0};
        EACH(v, size / LANES) {
            const Ints magnitude = magnitudes(load(x + g * size + v * LANES));
            largest = larger(largest, magnitude & (Ints)(magnitude <= below));
        }
        each[g] = largest;
    }
    const Ints ranges = reduce_each(each, false);
    const Floats factors = 127.0f / (Floats)larger(ranges, (Ints)splat(LEAST_RANGE));
    const Floats scales = (Floats)ranges * (1.0f / 127);
    for (int g = 0; g < count; g++) {
        EACH(i, size / 16) __builtin_prefetch(next_row + g * size + i * 16);
        Ints codes[GROUP / LANES], sum = {0};
        EACH(v, size / LANES) {
            const Floats values = load(x + g * size + v * LANES);
            const Floats kept = (Floats)((Ints)values & (Ints)(magnitudes(values) <= below));
            sum += codes[v] = nearest_ints(kept * factors[g]);
        }
        EACH(i, size / 16)
        store_codes(groups[g * TILE_ROWS].codes + i * 16, codes + i * PANEL_VECTORS, is_split);
        each[g] = sum;
    }
    const Ints sums = reduce_each(each, true);
    for (int g = 0; g < count; g++)
        groups[g * TILE_ROWS].scale = scales[g], groups[g * TILE_ROWS].sum = sums[g];
}

INLINE void round_all_groups(int size, const float *x, int64_t inputs, int32_t below,
                             const Rounded *rounded, int64_t row) {
    Group *groups = group_at(rounded, row, 0);
    for (int64_t k = 0, count; k < rounded->inputs;
         k += count * size, groups += count * TILE_ROWS) {
        float padded[GROUP];
        const int64_t left = inputs - k;
        count = least(LANES, left / size);
        if (left < size) {
            count = 1;
            for (int i = 0; i < size; i++) padded[i] = i < left ? x[k + i] : 0;
        }
        const float *from = left < size ? padded : x + k;
        round_groups(size, from, x + inputs + k, (int)count, below, rounded->is_split, groups);
    }
}

INLINE int32_t list_outliers(const float *x, int64_t inputs, int32_t below, Outlier *outliers) {
    int32_t count = 0;
    int64_t k = 0;
    for (; k + 64 <= inputs; k += 64) {
        uint64_t found = 0;
        EACH(v, 64 / LANES)
        found |= (uint64_t)lanes_above(magnitudes(load(x + k + v * LANES)), below) << v * LANES;
        for (; found; found &= found - 1) {
            const int64_t input = k + __builtin_ctzll(found);
            outliers[count++] = (Outlier){(int32_t)input, x[input]};
        }
    }
    for (; k < inputs; k++)
        if ((int32_t)(bits_of_float(x[k]) & MAGNITUDE) > below)
            outliers[count++] = (Outlier){(int32_t)k, x[k]};
    return count;
}

STEP void round_row(const float *x, int64_t inputs, const Rounded *rounded, int64_t row) {
    const int64_t level = level_of(x, inputs, rounded->headroom) * (int64_t)SMALLEST_NORMAL;
    const int32_t below = (int32_t)least(level + rounded->headroom * SMALLEST_NORMAL, INFINITE) - 1;
    if (1 << rounded->group_bits == GROUP)
        round_all_groups(GROUP, x, inputs, below, rounded, row);
    else
        round_all_groups(GROUP / 2, x, inputs, below, rounded, row);
    Outlier *outliers = rounded->outliers + row * most_outliers(rounded);
    if (level == INFINITE) outliers[0] = (Outlier){0, NAN};
    rounded->outlier_counts[row] =
        level == INFINITE ? 1 : list_outliers(x, inputs, below, outliers);
}
