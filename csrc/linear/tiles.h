/* What each instruction set provides. pieces.c cuts a product into these steps.
 *
 * A strip is a few neighbouring panels, and a tile is a few rows of x by one strip. Every set gives
 * the bits of reference.c, which is the definition of each step. */
#pragma once

#include "linear/linear.h"

enum {
    LINE = 64,                    /* the bytes of a cache line */
    PANELS = 4,                   /* in a strip */
    STRIP = PANELS * ARENA_PANEL, /* its outputs */
    TILE_ROWS = 6,
    CHUNK = 16,       /* the inputs between two requests for later weights */
    ROW_AHEAD = 8192, /* how far ahead of itself one rounded row asks for codes, in bytes */
    PACKED_ROWS = 2,  /* the most that `multiply` takes with weights other than float32 */
    GROUP = 32,       /* the most inputs that are rounded with one scale */
};

/* A strip with fewer than PANELS panels repeats its last one, so that all may be read. */
typedef struct {
    arena_format format, scale_format;
    int panels, block_bits; /* a block is 1 << block_bits inputs */
    int64_t pitch;          /* in bytes, from one input of a panel of floats to the next */
    const char *values[PANELS], *scales[PANELS];
    const uint8_t *zero_points[PANELS];
} Strip;

/* Inputs of x that are rounded together: each is about `scale` times its code. */
typedef struct {
    int8_t codes[GROUP];
    float scale;
    int32_t sum; /* of the codes */
} Group;

typedef struct {
    int32_t input;
    float value;
} Outlier;

/* Rounded rows of x. */
typedef struct {
    int64_t inputs;    /* padded to whole blocks */
    int group_bits;    /* a group is 1 << group_bits inputs */
    int headroom;      /* an outlier is at least 1 << headroom times the level of its row's bulk */
    bool is_split;     /* for 4-bit weights: of every 8 codes, the even ones come first */
    Group *groups;     /* [tiles, groups of a row, TILE_ROWS], which a tile reads in order */
    Outlier *outliers; /* [rows, most_outliers] */
    int32_t *outlier_counts;
} Rounded;

/* Weights that are needed later, so that memory works while a tile computes. It asks for `count`
 * addresses in order, for every chunk or every group of a panel that it reads itself. */
typedef struct {
    const char *next;
    int64_t step, count;
    bool is_non_temporal; /* see `prefetch_line` */
} Ahead;

typedef struct {
    const Strip *strip;
    int64_t first, count; /* the inputs. For codes, `first` starts a block. */
    int rows;
    const float *x; /* at input `first` */
    int64_t x_pitch;
    const Rounded *rounded;
    int64_t row;        /* the first of `rounded` */
    float *sums;        /* STRIP for each row */
    int64_t sums_pitch; /* with rounded rows, always STRIP */
    bool adds;          /* to `sums`, rather than replacing them */
    Ahead ahead;
} Tile;

/* The last step: y = sums * factors + bias. */
typedef struct {
    const float *sums, *factors, *bias; /* STRIP of each in a row */
    int64_t rows, columns;
    float *y;
    int64_t y_pitch;
} Results;

typedef struct {
    const char *name;
    void (*multiply)(const Tile *tile);
    /* The same, where each two floats of x, the strip and the sums are one double. */
    void (*multiply_doubles)(const Tile *tile);
    void (*multiply_rounded)(const Tile *tile);
    void (*add_outliers)(const Tile *tile); /* those of all inputs */
    /* Writes weights other than float32 as floats [PANELS, ARENA_RUN, ARENA_PANEL], aligned to 64
     * bytes. */
    void (*unpack)(const Tile *tile, float *to);
    void (*round_row)(const float *x, int64_t inputs, const Rounded *rounded, int64_t row);
    /* to = x down^T, for one row */
    void (*project)(const float *x, const float *down, int64_t inputs, int64_t rank, float *to);
    void (*finish)(const Results *results);
} Instructions;

#define INSTRUCTIONS(name, multiply_rounded)                                                       \
    {name, multiply, multiply_doubles, multiply_rounded, add_outliers, unpack, round_row, project, \
     finish}

INTERNAL const Instructions *instructions_in_use(void);
/* Each exists only on its architecture, and gives NULL where the CPU lacks the instructions. */
INTERNAL const Instructions *instructions_avx512(void);
INTERNAL const Instructions *instructions_avx512_no_vnni(void);
INTERNAL const Instructions *instructions_avx2(void);
INTERNAL const Instructions *instructions_neon_dot(void);
INTERNAL const Instructions *instructions_neon(void);
INTERNAL const Instructions *instructions_reference(void);

/* Writes `count` weights of one output, from input `first` on, `step` floats apart. */
INTERNAL void read_weights(const arena_matrix *matrix, int64_t output, int64_t first, int64_t count,
                           float *to, int64_t step);

/* Weights are read once in a run, and would push all else out of the caches. A non-temporal request
 * spares them. That gains up to a tenth on AMD. Elsewhere it is not measured, and may skip a cache.
 */
static inline __attribute__((always_inline)) void prefetch_line(const void *address,
                                                                bool is_non_temporal) {
    if (is_non_temporal)
        __builtin_prefetch(address, 0, 0);
    else
        __builtin_prefetch(address, 0, 2);
}

static inline bool prefers_non_temporal(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

static inline int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t parts_of(int64_t total, int64_t part) {
    return (total + part - 1) / part;
}

static inline bool has_codes(arena_format format) {
    return format == ARENA_UINT8 || format == ARENA_UINT4;
}

static inline int bits_of(arena_format format) {
    return format == ARENA_FLOAT32 ? 32
           : format == ARENA_UINT8 ? 8
           : format == ARENA_UINT4 ? 4
                                   : 16;
}

static inline Strip strip_of_floats(const float *floats, int64_t columns, int64_t panel_step,
                                    int64_t input_step) {
    Strip strip = {.format = ARENA_FLOAT32, .panels = (int)parts_of(columns, ARENA_PANEL)};
    strip.pitch = input_step * (int64_t)sizeof(float);
    for (int i = 0; i < PANELS; i++)
        strip.values[i] = (const char *)(floats + least(i, strip.panels - 1) * panel_step);
    return strip;
}

static inline Group *group_at(const Rounded *rounded, int64_t row, int64_t input) {
    const int64_t in_tiles = row / TILE_ROWS * rounded->inputs + input;
    return rounded->groups + (in_tiles >> rounded->group_bits) * TILE_ROWS + row % TILE_ROWS;
}

/* How many of a row's nonzero values reach the level of its bulk. Fewer are outliers. */
static inline int64_t bulk_of(int64_t nonzero) {
    return least(nonzero, nonzero / 8 + 8);
}

static inline int64_t most_outliers(const Rounded *rounded) {
    return bulk_of(rounded->inputs);
}

static inline void run_tasks(const arena_threads *threads, void (*task)(void *, size_t),
                             void *argument, int64_t count) {
    if (threads && threads->count > 1 && count > 1)
        threads->run(threads->pool, task, argument, (size_t)count);
    else
        for (int64_t i = 0; i < count; i++) task(argument, (size_t)i);
}
