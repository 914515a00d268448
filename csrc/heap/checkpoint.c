/* Threads and their checkpoints. A checkpoint is a length of its thread's log of holds. */
#include <stdlib.h>

#include "heap/heap.h"

static void commit_log(arena_thread *thread) {
    for (size_t i = 0; i < thread->log.count; i++) {
        Blob *blob = hold_drop(thread, i);
        if (!blob) continue;
        blob->committed = true;
        /* A sweep whose marking began before now may not have seen where the blob was put. */
        blob->held_at = thread->heap->clock;
    }
    thread->log.count = 0;
}

arena_thread *thread_new(arena_heap *heap) {
    arena_thread *thread = calloc(1, sizeof *thread);
    if (!thread) return NULL;
    if (++heap->threads_made == 0) heap->threads_made = 1;
    *thread = (arena_thread){.heap = heap, .next = heap->threads, .number = heap->threads_made};
    return heap->threads = thread;
}

void thread_delete(arena_thread *thread) {
    commit_log(thread);
    arena_thread **link = &thread->heap->threads;
    while (*link != thread) link = &(*link)->next;
    *link = thread->next;
    vector_free(&thread->log);
    vector_free(&thread->checkpoints);
    free(thread);
}

int checkpoint_open(arena_thread *thread, int64_t checkpoint) {
    int status = thread->heap->closed ? ARENA_CLOSED : vector_reserve(&thread->checkpoints, 1);
    if (!status)
        thread->checkpoints.items[thread->checkpoints.count++] =
            (Checkpoint){checkpoint, thread->log.count};
    return status;
}

int checkpoint_close(arena_thread *thread, int64_t checkpoint, bool keep) {
    if (thread->heap->closed) return ARENA_CLOSED;
    const Checkpoint *open = thread->checkpoints.items;
    size_t depth = thread->checkpoints.count;
    while (depth && open[depth - 1].id > checkpoint) depth--;
    if (!depth-- || open[depth].id != checkpoint) return ARENA_NO_CHECKPOINT;

    ASSERT(open[depth].log_length <= thread->log.count);
    thread->checkpoints.count = depth;
    if (!keep) {
        roll_back_log(thread, open[depth].log_length);
        slab_trim(&thread->heap->slabs);
    } else if (!is_speculating(thread)) {
        commit_log(thread);
    }
    ASSERT(is_speculating(thread) || !thread->log.count); /* I3 */
    vector_trim(&thread->log);
    vector_trim(&thread->checkpoints);
    return ARENA_OK;
}
