/* Each step in plain C. It defines the bits that the vector code must give, and runs on any CPU. */
#include <math.h>

#include "linear/scalars.h"

static float scale_of(const Strip *strip, int column, int64_t input) {
    const int64_t index = (input >> strip->block_bits) * ARENA_PANEL + column % ARENA_PANEL;
    return float_at(strip->scale_format, strip->scales[column / ARENA_PANEL], index);
}

static int centred_code(const Strip *strip, int column, int64_t input) {
    const int panel = column / ARENA_PANEL, lane = column % ARENA_PANEL;
    const int bits = bits_of(strip->format);
    const int64_t block = input >> strip->block_bits;
    return code_at(bits, strip->values[panel], ARENA_PANEL, lane, input) -
           zero_point_at(bits, strip->zero_points[panel], ARENA_PANEL, lane, block);
}

static float weight_of(const Strip *strip, int column, int64_t input) {
    if (has_codes(strip->format))
        return (float)centred_code(strip, column, input) * scale_of(strip, column, input);
    const char *row = strip->values[column / ARENA_PANEL] + input * strip->pitch;
    return float_at(strip->format, row, column % ARENA_PANEL);
}

static void multiply(const Tile *tile) {
    for (int row = 0; row < tile->rows; row++) {
        for (int column = 0; column < tile->strip->panels * ARENA_PANEL; column++) {
            float sum = 0, *to = &tile->sums[row * tile->sums_pitch + column];
            for (int64_t k = 0; k < tile->count; k++)
                sum = fmaf(tile->x[row * tile->x_pitch + k],
                           weight_of(tile->strip, column, tile->first + k), sum);
            *to = tile->adds ? *to + sum : sum;
        }
    }
}

static void multiply_doubles(const Tile *tile) {
    for (int row = 0; row < tile->rows; row++) {
        for (int column = 0; column < tile->strip->panels * ARENA_PANEL; column += 2) {
            const char *weights =
                tile->strip->values[column / ARENA_PANEL] + column % ARENA_PANEL * 4;
            double sum = 0;
            for (int64_t k = 0; k < tile->count; k++)
                sum = fma(double_at(tile->x + row * tile->x_pitch + 2 * k),
                          double_at(weights + k * tile->strip->pitch), sum);
            float *to = &tile->sums[row * tile->sums_pitch + column];
            if (tile->adds) sum += double_at(to);
            memcpy(to, &sum, sizeof sum);
        }
    }
}

static void unpack(const Tile *tile, float *to) {
    for (int column = 0; column < tile->strip->panels * ARENA_PANEL; column++)
        for (int64_t k = 0; k < tile->count; k++)
            to[(column / ARENA_PANEL * ARENA_RUN + k) * ARENA_PANEL + column % ARENA_PANEL] =
                weight_of(tile->strip, column, tile->first + k);
}

static int64_t place_of_code(const Rounded *rounded, int64_t input) {
    return rounded->is_split ? input / 8 * 8 + input % 2 * 4 + input % 8 / 2 : input;
}

static uint32_t magnitude_at(const float *x, int64_t inputs, int64_t k) {
    return k < inputs ? bits_of_float(x[k]) & MAGNITUDE : 0;
}

static int64_t count_from(const float *x, int64_t inputs, uint32_t magnitude) {
    int64_t count = 0;
    for (int64_t k = 0; k < inputs; k++) count += magnitude_at(x, inputs, k) >= magnitude;
    return count;
}

/* A group's largest value sets the step to which the others are rounded. So values far above the
 * bulk of their row are left out, and multiplied as floats. The bulk's level is the highest power
 * of two that an eighth of the nonzero values reach, and 8 more. That bounds the outliers' number,
 * but for a row that is full of infinities and NaN: its results are NaN. */
