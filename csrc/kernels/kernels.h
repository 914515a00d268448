/* Copies, casts and the hash. They know nothing of the heap. */
#pragma once

#include "base.h"

/* Below this, starting a second thread costs more than it gains. */
enum { SHARED_COPY = 8 << 20 };

/* Hashes `from`, and copies it in the same pass unless `to` is NULL. */
INTERNAL uint64_t hash_bytes(void *to, const void *from, size_t size);
/* The same, but a second thread takes half of a large one, and so half of its page faults. */
INTERNAL uint64_t hash_bytes_shared(void *to, const void *from, size_t size);

INTERNAL void copy_strided(char *to, const char *from, size_t item, const arena_axis *axes,
                           int rank);
INTERNAL void copy_selection(char *to, const char *from, const arena_selection *selection);

/* Bytes that are not in memory. `read` gives all that it is asked for, or a negative status. */
typedef struct {
    int (*read)(void *context, int64_t offset, void *to, size_t size);
    void *context;
} ByteSource;

INTERNAL int read_selection(char *to, ByteSource source, int64_t offset,
                            const arena_selection *selection);
/* The same, for a source that two threads may read at once. */
INTERNAL int read_selection_shared(char *to, ByteSource source, int64_t offset,
                                   const arena_selection *selection);

/* Rounds to nearest even. False, with nothing written, if these kernels have no such cast. */
INTERNAL bool cast_items(arena_conversion conversion, void *to, const void *from, size_t count);

/* The kernel sets that this CPU can run, the default first; NULL past the last. */
INTERNAL const char *kernels_name(int index);
INTERNAL void kernels_use(int index);
