/* Copies `b` into a strip, one run at a time, and multiplies by it as by a stored matrix.
 * Sizes here count floats, and a double takes the place of two. */
#include "linear/dense.h"

#include <string.h>

#include "linear/tiles.h"

enum { EDGE_FLOATS = TILE_ROWS * STRIP };

static int64_t floats_in(const arena_dense *dense, int64_t items) {
    return items * (int64_t)(dense->item / sizeof(float));
}

static int64_t padded(int64_t width) {
    return parts_of(least(width, STRIP), ARENA_PANEL) * ARENA_PANEL;
}

static void copy_rows(float *to, int64_t to_pitch, const float *from, int64_t from_pitch,
                      int64_t rows, int64_t width) {
    for (int64_t row = 0; row < rows; row++) {
        if (width == STRIP) /* a constant size needs no call */
            memcpy(to + row * to_pitch, from + row * from_pitch, STRIP * sizeof(float));
        else
            memcpy(to + row * to_pitch, from + row * from_pitch, (size_t)width * sizeof(float));
    }
}

/* A tile writes whole strips, so at the edge of `c` it works on a copy. */
static void multiply_column(const arena_dense *dense, Tile tile, float *c, int64_t width,
                            float *edge) {
    const Instructions *steps = instructions_in_use();
    const int64_t pitch = floats_in(dense, dense->pitch);
    const bool is_edge = width < STRIP;
    const float *a = tile.x;
    tile.sums_pitch = is_edge ? STRIP : pitch;
    for (int64_t row = 0; row < dense->rows; row += TILE_ROWS) {
        float *to = c + row * pitch;
        tile.rows = (int)least(TILE_ROWS, dense->rows - row);
        tile.x = a + row * tile.x_pitch, tile.sums = is_edge ? edge : to;
        for (int i = 0; i < tile.rows; i++)
            for (int64_t at = 0; at < width; at += ARENA_PANEL)
                __builtin_prefetch(to + i * pitch + at, 1);
        if (is_edge && tile.adds) copy_rows(edge, STRIP, to, pitch, tile.rows, width);
        (dense->item == sizeof(float) ? steps->multiply : steps->multiply_doubles)(&tile);
        if (is_edge) copy_rows(to, pitch, edge, STRIP, tile.rows, width);
    }
}

size_t arena_dense_scratch(const arena_dense *dense) {
    const int64_t run = least(dense->depth, ARENA_RUN) * padded(floats_in(dense, dense->columns));
    return LINE + sizeof(float) * (size_t)(EDGE_FLOATS + run);
}

void arena_dense_run(const arena_dense *dense, void *scratch) {
    float *edge = (float *)((char *)scratch + -(uintptr_t)scratch % LINE),
          *run = edge + EDGE_FLOATS;
    const int64_t a_pitch = floats_in(dense, dense->depth),
                  b_pitch = floats_in(dense, dense->columns);
    memset(edge, 0, EDGE_FLOATS * sizeof(float));
    for (int64_t number = 0; number < dense->batch; number++) {
        const float *a = (const float *)dense->a + number * dense->rows * a_pitch;
        const float *b = (const float *)dense->b + number * dense->depth * b_pitch;
        float *c = (float *)dense->c + number * dense->rows * floats_in(dense, dense->pitch);
        for (int64_t first = 0; first < dense->depth; first += ARENA_RUN) {
            const int64_t count = least(ARENA_RUN, dense->depth - first);
            for (int64_t column = 0; column < b_pitch; column += STRIP) {
                const int64_t width = least(STRIP, b_pitch - column), pitch = padded(width);
                if (width < pitch) memset(run, 0, (size_t)(count * pitch) * sizeof(float));
                copy_rows(run, pitch, b + first * b_pitch + column, b_pitch, count, width);
                const Strip strip = strip_of_floats(run, width, ARENA_PANEL, pitch);
                const Tile tile = {.strip = &strip,
                                   .count = count,
                                   .x = a + floats_in(dense, first),
                                   .x_pitch = a_pitch,
                                   .adds = dense->adds || first > 0};
                multiply_column(dense, tile, c + column, width, edge);
            }
        }
    }
}
