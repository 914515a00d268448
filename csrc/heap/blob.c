/* The birth of blobs, and uniquing. A hash only finds the candidates: bytes decide. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "heap/heap.h"

/* 1, 0, or an error from the spill file. */
static int has_bytes(const Blob *blob, const char *bytes) {
    if (blob->bytes) return memcmp(blob->bytes, bytes, blob->size) == 0;
    SpillStream stream;
    int result = spill_open(&stream, blob->spilled, blob->id, blob->size);
    if (!result) result = spill_equals(&stream, bytes);
    spill_close(&stream);
    return result;
}

/* Holds the blob that has these bytes and returns its id, or 0 if there is none. */
static arena_id hold_equal(arena_heap *heap, arena_thread *thread, Content content, arena_id twin) {
    uint32_t key = index_key(content.layout, content.hash);
    Blob *blob;
    for (size_t probe = 0; (blob = index_next(heap, content.layout, key, content.size, &probe));) {
        int equal = blob->id == twin ? 1 : has_bytes(blob, content.bytes);
        if (equal < 0) return equal;
        if (!equal) continue;
        blob->warm = true;
        hold(heap, thread, blob);
        return blob->id;
    }
    return 0;
}

static arena_id bring_to_life(arena_heap *heap, arena_thread *thread, Blob *blob, uint64_t layout) {
    ASSERT(blob->state == BLOB_NAMELESS && !blob->on_file);
    blob->state = BLOB_LIVE;
    blob->layout = layout;
    heap->stats.live_blobs++;
    heap->stats.live_bytes += blob->size;
    hold(heap, thread, blob);
    return blob->id;
}

static arena_id store_draft(arena_heap *heap, arena_thread *thread, arena_id draft,
                            Content content) {
    int status = index_reserve(heap);
    if (status) return status;
    Blob *blob = table_find(heap, draft);
    blob->hash = index_key(content.layout, content.hash);
    index_insert(heap, blob);
    return bring_to_life(heap, thread, blob, content.layout);
}

arena_id blob_publish(const arena_view *draft, arena_thread *thread, uint64_t layout, uint64_t hash,
                      arena_id twin) {
    arena_heap *heap = draft->heap;
    Content content = {layout, hash, draft->bytes, table_find(heap, draft->id)->size};
    arena_id result = heap->closed ? ARENA_CLOSED : hold_reserve(thread, 1);
    if (!result) result = hold_equal(heap, thread, content, twin);
    return result ? result : store_draft(heap, thread, draft->id, content);
}

arena_id blob_put(arena_heap *heap, arena_thread *thread, Content content) {
    arena_id result = hold_reserve(thread, 1);
    if (!result) result = hold_equal(heap, thread, content, 0);
    if (result || !storage_fits(heap, content.size, false)) return result;

    /* The lock is never dropped, so no equal blob can arrive in between. */
    arena_view draft = {0};
    if ((result = draft_place(heap, content.size, false, &draft))) return result;
    memcpy(draft.bytes, content.bytes, content.size);
    result = store_draft(heap, thread, draft.id, content);
    view_end(&draft);
    return result;
}

arena_id blob_find(arena_heap *heap, Content content) {
    uint32_t key = index_key(content.layout, content.hash);
    Blob *candidate = index_next(heap, content.layout, key, content.size, &(size_t){0});
    if (!candidate) return 0;
    Blob was = reader_begin(heap, candidate);
    int equal = has_bytes(&was, content.bytes);
    reader_end(heap, was.id);
    return equal > 0 ? was.id : equal;
}

arena_id blob_declare(arena_heap *heap, arena_thread *thread, uint64_t layout,
                      const arena_id *operands, uint32_t count) {
    Blob *operand;
    arena_id *many = NULL;
    int status = table_reserve(heap);
    if (!status) status = hold_reserve(thread, (size_t)count + 1);
    for (size_t i = 0; i < count && !status; i++)
        status = table_find_live(heap, operands[i], &operand);
    if (status) return status;
    if (count > FEW_OPERANDS && !(many = calloc(count, sizeof *many))) return -ENOMEM;

    Blob *blob = table_append(heap);
    blob->declared = true;
    blob->operand_count = count;
    blob->many_operands = many;
    for (size_t i = 0; i < count; i++) {
        blob_operands(blob)[i] = operands[i];
        operand = table_find(heap, operands[i]);
        ASSERT(operand < blob); /* I1 */
        operand->users++;
        hold(heap, thread, operand);
    }
    return bring_to_life(heap, thread, blob, layout);
}
