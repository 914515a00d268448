/* Getting at a stored blob's bytes, which may be in the spill file. */
#include <errno.h>
#include <string.h>

#include "heap/heap.h"
#include "kernels/kernels.h"

static int read_spilled(const Blob *blob, int64_t offset, char *to,
                        const arena_selection *selection) {
    SpillStream stream;
    int status = spill_open(&stream, blob->spilled, blob->id, blob->size);
    if (!status) status = read_selection(to, (ByteSource){spill_read, &stream}, offset, selection);
    spill_close(&stream);
    return status;
}

static void swap_places(arena_heap *heap, Blob *left, Blob *right) {
    ASSERT(left->size == right->size);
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
static int move_into(arena_heap *heap, Blob *blob, arena_view *room) {
    if (blob->bytes) {
        if (!blob_can_move(blob)) return ARENA_PINNED;
        memcpy(room->bytes, blob->bytes, blob->size);
    } else {
        Blob was = reader_begin(heap, blob);
        int status = read_spilled(&was, 0, room->bytes, &(arena_selection){.item = was.size});
        blob = reader_end(heap, was.id);
        if (status || blob->state != BLOB_LIVE || blob->bytes) return status;
        heap->stats.spilled_bytes -= blob->size;
    }
    room->bytes = blob->bytes; /* the draft takes the old place along when it ends */
    swap_places(heap, blob, table_find(heap, room->id));
    return 0;
}

/* A loan needs pages of its own, which can be taken away. */
int blob_view(arena_heap *heap, arena_id id, bool is_loan, arena_view *view) {
    Blob *blob;
    int status;
    while (!(status = table_find_live(heap, id, &blob)) && !is_in_place(blob, is_loan)) {
        if (blob->declared) return -EINVAL;
        /* The new place belongs to a pinned draft until the move: compaction must know of it. */
        arena_view draft = {0};
        if ((status = draft_new(heap, blob->size, is_loan, &draft))) return status;
        if (!(status = table_find_live(heap, id, &blob)) && !is_in_place(blob, is_loan))
            status = move_into(heap, blob, &draft);
        view_end(&draft);
        if (status) return status;
    }
    if (status) return status;
    blob->warm = true;
    view_begin(heap, blob, is_loan, view);
    return 0;
}

int blob_read(arena_heap *heap, arena_id id, int64_t offset, char *to,
              const arena_selection *selection) {
    Blob *blob;
    int status = table_find_live(heap, id, &blob);
    if (status) return status;
    if (blob->declared) return -EINVAL;
    blob->warm = true;
    Blob was = reader_begin(heap, blob);
    if (was.bytes)
        copy_selection(to, was.bytes + offset, selection);
    else
        status = read_spilled(&was, offset, to, selection);
    reader_end(heap, id);
    return status;
}
