/* Views, as DLPack. One refers to the heap but not to its arena, which may close first. */
#include "api/public.h"

typedef struct {
    DLManagedTensorVersioned managed;
    arena_heap *heap;
    arena_view pin;      /* unused if the bytes are in a file's mapping */
    MappedTensor mapped; /* has no file if the tensor is stored */
    int64_t extents[];   /* the shape, then the strides */
} View;

static size_t view_size(int32_t ndim) {
    return sizeof(View) + 2 * (size_t)ndim * sizeof(int64_t);
}

static void end_and_unlock(View *view) {
    if (view->pin.heap) view_end(&view->pin);
    if (view->mapped.file) mapped_view_end(view->mapped);
    view->heap->references--;
    heap_unlock(view->heap);
    record_free(view, view_size(view->managed.dl_tensor.ndim));
}

static void delete_view(DLManagedTensorVersioned *managed) {
    if (!managed) return;
    View *view = managed->manager_ctx;
    heap_lock(view->heap);
    end_and_unlock(view);
}

/* A view that has all but its bytes. NULL if memory ran out. */
static View *view_new(arena_heap *heap, const Blob *blob) {
    void *known = (void *)(uintptr_t)blob->layout;
    MappedTensor mapped = blob->declared ? *(MappedTensor *)known : (MappedTensor){0};
    const Layout *layout = blob->declared ? mapped.layout : known;
    View *view = record_new(view_size(layout->ndim));
    if (!view) return NULL;
    *view = (View){.heap = heap, .mapped = mapped};
    view->managed = (DLManagedTensorVersioned){
        .version = {1, 1}, /* of the ABI, whichever dlpack.h this was built with */
        .manager_ctx = view,
        .deleter = delete_view,
        .flags = DLPACK_FLAG_BITMASK_READ_ONLY,
        .dl_tensor = describe(layout, blob->declared ? mapped.size : blob->size, view->extents),
    };
    heap->references++;
    return view;
}

static tarena_status view_bytes(View *view, const Blob *blob, char **bytes) {
    if (blob->declared) return mapped_view_begin(view->heap, view->mapped, &view->pin, bytes);
    size_t size = blob->size;
    int result = blob_view(view->heap, blob->id, false, &view->pin);
    *bytes = view->pin.bytes;
    return status_of(view->heap, result, size);
}

tarena_status tarena_view(tarena *arena, tarena_id id, DLManagedTensorVersioned **view) {
    REFUSE_NULL(view);
    *view = NULL;
    REFUSE_NULL(arena);
    arena_heap *heap = arena->heap;
    Blob *blob;
    heap_lock(heap);
    tarena_status status = status_of(heap, table_find_live(heap, (arena_id)id, &blob), 0);
    View *made = status ? NULL : view_new(heap, blob);
    if (!made) {
        heap_unlock(heap);
        return status ? status : fail_for_memory();
    }
    char *bytes = NULL;
    if ((status = view_bytes(made, blob, &bytes))) {
        end_and_unlock(made);
        return status;
    }
    heap_unlock(heap);
    made->managed.dl_tensor.data = bytes;
    *view = &made->managed;
    return TARENA_OK;
}
