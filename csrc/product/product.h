/* Matrix products whose bits are the same for any tile, and on any CPU.
 *
 * An item's terms are cut into runs of ARENA_PRODUCT_DEPTH. Each run is one chain of fused
 * multiply-adds from zero, and the runs are added in order. BLAS promises no such thing: its order
 * follows the tile, the CPU and the number of threads. cffi reads this file too. */
#pragma once

#include "base.h"

enum { ARENA_PRODUCT_DEPTH = 256, ARENA_PANEL_ROW_BYTES = 64 };

typedef struct {
    size_t item;   /* 4 for floats, 8 for doubles */
    const void *a; /* [batch, rows, depth], contiguous */
    const void *b; /* [batch, depth, columns], contiguous */
    void *c;       /* batch * rows rows of `columns` items, which start `pitch` items apart */
    int64_t batch, rows, depth, columns, pitch;
    bool adds;   /* `c` holds the sum of earlier runs */
    void *panel; /* scratch: ARENA_PANEL_ROW_BYTES for each term of a run */
} arena_product;

void arena_multiply(const arena_product *product);
