/* Views, drafts and loans: the ways in which a caller gets at bytes. */
#include <errno.h>
#include <string.h>

#include "core/heap.h"

static void view_begin(arena_heap *heap, Blob *blob, bool is_loan, arena_view *view) {
    heap->stats.pinned_bytes -= blob_pinned_bytes(blob);
    ++*(is_loan ? &blob->loans : &blob->pins);
    heap->stats.pinned_bytes += blob_pinned_bytes(blob);
    heap->references++;
    *view = (arena_view){heap, blob->id, blob->bytes, is_loan};
}

void view_end(arena_view *view) {
    arena_heap *heap = view->heap;
    Blob *blob = table_find(heap, view->id);
    heap->stats.pinned_bytes -= blob_pinned_bytes(blob);
    --*(view->is_loan ? &blob->loans : &blob->pins);
    heap->stats.pinned_bytes += blob_pinned_bytes(blob);
    if (view->is_loan && !blob->loans && !blob->bytes)
        pages_unmap_fence(view->bytes, blob_mapped_size(blob), blob->fence_is_mapping);
    storage_settle(heap, blob);
    heap->references--;
    *view = (arena_view){0};
}

void arena_release(arena_view *view) {
    arena_heap *heap = view->heap;
    if (!heap) return;
    heap_lock(heap);
    view_end(view);
    heap_unlock(heap);
}

static int open_blob(arena_heap *heap, arena_id id, bool is_loan, arena_view *view) {
    Blob *blob;
    heap_lock(heap);
    int status = storage_fetch(heap, id, is_loan, &blob);
    if (!status) view_begin(heap, blob, is_loan, view);
    heap_unlock(heap);
    return status;
}

int arena_view_blob(arena_heap *heap, arena_id id, arena_view *view) {
    return open_blob(heap, id, false, view);
}

int arena_lend(arena_heap *heap, arena_id id, arena_view *loan) {
    return open_blob(heap, id, true, loan);
}

int draft_new(arena_heap *heap, size_t size, bool own_pages, arena_view *view) {
    Place place;
    int status = heap->closed ? ARENA_CLOSED : storage_allocate(heap, size, own_pages, &place);
    if (status) return status;
    if ((status = table_reserve(heap))) {
        storage_free(heap, size, place);
        return status;
    }
    Blob *draft = table_append(heap);
    draft->size = size;
    draft->bytes = place.bytes;
    draft->slab = place.slab;
    view_begin(heap, draft, false, view);
    return 0;
}

int arena_draft(arena_heap *heap, size_t size, arena_purpose purpose, arena_view *view) {
    heap_lock(heap);
    int status = draft_new(heap, size, false, view);
    heap_unlock(heap);
    if (status) return status;
    if (size >= ARENA_LARGE && purpose == ARENA_TO_FILL) pages_prefault(view->bytes, size);
    if (size < ARENA_LARGE && purpose == ARENA_ZEROED) memset(view->bytes, 0, size);
    return 0;
}

static int draft_file(arena_heap *heap, int fd, int64_t offset, size_t size, bool writable,
                      arena_view *view) {
    char *bytes = pages_map_file(fd, offset, size, writable);
    if (!bytes) return errno == ENODEV ? ARENA_UNMAPPABLE : -errno;
    heap_lock(heap);
    int status = table_reserve(heap);
    if (status) {
        pages_unmap(bytes, size);
    } else {
        Blob *draft = table_append(heap);
        draft->size = size;
        draft->bytes = bytes;
        draft->on_file = true;
        view_begin(heap, draft, false, view);
    }
    heap_unlock(heap);
    return status;
}

int arena_draft_file(arena_heap *heap, int fd, int64_t offset, size_t size, arena_view *view) {
    return draft_file(heap, fd, offset, size, false, view);
}

int arena_draft_file_copy(arena_heap *heap, int fd, int64_t offset, size_t size, arena_view *view) {
    return draft_file(heap, fd, offset, size, true, view);
}

void arena_rest_file_pages(char *start, size_t size) {
    pages_discard(start, size);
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

int arena_lend_draft(arena_view *draft, arena_view *loan) {
    arena_heap *heap = draft->heap;
    heap_lock(heap);
    Blob *record = table_find(heap, draft->id);
    int status = record->slab ? move_to_own_pages(draft, record->size) : 0;
    if (!status) view_begin(heap, table_find(heap, draft->id), true, loan);
    heap_unlock(heap);
    return status;
}

int arena_read_blob(arena_heap *heap, arena_id id, int64_t offset, char *to,
                    const arena_selection *selection) {
    Blob *blob;
    heap_lock(heap);
    int status = table_find_live(heap, id, &blob);
    if (!status && blob->declared) status = -EINVAL;
    if (!status) {
        blob->warm = true;
        Blob was = reader_begin(heap, blob);
        if (was.bytes)
            arena_read_memory(was.bytes + offset, to, selection);
        else
            status =
                arena_read_file(was.spilled.file->fd, was.spilled.offset + offset, to, selection);
        reader_end(heap, id);
    }
    heap_unlock(heap);
    return status;
}
