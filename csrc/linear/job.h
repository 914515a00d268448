/* One product, as its threads share it.
 *
 * First each row of x is prepared: rounded, and projected for the low-rank term. Then each piece of
 * y, a band of rows by one strip, is computed by one thread alone. */
#pragma once

#include <stdatomic.h>

#include "linear/scalars.h"

enum { PANEL_FLOATS = ARENA_RUN * ARENA_PANEL };

typedef struct {
    arena_linear linear; /* with the rows that are prepared at a time */
    const Instructions *steps;
    PanelSizes sizes;
    bool rounds, unpacks;

    float *projected;
    Rounded rounded;

    int64_t preparers, workers, band_rows, strips, pieces, least_pieces;
    /* Each worker has sums for a band, then an unpacked run, then a padded strip of `up`. */
    float *workspaces;
    int64_t workspace_floats, unpacked_at, up_at;
    _Alignas(LINE) _Atomic int64_t next_piece;
} Job;

/* Computes neighbouring pieces, which are numbered along each band. */
INTERNAL void compute_pieces(const Job *job, float *workspace, int64_t first, int64_t end);

static inline void prefetch(const void *from, int64_t size) {
    for (int64_t at = 0; at < size; at += LINE)
        prefetch_line((const char *)from + at, prefers_non_temporal());
}
