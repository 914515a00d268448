/* The routines that differ from one CPU to another. */
#pragma once

#include "base.h"

/* Item [r][c] of `to` becomes item [c][r] of `from`. Pitches are in bytes.
 * Needs at least one tile: 16 bytes of rows and `tile_bytes` of columns. */
typedef void Transpose(char *to, int64_t to_pitch, const char *from, int64_t from_pitch,
                       int64_t rows, int64_t columns);
/* `count` is a multiple of CAST_BATCH. */
typedef void Cast(char *to, const char *from, size_t count);

enum { CAST_BATCH = 16 };

/* NULL stands for the portable way: plain loops for a transpose, the caller's own for a cast. */
typedef struct {
    const char *name;
    int64_t tile_bytes;
    Transpose *transpose[4]; /* for items of 1, 2, 4 and 8 bytes */
    Cast *cast[4];           /* by arena_conversion */
} Kernels;

INTERNAL const Kernels *kernels_in_use(void);
/* NULL where the build or the CPU lacks the instructions. */
INTERNAL const Kernels *kernels_avx2(void);
INTERNAL const Kernels *kernels_neon(void);
