/* Slabs hold the small blobs, bump-allocated and of mixed sizes.
 * There are no size classes and no free lists: compaction takes the holes away. */
#pragma once

#include "os/os.h"

enum { SLAB_SIZE = 2 << 20, BLOB_ALIGNMENT = 64 };

typedef struct Slab {
    struct Slab *previous, *next;
    char *base;
    size_t top;      /* where the next blob goes */
    size_t live;     /* the footprints of its blobs */
    size_t resident; /* pages touched and not given back */
    size_t garbage;  /* holes made since compaction last looked */
    bool punched;    /* pages below `top` were given back, so it takes no more blobs */
    bool compacting;
} Slab;

typedef struct {
    Slab *all, *current;
    size_t live, garbage;
    size_t *resident; /* the heap's count, to which the slabs add theirs */
} Slabs;

/* Even an empty blob takes room, so every blob has an address of its own. */
static inline size_t slab_footprint(size_t size) {
    return size ? round_up(size, BLOB_ALIGNMENT) : BLOB_ALIGNMENT;
}

INTERNAL bool slab_has_room(const Slabs *slabs, size_t size);
/* The resident bytes that allocating `size` would add. */
INTERNAL size_t slab_cost(const Slabs *slabs, size_t size);
/* Resident bytes that no blob has: holes, and the free end of the current slab. */
INTERNAL size_t slab_slack(const Slabs *slabs);
/* Allocates in `slabs->current`, opening a new one if need be. NULL if the OS refuses. */
INTERNAL char *slab_allocate(Slabs *slabs, size_t size);
INTERNAL void slab_free(Slabs *slabs, Slab *slab, char *bytes, size_t size);
/* Gives back the unused pages at the end of the current slab, and the slab itself if it is empty.
 */
INTERNAL void slab_trim(Slabs *slabs);

/* For compaction. */
INTERNAL void slab_make_current(Slabs *slabs, Slab *slab);
INTERNAL void slab_set_resident(Slabs *slabs, Slab *slab, size_t resident);
INTERNAL void slab_forget_garbage(Slabs *slabs, Slab *slab);
INTERNAL void slab_delete(Slabs *slabs, Slab *slab);

/* Under AddressSanitizer, the bytes of a slab that belong to no blob are off limits. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#define poison ASAN_POISON_MEMORY_REGION
#define unpoison ASAN_UNPOISON_MEMORY_REGION
#else
#define poison(start, size) ((void)(start), (void)(size))
#define unpoison poison
#endif
