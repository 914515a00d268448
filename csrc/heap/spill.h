/* The spill file. It has no name, so it vanishes however the process ends. */
#pragma once

#include "heap/vector.h"
#include "os/os.h"

enum { SPILL_BLOCK = 1024, SPILL_CHECKSUM = sizeof(uint64_t) };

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

/* A blob's bytes and their checksums. It is never 0, so that every extent has its own offset. */
static inline size_t spill_footprint(size_t size) {
    return round_up(size + (size / SPILL_BLOCK + 1) * SPILL_CHECKSUM, 64);
}

/* ---- spill.c: space in the file ---- */
INTERNAL int spill_allocate(Spill *spill, size_t size, Extent *extent);
INTERNAL void spill_free(Spill *spill, Extent extent, size_t size);
/* Never allocates in the present file again. After a fork, both processes still read it. */
INTERNAL void spill_retire(Spill *spill);

/* ---- spill_io.c: one blob's bytes. These need no lock. ---- */
typedef struct {
    Extent extent;
    arena_id id;
    size_t size;
    char *buffer;
} SpillStream;

/* The stream has to be closed even if this fails. */
INTERNAL int spill_open(SpillStream *stream, Extent extent, arena_id id, size_t size);
INTERNAL void spill_close(SpillStream *stream);
INTERNAL int spill_write(const SpillStream *stream, const char *bytes);
/* The `read` of a ByteSource. ARENA_SPILL_LOST if the bytes are not those that were written. */
INTERNAL int spill_read(void *stream, int64_t offset, void *to, size_t size);
/* 1, 0, or the error of a read. */
INTERNAL int spill_equals(const SpillStream *stream, const char *bytes);
