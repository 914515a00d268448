/* Products with a stored matrix, and gathers of its rows. docs/layouts.md defines the bytes.
 *
 * Nothing here allocates, fails or checks a size: the caller vouches for them. Arrays need only the
 * alignment of their items. To build, compile every .c file of this folder with `-I csrc` and
 * `-ffp-contract=off`. cffi reads this file too. */
#pragma once

#include "base.h"

enum {
    ARENA_LAYOUT_VERSION = 1,
    ARENA_PANEL = 16, /* the outputs that lie side by side, or all of them if there are fewer */
    ARENA_RUN = 256,  /* the inputs in one chain of fused multiply-adds */
};

typedef enum {
    ARENA_FLOAT32,
    ARENA_BFLOAT16,
    ARENA_FLOAT16,
    ARENA_UINT8,
    ARENA_UINT4
} arena_format;

/* With W = min(outputs, ARENA_PANEL), P = ceil(outputs / W) and B = ceil(inputs / block): */
typedef struct {
    arena_format format;
    int64_t outputs, inputs; /* either may be 0 */
    const void *values;      /* floats [P, inputs, W], or codes [P, B * block * bits / 32, W, 4] */

    /* Only for codes. A weight is (code - zero point) * scale. */
    int64_t block;              /* 16, 32, 64, 128 or 256 */
    arena_format scale_format;  /* ARENA_FLOAT32 or ARENA_FLOAT16 */
    const void *scales;         /* [P, B, W] */
    const uint8_t *zero_points; /* [P, ceil(B * bits / 8), W], or NULL for 2^(bits - 1) */
} arena_matrix;

/* y = (x W + (x down^T) up) * alpha * output_scales + bias
 *
 * The bits of a row of `y` depend neither on the other rows, nor on the threads, nor on the CPU. */
typedef struct {
    arena_matrix matrix;
    int64_t rows;
    const float *x; /* [rows, inputs] */
    float *y;       /* [rows, outputs] */
    float alpha;
    const float *bias; /* [outputs], or NULL */

    /* For codes: round x to 8 bits, which is about three times as fast on many rows. Values far
     * above the rest of their row, infinities and NaN are not rounded. */
    bool rounds;

    int64_t rank;               /* may be 0 */
    const float *down;          /* [rank, inputs] */
    const float *up;            /* [rank, outputs] */
    const float *output_scales; /* [outputs], or NULL */
} arena_linear;

/* The caller's threads. `run` calls `task(argument, i)` for each i below `count`, in any order and
 * on any threads, and returns when all have returned. */
typedef struct {
    void (*run)(void *pool, void (*task)(void *argument, size_t i), void *argument, size_t count);
    void *pool;
    int count; /* at most so many tasks run at once. Too high a guess costs little. */
} arena_threads;

/* The bytes of scratch memory, of any alignment and content, that `arena_linear_run` needs.
 * In both calls, `threads` may be NULL for the calling thread alone. */
size_t arena_linear_scratch(const arena_linear *linear, const arena_threads *threads);
void arena_linear_run(const arena_linear *linear, const arena_threads *threads, void *scratch);

/* to[i] = the weights of output indices[i], where a negative index counts from the end. */
typedef struct {
    arena_matrix matrix;
    int64_t count;
    const void *indices;
    size_t index_size; /* 4 or 8 */
    float *to;         /* [count, inputs] */
} arena_gather;

/* -1, or with nothing written the position of the first index that is out of range. */
int64_t arena_gather_run(const arena_gather *gather, const arena_threads *threads);

/* The instruction sets that this CPU can run, the fastest first; NULL past the last. They are among
 * "avx512", "avx512-no-vnni", "avx2", "neon-dot", "neon" and "reference". */
const char *arena_linear_available(int index);
/* The fastest, unless the environment variable ARENA_INSTRUCTIONS names another available one. */
const char *arena_linear_in_use(void);
/* Switches the whole process. False if that set is not available. */
bool arena_linear_use(const char *name);
