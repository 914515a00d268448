/* Reads a stored matrix one output at a time. */
#include "linear/scalars.h"

enum { WEIGHTS_IN_A_TASK = 1 << 15 };

static inline void read_codes(int bits, const arena_matrix *matrix, int64_t output, int64_t first,
                              int64_t count, float *to, int64_t step) {
    const PanelSizes sizes = panel_sizes(matrix);
    const int64_t panel = output / ARENA_PANEL, lane = output % ARENA_PANEL;
    const char *codes = (const char *)matrix->values + panel * sizes.values;
    const char *scales = (const char *)matrix->scales + panel * sizes.scales;
    const uint8_t *zero_points = matrix->zero_points;
    if (zero_points) zero_points += panel * sizes.zero_points;
    for (int64_t k = first, block = first / matrix->block; k < first + count; block++) {
        const float scale = float_at(matrix->scale_format, scales, block * sizes.width + lane);
        const int zero = zero_point_at(bits, zero_points, sizes.width, lane, block);
        for (const int64_t end = least(first + count, (block + 1) * matrix->block); k < end; k++)
            to[(k - first) * step] =
                (float)(code_at(bits, codes, sizes.width, lane, k) - zero) * scale;
    }
}

void read_weights(const arena_matrix *matrix, int64_t output, int64_t first, int64_t count,
                  float *to, int64_t step) {
    if (matrix->format == ARENA_UINT8) {
        read_codes(8, matrix, output, first, count, to, step);
    } else if (matrix->format == ARENA_UINT4) {
        read_codes(4, matrix, output, first, count, to, step);
    } else {
        const int64_t width = least(matrix->outputs, ARENA_PANEL), lane = output % ARENA_PANEL;
        const int64_t start = (output - lane) * matrix->inputs + first * width + lane;
        for (int64_t k = 0; k < count; k++)
            to[k * step] = float_at(matrix->format, matrix->values, start + k * width);
    }
}

static int64_t index_at(const arena_gather *gather, int64_t i) {
    if (gather->index_size == sizeof(int32_t)) return ((const int32_t *)gather->indices)[i];
    return ((const int64_t *)gather->indices)[i];
}

static int64_t rows_in_a_task(const arena_gather *gather) {
    return parts_of(WEIGHTS_IN_A_TASK, gather->matrix.inputs);
}

static void gather_task(void *argument, size_t task) {
    const arena_gather *gather = argument;
    const arena_matrix *matrix = &gather->matrix;
    const int64_t rows = rows_in_a_task(gather), inputs = matrix->inputs;
    for (int64_t i = (int64_t)task * rows; i < least(((int64_t)task + 1) * rows, gather->count);
         i++) {
        const int64_t index = index_at(gather, i);
        const int64_t output = index < 0 ? index + matrix->outputs : index;
        read_weights(matrix, output, 0, inputs, gather->to + i * inputs, 1);
    }
}

int64_t arena_gather_run(const arena_gather *gather, const arena_threads *threads) {
    const int64_t outputs = gather->matrix.outputs;
    for (int64_t i = 0; i < gather->count; i++)
        if (index_at(gather, i) < -outputs || index_at(gather, i) >= outputs) return i;
    if (gather->matrix.inputs)
        run_tasks(threads, gather_task, (void *)gather,
                  parts_of(gather->count, rows_in_a_task(gather)));
    return -1;
}
