/* Statuses, and the message that goes with each. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "api/public.h"

/* Paths are cut to 256 bytes, so that the cause always fits. */
static _Thread_local char last_error[512];

const char *tarena_last_error(void) {
    return last_error;
}

tarena_status fail(tarena_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return status;
}

tarena_status fail_on_null(const char *function, const char *argument) {
    return fail(TARENA_INVALID, "%s: `%s` is NULL", function, argument);
}

tarena_status fail_for_memory(void) {
    return fail(TARENA_NO_MEMORY, "the operating system refused memory for the arena's tables");
}

tarena_status fail_on_file(const char *path, int status) {
    tarena_status kind = status == -ENOMEM ? TARENA_NO_MEMORY : TARENA_IO_ERROR;
    return fail(kind, "'%.256s': %s", path, strerror(-status));
}

static tarena_status fail_over_budget(const arena_heap *heap, size_t size) {
    const char *way_out = "Pinned bytes cannot be spilled: delete views, or raise the budget.";
    if (size > heap->budget)
        way_out = "Raise the budget, or map the tensor from a file.";
    else if (!heap->spill.directory)
        way_out = "Call tarena_gc, delete views, raise the budget, or give the arena a spill_dir.";
    return fail(TARENA_OVER_BUDGET,
                "%zu more bytes, in whole pages, do not fit in the budget of %zu: %zu are "
                "resident, of which %zu are pinned. %s",
                size, heap->budget, heap->stats.resident_bytes, heap->stats.pinned_bytes, way_out);
}

tarena_status status_of(const arena_heap *heap, int64_t result, size_t size) {
    if (result >= 0) return TARENA_OK;
    switch (result) {
    case ARENA_STALE:
        return fail(TARENA_STALE, "this arena has no live tensor with that id: a gc or a rollback "
                                  "freed it, or it belongs to another arena");
    case ARENA_NO_CHECKPOINT:
        return fail(TARENA_NO_CHECKPOINT,
                    "this checkpoint is closed, or belongs to another thread or arena. Commit and "
                    "rollback close a checkpoint and all that were opened after it.");
    case ARENA_OVER_BUDGET: return fail_over_budget(heap, size);
    case ARENA_SPILL_LOST:
        return fail(TARENA_IO_ERROR,
                    "'%.256s': the spill file lost a tensor's bytes, so the disk may be failing. "
                    "Free the tensor and make it again.",
                    heap->spill.directory);
    case -ENOMEM:
        if (!size) return fail_for_memory();
        return fail(TARENA_NO_MEMORY,
                    "the operating system refused memory for a tensor of %zu bytes", size);
    default:
        ASSERT(heap->spill.directory && result > ARENA_STALE);
        return fail(TARENA_IO_ERROR, "'%.256s': the spill file failed: %s", heap->spill.directory,
                    strerror((int)-result));
    }
}
