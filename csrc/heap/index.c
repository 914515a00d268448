/* The unique index: from the hash of a stored blob's bytes to its position in the table.
 * Linear probing, at most half full, with no tombstones. */
#include <errno.h>
#include <string.h>

#include "heap/heap.h"

uint32_t index_key(uint64_t layout, uint64_t hash) {
    return (uint32_t)(hash ^ (layout * 0x9e3779b97f4a7c15u >> 32));
}

static size_t capacity_for(size_t count) {
    size_t capacity = os_page_size() / sizeof(IndexEntry);
    while (capacity < 2 * count) capacity *= 2;
    return capacity;
}

static void add_entry(Index *index, IndexEntry entry) {
    ASSERT(2 * index->count < index->capacity);
    size_t mask = index->capacity - 1, slot = entry.hash & mask;
    while (index->entries[slot].position_plus_one) slot = (slot + 1) & mask;
    index->entries[slot] = entry;
    index->count++;
}

static Index index_new(size_t capacity) {
    return (Index){(IndexEntry *)os_map(capacity * sizeof(IndexEntry)), 0, capacity};
}

void index_free(Index *index) {
    if (index->entries) os_unmap((char *)index->entries, index->capacity * sizeof(IndexEntry));
    *index = (Index){0};
}

int index_reserve(arena_heap *heap) {
    Index *index = &heap->index;
    if (2 * (index->count + 1) <= index->capacity) return 0;
    Index larger = index_new(capacity_for(index->count + 1));
    if (!larger.entries) return -ENOMEM;
    for (size_t slot = 0; slot < index->capacity; slot++)
        if (index->entries[slot].position_plus_one) add_entry(&larger, index->entries[slot]);
    index_free(index);
    *index = larger;
    return 0;
}

static IndexEntry entry_of(const arena_heap *heap, const Blob *blob) {
    return (IndexEntry){blob->hash, (uint32_t)(blob - heap->table.items) + 1};
}

void index_insert(arena_heap *heap, const Blob *blob) {
    add_entry(&heap->index, entry_of(heap, blob));
}

void index_prefetch(const arena_heap *heap, const Blob *blob) {
    if (heap->index.count)
        __builtin_prefetch(&heap->index.entries[blob->hash & (heap->index.capacity - 1)]);
}

void index_remove(arena_heap *heap, const Blob *blob) {
    IndexEntry *entries = heap->index.entries, entry = entry_of(heap, blob);
    size_t mask = heap->index.capacity - 1, hole = entry.hash & mask;
    for (; entries[hole].position_plus_one != entry.position_plus_one; hole = (hole + 1) & mask)
        ASSERT(entries[hole].position_plus_one); /* I4 */

    /* An entry that probed past the hole moves back into it, or searches would stop short. */
    for (size_t slot = (hole + 1) & mask; entries[slot].position_plus_one;
         slot = (slot + 1) & mask) {
        if (((slot - entries[slot].hash) & mask) < ((slot - hole) & mask)) continue;
        entries[hole] = entries[slot];
        hole = slot;
    }
    entries[hole] = (IndexEntry){0};
    heap->index.count--;
}

void index_rebuild(arena_heap *heap) {
    Index *index = &heap->index;
    if (!index->entries) return;
    size_t capacity = capacity_for(2 * index->count);
    Index smaller = capacity < index->capacity ? index_new(capacity) : (Index){0};
    if (smaller.entries) {
        index_free(index);
        *index = smaller;
    } else {
        memset(index->entries, 0, index->capacity * sizeof(IndexEntry));
        index->count = 0;
    }
    for (size_t i = 0; i < heap->table.count; i++)
        if (blob_is_stored(&heap->table.items[i])) index_insert(heap, &heap->table.items[i]);
}

Blob *index_next(arena_heap *heap, uint64_t layout, uint32_t hash, size_t size, size_t *probe) {
    if (!heap->index.count) return NULL;
    for (;;) {
        IndexEntry entry = heap->index.entries[(hash + (*probe)++) & (heap->index.capacity - 1)];
        if (!entry.position_plus_one) return NULL;
        Blob *blob = &heap->table.items[entry.position_plus_one - 1];
        if (entry.hash == hash && blob->layout == layout && blob->size == size) return blob;
    }
}