static void round_row(const float *x, int64_t inputs, const Rounded *rounded, int64_t row) {
    const int64_t nonzero = count_from(x, inputs, SMALLEST_NORMAL);
    const int64_t bulk = bulk_of(nonzero), size = 1 << rounded->group_bits;
    uint32_t level = bulk ? INFINITE : SMALLEST_NORMAL;
    while (count_from(x, inputs, level) < bulk) level -= SMALLEST_NORMAL;
    const uint32_t limit =
        (uint32_t)least(level + (uint32_t)rounded->headroom * SMALLEST_NORMAL, INFINITE);

    Outlier *outliers = rounded->outliers + row * most_outliers(rounded);
    int32_t count = 0;
    if (level == INFINITE) outliers[count++] = (Outlier){0, NAN};
    for (int64_t first = 0; first < rounded->inputs; first += size) {
        uint32_t largest = 0;
        for (int64_t k = first; k < first + size; k++) {
            const uint32_t magnitude = magnitude_at(x, inputs, k);
            if (magnitude < limit && magnitude > largest) largest = magnitude;
            if (magnitude >= limit && level < INFINITE)
                outliers[count++] = (Outlier){(int32_t)k, x[k]};
        }
        Group *group = group_at(rounded, row, first);
        *group = (Group){.scale = float_of_bits(largest) * (1.0f / 127)};
        const float factor = 127 / fmaxf(float_of_bits(largest), LEAST_RANGE);
        for (int64_t k = first; k < first + size; k++) {
            const float value = k < inputs && magnitude_at(x, inputs, k) < limit ? x[k] : 0;
            const int8_t code = (int8_t)rintf(value * factor);
            group->codes[place_of_code(rounded, k - first)] = code;
            group->sum += code;
        }
    }
    rounded->outlier_counts[row] = count;
}

static void multiply_rounded(const Tile *tile) {
    const Rounded *rounded = tile->rounded;
    const int64_t size = 1 << rounded->group_bits;
    for (int row = 0; row < tile->rows; row++) {
        for (int column = 0; column < tile->strip->panels * ARENA_PANEL; column++) {
            float *sum = &tile->sums[row * STRIP + column];
            if (!tile->adds) *sum = 0;
            for (int64_t first = tile->first; first < tile->first + tile->count; first += size) {
                const Group *group = group_at(rounded, tile->row + row, first);
                int32_t dot = 0;
                for (int64_t k = 0; k < size; k++)
                    dot += group->codes[place_of_code(rounded, k)] *
                           centred_code(tile->strip, column, first + k);
                *sum = fmaf((float)dot, group->scale * scale_of(tile->strip, column, first), *sum);
            }
        }
    }
}

static void add_outliers(const Tile *tile) {
    for (int row = 0; row < tile->rows; row++) {
        const Rounded *rounded = tile->rounded;
        const Outlier *outliers = rounded->outliers + (tile->row + row) * most_outliers(rounded);
        for (int column = 0; column < tile->strip->panels * ARENA_PANEL; column++) {
            float *sum = &tile->sums[row * STRIP + column];
            for (int32_t i = 0; i < rounded->outlier_counts[tile->row + row]; i++)
                *sum = fmaf(outliers[i].value, weight_of(tile->strip, column, outliers[i].input),
                            *sum);
        }
    }
}

/* Sixteen chains, which are then added in halves. */
static void project(const float *x, const float *down, int64_t inputs, int64_t rank, float *to) {
    for (int64_t r = 0; r < rank; r++) {
        float sums[16] = {0};
        for (int64_t k = 0; k < inputs; k++)
            sums[k % 16] = fmaf(x[k], down[r * inputs + k], sums[k % 16]);
        for (int half = 8; half; half /= 2)
            for (int i = 0; i < half; i++) sums[i] += sums[i + half];
        to[r] = sums[0];
    }
}

static void finish(const Results *results) {
    for (int64_t row = 0; row < results->rows; row++)
        for (int64_t i = 0; i < results->columns; i++)
            results->y[row * results->y_pitch + i] =
                fmaf(results->sums[row * STRIP + i], results->factors[i], results->bias[i]);
}

const Instructions *instructions_reference(void) {
    static const Instructions reference = INSTRUCTIONS("reference", multiply_rounded);
    return &reference;
}
