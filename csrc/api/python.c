/* Python's entry points. Each takes the lock around one step of the heap. */
#include "api/python.h"

#include <errno.h>

#include "heap/heap.h"
#include "kernels/kernels.h"

/* Ends a call with the result of its step. */
static int64_t unlock_with(arena_heap *heap, int64_t result) {
    heap_unlock(heap);
    return result;
}

/* ---- Heaps ---- */

arena_heap *arena_new(size_t budget, const char *spill_dir) {
    return heap_new(budget, spill_dir);
}

void arena_close(arena_heap *heap) {
    heap_lock(heap);
    heap_close(heap);
    heap_unlock(heap);
}

void arena_delete(arena_heap *heap) {
    heap_lock(heap);
    heap_close(heap);
    heap->references--;
    heap_unlock(heap);
}

arena_stats arena_get_stats(arena_heap *heap) {
    heap_lock(heap);
    arena_stats stats = heap->stats;
    heap_unlock(heap);
    return stats;
}

size_t arena_room(arena_heap *heap) {
    heap_lock(heap);
    size_t taken = heap->spill.directory ? heap->stats.pinned_bytes
                                         : heap->stats.resident_bytes - slab_slack(&heap->slabs);
    size_t room = taken < heap->budget ? heap->budget - taken : 0;
    heap_unlock(heap);
    return room;
}

const char *arena_verify(arena_heap *heap) {
    heap_lock(heap);
    const char *fault = heap_verify(heap);
    heap_unlock(heap);
    return fault;
}

const char *arena_os_name(void) {
    return OS_NAME;
}

/* ---- Views ---- */

int arena_view_blob(arena_heap *heap, arena_id id, arena_view *view) {
    heap_lock(heap);
    return unlock_with(heap, blob_view(heap, id, false, view));
}

int arena_draft(arena_heap *heap, size_t size, arena_purpose purpose, arena_view *view) {
    heap_lock(heap);
    int status = unlock_with(heap, draft_new(heap, size, false, view));
    if (!status) draft_prepare(view, size, purpose);
    return status;
}

int arena_draft_file(arena_heap *heap, int fd, int64_t offset, size_t size, int options,
                     arena_view *view) {
    heap_lock(heap);
    return unlock_with(heap, draft_of_file(heap, fd, offset, size, options, view));
}

void arena_rest_file_pages(char *start, size_t size) {
    os_rest_file_pages(start, size);
}

int arena_lend(arena_heap *heap, arena_id id, arena_view *loan) {
    heap_lock(heap);
    return unlock_with(heap, blob_view(heap, id, true, loan));
}

int arena_lend_draft(arena_view *draft, arena_view *loan) {
    arena_heap *heap = draft->heap;
    heap_lock(heap);
    return unlock_with(heap, draft_lend(draft, loan));
}

void arena_release(arena_view *view) {
    arena_heap *heap = view->heap;
    if (!heap) return;
    heap_lock(heap);
    view_end(view);
    heap_unlock(heap);
}

/* ---- Blobs ---- */

arena_id arena_put(arena_heap *heap, arena_thread *thread, uint64_t layout, const void *bytes,
                   size_t size) {
    Content content = {layout, hash_bytes(NULL, bytes, size), bytes, size};
    heap_lock(heap);
    return unlock_with(heap, blob_put(heap, thread, content));
}

arena_id arena_find(arena_heap *heap, uint64_t layout, uint64_t hash, const void *bytes,
                    size_t size) {
    heap_lock(heap);
    return unlock_with(heap, blob_find(heap, (Content){layout, hash, bytes, size}));
}

arena_id arena_publish(arena_view *draft, arena_thread *thread, uint64_t layout, uint64_t hash,
                       arena_id twin) {
    heap_lock(draft->heap);
    return unlock_with(draft->heap, blob_publish(draft, thread, layout, hash, twin));
}

arena_id arena_declare(arena_heap *heap, arena_thread *thread, const arena_id *operands,
                       int count) {
    if (count < 0) return -EINVAL;
    heap_lock(heap);
    return unlock_with(heap, blob_declare(heap, thread, 0, operands, (uint32_t)count));
}

