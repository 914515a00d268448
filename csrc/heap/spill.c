#include "heap/spill.h"

#include <errno.h>
#include <stdlib.h>

static int open_file(Spill *spill) {
    SpillFile *file = calloc(1, sizeof *file);
    if (!file) return -ENOMEM;
    int fd = os_open_nameless(spill->directory);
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
    if (spill->gaps.count) qsort(gaps, spill->gaps.count, sizeof *gaps, by_offset);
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

    int64_t footprint = (int64_t)spill_footprint(size), offset = take_gap(spill, footprint);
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
        os_close(file->fd);
        free(file);
    } else if (file == spill->file) {
        Gap gap = {extent.offset, (int64_t)spill_footprint(size)};
        ASSERT(spill->gaps.count < spill->gaps.capacity && gap.offset + gap.size <= spill->end);
        spill->gaps.items[spill->gaps.count++] = gap;
        spill->unmerged++;
        if (gap.size > spill->gap_limit) spill->gap_limit = gap.size;
        if (size >= ARENA_LARGE) os_punch_hole(file->fd, gap.offset, gap.size);
    }
}
