/* Holds.
 *
 * A thread with a checkpoint open logs each blob that it comes to hold. A hold taken outside any
 * checkpoint can never be rolled back, so it needs no entry: it sets `committed`. */
#include "heap/heap.h"

int hold_reserve(arena_thread *thread, size_t count) {
    return is_speculating(thread) ? vector_reserve(&thread->log, count) : 0;
}

void log_hold(arena_thread *thread, Blob *blob) {
    if (blob->last_holder == thread->number) return;
    ASSERT(thread->log.count < thread->log.capacity);
    blob->last_holder = thread->number;
    blob->holds++;
    thread->log.items[thread->log.count++] = blob->id;
}

void hold(arena_heap *heap, arena_thread *thread, Blob *blob) {
    ASSERT(blob->state == BLOB_LIVE); /* I3 */
    blob->held_at = heap->clock;
    blob->abandoned = false;
    if (is_speculating(thread))
        log_hold(thread, blob);
    else
        blob->committed = true;
}

int hold_by_id(arena_heap *heap, arena_thread *thread, arena_id id) {
    Blob *blob;
    int status = table_find_live(heap, id, &blob);
    if (!status) status = hold_reserve(thread, 1);
    if (!status) hold(heap, thread, blob);
    return status;
}

Blob *hold_drop(arena_thread *thread, size_t entry) {
    Blob *blob;
    if (table_find_live(thread->heap, thread->log.items[entry], &blob)) return NULL;
    ASSERT(blob->holds); /* I3 */
    blob->holds--;
    blob->last_holder = 0;
    return blob;
}
