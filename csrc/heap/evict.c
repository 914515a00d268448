/* Staying within the budget: first compact, then move cold blobs to the spill file. */
#include "heap/heap.h"

/* The clock algorithm, over the table. Sets `busy` if a blob was passed over for a reader. */
static Blob *next_cold(arena_heap *heap, bool *busy) {
    for (size_t steps = 2 * heap->table.count; steps--;) {
        if (heap->eviction_hand >= heap->table.count) heap->eviction_hand = 0;
        Blob *blob = &heap->table.items[heap->eviction_hand++];
        if (!blob->bytes || blob->pins || blob->loans) continue;
        if (blob->readers)
            *busy = true;
        else if (blob->warm)
            blob->warm = false;
        else
            return blob;
    }
    return NULL;
}

/* Writes outside the lock. If the blob is viewed or freed meanwhile, it is left as it is. */
static int evict(arena_heap *heap, Blob *blob) {
    if (!blob->spilled.file) {
        Extent extent;
        int status = spill_allocate(&heap->spill, blob->size, &extent);
        if (status) return status;
        Blob was = reader_begin(heap, blob);
        SpillStream stream;
        status = spill_open(&stream, extent, was.id, was.size);
        if (!status) status = spill_write(&stream, was.bytes);
        spill_close(&stream);
        blob = reader_end(heap, was.id);
        ASSERT(!blob->spilled.file); /* as its reader, this thread was the only one to evict it */
        if (status || blob->state != BLOB_LIVE) {
            spill_free(&heap->spill, extent, was.size);
            return status;
        }
        blob->spilled = extent;
    }
    if (blob_can_move(blob)) {
        storage_free(heap, blob->size, (Place){blob->bytes, blob->slab});
        blob->bytes = NULL;
        blob->slab = NULL;
        heap->stats.spilled_bytes += blob->size;
    }
    return 0;
}

static bool compaction_helps(arena_heap *heap, bool thorough) {
    size_t before = heap->stats.resident_bytes;
    compact(heap, thorough);
    return heap->stats.resident_bytes < before;
}

/* Frees some memory on the way to `needed` more bytes. 0 means "try again". */
static int free_some(arena_heap *heap, size_t needed) {
    if (needed > heap->budget - heap->stats.pinned_bytes) return ARENA_OVER_BUDGET;
    if (compaction_helps(heap, false)) return 0;

    size_t free_now = heap->budget - heap->stats.resident_bytes;
    size_t goal = needed > free_now ? needed - free_now : 1, evicted = 0;
    bool busy = false;
    for (Blob *blob; heap->spill.directory && evicted < goal && (blob = next_cold(heap, &busy));) {
        /* Small blobs leave holes, and the compaction after them is worth it only for a batch. */
        if (blob->slab && goal < heap->budget / 8) goal = heap->budget / 8;
        evicted += slab_footprint(blob->size);
        int status = evict(heap, blob);
        if (status) return status;
    }
    if (evicted || compaction_helps(heap, true)) return 0;
    if (!busy) return ARENA_OVER_BUDGET;
    os_wait(&heap->reader_done, &heap->lock);
    return 0;
}

int make_room(arena_heap *heap, size_t size, bool own_pages) {
    int status = 0;
    while (!status && !storage_fits(heap, size, own_pages))
        status = free_some(heap, storage_cost(heap, size, own_pages));
    return status;
}
