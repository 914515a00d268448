/* Space in the spill file. The file has no name, so it vanishes however the process ends. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "core/vector.h"

typedef struct {
    int fd;
    size_t extents;
} SpillFile;

typedef struct {
    SpillFile *file; /* NULL for no extent */
    int64_t offset;
} Extent;

typedef struct {
    int64_t offset, size;
} Gap;

typedef struct {
    char *directory; /* NULL if spilling is off */
    SpillFile *file; /* the one that is written; others stay open while they have extents */
    int64_t end;
    VECTOR(Gap) gaps;
    size_t unmerged;   /* gaps added since they were last sorted */
    size_t next_gap;   /* where the search goes on */
    int64_t gap_limit; /* no gap is larger */
} Spill;

int spill_allocate(Spill *spill, size_t size, Extent *extent);
void spill_free(Spill *spill, Extent extent, size_t size);
/* Never allocates in the present file again. After a fork, both processes still read it. */
void spill_retire(Spill *spill);
