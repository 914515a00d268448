/* What happens to all the heaps of a process: a fork, and the end of a thread. */
#include <errno.h>

#include "heap/heap.h"

static OsMutex heaps_lock = OS_MUTEX_INIT; /* taken before a heap's own */
static arena_heap *heaps;

arena_thread *thread_of_caller(arena_heap *heap) {
    arena_thread *thread = heap->threads;
    while (thread && thread->owner != os_thread_identity()) thread = thread->next;
    return thread;
}

static void end_thread(void) {
    os_lock(&heaps_lock);
    for (arena_heap *heap = heaps; heap; heap = heap->next) {
        heap_lock(heap);
        arena_thread *thread = thread_of_caller(heap);
        if (thread) thread_delete(thread);
        os_unlock(&heap->lock);
    }
    os_unlock(&heaps_lock);
}

int thread_for_caller(arena_heap *heap, arena_thread **thread) {
    if ((*thread = thread_of_caller(heap))) return 0;
    int status = os_at_thread_exit(end_thread);
    if (status) return status;
    if (!(*thread = thread_new(heap))) return -ENOMEM;
    (*thread)->owner = os_thread_identity();
    return 0;
}

void delete_owned_threads(arena_heap *heap, const void *spared_owner) {
    for (arena_thread *thread = heap->threads, *next; thread; thread = next) {
        next = thread->next;
        if (thread->owner && thread->owner != spared_owner) thread_delete(thread);
    }
}

static void files_at_fork(OsForkStep step) {
    os_watches_at_fork(step);
    os_leases_at_fork(step);
}

static void before_fork(void) {
    os_lock(&heaps_lock);
    for (arena_heap *heap = heaps; heap; heap = heap->next) heap_lock(heap);
    files_at_fork(OS_BEFORE_FORK);
}

/* Each process may still read what was spilled so far, so neither overwrites it. */
static void after_fork(void) {
    for (arena_heap *heap = heaps; heap; heap = heap->next) {
        spill_retire(&heap->spill);
        os_unlock(&heap->lock);
    }
    os_unlock(&heaps_lock);
}

static void after_fork_in_parent(void) {
    files_at_fork(OS_IN_PARENT);
    after_fork();
}

/* The threads that were reading, waiting for a reader or speculating do not exist in the child. */
static void after_fork_in_child(void) {
    files_at_fork(OS_IN_CHILD);
    for (arena_heap *heap = heaps; heap; heap = heap->next) {
        os_condition_init(&heap->reader_done);
        spill_retire(&heap->spill);
        for (size_t i = 0; heap->readers; i++) {
            Blob *blob = &heap->table.items[i];
            if (!blob->readers) continue;
            heap->readers -= blob->readers;
            blob->readers = 0;
            storage_settle(heap, blob);
        }
        delete_owned_threads(heap, os_thread_identity());
    }
    after_fork();
}

static void watch_forks(void) {
    os_watch_forks(before_fork, after_fork_in_parent, after_fork_in_child);
}

void process_add(arena_heap *heap) {
    static OsOnce watching = OS_ONCE_INIT;
    os_once(&watching, watch_forks);
    os_lock(&heaps_lock);
    heap->next = heaps;
    heaps = heap;
    os_unlock(&heaps_lock);
}

void process_remove(arena_heap *heap) {
    os_lock(&heaps_lock);
    arena_heap **link = &heaps;
    while (*link != heap) link = &(*link)->next;
    *link = heap->next;
    os_unlock(&heaps_lock);
}
