/* A heap's own life: creation, housekeeping, and the end. */
#include "heap/heap.h"

#include <stdlib.h>
#include <string.h>

arena_heap *heap_new(size_t budget, const char *spill_dir) {
    arena_heap *heap = calloc(1, sizeof *heap + (spill_dir ? strlen(spill_dir) + 1 : 0));
    if (!heap) return NULL;
    os_mutex_init(&heap->lock);
    os_condition_init(&heap->reader_done);
    heap->references = 1;
    heap->budget = budget;
    heap->slabs.resident = &heap->stats.resident_bytes;
    if (spill_dir) heap->spill.directory = strcpy((char *)(heap + 1), spill_dir);
    process_add(heap);
    return heap;
}

static void destroy(arena_heap *heap) {
    process_remove(heap);
    ASSERT(heap->closed && !heap->threads && !heap->stats.resident_bytes);
    vector_free(&heap->table);
    index_free(&heap->index);
    spill_retire(&heap->spill);
    os_condition_destroy(&heap->reader_done);
    os_mutex_destroy(&heap->lock);
    free(heap);
}

void heap_unlock(arena_heap *heap) {
    /* Without a gc, as in eager mode, holes must not pile up.
     * They have to be enough to pay for moving the live bytes. */
    if (compaction_pays(heap, SLAB_SIZE + heap->slabs.live / 2)) compact(heap, false);
    if (heap->closed) slab_trim(&heap->slabs);
    table_squeeze(heap);
    bool is_last = heap->references == 0;
    os_unlock(&heap->lock);
    if (is_last) destroy(heap);
}

void heap_close(arena_heap *heap) {
    heap->closed = true;
    free_all(heap);
    delete_owned_threads(heap, NULL);
    compact(heap, true);
}
