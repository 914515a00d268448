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
 * One mutex guards it all, and the entry points in api/ take it. A `Blob *` is good only until the
 * table grows or the lock is dropped: the functions that can do either say so, and their callers
 * look the id up again. A file calls only those that stand before it in the list below. */
#pragma once

#include "heap/slab.h"
#include "heap/spill.h"
#include "heap/vector.h"
#include "os/os.h"

enum { FEW_OPERANDS = 2 }; /* as many as fit in a record */

typedef enum {
    BLOB_NAMELESS, /* a draft, or what remains of a blob for its views and loans, or nothing */
    BLOB_LIVE,
    BLOB_FREED, /* waits in the queue for `take_freed` */
} BlobState;

typedef struct {
    arena_id id;
    uint64_t held_at; /* the heap's clock at the last hold or commit */
    size_t size;
    char *bytes; /* NULL while spilled, and for a declared blob */
    Slab *slab;  /* NULL if the bytes have a mapping of their own */
    union {
        uint64_t layout;  /* what the caller knows of it, such as its dtype and shape */
        OsTenant *tenant; /* on file */
    };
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
    const void *owner; /* the OS thread whose end deletes it, or NULL if the caller does */
    uint32_t number;
    VECTOR(arena_id) log; /* the holds taken since the outermost open checkpoint */
    VECTOR(Checkpoint) checkpoints;
};

