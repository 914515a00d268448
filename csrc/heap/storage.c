/* Places in memory: in a slab, or on pages of their own. Nothing here moves or evicts a blob. */
#include <errno.h>

#include "heap/heap.h"

static size_t own_pages_size(size_t size) {
    return pages_round(slab_footprint(size));
}

size_t storage_cost(const arena_heap *heap, size_t size, bool own_pages) {
    return own_pages || size >= ARENA_LARGE ? own_pages_size(size) : slab_cost(&heap->slabs, size);
}

bool storage_fits(const arena_heap *heap, size_t size, bool own_pages) {
    return storage_cost(heap, size, own_pages) <= heap->budget - heap->stats.resident_bytes;
}

int storage_place(arena_heap *heap, size_t size, bool own_pages, Place *place) {
    arena_stats *stats = &heap->stats;
    own_pages |= size >= ARENA_LARGE;
    char *bytes = own_pages ? os_map(own_pages_size(size)) : slab_allocate(&heap->slabs, size);
    if (!bytes) return -ENOMEM;
    *place = (Place){bytes, own_pages ? NULL : heap->slabs.current};
    if (own_pages) stats->resident_bytes += own_pages_size(size);
    if (stats->resident_bytes > stats->peak_resident_bytes)
        stats->peak_resident_bytes = stats->resident_bytes;
    ASSERT((uintptr_t)bytes % BLOB_ALIGNMENT == 0); /* I7 */
    ASSERT(stats->resident_bytes <= heap->budget);  /* I8 */
    return 0;
}

void storage_free(arena_heap *heap, size_t size, Place place) {
    ASSERT(heap->stats.resident_bytes >= size); /* I8 */
    if (place.slab) {
        slab_free(&heap->slabs, place.slab, place.bytes, size);
    } else {
        os_unmap(place.bytes, own_pages_size(size));
        heap->stats.resident_bytes -= own_pages_size(size);
    }
}

static void leave_lease(Blob *blob) {
    if (!blob->on_file) return;
    os_leave_lease(blob->tenant);
    blob->tenant = NULL;
}

void storage_unmap(Blob *blob, char *bytes) {
    leave_lease(blob);
    os_unmap(bytes, blob_mapped_size(blob));
}

/* The loans still point at the pages, so the range stays taken until the last one ends. */
static void fence(arena_heap *heap, Blob *blob) {
    ASSERT(!blob->slab); /* I6 */
    if (os_fence(blob->bytes, blob_mapped_size(blob))) leave_lease(blob);
    if (!blob->on_file) heap->stats.resident_bytes -= own_pages_size(blob->size);
}

void storage_settle(arena_heap *heap, Blob *blob) {
    if (blob->state == BLOB_LIVE || blob->pins || blob->readers) return;
    if (blob->bytes) {
        heap->stats.pinned_bytes -= blob_pinned_bytes(blob);
        if (blob->loans)
            fence(heap, blob);
        else if (blob->on_file)
            storage_unmap(blob, blob->bytes);
        else
            storage_free(heap, blob->size, (Place){blob->bytes, blob->slab});
        blob->bytes = NULL;
        blob->slab = NULL;
    }
    if (!blob->declared && blob->spilled.file) {
        spill_free(&heap->spill, blob->spilled, blob->size);
        blob->spilled.file = NULL;
    }
    heap->vacant += blob_is_vacant(blob);
}
