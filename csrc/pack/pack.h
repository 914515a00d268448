/* Static memory planning: give each buffer an offset so that none that live at once overlap.
 *
 * Time is cut into sections 0..sections-1. A buffer is live in [lower, upper), which is not
 * empty, and its size is positive. The functions keep no state, so threads may call them at once.
 *
 * build_ffi.py hands this file to cffi, less the lines that start with '#'. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t lower, upper, size;
} pack_buffer;

typedef struct {
    const pack_buffer *buffers; /* sorted by `lower` */
    int32_t count;
    int32_t sections;
} pack_problem;

typedef enum { PACK_PLACED, PACK_INFEASIBLE, PACK_GAVE_UP, PACK_NO_MEMORY } pack_status;

/* Puts the buffers, in the given order, each in the lowest gap that holds it. That costs
 * O(log count) for each pair that lives at once. Those still left after `seconds` go on top of
 * their neighbours instead, at O(log sections) each, so every buffer is always placed. */
pack_status pack_first_fit(pack_problem problem, const int32_t *order, double seconds,
                           int64_t *offsets);

typedef struct {
    int32_t capacity;  /* below 2^30, as is the sum of the sizes in any section */
    int32_t reserve;   /* of the capacity; released bit by bit as the packing rises */
    int32_t dead_ends; /* give up after this many */
    double seconds;    /* or after this long */
    bool lowest_first; /* fill the lowest valley, not the one with the fewest choices */
    const float *rank; /* for each buffer: the higher, the sooner it is tried */
    float for_edge;    /* added to the rank for each end that meets an end of the valley, */
    float for_level;   /* and this too if its top is level with the neighbour there */
    float *trouble;    /* for each section: dead ends met there. Steers the search, and grows */
} pack_strategy;

/* Looks for a packing within the capacity. Takes O(count^2) memory. `offsets` is meaningful only
 * after PACK_PLACED. */
pack_status pack_search(pack_problem problem, pack_strategy strategy, int64_t *offsets);
