/* Drafts: records that have bytes and a view, but are no blobs yet. */
#include <errno.h>
#include <string.h>

#include "heap/heap.h"

static void append_draft(arena_heap *heap, size_t size, Place place, bool on_file,
                         arena_view *view) {
    Blob *draft = table_append(heap);
    draft->size = size;
    draft->bytes = place.bytes;
    draft->slab = place.slab;
    draft->on_file = on_file;
    view_begin(heap, draft, false, view);
}

int draft_place(arena_heap *heap, size_t size, bool own_pages, arena_view *view) {
    Place place;
    int status = table_reserve(heap);
    if (!status) status = storage_place(heap, size, own_pages, &place);
    if (!status) append_draft(heap, size, place, false, view);
    return status;
}

int draft_new(arena_heap *heap, size_t size, bool own_pages, arena_view *view) {
    if (heap->closed) return ARENA_CLOSED;
    if (size > PTRDIFF_MAX) return -ENOMEM;
    int status = make_room(heap, size, own_pages);
    return status ? status : draft_place(heap, size, own_pages, view);
}

void draft_prepare(const arena_view *draft, size_t size, arena_purpose purpose) {
    /* A large draft has fresh pages, which are zero already. */
    if (size >= ARENA_LARGE && purpose == ARENA_TO_FILL) os_prefault(draft->bytes, size);
    if (size < ARENA_LARGE && purpose == ARENA_ZEROED) memset(draft->bytes, 0, size);
}

int draft_of_file(arena_heap *heap, int fd, int64_t offset, size_t size, int options,
                  arena_view *view) {
    OsFileMapping mapping;
    const char *spill_dir = heap->spill.directory;
    os_unlock(&heap->lock);
    int status = os_map_file(fd, offset, size, options, spill_dir, &mapping);
    heap_lock(heap);
    if (status) return status;
    if ((status = table_reserve(heap))) {
        os_leave_lease(mapping.tenant);
        os_unmap(mapping.start, size);
        return status;
    }
    append_draft(heap, size, (Place){mapping.start, NULL}, true, view);
    table_find(heap, view->id)->tenant = mapping.tenant;
    return 0;
}

static int move_to_own_pages(arena_view *draft, size_t size) {
    arena_view moved = {0};
    int status = draft_new(draft->heap, size, true, &moved);
    if (status) return status;
    memcpy(moved.bytes, draft->bytes, size);
    view_end(draft);
    *draft = moved;
    return 0;
}

int draft_lend(arena_view *draft, arena_view *loan) {
    arena_heap *heap = draft->heap;
    Blob *record = table_find(heap, draft->id);
    int status = record->slab ? move_to_own_pages(draft, record->size) : 0;
    if (!status) view_begin(heap, table_find(heap, draft->id), true, loan);
    return status;
}
