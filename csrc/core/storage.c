/* Where a record's bytes are: in a slab, on pages of their own, or in the spill file. */
#include <errno.h>
#include <string.h>

#include "core/heap.h"
#include "kernels/file.h"

static size_t own_pages_size(size_t size) {
    return pages_round(slab_footprint(size));
}

static size_t cost_of(const arena_heap *heap, size_t size, bool own_pages) {
    return own_pages || size >= ARENA_LARGE ? own_pages_size(size) : slab_cost(&heap->slabs, size);
}

bool storage_fits(const arena_heap *heap, size_t size, bool own_pages) {
    return cost_of(heap, size, own_pages) <= heap->budget - heap->stats.resident_bytes;
}

int storage_allocate(arena_heap *heap, size_t size, bool own_pages, Place *place) {
    arena_stats *stats = &heap->stats;
    if (size > PTRDIFF_MAX) return -ENOMEM;
    while (!storage_fits(heap, size, own_pages)) {
        int status = make_room(heap, cost_of(heap, size, own_pages));
        if (status) return status;
    }
    own_pages |= size >= ARENA_LARGE;
    char *bytes = own_pages ? pages_map(own_pages_size(size)) : slab_allocate(&heap->slabs, size);
    if (!bytes) return -ENOMEM;
    *place = (Place){bytes, own_pages ? NULL : heap->slabs.current};
    if (own_pages) stats->resident_bytes += own_pages_size(size);
    if (stats->resident_bytes > stats->peak_resident_bytes)
        stats->peak_resident_bytes = stats->resident_bytes;
    return 0;
}

void storage_free(arena_heap *heap, size_t size, Place place) {
    if (place.slab) {
        slab_free(&heap->slabs, place.slab, place.bytes, size);
    } else {
        pages_unmap(place.bytes, own_pages_size(size));
        heap->stats.resident_bytes -= own_pages_size(size);
    }
}

/* The loans still point at the pages, so the range stays taken until the last one ends. */
static void fence(arena_heap *heap, Blob *blob) {
    blob->fence_is_mapping = pages_fence(blob->bytes, blob_mapped_size(blob));
    if (!blob->on_file) heap->stats.resident_bytes -= own_pages_size(blob->size);
}

void storage_settle(arena_heap *heap, Blob *blob) {
    if (blob->state == BLOB_LIVE || blob->pins || blob->readers) return;
    if (blob->bytes) {
        heap->stats.pinned_bytes -= blob_pinned_bytes(blob);
        if (blob->loans)
            fence(heap, blob);
        else if (blob->on_file)
            pages_unmap(blob->bytes, blob->size);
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

Blob reader_begin(arena_heap *heap, Blob *blob) {
    blob->readers++;
    heap->readers++;
    Blob copy = *blob;
    pthread_mutex_unlock(&heap->lock);
    return copy;
}

Blob *reader_end(arena_heap *heap, arena_id id) {
    heap_lock(heap);
    Blob *blob = table_find(heap, id);
    blob->readers--;
    heap->readers--;
    storage_settle(heap, blob);
    pthread_cond_broadcast(&heap->reader_done);
    return blob;
}

static void swap_places(arena_heap *heap, Blob *left, Blob *right) {
    heap->stats.pinned_bytes -= blob_pinned_bytes(left) + blob_pinned_bytes(right);
    Place place = {left->bytes, left->slab};
    left->bytes = right->bytes;
    left->slab = right->slab;
    right->bytes = place.bytes;
    right->slab = place.slab;
    heap->stats.pinned_bytes += blob_pinned_bytes(left) + blob_pinned_bytes(right);
}

static bool is_in_place(const Blob *blob, bool own_pages) {
    return blob->bytes && !(own_pages && blob->slab);
}

/* Fills the draft and swaps places with it, unless another thread got there first. */
static int move_into(arena_heap *heap, Blob *blob, const arena_view *room) {
    if (blob->bytes) {
        if (!blob_can_move(blob)) return ARENA_PINNED;
        memcpy(room->bytes, blob->bytes, blob->size);
    } else {
        Blob was = reader_begin(heap, blob);
        int status = file_read(was.spilled.file->fd, was.spilled.offset, room->bytes, was.size);
        blob = reader_end(heap, was.id);
        if (status || blob->state != BLOB_LIVE || blob->bytes) return status;
        heap->stats.spilled_bytes -= blob->size;
    }
    swap_places(heap, blob, table_find(heap, room->id));
    return 0;
}

int storage_fetch(arena_heap *heap, arena_id id, bool own_pages, Blob **blob) {
    int status;
    while (!(status = table_find_live(heap, id, blob)) && !is_in_place(*blob, own_pages)) {
        if ((*blob)->declared) return -EINVAL;
        /* The new place belongs to a pinned draft until the move: compaction must know of it. */
        arena_view draft = {0};
        if ((status = draft_new(heap, (*blob)->size, own_pages, &draft))) return status;
        if (!(status = table_find_live(heap, id, blob)) && !is_in_place(*blob, own_pages))
            status = move_into(heap, *blob, &draft);
        view_end(&draft);
        if (status) return status;
    }
    if (!status) (*blob)->warm = true;
    return status;
}
