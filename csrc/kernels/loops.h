/* The loops of a strided copy, in their simplest form. */
#pragma once

#include "base.h"

typedef struct {
    int64_t from, to; /* where the first item now lies on each side */
    int64_t item;     /* grown by the loops that were contiguous on both sides */
    int rank;
    arena_axis axes[ARENA_MAX_RANK];
} Loops;

typedef enum { IN_SOURCE_ORDER, IN_TARGET_ORDER } LoopOrder;

/* Turns and sorts the loops so that one side is walked forwards, and merges what it can.
 * False if there is nothing to copy. */
INTERNAL bool loops_simplify(Loops *loops, size_t item, const arena_axis *axes, int rank,
                             LoopOrder order);
