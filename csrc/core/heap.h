/* The structures of the heap, and the invariants that verify.c checks.
 *
 * I1  The table is in order of id, so an operand stands before the blobs that use it.
 * I2  A live blob's operands are live, and `users` counts the references to each.
 * I3  `holds` counts a live blob's entries in the logs of open checkpoints.
 * I4  The unique index has exactly the live stored blobs, each under the hash of its bytes.
 * I5  A record has bytes exactly while it is live and stored, pinned, or being read.
 * I6  Pinned, lent and being-read bytes do not move. Lent bytes share no page.
 * I7  Bytes are 64-byte aligned, and no two blobs overlap, in a slab or in a spill file.
 * I8  The statistics are the sums of their parts, and `resident_bytes` is within the budget.
 *
 * One mutex guards it all. A `Blob *` is good only until the table grows or the lock is dropped:
 * the functions that can do either say so, and their callers look the id up again. */
#pragma once

#include <pthread.h>

#include "arena.h"
#include "core/pages.h"
#include "core/slab.h"
#include "core/spill.h"
#include "core/vector.h"

enum { FEW_OPERANDS = 2 }; /* as many as fit in a record */

typedef enum {
    BLOB_NAMELESS, /* a draft, or what remains of a blob for its views and loans, or nothing */
    BLOB_LIVE,
    BLOB_FREED, /* waits in the queue of `arena_freed` */
} BlobState;

typedef struct {
    arena_id id;
    uint64_t held_at; /* the heap's clock at the last hold or commit */
    size_t size;
    char *bytes; /* NULL while spilled, and for a declared blob */
    Slab *slab;  /* NULL if the bytes have a mapping of their own */
    uint64_t layout;
    union {
        Extent spilled; /* kept when the bytes come back, so a second eviction is free */
        arena_id few_operands[FEW_OPERANDS];
        arena_id *many_operands;
    };
    union {
        uint32_t hash;          /* stored: its key in the index */
        uint32_t operand_count; /* declared */
    };
    uint32_t holds, users;
    uint32_t pins, loans, readers;
    uint32_t last_holder; /* spares the log a second entry from the same thread */
    uint32_t next_freed;  /* a position in the table */
    uint8_t state, fate;
    bool declared : 1;
    bool committed : 1; /* held outside any checkpoint, so only a sweep frees it */
    bool abandoned : 1;
    bool marked : 1;
    bool warm : 1;    /* used since the eviction hand last passed */
    bool on_file : 1; /* the bytes are a mapping of the caller's file */
    bool fence_is_mapping : 1;
} Blob;

typedef struct {
    uint32_t hash, position_plus_one;
} IndexEntry;

typedef struct {
    IndexEntry *entries;
    size_t count, capacity;
} Index;

typedef struct {
    int64_t id;
    size_t log_length;
} Checkpoint;

struct arena_thread {
    arena_heap *heap;
    arena_thread *next;
    uint32_t number;
    VECTOR(arena_id) log; /* the holds taken since the outermost open checkpoint */
    VECTOR(Checkpoint) checkpoints;
};

struct arena_heap {
    pthread_mutex_t lock;
    pthread_cond_t reader_done;
    arena_heap *next;  /* in the list that fork walks */
    size_t references; /* the owner, views, loans and threads */
    bool closed;

    VECTOR(Blob) table;
    size_t vacant;  /* records that nothing needs any more */
    size_t readers; /* of all blobs together */
    struct {
        uint32_t first, last;
        size_t count;
    } freed;
    Index index;

    arena_thread *threads;
    uint32_t threads_made;
    uint64_t clock;

    size_t budget;
    arena_stats stats;
    Slabs slabs;
    Spill spill;
    size_t eviction_hand;
};

static inline bool blob_is_stored(const Blob *blob) {
    return blob->state == BLOB_LIVE && !blob->declared;
}

