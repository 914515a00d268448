/* Products of two plain matrices, for lazy `a @ b`. cffi reads this file too.
 *
 * An item's terms are cut into runs of ARENA_RUN. Each run is one chain of fused multiply-adds from
 * zero, and the runs are added in order. So its bits are the same for any tile and on any CPU,
 * which BLAS does not promise. */
#pragma once

#include "linear/linear.h"

typedef struct {
    size_t item;   /* 4 for floats, 8 for doubles */
    const void *a; /* [batch, rows, depth], contiguous */
    const void *b; /* [batch, depth, columns], contiguous */
    void *c;       /* batch * rows rows of `columns` items, which start `pitch` items apart */
    int64_t batch, rows, depth, columns, pitch;
    bool adds; /* `c` holds the sum of earlier runs */
} arena_dense;

size_t arena_dense_scratch(const arena_dense *dense);
void arena_dense_run(const arena_dense *dense, void *scratch);
