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

int draft_over_mapping(arena_heap *heap, char *mapping, size_t size, arena_view *view) {
    int status = table_reserve(heap);
    if (!status) append_draft(heap, size, (Place){mapping, NULL}, true, view);
    return status;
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
