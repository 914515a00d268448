/* Collecting and speculating. */
#include <stdatomic.h>

#include "api/public.h"

struct tarena_roots {
    VECTOR(arena_id) ids;
    bool is_incomplete;
};

/* Shared by all threads and arenas, so that a foreign mark matches no checkpoint. */
static _Atomic int64_t last_mark;

void forget_freed(tarena *arena) {
    while (arena->heap->freed.count) {
        const Blob *blob = take_freed(arena->heap);
        if (blob->declared)
            mapped_delete(arena, (MappedTensor *)(uintptr_t)blob->layout);
        else
            layout_release(&arena->layouts, (Layout *)(uintptr_t)blob->layout);
    }
}

bool tarena_is_live(tarena *arena, tarena_id id) {
    if (!arena) return false;
    heap_lock(arena->heap);
    bool is_live = table_find_live(arena->heap, (arena_id)id, &(Blob *){0}) == ARENA_OK;
    heap_unlock(arena->heap);
    return is_live;
}

static void sweep_and_unlock(tarena *arena, uint64_t began, const arena_id *roots, size_t count) {
    sweep(arena->heap, thread_of_caller(arena->heap), began, roots, count, &(arena_collection){0});
    forget_freed(arena);
    heap_unlock(arena->heap);
}

tarena_status tarena_gc(tarena *arena, const tarena_id *roots, size_t count) {
    REFUSE_NULL(arena);
    if (count) REFUSE_NULL(roots);
    if (count > PTRDIFF_MAX / sizeof *roots)
        return fail(TARENA_INVALID, "a count of %zu roots overflows the address space", count);
    heap_lock(arena->heap);
    sweep_and_unlock(arena, begin_marking(arena->heap), (const arena_id *)roots, count);
    return TARENA_OK;
}

tarena_status tarena_gc_traced(tarena *arena, tarena_tracer trace, void *user) {
    REFUSE_NULL(arena);
    REFUSE_NULL(trace);
    heap_lock(arena->heap);
    uint64_t began = begin_marking(arena->heap);
    heap_unlock(arena->heap);

    tarena_roots roots = {0};
    int result = trace(user, &roots);
    tarena_status status = TARENA_OK;
    if (roots.is_incomplete) {
        status = fail_for_memory();
    } else if (result) {
        status = fail(TARENA_CANCELLED, "the tracer returned %d, so nothing was freed", result);
    } else {
        heap_lock(arena->heap);
        sweep_and_unlock(arena, began, roots.ids.items, roots.ids.count);
    }
    vector_free(&roots.ids);
    return status;
}

tarena_status tarena_keep(tarena_roots *roots, tarena_id id) {
    REFUSE_NULL(roots);
    if (roots->is_incomplete || vector_reserve(&roots->ids, 1)) {
        roots->is_incomplete = true;
        return fail_for_memory();
    }
    roots->ids.items[roots->ids.count++] = (arena_id)id;
    return TARENA_OK;
}

tarena_status tarena_checkpoint(tarena *arena, tarena_mark *mark) {
    REFUSE_NULL(mark);
    *mark = 0;
    REFUSE_NULL(arena);
    arena_thread *thread;
    int64_t number = ++last_mark;
    heap_lock(arena->heap);
    int failure = thread_for_caller(arena->heap, &thread);
    if (!failure) failure = checkpoint_open(thread, number);
    heap_unlock(arena->heap);
    if (failure) return fail_for_memory();
    *mark = (tarena_mark)number;
    return TARENA_OK;
}

static tarena_status close_mark(tarena *arena, tarena_mark mark, bool keep) {
    heap_lock(arena->heap);
    arena_thread *thread = thread_of_caller(arena->heap);
    int result = thread ? checkpoint_close(thread, (int64_t)mark, keep) : ARENA_NO_CHECKPOINT;
    tarena_status status = status_of(arena->heap, result, 0);
    forget_freed(arena);
    heap_unlock(arena->heap);
    return status;
}

tarena_status tarena_commit(tarena *arena, tarena_mark mark) {
    REFUSE_NULL(arena);
    return close_mark(arena, mark, true);
}

tarena_status tarena_rollback(tarena *arena, tarena_mark mark) {
    REFUSE_NULL(arena);
    return close_mark(arena, mark, false);
}
