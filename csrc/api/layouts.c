/* The set of layouts that live tensors have: a hash table with chains. */
#include <stdlib.h>
#include <string.h>

#include "api/public.h"
#include "kernels/kernels.h"

enum { FEWEST_BUCKETS = 16 };

static Layout **bucket_of(const Layouts *layouts, uint64_t hash) {
    return &layouts->buckets[hash & (layouts->capacity - 1)];
}

static void link_layout(Layouts *layouts, Layout *layout) {
    layout->next = *bucket_of(layouts, layout->hash);
    *bucket_of(layouts, layout->hash) = layout;
}

/* Without the memory the old buckets stay, and their chains are merely longer. */
static void rehash(Layouts *layouts, size_t capacity) {
    Layouts fresh = {calloc(capacity, sizeof(Layout *)), layouts->count, capacity};
    if (!fresh.buckets) return;
    for (size_t i = 0; i < layouts->capacity; i++)
        for (Layout *layout = layouts->buckets[i], *next; layout; layout = next) {
            next = layout->next;
            link_layout(&fresh, layout);
        }
    free(layouts->buckets);
    *layouts = fresh;
}

static void leave_out_longest(const TensorType *type, int64_t *shape) {
    int longest = 0;
    for (int axis = 0; axis < type->ndim; axis++) {
        shape[axis] = type->shape[axis];
        if (shape[axis] > shape[longest]) longest = axis;
    }
    /* The size of an empty or a packed tensor does not tell the length. */
    if (type->ndim && type->size && item_bits(type->dtype) % 8 == 0) shape[longest] = -1;
}

Layout *layout_acquire(Layouts *layouts, const TensorType *type) {
    if (layouts->count >= layouts->capacity)
        rehash(layouts, layouts->capacity ? 4 * layouts->capacity : FEWEST_BUCKETS);
    if (!layouts->buckets) return NULL;

    int64_t shape[ARENA_MAX_RANK];
    size_t shape_size = (size_t)type->ndim * sizeof *shape;
    leave_out_longest(type, shape);
    uint64_t hash = hash_bytes(NULL, shape, shape_size) + type->dtype.code + item_bits(type->dtype);
    Layout *layout = *bucket_of(layouts, hash);
    while (layout && (layout->hash != hash || layout->ndim != type->ndim ||
                      memcmp(&layout->dtype, &type->dtype, sizeof type->dtype) != 0 ||
                      memcmp(layout->shape, shape, shape_size) != 0))
        layout = layout->next;
    if (!layout) {
        if (!(layout = record_new(sizeof *layout + shape_size))) return NULL;
        *layout = (Layout){.hash = hash, .dtype = type->dtype, .ndim = type->ndim};
        memcpy(layout->shape, shape, shape_size);
        link_layout(layouts, layout);
        layouts->count++;
    }
    layout->users++;
    return layout;
}

void layout_release(Layouts *layouts, Layout *layout) {
    ASSERT(layout->users);
    if (--layout->users) return;
    Layout **link = bucket_of(layouts, layout->hash);
    while (*link != layout) link = &(*link)->next;
    *link = layout->next;
    record_free(layout, sizeof *layout + (size_t)layout->ndim * sizeof *layout->shape);
    /* Only at one count, so that a refusal of memory is not met again at every release. */
    if (--layouts->count == layouts->capacity / 16 && layouts->capacity > FEWEST_BUCKETS)
        rehash(layouts, layouts->capacity / 4);
}
