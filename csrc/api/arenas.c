/* Opening and closing an arena, and the structs that carry their size so that they can grow. */
#include <stdlib.h>
#include <string.h>

#include "api/public.h"

/* No version's struct will be larger, so a `size` past this was never set. */
enum { LARGEST_STRUCT = 4096 };

int tarena_version(void) {
    return TARENA_VERSION;
}

static tarena_status check_size(size_t size, const char *initializer) {
    if (size && size % sizeof size == 0 && size <= LARGEST_STRUCT) return TARENA_OK;
    return fail(TARENA_INVALID, "the struct's `size` is %zu: start from %s, which sets it", size,
                initializer);
}

/* An older caller's missing fields are 0. A newer caller's further fields have to be. */
static tarena_status read_options(const tarena_options *given, tarena_options *options) {
    tarena_status status = check_size(given->size, "TARENA_OPTIONS_INIT");
    if (status) return status;
    for (size_t at = sizeof *options; at < given->size; at++)
        if (((const char *)given)[at])
            return fail(TARENA_INVALID,
                        "an option is set that version %d of the library does not have",
                        TARENA_VERSION);
    memcpy(options, given, given->size < sizeof *options ? given->size : sizeof *options);
    return TARENA_OK;
}

tarena *tarena_open(const tarena_options *given) {
    tarena_options options = TARENA_OPTIONS_INIT;
    if (given && read_options(given, &options)) return NULL;
    char *spill_dir = NULL; /* absolute, since the process may change its folder */
    int failure = options.spill_dir ? os_find_directory(options.spill_dir, &spill_dir) : 0;
    if (failure) {
        fail(TARENA_IO_ERROR, "spill_dir '%.256s': %s", options.spill_dir, strerror(-failure));
        return NULL;
    }
    tarena *arena = calloc(1, sizeof *arena);
    if (arena) arena->heap = heap_new(options.budget ? options.budget : SIZE_MAX, spill_dir);
    free(spill_dir);
    if (arena && arena->heap) return arena;
    free(arena);
    fail_for_memory();
    return NULL;
}

void tarena_close(tarena *arena) {
    if (!arena) return;
    heap_lock(arena->heap);
    heap_close(arena->heap);
    forget_freed(arena);
    ASSERT(!arena->layouts.count && !arena->files);
    arena->heap->references--;
    heap_unlock(arena->heap);
    free(arena->layouts.buckets);
    free(arena);
}

tarena_status tarena_get_stats(tarena *arena, tarena_stats *stats) {
    REFUSE_NULL(arena);
    REFUSE_NULL(stats);
    tarena_status status = check_size(stats->size, "TARENA_STATS_INIT");
    if (status) return status;
    heap_lock(arena->heap);
    arena_stats now = arena->heap->stats;
    heap_unlock(arena->heap);
    tarena_stats all = {
        .size = stats->size < sizeof all ? stats->size : sizeof all,
        .live_tensors = now.live_blobs,
        .live_bytes = now.live_bytes,
        .resident_bytes = now.resident_bytes,
        .peak_resident_bytes = now.peak_resident_bytes,
        .pinned_bytes = now.pinned_bytes,
        .spilled_bytes = now.spilled_bytes,
    };
    memcpy(stats, &all, all.size);
    return TARENA_OK;
}
