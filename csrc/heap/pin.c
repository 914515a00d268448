/* What keeps a record's bytes from moving: views, loans, and readers outside the lock. */
#include "heap/heap.h"

void view_begin(arena_heap *heap, Blob *blob, bool is_loan, arena_view *view) {
    ASSERT(blob->bytes);              /* I5 */
    ASSERT(!(is_loan && blob->slab)); /* I6 */
    heap->stats.pinned_bytes -= blob_pinned_bytes(blob);
    ++*(is_loan ? &blob->loans : &blob->pins);
    heap->stats.pinned_bytes += blob_pinned_bytes(blob);
    heap->references++;
    *view = (arena_view){heap, blob->id, blob->bytes, is_loan};
}

void view_end(arena_view *view) {
    arena_heap *heap = view->heap;
    Blob *blob = table_find(heap, view->id);
    ASSERT(blob && (view->is_loan ? blob->loans : blob->pins));
    ASSERT(blob->bytes == view->bytes || (view->is_loan && !blob->bytes)); /* I6 */
    heap->stats.pinned_bytes -= blob_pinned_bytes(blob);
    --*(view->is_loan ? &blob->loans : &blob->pins);
    heap->stats.pinned_bytes += blob_pinned_bytes(blob);
    if (view->is_loan && !blob->loans && !blob->bytes) storage_unmap(blob, view->bytes);
    storage_settle(heap, blob);
    heap->references--;
    *view = (arena_view){0};
}

Blob reader_begin(arena_heap *heap, Blob *blob) {
    ASSERT(blob_is_stored(blob) && (blob->bytes || blob->spilled.file)); /* I5 */
    blob->readers++;
    heap->readers++;
    Blob copy = *blob;
    os_unlock(&heap->lock);
    return copy;
}

Blob *reader_end(arena_heap *heap, arena_id id) {
    heap_lock(heap);
    Blob *blob = table_find(heap, id);
    ASSERT(blob && blob->readers);
    blob->readers--;
    heap->readers--;
    storage_settle(heap, blob);
    os_wake_all(&heap->reader_done);
    return blob;
}
