/* Moving compaction of the slabs.
 *
 * Sparse slabs are emptied one at a time into the current slab. When that is full, the slab in
 * hand slides its remaining blobs down and becomes the current one. So compaction needs no free
 * memory, and works under a full budget. */
#include <stdlib.h>
#include <string.h>

#include "heap/heap.h"

typedef Blob *Tenant;

static bool is_sparse(const Slab *slab, bool thorough) {
    size_t waste = slab->resident - slab->live;
    return slab->punched || (waste >= os_page_size() && (thorough || waste > slab->resident / 16));
}

static int by_address(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)(*(const Tenant *)left)->bytes;
    uintptr_t b = (uintptr_t)(*(const Tenant *)right)->bytes;
    return (a > b) - (a < b);
}

/* Moves a blob to the top of the current slab, or of a new one if that is allowed. */
static bool move_out(arena_heap *heap, Blob *blob, bool may_open_slab) {
    Slabs *slabs = &heap->slabs;
    if (!may_open_slab && !slab_has_room(slabs, blob->size)) return false;
    if (!storage_fits(heap, blob->size, false)) return false;
    Place place;
    if (storage_place(heap, blob->size, false, &place)) return false;
    memcpy(place.bytes, blob->bytes, blob->size);
    slab_free(slabs, blob->slab, blob->bytes, blob->size);
    blob->bytes = place.bytes;
    blob->slab = place.slab;
    return true;
}

static size_t slide_down(Slabs *slabs, Slab *slab, Tenant *tenants, size_t count) {
    size_t moved = 0, old_top = slab->top;
    unpoison(slab->base, old_top);
    slab->top = 0;
    for (size_t i = 0; i < count; i++) {
        Blob *blob = tenants[i];
        char *to = slab->base + slab->top;
        ASSERT(blob_can_move(blob) && to <= blob->bytes); /* I6, I7 */
        if (to != blob->bytes) {
            blob->bytes = memmove(to, blob->bytes, blob->size);
            moved += blob->size;
        }
        slab->top += slab_footprint(blob->size);
    }
    poison(slab->base + slab->top, old_top - slab->top);
    slab_make_current(slabs, slab);
    slab_trim(slabs);
    return moved;
}

/* Gives back every page of the slab that none of its remaining tenants touches. */
static void punch(Slabs *slabs, Slab *slab, Tenant *tenants, size_t count) {
    size_t covered_to = 0, resident = 0;
    for (size_t i = 0; i < count; i++) {
        if (tenants[i]->slab != slab) continue;
        size_t offset = (size_t)(tenants[i]->bytes - slab->base);
        size_t first = offset & ~(os_page_size() - 1);
        size_t end = pages_round(offset + slab_footprint(tenants[i]->size));
        if (first > covered_to) os_discard(slab->base + covered_to, first - covered_to);
        resident += end - (first > covered_to ? first : covered_to);
        covered_to = end;
    }
    if (covered_to < SLAB_SIZE) os_discard(slab->base + covered_to, SLAB_SIZE - covered_to);
    slab->punched = true;
    slab_set_resident(slabs, slab, resident);
}

/* `tenants` are all the blobs of one slab, by address. The slab is gone once they all left. */
static size_t compact_slab(arena_heap *heap, Tenant *tenants, size_t count) {
    Slab *slab = tenants[0]->slab;
    /* Sliding would run into a pinned blob, or touch pages that were given back. */
    bool can_slide = !slab->punched;
    for (size_t i = 0; i < count; i++) can_slide &= blob_can_move(tenants[i]);

    size_t moved = 0, left = 0;
    for (size_t i = 0; i < count; i++) {
        if (blob_can_move(tenants[i]) && move_out(heap, tenants[i], !can_slide)) {
            moved += tenants[i]->size;
            left++;
        } else if (can_slide) {
            moved += slide_down(&heap->slabs, slab, tenants + i, count - i);
            break;
        }
    }
    if (left == count) return moved;
    if (!can_slide) punch(&heap->slabs, slab, tenants, count);
    slab_forget_garbage(&heap->slabs, slab);
    return moved;
}

/* Flags the slabs to compact, and returns whether there are any. */
static bool choose_slabs(Slabs *slabs, bool thorough) {
    bool any = false;
    slab_trim(slabs);
    for (Slab *slab = slabs->all; slab; slab = slab->next) {
        any |= slab->compacting = is_sparse(slab, thorough);
        slab_forget_garbage(slabs, slab);
    }
    return any;
}

bool compaction_pays(const arena_heap *heap, size_t slack) {
    return heap->slabs.garbage > slack + 16 * heap->table.count;
}

size_t compact(arena_heap *heap, bool thorough) {
    if (!choose_slabs(&heap->slabs, thorough)) return 0;

    VECTOR(Tenant) tenants = {0};
    for (size_t i = 0; i < heap->table.count; i++) {
        Blob *blob = &heap->table.items[i];
        if (!blob->slab || !blob->slab->compacting) continue;
        if (vector_reserve(&tenants, 1)) {
            vector_free(&tenants); /* compaction is never owed: the holes stay for next time */
            return 0;
        }
        tenants.items[tenants.count++] = blob;
    }
    if (tenants.count) qsort(tenants.items, tenants.count, sizeof(Tenant), by_address);
    if (heap->slabs.current && heap->slabs.current->compacting) heap->slabs.current = NULL;

    size_t moved = 0;
    for (size_t first = 0, end = 0; first < tenants.count; first = end) {
        while (end < tenants.count && tenants.items[end]->slab == tenants.items[first]->slab) end++;
        moved += compact_slab(heap, tenants.items + first, end - first);
    }
    vector_free(&tenants);
    return moved;
}
