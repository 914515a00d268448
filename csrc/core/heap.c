/* A heap's own life: creation, its lock, fork, and the end. */
#include "core/heap.h"

#include <stdlib.h>
#include <string.h>

static pthread_mutex_t heaps_lock = PTHREAD_MUTEX_INITIALIZER;
static arena_heap *heaps;

void heap_lock(arena_heap *heap) {
    pthread_mutex_lock(&heap->lock);
}

static void before_fork(void) {
    pthread_mutex_lock(&heaps_lock);
    for (arena_heap *heap = heaps; heap; heap = heap->next) heap_lock(heap);
}

/* Each process may still read what was spilled so far, so neither overwrites it. */
static void after_fork(void) {
    for (arena_heap *heap = heaps; heap; heap = heap->next) {
        spill_retire(&heap->spill);
        pthread_mutex_unlock(&heap->lock);
    }
    pthread_mutex_unlock(&heaps_lock);
}

/* The threads that were reading, or waiting for a reader, do not exist in the child. */
static void after_fork_in_child(void) {
    for (arena_heap *heap = heaps; heap; heap = heap->next) {
        pthread_cond_init(&heap->reader_done, NULL);
        spill_retire(&heap->spill);
        for (size_t i = 0; heap->readers; i++) {
            Blob *blob = &heap->table.items[i];
            if (!blob->readers) continue;
            heap->readers -= blob->readers;
            blob->readers = 0;
            storage_settle(heap, blob);
        }
    }
    after_fork();
}

static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

arena_heap *arena_new(size_t budget, const char *spill_dir) {
    static pthread_once_t watching = PTHREAD_ONCE_INIT;
    pthread_once(&watching, watch_forks);

    arena_heap *heap = calloc(1, sizeof *heap + (spill_dir ? strlen(spill_dir) + 1 : 0));
    if (!heap) return NULL;
    pthread_mutex_init(&heap->lock, NULL);
    pthread_cond_init(&heap->reader_done, NULL);
    heap->references = 1;
    heap->budget = budget;
    heap->slabs.resident = &heap->stats.resident_bytes;
    if (spill_dir) heap->spill.directory = strcpy((char *)(heap + 1), spill_dir);

    pthread_mutex_lock(&heaps_lock);
    heap->next = heaps;
    heaps = heap;
    pthread_mutex_unlock(&heaps_lock);
    return heap;
}

static void destroy(arena_heap *heap) {
    pthread_mutex_lock(&heaps_lock);
    arena_heap **link = &heaps;
    while (*link != heap) link = &(*link)->next;
    *link = heap->next;
    pthread_mutex_unlock(&heaps_lock);

    vector_free(&heap->table);
    index_free(&heap->index);
    spill_retire(&heap->spill);
    pthread_cond_destroy(&heap->reader_done);
    pthread_mutex_destroy(&heap->lock);
    free(heap);
}

void heap_unlock(arena_heap *heap) {
    /* Without a gc, as in eager mode, holes must not pile up.
     * They have to be enough to pay for moving the live bytes. */
    if (compaction_pays(heap, SLAB_SIZE + heap->slabs.live / 2)) compact(heap, false);
    if (heap->closed) slab_trim(&heap->slabs);
    table_squeeze(heap);
    bool is_last = heap->references == 0;
    pthread_mutex_unlock(&heap->lock);
    if (is_last) destroy(heap);
}

void arena_close(arena_heap *heap) {
    heap_lock(heap);
    heap->closed = true;
    free_all(heap);
    compact(heap, true);
    heap_unlock(heap);
}

void arena_delete(arena_heap *heap) {
    arena_close(heap);
    heap_lock(heap);
    heap->references--;
    heap_unlock(heap);
}

arena_stats arena_get_stats(arena_heap *heap) {
    heap_lock(heap);
    arena_stats stats = heap->stats;
    heap_unlock(heap);
    return stats;
}
