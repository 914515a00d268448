/* The birth of blobs, and uniquing. A hash only finds the candidates: bytes decide. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/heap.h"
#include "kernels/file.h"

/* 1, 0, or an error from the spill file. */
static int has_bytes(const Blob *blob, const char *bytes) {
    if (blob->bytes) return memcmp(blob->bytes, bytes, blob->size) == 0;
    char piece[32768];
    for (size_t done = 0; done < blob->size; done += sizeof piece) {
        size_t size = blob->size - done < sizeof piece ? blob->size - done : sizeof piece;
        int64_t offset = blob->spilled.offset + (int64_t)done;
        int status = file_read(blob->spilled.file->fd, offset, piece, size);
        if (status) return status;
        if (memcmp(piece, bytes + done, size) != 0) return 0;
    }
    return 1;
}

/* Holds the blob that has these bytes and returns its id, or 0 if there is none. */
static arena_id hold_equal(arena_heap *heap, arena_thread *thread, uint64_t layout, uint32_t hash,
                           const char *bytes, size_t size, arena_id twin) {
    Blob *blob;
    for (size_t probe = 0; (blob = index_next(heap, layout, hash, size, &probe));) {
        int equal = blob->id == twin ? 1 : has_bytes(blob, bytes);
        if (equal < 0) return equal;
        if (!equal) continue;
        blob->warm = true;
        hold(heap, thread, blob);
        return blob->id;
    }
    return 0;
}

static arena_id bring_to_life(arena_heap *heap, arena_thread *thread, Blob *blob) {
    blob->state = BLOB_LIVE;
    heap->stats.live_blobs++;
    heap->stats.live_bytes += blob->size;
    hold(heap, thread, blob);
    return blob->id;
}

static arena_id store(arena_heap *heap, arena_thread *thread, Blob *draft, uint64_t layout,
                      uint32_t key) {
    int status = index_reserve(heap);
    if (status) return status;
    draft->layout = layout;
    draft->hash = key;
    index_insert(heap, draft);
    return bring_to_life(heap, thread, draft);
}

arena_id arena_publish(arena_view *view, arena_thread *thread, uint64_t layout, uint64_t hash,
                       arena_id twin) {
    arena_heap *heap = view->heap;
    uint32_t key = index_key(layout, hash);
    heap_lock(heap);
    Blob *draft = table_find(heap, view->id);
    arena_id result = heap->closed ? ARENA_CLOSED : hold_reserve(thread, 1);
    if (!result) result = hold_equal(heap, thread, layout, key, draft->bytes, draft->size, twin);
    if (!result) result = store(heap, thread, draft, layout, key);
    heap_unlock(heap);
    return result;
}

arena_id arena_put(arena_heap *heap, arena_thread *thread, uint64_t layout, const void *bytes,
                   size_t size) {
    uint32_t key = index_key(layout, arena_hash(NULL, bytes, size));
    arena_view draft = {0};
    heap_lock(heap);
    arena_id result = hold_reserve(thread, 1);
    if (!result) result = hold_equal(heap, thread, layout, key, bytes, size, 0);
    /* If it fits, the lock is never dropped, so no equal blob can arrive in between. */
    if (!result && storage_fits(heap, size, false)) result = draft_new(heap, size, false, &draft);
    if (draft.heap) {
        memcpy(draft.bytes, bytes, size);
        result = store(heap, thread, table_find(heap, draft.id), layout, key);
        view_end(&draft);
    }
    heap_unlock(heap);
    return result;
}

arena_id arena_find(arena_heap *heap, uint64_t layout, uint64_t hash, const void *bytes,
                    size_t size) {
    arena_id result = 0;
    heap_lock(heap);
    Blob *candidate = index_next(heap, layout, index_key(layout, hash), size, &(size_t){0});
    if (candidate) {
        Blob was = reader_begin(heap, candidate);
        int equal = has_bytes(&was, bytes);
        reader_end(heap, was.id);
        result = equal > 0 ? was.id : equal;
    }
    heap_unlock(heap);
    return result;
}

arena_id arena_declare(arena_heap *heap, arena_thread *thread, const arena_id *operands,
                       int count) {
    if (count < 0) return -EINVAL;
    Blob *operand;
    arena_id *many = NULL;
    heap_lock(heap);
    arena_id result = table_reserve(heap);
    if (!result) result = hold_reserve(thread, (size_t)count + 1);
    for (int i = 0; i < count && !result; i++)
        result = table_find_live(heap, operands[i], &operand);
    if (!result && count > FEW_OPERANDS && !(many = calloc((size_t)count, sizeof *many)))
        result = -ENOMEM;
    if (!result) {
        Blob *blob = table_append(heap);
        blob->declared = true;
        blob->operand_count = (uint32_t)count;
        blob->many_operands = many;
        for (int i = 0; i < count; i++) {
            operand = table_find(heap, blob_operands(blob)[i] = operands[i]);
            operand->users++;
            hold(heap, thread, operand);
        }
        result = bring_to_life(heap, thread, blob);
    }
    heap_unlock(heap);
    return result;
}