int arena_hold(arena_heap *heap, arena_thread *thread, arena_id id) {
    heap_lock(heap);
    return unlock_with(heap, hold_by_id(heap, thread, id));
}

/* ---- Lifetime ---- */

arena_thread *arena_thread_new(arena_heap *heap) {
    heap_lock(heap);
    arena_thread *thread = thread_new(heap);
    if (thread) heap->references++;
    heap_unlock(heap);
    return thread;
}

void arena_thread_delete(arena_thread *thread) {
    arena_heap *heap = thread->heap;
    heap_lock(heap);
    thread_delete(thread);
    heap->references--;
    heap_unlock(heap);
}

int arena_checkpoint(arena_thread *thread, int64_t checkpoint) {
    heap_lock(thread->heap);
    return unlock_with(thread->heap, checkpoint_open(thread, checkpoint));
}

int arena_commit(arena_thread *thread, int64_t checkpoint) {
    heap_lock(thread->heap);
    return unlock_with(thread->heap, checkpoint_close(thread, checkpoint, true));
}

int arena_rollback(arena_thread *thread, int64_t checkpoint) {
    heap_lock(thread->heap);
    return unlock_with(thread->heap, checkpoint_close(thread, checkpoint, false));
}

uint64_t arena_begin_marking(arena_heap *heap) {
    heap_lock(heap);
    uint64_t began = begin_marking(heap);
    heap_unlock(heap);
    return began;
}

int arena_sweep(arena_heap *heap, arena_thread *thread, uint64_t began, const arena_id *marked,
                size_t count, arena_collection *result) {
    heap_lock(heap);
    return unlock_with(heap, sweep(heap, thread, began, marked, count, result));
}

void arena_abandon(arena_heap *heap, arena_id id) {
    heap_lock(heap);
    abandon(heap, id);
    heap_unlock(heap);
}

size_t arena_freed(arena_heap *heap, arena_id *ids, size_t capacity, arena_fate *fate) {
    size_t count = 0;
    heap_lock(heap);
    for (size_t at = heap->freed.first; count < capacity && count < heap->freed.count;) {
        const Blob *blob = &heap->table.items[at];
        if (count && blob->fate != *fate) break;
        *fate = blob->fate;
        ids[count++] = blob->id;
        at = blob->next_freed;
    }
    heap_unlock(heap);
    return count;
}

void arena_forget(arena_heap *heap, arena_id last) {
    heap_lock(heap);
    const Blob *until = table_find(heap, last);
    while (until && until->state == BLOB_FREED) take_freed(heap);
    heap_unlock(heap);
}

/* ---- Files ---- */

arena_watch *arena_watch_file(int fd, const char *path) {
    return os_watch(fd, path);
}

int arena_has_changed(arena_watch *watch) {
    return os_has_changed(watch);
}

void arena_unwatch(arena_watch *watch) {
    os_unwatch(watch);
}

/* ---- Kernels ---- */

void arena_read_memory(const char *from, char *to, const arena_selection *selection) {
    copy_selection(to, from, selection);
}

/* pread leaves nothing resident, and makes a file that was cut short an error, not a SIGBUS. */
static int read_descriptor(void *fd, int64_t offset, void *to, size_t size) {
    return os_read(*(int *)fd, offset, to, size);
}

int arena_read_file(int fd, int64_t offset, char *to, const arena_selection *selection) {
    return read_selection_shared(to, (ByteSource){read_descriptor, &fd}, offset, selection);
}

int arena_read_blob(arena_heap *heap, arena_id id, int64_t offset, char *to,
                    const arena_selection *selection) {
    heap_lock(heap);
    return unlock_with(heap, blob_read(heap, id, offset, to, selection));
}

uint64_t arena_hash(void *to, const void *from, size_t size) {
    return hash_bytes(to, from, size);
}

bool arena_cast(arena_conversion conversion, void *to, const void *from, size_t count) {
    return cast_items(conversion, to, from, count);
}

const char *arena_kernels_name(int index) {
    return kernels_name(index);
}

void arena_use_kernels(int index) {
    kernels_use(index);
}
