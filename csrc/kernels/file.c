/* Strided reads from files. They use pread, not a mapping: nothing stays resident behind them,
 * and a file that was cut short is an error instead of a SIGBUS. */
#include "kernels/file.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "kernels/loops.h"

/* Reading through a gap this wide costs about as much as one more system call. */
enum { WIDEST_GAP = 4096 };

typedef struct {
    int fd;
    char *window;
    int64_t window_size, item;
} Reader;

int file_read(int fd, int64_t offset, void *to, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(fd, (char *)to + done, size - done, offset + (int64_t)done);
        if (count == 0) return ARENA_SHORT_FILE;
        if (count < 0 && errno != EINTR) return -errno;
        if (count > 0) done += (size_t)count;
    }
    return 0;
}

int file_write(int fd, int64_t offset, const void *from, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(fd, (const char *)from + done, size - done, offset + (int64_t)done);
        if (count < 0 && errno != EINTR) return -errno;
        if (count > 0) done += (size_t)count;
    }
    return 0;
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
            status = file_read(reader->fd, offset + (row + i) * rows.from,
                               reader->window + i * pitch, size);
        axes[0] = (arena_axis){count, pitch, rows.to};
        if (!status)
            copy_strided(to + row * rows.to, reader->window, (size_t)reader->item, axes, rank);
    }
    axes[0] = rows;
    return status;
}

static int read_loops(const Reader *reader, int64_t offset, char *to, arena_axis *axes, int rank) {
    if (rank == 0) return file_read(reader->fd, offset, to, (size_t)reader->item);
    int64_t span = dense_span(axes + 1, rank - 1, reader->item);
    if (span && span <= reader->window_size && reader->item < WIDEST_GAP)
        return read_rows(reader, offset, to, axes, rank, span);
    int status = 0;
    for (int64_t i = 0; i < axes->count && !status; i++)
        status = read_loops(reader, offset + i * axes->from, to + i * axes->to, axes + 1, rank - 1);
    return status;
}

/* Picks that lie close together share one read. */
static int read_picks(int fd, int64_t offset, char *to, const arena_selection *selection) {
    const int64_t *picks = selection->picks;
    size_t item = selection->item;
    for (size_t first = 0, end; first < selection->pick_count; first = end) {
        for (end = first + 1; end < selection->pick_count; end++)
            if (picks[end] - picks[end - 1] > WIDEST_GAP ||
                (size_t)(picks[end] - picks[first]) + item > selection->window_size)
                break;
        bool alone = end == first + 1;
        int status =
            file_read(fd, offset + picks[first], alone ? to + first * item : selection->window,
                      (size_t)(picks[end - 1] - picks[first]) + item);
        if (status) return status;
        for (size_t i = first; i < end && !alone; i++)
            memcpy(to + i * item, selection->window + (picks[i] - picks[first]), item);
    }
    return 0;
}

int arena_read_file(int fd, int64_t offset, char *to, const arena_selection *selection) {
    if (selection->picks) return read_picks(fd, offset, to, selection);
    Loops loops;
    if (!loops_simplify(&loops, selection->item, selection->axes, selection->rank, IN_SOURCE_ORDER))
        return 0;
    Reader reader = {fd, selection->window, (int64_t)selection->window_size, loops.item};
    return read_loops(&reader, offset + loops.from, to + loops.to, loops.axes, loops.rank);
}
