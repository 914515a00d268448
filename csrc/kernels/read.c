/* Strided reads of bytes that are not in memory, with few calls of their source. */
#include <string.h>

#include "kernels/kernels.h"
#include "kernels/loops.h"
#include "os/os.h"

/* Reading through a gap this wide costs about as much as one more system call. */
enum { WIDEST_GAP = 4096 };
/* Below this, starting a second thread costs more than it gains. */
enum { SHARED_READ = 1 << 20 };

typedef struct {
    ByteSource source;
    char *window;
    int64_t window_size, item;
} Reader;

static int read_run(ByteSource source, int64_t offset, void *to, size_t size) {
    return source.read(source.context, offset, to, size);
}

/* The bytes from the first item of these loops to the end of the last, or 0 if they are sparse. */
static int64_t dense_span(const arena_axis *axes, int rank, int64_t item) {
    int64_t span = item;
    while (rank--) {
        if (axes[rank].from - span > WIDEST_GAP) return 0;
        span += (axes[rank].count - 1) * axes[rank].from;
    }
    return span;
}

/* Reads as many rows of the outer loop as the window takes, and copies from there. */
static int read_rows(const Reader *reader, int64_t offset, char *to, arena_axis *axes, int rank,
                     int64_t span) {
    const arena_axis rows = axes[0];
    bool read_gaps = rows.from - span <= WIDEST_GAP;
    int64_t pitch = read_gaps ? rows.from : span;
    int64_t batch = pitch ? (reader->window_size - span) / pitch + 1 : rows.count;
    if (batch > 16) batch -= batch % 16; /* whole tiles for the transposing kernels */
    int status = 0;
    for (int64_t row = 0; row < rows.count && !status; row += batch) {
        int64_t count = rows.count - row < batch ? rows.count - row : batch;
        int64_t reads = read_gaps ? 1 : count;
        size_t size = (size_t)(read_gaps ? (count - 1) * pitch + span : span);
        for (int64_t i = 0; i < reads && !status; i++)
            status = read_run(reader->source, offset + (row + i) * rows.from,
                              reader->window + i * pitch, size);
        axes[0] = (arena_axis){count, pitch, rows.to};
        if (!status)
            copy_strided(to + row * rows.to, reader->window, (size_t)reader->item, axes, rank);
    }
    axes[0] = rows;
    return status;
}

static int read_loops(const Reader *reader, int64_t offset, char *to, arena_axis *axes, int rank) {
    if (rank == 0) return read_run(reader->source, offset, to, (size_t)reader->item);
    int64_t span = dense_span(axes + 1, rank - 1, reader->item);
    if (span && span <= reader->window_size && reader->item < WIDEST_GAP)
        return read_rows(reader, offset, to, axes, rank, span);
    int status = 0;
    for (int64_t i = 0; i < axes->count && !status; i++)
        status = read_loops(reader, offset + i * axes->from, to + i * axes->to, axes + 1, rank - 1);
    return status;
}

/* Picks that ascend and lie close together share one read. */
static int read_picks(ByteSource source, int64_t offset, char *to,
                      const arena_selection *selection) {
    const int64_t *picks = selection->picks;
    size_t item = selection->item;
    for (size_t first = 0, end; first < selection->pick_count; first = end) {
        for (end = first + 1; end < selection->pick_count; end++)
            if (picks[end] < picks[end - 1] || picks[end] - picks[end - 1] > WIDEST_GAP ||
                (size_t)(picks[end] - picks[first]) + item > selection->window_size)
                break;
        bool alone = end == first + 1;
        int status =
            read_run(source, offset + picks[first], alone ? to + first * item : selection->window,
                     (size_t)(picks[end - 1] - picks[first]) + item);
        if (status) return status;
        for (size_t i = first; i < end && !alone; i++)
            memcpy(to + i * item, selection->window + (picks[i] - picks[first]), item);
    }
    return 0;
}

int read_selection(char *to, ByteSource source, int64_t offset, const arena_selection *selection) {
    if (selection->picks) return read_picks(source, offset, to, selection);
    Loops loops;
    if (!loops_simplify(&loops, selection->item, selection->axes, selection->rank, IN_SOURCE_ORDER))
        return 0;
    Reader reader = {source, selection->window, (int64_t)selection->window_size, loops.item};
    return read_loops(&reader, offset + loops.from, to + loops.to, loops.axes, loops.rank);
}

typedef struct {
    char *to;
    ByteSource source;
    int64_t offset;
    arena_selection selection;
    int status;
} Half;

static void *read_half(void *argument) {
    Half *half = argument;
    half->status = read_picks(half->source, half->offset, half->to, &half->selection);
    return NULL;
}

int read_selection_shared(char *to, ByteSource source, int64_t offset,
                          const arena_selection *selection) {
    size_t item = selection->item, count = selection->pick_count;
    if (item < WIDEST_GAP || count < 2 || count * item < SHARED_READ || os_cpu_count() < 2)
        return read_selection(to, source, offset, selection);
    Half first = {to, source, offset, *selection, 0};
    first.selection.window_size = 0; /* picks this long need none, so the threads share nothing */
    first.selection.pick_count = count / 2;
    Half second = first;
    second.to += count / 2 * item;
    second.selection.picks += count / 2;
    second.selection.pick_count = count - count / 2;
    os_run_both(read_half, &first, &second);
    return first.status ? first.status : second.status;
}
