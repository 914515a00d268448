/* The blob table: an array of records in order of birth.
 * An id that is not in it, or whose record is not live, is stale: there is nothing to reuse. */
#include <errno.h>
#include <stdatomic.h>

#include "heap/heap.h"

static _Atomic arena_id last_id;

int table_reserve(arena_heap *heap) {
    if (heap->closed) return ARENA_CLOSED;
    if (heap->table.count >= INT32_MAX) return -ENOMEM; /* positions are kept in 32 bits */
    return vector_reserve(&heap->table, 1);
}

Blob *table_append(arena_heap *heap) {
    ASSERT(heap->table.count < heap->table.capacity);
    Blob *blob = &heap->table.items[heap->table.count++];
    *blob = (Blob){.id = ++last_id};
    ASSERT(blob == heap->table.items || blob[-1].id < blob->id); /* I1 */
    return blob;
}

Blob *table_find(arena_heap *heap, arena_id id) {
    Blob *blobs = heap->table.items;
    if (!heap->table.count || id <= 0) return NULL;
    size_t high = heap->table.count - 1;
    if (id > blobs[high].id) return NULL;

    /* Ids differ by at least 1, which bounds the distance from the end. So finding a young blob
     * does not depend on the number of older ones, and takes one probe if no id is missing. */
    size_t distance = (size_t)(blobs[high].id - id);
    size_t low = distance < high ? high - distance : 0;
    while (blobs[low].id < id) {
        size_t middle = low + (high - low + 1) / 2;
        if (middle == low) break;
        if (blobs[middle].id <= id)
            low = middle;
        else
            high = middle - 1;
    }
    return blobs[low].id == id ? &blobs[low] : NULL;
}

int table_find_live(arena_heap *heap, arena_id id, Blob **blob) {
    *blob = table_find(heap, id);
    return *blob && (*blob)->state == BLOB_LIVE ? ARENA_OK : ARENA_STALE;
}

void table_squeeze(arena_heap *heap) {
    Blob *blobs = heap->table.items;
    while (heap->vacant && blob_is_vacant(&blobs[heap->table.count - 1])) {
        heap->table.count--;
        heap->vacant--;
    }
    /* The queue of freed blobs is made of positions, so they must not change under it. */
    if (heap->freed.count) return;

    bool mostly_vacant = heap->vacant > heap->table.count / 2;
    if (mostly_vacant) {
        size_t kept = 0;
        for (size_t i = 0; i < heap->table.count; i++)
            if (!blob_is_vacant(&blobs[i])) blobs[kept++] = blobs[i];
        heap->table.count = kept;
        heap->vacant = heap->eviction_hand = 0;
    }
    size_t capacity = heap->table.capacity;
    vector_trim(&heap->table);
    if (mostly_vacant || heap->table.capacity < capacity) index_rebuild(heap);
}
