/* Holds and checkpoints.
 *
 * A thread with a checkpoint open logs each blob that it comes to hold, and a checkpoint is a
 * length of that log. A hold taken outside any checkpoint can never be rolled back, so it needs
 * no entry: it sets `committed`. */
#include <stdlib.h>

#include "core/heap.h"

bool is_speculating(const arena_thread *thread) {
    return thread && thread->checkpoints.count;
}

int hold_reserve(arena_thread *thread, size_t count) {
    return is_speculating(thread) ? vector_reserve(&thread->log, count) : 0;
}

void log_hold(arena_thread *thread, Blob *blob) {
    if (blob->last_holder == thread->number) return;
    blob->last_holder = thread->number;
    blob->holds++;
    thread->log.items[thread->log.count++] = blob->id;
}

void hold(arena_heap *heap, arena_thread *thread, Blob *blob) {
    blob->held_at = heap->clock;
    blob->abandoned = false;
    if (is_speculating(thread))
        log_hold(thread, blob);
    else
        blob->committed = true;
}

int arena_hold(arena_heap *heap, arena_thread *thread, arena_id id) {
    Blob *blob;
    heap_lock(heap);
    int status = table_find_live(heap, id, &blob);
    if (!status) status = hold_reserve(thread, 1);
    if (!status) hold(heap, thread, blob);
    heap_unlock(heap);
    return status;
}

static void commit_log(arena_thread *thread) {
    for (size_t i = 0; i < thread->log.count; i++) {
        Blob *blob;
        if (table_find_live(thread->heap, thread->log.items[i], &blob)) continue;
        blob->holds--;
        blob->last_holder = 0;
        blob->committed = true;
        /* A sweep whose marking began before now may not have seen where the blob was put. */
        blob->held_at = thread->heap->clock;
    }
    thread->log.count = 0;
}

arena_thread *arena_thread_new(arena_heap *heap) {
    arena_thread *thread = calloc(1, sizeof *thread);
    if (!thread) return NULL;
    heap_lock(heap);
    if (++heap->threads_made == 0) heap->threads_made = 1;
    *thread = (arena_thread){.heap = heap, .next = heap->threads, .number = heap->threads_made};
    heap->threads = thread;
    heap->references++;
    heap_unlock(heap);
    return thread;
}

void arena_thread_delete(arena_thread *thread) {
    arena_heap *heap = thread->heap;
    heap_lock(heap);
    commit_log(thread);
    arena_thread **link = &heap->threads;
    while (*link != thread) link = &(*link)->next;
    *link = thread->next;
    heap->references--;
    heap_unlock(heap);
    vector_free(&thread->log);
    vector_free(&thread->checkpoints);
    free(thread);
}

int arena_checkpoint(arena_thread *thread, int64_t checkpoint) {
    heap_lock(thread->heap);
    int status = thread->heap->closed ? ARENA_CLOSED : vector_reserve(&thread->checkpoints, 1);
    if (!status)
        thread->checkpoints.items[thread->checkpoints.count++] =
            (Checkpoint){checkpoint, thread->log.count};
    heap_unlock(thread->heap);
    return status;
}

/* Closes a checkpoint and those after it, and gives the length that the log had then. */
static int close_checkpoints(arena_thread *thread, int64_t id, size_t *log_length) {
    if (thread->heap->closed) return ARENA_CLOSED;
    for (size_t depth = thread->checkpoints.count; depth--;) {
        Checkpoint checkpoint = thread->checkpoints.items[depth];
        if (checkpoint.id < id) break;
        if (checkpoint.id > id) continue;
        thread->checkpoints.count = depth;
        *log_length = checkpoint.log_length;
        return ARENA_OK;
    }
    return ARENA_NO_CHECKPOINT;
}

static int end_speculation(arena_thread *thread, int64_t checkpoint, bool keep) {
    size_t start;
    heap_lock(thread->heap);
    int status = close_checkpoints(thread, checkpoint, &start);
    if (!status && !keep) {
        roll_back_log(thread, start);
        slab_trim(&thread->heap->slabs);
    } else if (!status && !is_speculating(thread)) {
        commit_log(thread);
    }
    vector_trim(&thread->log);
    vector_trim(&thread->checkpoints);
    heap_unlock(thread->heap);
    return status;
}

int arena_commit(arena_thread *thread, int64_t checkpoint) {
    return end_speculation(thread, checkpoint, true);
}

int arena_rollback(arena_thread *thread, int64_t checkpoint) {
    return end_speculation(thread, checkpoint, false);
}
