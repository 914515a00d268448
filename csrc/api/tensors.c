/* The three ways to make a tensor: put, build and map. */
#include <errno.h>

#include "api/public.h"
#include "kernels/kernels.h"

/* One call that stores a tensor. It has the lock from `begin_storing` to `end_storing`, except
 * while a function in between copies, hashes or compares. */
typedef struct {
    tarena *arena;
    arena_heap *heap;
    Layout *layout; /* NULL if memory ran out */
    size_t size;
    arena_view draft;
} Storing;

static Storing begin_storing(tarena *arena, const TensorType *type) {
    heap_lock(arena->heap);
    return (Storing){arena, arena->heap, layout_acquire(&arena->layouts, type), type->size, {0}};
}

static tarena_status end_storing(Storing *storing, arena_id result, tarena_id *id) {
    if (storing->draft.heap) view_end(&storing->draft);
    if (storing->layout) layout_release(&storing->arena->layouts, storing->layout);
    tarena_status status = status_of(storing->heap, result, storing->size);
    heap_unlock(storing->heap);
    if (result > 0) *id = (tarena_id)result;
    return status;
}

static Content content_of(const Storing *storing, uint64_t hash, const char *bytes) {
    return (Content){(uintptr_t)storing->layout, hash, bytes, storing->size};
}

/* A blob that was just born, rather than found, is one more user of the layout. */
static void count_birth(Storing *storing, size_t blobs_before) {
    storing->layout->users += storing->heap->stats.live_blobs - blobs_before;
}

static arena_id publish_draft(Storing *storing, uint64_t hash) {
    Content content = content_of(storing, hash, storing->draft.bytes);
    arena_id twin = blob_find(storing->heap, content);
    if (twin < 0) return twin;
    size_t before = storing->heap->stats.live_blobs;
    arena_id id =
        blob_publish(&storing->draft, thread_of_caller(storing->heap), content.layout, hash, twin);
    count_birth(storing, before);
    return id;
}

/* A small tensor costs less under the lock than a draft would. 0 if it needs room first. */
static arena_id put_small(Storing *storing, const char *bytes, uint64_t hash) {
    size_t before = storing->heap->stats.live_blobs;
    arena_id id =
        blob_put(storing->heap, thread_of_caller(storing->heap), content_of(storing, hash, bytes));
    count_birth(storing, before);
    return id;
}

/* A copy that turns out to be a duplicate must not push others out, or fail on the budget. */
static arena_id find_if_tight(Storing *storing, const char *bytes) {
    arena_heap *heap = storing->heap;
    if (storage_fits(heap, storing->size, false) || storing->size > heap->budget) return 0;
    heap_unlock(heap);
    uint64_t hash = hash_bytes_shared(NULL, bytes, storing->size);
    heap_lock(heap);
    arena_id twin = blob_find(heap, content_of(storing, hash, bytes));
    int status = twin > 0 ? hold_by_id(heap, thread_of_caller(heap), twin) : 0;
    return status == ARENA_STALE ? 0 : status ? status : twin;
}

static arena_id put_through_draft(Storing *storing, const char *bytes,
                                  const arena_selection *items) {
    int status = draft_new(storing->heap, storing->size, false, &storing->draft);
    if (status) return status;
    heap_unlock(storing->heap);
    char *to = storing->draft.bytes;
    draft_prepare(&storing->draft, storing->size, ARENA_TO_FILL);
    if (items->rank) copy_selection(to, bytes, items);
    uint64_t hash = items->rank ? hash_bytes_shared(NULL, to, storing->size)
                                : hash_bytes_shared(to, bytes, storing->size);
    heap_lock(storing->heap);
    return publish_draft(storing, hash);
}

tarena_status tarena_put(tarena *arena, const DLTensor *tensor, tarena_id *id) {
    REFUSE_NULL(id);
    *id = 0;
    REFUSE_NULL(arena);
    REFUSE_NULL(tensor);
    TensorType type = {0};
    arena_axis axes[ARENA_MAX_RANK];
    arena_selection items = {.item = item_bits(tensor->dtype) / 8, .axes = axes};
    tarena_status status = check_source(tensor, &type, axes, &items.rank);
    if (status) return status;

    const char *bytes = type.size ? (const char *)tensor->data + tensor->byte_offset : "";
    bool is_small_run = !items.rank && type.size < ARENA_LARGE;
    uint64_t hash = is_small_run ? hash_bytes(NULL, bytes, type.size) : 0;
    Storing storing = begin_storing(arena, &type);
    arena_id result = storing.layout ? 0 : -ENOMEM;
    if (!result && !items.rank)
        result = is_small_run ? put_small(&storing, bytes, hash) : find_if_tight(&storing, bytes);
    if (!result) result = put_through_draft(&storing, bytes, &items);
    return end_storing(&storing, result, id);
}

tarena_status tarena_build(tarena *arena, DLDataType dtype, int32_t ndim, const int64_t *shape,
                           tarena_filler fill, void *user, tarena_id *id) {
    REFUSE_NULL(id);
    *id = 0;
    REFUSE_NULL(arena);
    REFUSE_NULL(fill);
    TensorType type;
    tarena_status status = check_type(dtype, ndim, shape, &type);
    if (status) return status;

    Storing storing = begin_storing(arena, &type);
    int failure =
        storing.layout ? draft_new(arena->heap, type.size, false, &storing.draft) : -ENOMEM;
    if (failure) return end_storing(&storing, failure, id);
    heap_unlock(arena->heap);

    int64_t extents[2 * ARENA_MAX_RANK];
    DLTensor out = describe(storing.layout, type.size, extents);
    out.data = storing.draft.bytes;
    draft_prepare(&storing.draft, type.size, ARENA_ZEROED);
    int result = fill(user, &out);
    uint64_t hash = result ? 0 : hash_bytes_shared(NULL, storing.draft.bytes, type.size);

    heap_lock(arena->heap);
    status = end_storing(&storing, result ? 0 : publish_draft(&storing, hash), id);
    return result ? fail(TARENA_CANCELLED, "`fill` returned %d, so no tensor was made", result)
                  : status;
}

tarena_status tarena_map_file(tarena *arena, DLDataType dtype, int32_t ndim, const int64_t *shape,
                              const char *path, uint64_t offset, tarena_id *id) {
    REFUSE_NULL(id);
    *id = 0;
    REFUSE_NULL(arena);
    REFUSE_NULL(path);
    TensorType type;
    MappedFile *file;
    tarena_status status = check_type(dtype, ndim, shape, &type);
    if (!status) status = mapped_open(path, offset, type.size, &file);
    if (status) return status;

    arena_heap *heap = arena->heap;
    heap_lock(heap);
    MappedTensor *tensor = mapped_new(arena, file, &type, (int64_t)offset);
    arena_id result =
        tensor ? blob_declare(heap, thread_of_caller(heap), (uintptr_t)tensor, NULL, 0) : -ENOMEM;
    if (tensor && result < 0) mapped_delete(arena, tensor);
    heap_unlock(heap);
    if (result < 0) return fail_for_memory();
    *id = (tarena_id)result;
    return TARENA_OK;
}