static inline arena_id *blob_operands(Blob *blob) {
    return blob->operand_count > FEW_OPERANDS ? blob->many_operands : blob->few_operands;
}

static inline size_t blob_pinned_bytes(const Blob *blob) {
    return blob->bytes && !blob->on_file && (blob->pins || blob->loans) ? blob->size : 0;
}

/* An empty blob that is lent has a page too. */
static inline size_t blob_mapped_size(const Blob *blob) {
    return blob->size ? blob->size : 1;
}

static inline bool blob_can_move(const Blob *blob) {
    return blob->bytes && !blob->pins && !blob->loans && !blob->readers;
}

static inline bool blob_is_vacant(const Blob *blob) {
    return blob->state == BLOB_NAMELESS && !blob->pins && !blob->loans && !blob->readers;
}

/* heap.c */
void heap_lock(arena_heap *heap);
/* Ends a call: does the housekeeping that has fallen due, and unlocks.
 * If the call gave up the last reference, the heap is gone afterwards. */
void heap_unlock(arena_heap *heap);

/* table.c */
int table_reserve(arena_heap *heap); /* may grow the table */
Blob *table_append(arena_heap *heap);
Blob *table_find(arena_heap *heap, arena_id id);
int table_find_live(arena_heap *heap, arena_id id, Blob **blob);
void table_squeeze(arena_heap *heap);

/* index.c */
int index_reserve(arena_heap *heap);
void index_insert(arena_heap *heap, const Blob *blob);
void index_remove(arena_heap *heap, const Blob *blob);
void index_prefetch(const arena_heap *heap, const Blob *blob);
void index_rebuild(arena_heap *heap);
void index_free(Index *index);
/* What a blob is filed under. Without the layout, all empty blobs would share one chain. */
uint32_t index_key(uint64_t layout, uint64_t hash);
/* The next blob that may equal the given one, or NULL. `probe` starts at 0. */
Blob *index_next(arena_heap *heap, uint64_t layout, uint32_t hash, size_t size, size_t *probe);

/* storage.c */
typedef struct {
    char *bytes;
    Slab *slab;
} Place;

bool storage_fits(const arena_heap *heap, size_t size, bool own_pages);
/* May drop the lock, to make room. */
int storage_allocate(arena_heap *heap, size_t size, bool own_pages, Place *place);
void storage_free(arena_heap *heap, size_t size, Place place);
/* Brings a live blob's bytes into memory, on pages of their own if asked. May drop the lock. */
int storage_fetch(arena_heap *heap, arena_id id, bool own_pages, Blob **blob);
/* Restores I5 after a record lost a reason to exist. */
void storage_settle(arena_heap *heap, Blob *blob);
/* Between these two the lock is dropped, and the record's bytes stay where the copy says. */
Blob reader_begin(arena_heap *heap, Blob *blob);
Blob *reader_end(arena_heap *heap, arena_id id);

/* view.c */
/* May drop the lock and grow the table. */
int draft_new(arena_heap *heap, size_t size, bool own_pages, arena_view *view);
void view_end(arena_view *view);

/* evict.c: frees some memory on the way to `needed` more bytes; 0 means "try again".
 * May drop the lock. */
int make_room(arena_heap *heap, size_t needed);

/* compact.c: returns the bytes moved. */
size_t compact(arena_heap *heap, bool thorough);
/* Whether the holes are worth a walk over the table, beyond the first `slack` bytes of them. */
bool compaction_pays(const arena_heap *heap, size_t slack);

/* checkpoint.c */
bool is_speculating(const arena_thread *thread);
void log_hold(arena_thread *thread, Blob *blob);
int hold_reserve(arena_thread *thread, size_t count);
void hold(arena_heap *heap, arena_thread *thread, Blob *blob);

/* sweep.c */
/* Drops the holds in the log from `start` on, and frees the blobs that are left with none. */
void roll_back_log(arena_thread *thread, size_t start);
void free_all(arena_heap *heap);