struct arena_heap {
    OsMutex lock;
    OsCondition reader_done;
    arena_heap *next;  /* in the list that fork walks */
    size_t references; /* the owner, views, loans, and threads without an owner */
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

static inline bool is_speculating(const arena_thread *thread) {
    return thread && thread->checkpoints.count;
}

static inline void heap_lock(arena_heap *heap) {
    os_lock(&heap->lock);
}

/* ---- index.c ---- */
INTERNAL int index_reserve(arena_heap *heap);
INTERNAL void index_insert(arena_heap *heap, const Blob *blob);
INTERNAL void index_remove(arena_heap *heap, const Blob *blob);
INTERNAL void index_prefetch(const arena_heap *heap, const Blob *blob);
INTERNAL void index_rebuild(arena_heap *heap);
INTERNAL void index_free(Index *index);
/* What a blob is filed under. Without the layout, all empty blobs would share one chain. */
INTERNAL uint32_t index_key(uint64_t layout, uint64_t hash);
/* The next blob that may equal the given one, or NULL. `probe` starts at 0. */
INTERNAL Blob *index_next(arena_heap *heap, uint64_t layout, uint32_t hash, size_t size,
                          size_t *probe);

/* ---- table.c ---- */
INTERNAL int table_reserve(arena_heap *heap); /* may grow the table */
INTERNAL Blob *table_append(arena_heap *heap);
INTERNAL Blob *table_find(arena_heap *heap, arena_id id);
INTERNAL int table_find_live(arena_heap *heap, arena_id id, Blob **blob);
INTERNAL void table_squeeze(arena_heap *heap);

/* ---- storage.c ---- */
typedef struct {
    char *bytes;
    Slab *slab;
} Place;

/* The resident bytes that placing `size` more would add. */
INTERNAL size_t storage_cost(const arena_heap *heap, size_t size, bool own_pages);
INTERNAL bool storage_fits(const arena_heap *heap, size_t size, bool own_pages);
/* The size has to fit. */
INTERNAL int storage_place(arena_heap *heap, size_t size, bool own_pages, Place *place);
INTERNAL void storage_free(arena_heap *heap, size_t size, Place place);
/* Ends a mapping of a file, or what a freed loan left. */
INTERNAL void storage_unmap(Blob *blob, char *bytes);
/* Restores I5 after a record lost a reason to exist. */
INTERNAL void storage_settle(arena_heap *heap, Blob *blob);

/* ---- pin.c ---- */
INTERNAL void view_begin(arena_heap *heap, Blob *blob, bool is_loan, arena_view *view);
INTERNAL void view_end(arena_view *view);
/* Between these two the lock is dropped, and the record's bytes stay where the copy says. */
INTERNAL Blob reader_begin(arena_heap *heap, Blob *blob);
INTERNAL Blob *reader_end(arena_heap *heap, arena_id id);

/* ---- compact.c ---- */
/* Returns the bytes moved. */
INTERNAL size_t compact(arena_heap *heap, bool thorough);
/* Whether the holes are worth a walk over the table, beyond the first `slack` bytes of them. */
INTERNAL bool compaction_pays(const arena_heap *heap, size_t slack);

/* ---- evict.c ---- */
/* Compacts and spills until the size fits. May drop the lock. */
INTERNAL int make_room(arena_heap *heap, size_t size, bool own_pages);

/* ---- draft.c: those that make one may grow the table ---- */
/* The size has to fit. */
INTERNAL int draft_place(arena_heap *heap, size_t size, bool own_pages, arena_view *view);
/* Makes room first, so it may drop the lock. */
INTERNAL int draft_new(arena_heap *heap, size_t size, bool own_pages, arena_view *view);
/* Needs no lock. */
INTERNAL void draft_prepare(const arena_view *draft, size_t size, arena_purpose purpose);
/* A mapping of a range of a file, as `os_map_file` gives. Drops the lock. */
INTERNAL int draft_of_file(arena_heap *heap, int fd, int64_t offset, size_t size, int options,
                           arena_view *view);
/* The draft may move to pages of its own first, which may drop the lock. */
INTERNAL int draft_lend(arena_view *draft, arena_view *loan);

/* ---- fetch.c: both may drop the lock ---- */
INTERNAL int blob_view(arena_heap *heap, arena_id id, bool is_loan, arena_view *view);
/* A blob that is spilled stays so. */
INTERNAL int blob_read(arena_heap *heap, arena_id id, int64_t offset, char *to,
                       const arena_selection *selection);

/* ---- hold.c: a NULL thread stands for one with no checkpoint open ---- */
INTERNAL int hold_reserve(arena_thread *thread, size_t count);
INTERNAL void log_hold(arena_thread *thread, Blob *blob);
INTERNAL void hold(arena_heap *heap, arena_thread *thread, Blob *blob);
INTERNAL int hold_by_id(arena_heap *heap, arena_thread *thread, arena_id id);
/* Undoes the hold of an entry in the log, and gives its blob if that is still live. */
INTERNAL Blob *hold_drop(arena_thread *thread, size_t entry);

/* ---- blob.c: `thread` comes to hold the blob that is put, published or declared ---- */

/* What makes stored blobs equal, with the hash of the bytes. */
typedef struct {
    uint64_t layout, hash;
    const char *bytes;
    size_t size;
} Content;

/* Makes no room: if the bytes are new and past the budget, it returns 0. */
INTERNAL arena_id blob_put(arena_heap *heap, arena_thread *thread, Content content);
/* An equal blob, or 0. Drops the lock to compare, and may miss one after a collision. */
INTERNAL arena_id blob_find(arena_heap *heap, Content content);
/* Makes a draft a blob, or gives the equal one. `twin` is what `blob_find` said, or 0. */
INTERNAL arena_id blob_publish(const arena_view *draft, arena_thread *thread, uint64_t layout,
                               uint64_t hash, arena_id twin);
/* A blob whose bytes are elsewhere, or are computed from `operands`, which it keeps alive. */
INTERNAL arena_id blob_declare(arena_heap *heap, arena_thread *thread, uint64_t layout,
                               const arena_id *operands, uint32_t count);

/* ---- sweep.c: what these free joins the queue ---- */
/* Drops the holds in the log from `start` on, and frees the blobs that are left with none. */
INTERNAL void roll_back_log(arena_thread *thread, size_t start);
INTERNAL void free_all(arena_heap *heap);
INTERNAL void abandon(arena_heap *heap, arena_id id);
/* The sweep spares what is held from now on, which marking may miss. */
INTERNAL uint64_t begin_marking(arena_heap *heap);
INTERNAL int sweep(arena_heap *heap, arena_thread *thread, uint64_t began, const arena_id *marked,
                   size_t count, arena_collection *result);
/* Takes the oldest record out of the queue, which must have one. */
INTERNAL const Blob *take_freed(arena_heap *heap);

/* ---- checkpoint.c ---- */
INTERNAL arena_thread *thread_new(arena_heap *heap);
/* Commits its checkpoints. */
INTERNAL void thread_delete(arena_thread *thread);
/* The caller numbers them, upwards. */
INTERNAL int checkpoint_open(arena_thread *thread, int64_t checkpoint);
/* Commits or rolls back a checkpoint and those after it. */
INTERNAL int checkpoint_close(arena_thread *thread, int64_t checkpoint, bool keep);

/* ---- process.c ---- */
/* The one that the calling OS thread owns. The first gives NULL where the second makes it. */
INTERNAL arena_thread *thread_of_caller(arena_heap *heap);
INTERNAL int thread_for_caller(arena_heap *heap, arena_thread **thread);
INTERNAL void delete_owned_threads(arena_heap *heap, const void *spared_owner);
/* These two are called without the lock. */
INTERNAL void process_add(arena_heap *heap);
INTERNAL void process_remove(arena_heap *heap);

/* ---- heap.c ---- */
/* `budget` is SIZE_MAX for none, and `spill_dir` may be NULL. NULL if memory ran out. */
INTERNAL arena_heap *heap_new(size_t budget, const char *spill_dir);
/* Frees every blob. Views stay readable. */
INTERNAL void heap_close(arena_heap *heap);
/* Does the housekeeping that has fallen due, and unlocks.
 * If the caller gave up the last reference, the heap is gone afterwards. */
INTERNAL void heap_unlock(arena_heap *heap);

/* ---- verify.c ---- */
/* Walks the whole heap. Returns NULL, or the first broken invariant. */
INTERNAL const char *heap_verify(arena_heap *heap);
