/* Mappings of files, and the ways to give pages back. */
#include <errno.h>
#include <stdatomic.h>

#include "os/backend.h"

#ifndef MAP_NORESERVE
#define MAP_NORESERVE 0
#endif

enum {
    /* Guards cost no mapping but keep the page tables, so they suit ranges smaller than this. */
    SMALL_FENCE = 256 << 10,
    /* A fence can split one mapping into three, and Linux allows 65,530 by default. */
    MAX_FENCE_MAPPINGS = 16384,
};

static atomic_size_t fence_mappings;

int os_map_file(int fd, int64_t offset, size_t size, bool writable, char **start) {
    size_t skew = (size_t)offset & (os_page_size() - 1);
    int protection = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    /* Unwritten private pages are the page cache's too, and FUSE may refuse shared ones. */
    int flags = MAP_PRIVATE | MAP_NORESERVE;
    char *mapping = mmap(NULL, skew + size, protection, flags, fd, offset - (int64_t)skew);
    if (mapping == MAP_FAILED) return errno == ENODEV ? ARENA_UNMAPPABLE : -errno;
    *start = mapping + skew;
    return 0;
}

void os_unmap(char *start, size_t size) {
    PageRange range = whole_pages(start, size);
    /* Neighbours merge, and splitting them fails at the limit on mappings.
     * Then only the address leaks. */
    if (munmap(range.start, range.size) != 0) os_discard(start, size);
}

void os_rest_file_pages(char *start, size_t size) {
    PageRange range = whole_pages(start, size);
#ifdef MADV_DONTNEED /* glibc and musl ignore the POSIX spelling */
    madvise(range.start, range.size, MADV_DONTNEED);
#else
    posix_madvise(range.start, range.size, POSIX_MADV_DONTNEED);
#endif
}

bool os_fence(char *start, size_t size) {
    PageRange range = whole_pages(start, size);
    bool small = range.size < SMALL_FENCE;
    if (small && backend_guard(range)) return false;
    if (fence_mappings < MAX_FENCE_MAPPINGS && replace_pages(range, PROT_NONE)) {
        fence_mappings++;
        return true;
    }
    if (small || !backend_guard(range)) os_discard(start, size);
    return false;
}

void os_unmap_fence(char *start, size_t size, bool is_mapping) {
    os_unmap(start, size);
    fence_mappings -= is_mapping;
}
