/* The types and macros that every layer shares.
 * cffi reads this file as it is, less the preprocessor lines. */
#pragma once

#include <assert.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Marks a function that other files call. library.c makes them all static. */
#ifndef INTERNAL
#define INTERNAL
#endif

/* Only a debug build checks, since no call of the library may abort. */
#ifdef TARENA_DEBUG
#define ASSERT(condition) assert(condition)
#else
#define ASSERT(condition) ((void)sizeof(condition))
#endif

typedef struct arena_heap arena_heap;
typedef struct arena_thread arena_thread;

/* Positive, increasing, and never reused in the process. */
typedef int64_t arena_id;

/* A negative result, in any layer, is one of these or a negated errno. */
typedef enum {
    ARENA_OK = 0,
    ARENA_STALE = -1001,         /* no live blob has this id */
    ARENA_CLOSED = -1002,        /* the heap was closed */
    ARENA_OVER_BUDGET = -1003,   /* nothing more can be compacted or spilled */
    ARENA_NO_CHECKPOINT = -1004, /* this thread has no such checkpoint open */
    ARENA_PINNED = -1005,        /* the bytes would have to move, but a view points at them */
    ARENA_SHORT_FILE = -1006,    /* a file ended before the bytes that were asked for */
    ARENA_SPILL_LOST = -1007,    /* the spill file did not give back what was written to it */
    ARENA_UNMAPPABLE = -1008,    /* the file can be read, but not safely mapped */
} arena_status;

typedef enum {
    ARENA_MAP_WRITABLE = 1, /* a page that is written becomes a copy that only this mapping sees */
    ARENA_MAP_TRUSTED = 2,  /* the caller knows that nobody writes to the file */
    ARENA_MAP_MAY_COPY = 4, /* if the file cannot be leased, map a nameless copy of the range */
} arena_map_option;

/* Tells whether an open file has been written. */
typedef struct arena_watch arena_watch;

enum {
    ARENA_MAX_RANK = 64,
    ARENA_LARGE = 262144, /* blobs of this size and more get a mapping of their own */
};

typedef struct {
    size_t live_blobs, live_bytes, resident_bytes, peak_resident_bytes, pinned_bytes, spilled_bytes;
} arena_stats;

/* Keeps bytes in place or, if it is a loan, only their address. All zero while it is unused. */
typedef struct {
    arena_heap *heap;
    arena_id id;
    char *bytes;
    bool is_loan;
} arena_view;

/* What a draft's bytes are for. */
typedef enum {
    ARENA_TO_FILL, /* every byte will be written, so the pages are faulted in ahead */
    ARENA_ZEROED,
    ARENA_SCRATCH, /* any bytes will do, and some may never be touched */
} arena_purpose;

/* What freed a blob. */
typedef enum { ARENA_COLLECTED, ARENA_ROLLED_BACK, ARENA_ABANDONED, ARENA_SHUT_DOWN } arena_fate;

typedef struct {
    size_t freed_blobs, freed_bytes, moved_bytes;
} arena_collection;

/* One loop of a strided copy, with the step in bytes on each side. */
typedef struct {
    int64_t count, from, to;
} arena_axis;

/* Which items to copy: those of the loops or, if there are `picks`, the items at those offsets,
 * which land side by side. They may come in any order, but a file is read faster if they ascend.
 * Files are read through `window`, unless it is one run. */
typedef struct {
    size_t item;
    const arena_axis *axes;
    int rank;
    const int64_t *picks;
    size_t pick_count;
    char *window;
    size_t window_size;
} arena_selection;

typedef enum {
    ARENA_FLOAT_TO_HALF,
    ARENA_HALF_TO_FLOAT,
    ARENA_FLOAT_TO_BFLOAT,
    ARENA_BFLOAT_TO_FLOAT,
} arena_conversion;
