/* Strided copies in memory. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cpu.h"
#include "kernels/kernels.h"
#include "kernels/loops.h"
#include "os/os.h"

enum {
    /* A block of a transpose: this many source rows, of this many bytes each. */
    BLOCK_ROWS = 128,
    BLOCK_BYTES = 512,
    PREFETCH_ROWS = 4,
    CACHE_LINE = 64,
    STAGE_PITCH = BLOCK_BYTES + CACHE_LINE,
    STAGE_BYTES = BLOCK_ROWS * STAGE_PITCH,
};

typedef struct {
    char *to;
    const char *from;
    Loops loops;
    bool transposes; /* the source is nearest along the last loop but one */
    char *stage;     /* where each block's source rows are gathered first, or NULL */
} Copy;

static int64_t min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline __attribute__((always_inline)) void copy_items(char *to, const char *from,
                                                             arena_axis axis, int64_t item) {
    for (int64_t i = 0; i < axis.count; i++)
        memcpy(to + i * axis.to, from + i * axis.from, (size_t)item);
}

/* The cases let the compiler turn each memcpy into one move. */
static void copy_line(char *to, const char *from, arena_axis axis, int64_t item) {
    switch (item) {
    case 1: copy_items(to, from, axis, 1); break;
    case 2: copy_items(to, from, axis, 2); break;
    case 4: copy_items(to, from, axis, 4); break;
    case 8: copy_items(to, from, axis, 8); break;
    case 16: copy_items(to, from, axis, 16); break;
    default: copy_items(to, from, axis, item);
    }
}

static Transpose *vector_kernel(arena_axis rows, arena_axis columns, int64_t item) {
    const Kernels *kernels = kernels_in_use();
    if (item > 8 || (item & (item - 1)) || rows.from != item || columns.to != item) return NULL;
    if (rows.count * item < 16 || columns.count * item < kernels->tile_bytes) return NULL;
    return kernels->transpose[__builtin_ctz((unsigned)item)];
}

static void transpose_block(char *to, const char *from, arena_axis rows, arena_axis columns,
                            int64_t item, char *stage) {
    if (stage) {
        for (int64_t i = 0; i < columns.count; i++) {
            for (int64_t at = 0; at < rows.count * item; at += CACHE_LINE)
                __builtin_prefetch(from + (i + PREFETCH_ROWS) * columns.from + at);
            memcpy(stage + i * STAGE_PITCH, from + i * columns.from, (size_t)(rows.count * item));
        }
        from = stage;
        columns.from = STAGE_PITCH;
    }
    Transpose *kernel = vector_kernel(rows, columns, item);
    if (kernel) {
        kernel(to, rows.to, from, columns.from, rows.count, columns.count);
        return;
    }
    /* With only a few columns, as in NCHW to NHWC of an image, the long loop goes inside. */
    arena_axis outer = columns.count < 8 ? columns : rows,
               inner = columns.count < 8 ? rows : columns;
    for (int64_t i = 0; i < outer.count; i++)
        copy_line(to + i * outer.to, from + i * outer.from, inner, item);
}

static void transpose_plane(char *to, const char *from, arena_axis rows, arena_axis columns,
                            int64_t item, char *stage) {
    int64_t height = BLOCK_BYTES / item;
    for (int64_t r = 0; r < rows.count; r += height)
        for (int64_t c = 0; c < columns.count; c += BLOCK_ROWS)
            transpose_block(
                to + r * rows.to + c * columns.to, from + r * rows.from + c * columns.from,
                (arena_axis){min(height, rows.count - r), rows.from, rows.to},
                (arena_axis){min(BLOCK_ROWS, columns.count - c), columns.from, columns.to}, item,
                stage);
}

static void copy_from_depth(const Copy *copy, char *to, const char *from, int depth) {
    const arena_axis *axis = &copy->loops.axes[depth];
    int left = copy->loops.rank - depth;
    if (left == 1)
        copy_line(to, from, *axis, copy->loops.item);
    else if (left == 2 && copy->transposes)
        transpose_plane(to, from, axis[0], axis[1], copy->loops.item, copy->stage);
    else
        for (int64_t i = 0; i < axis->count; i++)
            copy_from_depth(copy, to + i * axis->to, from + i * axis->from, depth + 1);
}

static void *run_copy(void *argument) {
    const Copy *copy = argument;
    copy_from_depth(copy, copy->to, copy->from, 0);
    return NULL;
}

/* If the source is nearest along another loop than the target, moves that one next to the last. */
static bool pair_nearest_loops(Loops *loops) {
    arena_axis *axes = loops->axes;
    int last = loops->rank - 1, nearest = last;
    for (int i = 0; i < last; i++)
        if (axes[i].from && llabs(axes[i].from) < llabs(axes[nearest].from)) nearest = i;
    if (nearest == last || loops->item >= CACHE_LINE) return false;
    arena_axis rows = axes[nearest];
    memmove(&axes[nearest], &axes[nearest + 1], (size_t)(last - 1 - nearest) * sizeof rows);
    axes[last - 1] = rows;
    return true;
}

static bool is_worth_two_threads(const Loops *loops) {
    int64_t size = loops->item;
    for (int i = 0; i < loops->rank; i++) size *= loops->axes[i].count;
    return size >= SHARED_COPY && os_cpu_count() > 1;
}

/* Source rows that lie far apart defeat the prefetcher, and fight for one cache set when the
 * distance is a power of two. Gathered in a stage, each is read once and in one run. */
static bool gains_from_stage(const Copy *copy) {
    const arena_axis *last = &copy->loops.axes[copy->loops.rank - 1];
    return copy->transposes && last[-1].from == copy->loops.item && llabs(last->from) > STAGE_PITCH;
}

static void run_in_halves(Copy *first) {
    Copy second = *first;
    arena_axis *outer = first->loops.axes;
    outer->count /= 2;
    second.loops.axes[0].count -= outer->count;
    second.to += outer->count * outer->to;
    second.from += outer->count * outer->from;
    if (second.stage) second.stage += STAGE_BYTES;
    os_run_both(run_copy, first, &second);
}

void copy_strided(char *to, const char *from, size_t item, const arena_axis *axes, int rank) {
    Copy copy;
    if (!loops_simplify(&copy.loops, item, axes, rank, IN_TARGET_ORDER)) return;
    copy.to = to + copy.loops.to;
    copy.from = from + copy.loops.from;
    if (copy.loops.rank == 0) {
        memcpy(copy.to, copy.from, (size_t)copy.loops.item);
        return;
    }
    copy.transposes = pair_nearest_loops(&copy.loops);
    size_t threads = is_worth_two_threads(&copy.loops) ? 2 : 1;
    /* A stage is too large for the caller's stack. If there is no memory, the copy does without. */
    char *stages = gains_from_stage(&copy) ? malloc(threads * STAGE_BYTES + CACHE_LINE) : NULL;
    copy.stage = stages ? stages + -(uintptr_t)stages % CACHE_LINE : NULL;
    if (threads == 2)
        run_in_halves(&copy);
    else
        run_copy(&copy);
    free(stages);
}

void copy_selection(char *to, const char *from, const arena_selection *selection) {
    size_t item = selection->item;
    if (!selection->picks) copy_strided(to, from, item, selection->axes, selection->rank);
    for (size_t i = 0; i < selection->pick_count; i++)
        memcpy(to + i * item, from + selection->picks[i], item);
}
