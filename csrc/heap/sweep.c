/* The death of blobs. Nothing here allocates, so freeing cannot fail halfway. */
#include <stdlib.h>

#include "heap/heap.h"

/* A large index misses the cache at every removal, unless the sweep asks this far ahead. */
enum { LOOKAHEAD = 8 };

/* What one call may free. */
typedef struct {
    arena_fate fate;
    bool frees_committed;
    uint64_t began; /* spares the blobs held since */
} Verdict;

static bool is_doomed(const Blob *blob, Verdict verdict) {
    if (blob->state != BLOB_LIVE || blob->users) return false;
    if (blob->abandoned || verdict.fate == ARENA_SHUT_DOWN) return true;
    return !blob->marked && !blob->holds && blob->held_at < verdict.began &&
           (verdict.frees_committed || !blob->committed);
}

static void free_one(arena_heap *heap, Blob *blob, arena_fate fate) {
    ASSERT(blob->state == BLOB_LIVE && !blob->users); /* I2 */
    if (!blob->declared) index_remove(heap, blob);
    heap->stats.live_blobs--;
    heap->stats.live_bytes -= blob->size;
    if (!blob->bytes) heap->stats.spilled_bytes -= blob->size;
    blob->state = BLOB_FREED;
    blob->fate = (uint8_t)fate;
    storage_settle(heap, blob);

    uint32_t position = (uint32_t)(blob - heap->table.items);
    if (heap->freed.count++)
        heap->table.items[heap->freed.last].next_freed = position;
    else
        heap->freed.first = position;
    heap->freed.last = position;
}

/* Frees a doomed blob, then the operands that this dooms. The queue doubles as the work list. */
static void free_if_doomed(arena_heap *heap, Blob *blob, Verdict verdict) {
    if (!is_doomed(blob, verdict)) return;
    free_one(heap, blob, verdict.fate);
    for (;; blob = &heap->table.items[blob->next_freed]) {
        for (size_t i = 0; blob->declared && i < blob->operand_count; i++) {
            Blob *operand = table_find(heap, blob_operands(blob)[i]);
            ASSERT(operand && operand->state == BLOB_LIVE && operand->users); /* I2 */
            operand->users--;
            if (is_doomed(operand, verdict)) free_one(heap, operand, verdict.fate);
        }
        if (blob->declared && blob->operand_count > FEW_OPERANDS) free(blob->many_operands);
        if (blob == &heap->table.items[heap->freed.last]) return;
    }
}

/* The youngest go first, which lets the top of the current slab come down. */
static void free_doomed_in_table(arena_heap *heap, Verdict verdict) {
    for (size_t i = heap->table.count; i--;) {
        if (i >= LOOKAHEAD) index_prefetch(heap, &heap->table.items[i - LOOKAHEAD]);
        free_if_doomed(heap, &heap->table.items[i], verdict);
    }
}

static void drop_holds(arena_thread *thread, size_t start, Verdict verdict) {
    arena_id *log = thread->log.items;
    Blob *blob;
    for (size_t i = start; i < thread->log.count; i++) hold_drop(thread, i);
    for (; thread->log.count > start; thread->log.count--)
        if (!table_find_live(thread->heap, log[thread->log.count - 1], &blob))
            free_if_doomed(thread->heap, blob, verdict);
}

void roll_back_log(arena_thread *thread, size_t start) {
    drop_holds(thread, start, (Verdict){ARENA_ROLLED_BACK, .began = UINT64_MAX});
}

/* A rollback to the innermost checkpoint that spares the marked, and then holds them again. */
static void sweep_log(arena_thread *thread, uint64_t began) {
    size_t start = thread->checkpoints.items[thread->checkpoints.count - 1].log_length;
    size_t end = thread->log.count;
    drop_holds(thread, start, (Verdict){ARENA_COLLECTED, .began = began});
    for (size_t i = start; i < end; i++) {
        Blob *blob;
        if (!table_find_live(thread->heap, thread->log.items[i], &blob)) log_hold(thread, blob);
    }
}

void free_all(arena_heap *heap) {
    free_doomed_in_table(heap, (Verdict){.fate = ARENA_SHUT_DOWN});
}

void abandon(arena_heap *heap, arena_id id) {
    Blob *blob;
    if (table_find_live(heap, id, &blob)) return;
    blob->abandoned = true;
    free_if_doomed(heap, blob, (Verdict){.fate = ARENA_ABANDONED});
}

uint64_t begin_marking(arena_heap *heap) {
    return ++heap->clock;
}

static void set_marks(arena_heap *heap, const arena_id *ids, size_t count, bool marked) {
    Blob *blob;
    for (size_t i = 0; i < count; i++) {
        if (table_find_live(heap, ids[i], &blob)) continue;
        blob->marked = marked;
        /* A root that lived only as an operand must not go with a later rollback of its user. */
        blob->committed |= !blob->holds;
    }
}

int sweep(arena_heap *heap, arena_thread *thread, uint64_t began, const arena_id *marked,
          size_t count, arena_collection *result) {
    if (heap->closed) return ARENA_CLOSED;
    arena_stats before = heap->stats;
    set_marks(heap, marked, count, true);
    if (is_speculating(thread))
        sweep_log(thread, began);
    else
        free_doomed_in_table(heap, (Verdict){ARENA_COLLECTED, true, began});
    set_marks(heap, marked, count, false);
    result->freed_blobs = before.live_blobs - heap->stats.live_blobs;
    result->freed_bytes = before.live_bytes - heap->stats.live_bytes;
    /* Library code collects often, and must not pay for a walk over its caller's blobs. */
    bool compacts = !is_speculating(thread) || compaction_pays(heap, 0);
    result->moved_bytes = compacts ? compact(heap, false) : 0;
    slab_trim(&heap->slabs);
    return ARENA_OK;
}

const Blob *take_freed(arena_heap *heap) {
    Blob *blob = &heap->table.items[heap->freed.first];
    ASSERT(heap->freed.count && blob->state == BLOB_FREED);
    heap->freed.first = blob->next_freed;
    heap->freed.count--;
    blob->state = BLOB_NAMELESS;
    heap->vacant += blob_is_vacant(blob);
    return blob;
}
