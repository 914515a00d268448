#include "core/spill.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "arena.h"
#include "core/slab.h"

static int open_nameless(const char *directory) {
    int fd = open(directory, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0 || errno != EOPNOTSUPP) return fd >= 0 ? fd : -errno;

    /* NFS and FAT have no nameless files, so there it has a name for two system calls. */
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/.arena-XXXXXX", directory) >= PATH_MAX)
        return -ENAMETOOLONG;
    if ((fd = mkostemp(path, O_CLOEXEC)) < 0) return -errno;
    unlink(path);
    return fd;
}

static int open_file(Spill *spill) {
    SpillFile *file = calloc(1, sizeof *file);
    if (!file) return -ENOMEM;
    int fd = open_nameless(spill->directory);
    if (fd < 0) {
        free(file);
        return fd;
    }
    file->fd = fd;
    spill->file = file;
    return 0;
}

static int by_offset(const void *left, const void *right) {
    const Gap *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static void merge_gaps(Spill *spill) {
    Gap *gaps = spill->gaps.items;
    size_t kept = 0;
    qsort(gaps, spill->gaps.count, sizeof *gaps, by_offset);
    for (size_t i = 0; i < spill->gaps.count; i++) {
        if (kept && gaps[kept - 1].offset + gaps[kept - 1].size == gaps[i].offset)
            gaps[kept - 1].size += gaps[i].size;
        else
            gaps[kept++] = gaps[i];
    }
    if (kept && gaps[kept - 1].offset + gaps[kept - 1].size == spill->end)
        spill->end = gaps[--kept].offset;
    spill->gaps.count = kept;
    spill->unmerged = spill->next_gap = 0;
    spill->gap_limit = spill->end;
}

/* Next fit. Returns -1 if no gap is large enough. */
static int64_t take_gap(Spill *spill, int64_t size) {
    /* Sorting waits until a share of the gaps is new, which keeps its cost per gap bounded. */
    if (spill->unmerged > spill->gaps.count / 16) merge_gaps(spill);
    if (size > spill->gap_limit) return -1;
    for (size_t tried = 0; tried < spill->gaps.count; tried++, spill->next_gap++) {
        Gap *gap = &spill->gaps.items[spill->next_gap %= spill->gaps.count];
        if (gap->size < size) continue;
        int64_t offset = gap->offset;
        *gap = (Gap){offset + size, gap->size - size};
        if (!gap->size) *gap = spill->gaps.items[--spill->gaps.count];
        return offset;
    }
    spill->gap_limit = size - 1;
    return -1;
}

int spill_allocate(Spill *spill, size_t size, Extent *extent) {
    /* Every extent may become a gap, and freeing must not fail. */
    int status = vector_reserve(&spill->gaps, (spill->file ? spill->file->extents : 0) + 1);
    if (!status && !spill->file) status = open_file(spill);
    if (status) return status;

    int64_t footprint = (int64_t)slab_footprint(size), offset = take_gap(spill, footprint);
    if (offset < 0) {
        offset = spill->end;
        spill->end += footprint;
    }
    spill->file->extents++;
    *extent = (Extent){spill->file, offset};
    return 0;
}

void spill_retire(Spill *spill) {
    vector_free(&spill->gaps);
    *spill = (Spill){.directory = spill->directory};
}

void spill_free(Spill *spill, Extent extent, size_t size) {
    SpillFile *file = extent.file;
    if (--file->extents == 0) {
        if (file == spill->file) spill_retire(spill);
        close(file->fd);
        free(file);
    } else if (file == spill->file) {
        Gap gap = {extent.offset, (int64_t)slab_footprint(size)};
        spill->gaps.items[spill->gaps.count++] = gap;
        spill->unmerged++;
        if (gap.size > spill->gap_limit) spill->gap_limit = gap.size;
        /* Where the file system can, the disk gets the blocks back now. */
        if (size >= ARENA_LARGE)
            fallocate(file->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, gap.offset, gap.size);
    }
}
