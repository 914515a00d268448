#include "core/pages.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux 5.14 and 6.13. Older kernels answer EINVAL, and older headers lack the names. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif

enum {
    HUGE_PAGE = 2 << 20,
    /* A fence can split one mapping into three, and a process may have 65,530 by default. */
    MAX_FENCE_MAPPINGS = 16384,
};

typedef struct {
    char *start;
    size_t size;
} Range;

static atomic_size_t fence_mappings;
static bool guards_work;

size_t page_size(void) {
    return (size_t)getpagesize();
}

static Range whole_pages(char *start, size_t size) {
    size_t skew = (uintptr_t)start & (page_size() - 1);
    return (Range){start - skew, pages_round(skew + size)};
}

static char *map_anonymous(size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

char *pages_map(size_t size) {
    size = pages_round(size);
    if (size < HUGE_PAGE) return map_anonymous(size);

    /* Only aligned ranges get huge pages, so ask for more and trim both ends. */
    size_t slack = HUGE_PAGE - page_size();
    char *mapping = map_anonymous(size + slack);
    if (!mapping) return NULL;
    size_t head = round_up((uintptr_t)mapping, HUGE_PAGE) - (uintptr_t)mapping;
    if (head) pages_unmap(mapping, head);
    if (head < slack) pages_unmap(mapping + head + size, slack - head);
    madvise(mapping + head, size, MADV_HUGEPAGE);
    return mapping + head;
}

char *pages_map_small(size_t size) {
    char *start = map_anonymous(size);
    if (start) madvise(start, size, MADV_NOHUGEPAGE);
    return start;
}

char *pages_map_file(int fd, int64_t offset, size_t size, bool writable) {
    size_t skew = (size_t)offset & (page_size() - 1);
    int protection = writable ? PROT_READ | PROT_WRITE : PROT_READ;
    /* Unwritten private pages are the page cache's too, and FUSE may refuse shared ones. */
    int flags = MAP_PRIVATE | MAP_NORESERVE;
    char *start = mmap(NULL, skew + size, protection, flags, fd, offset - (int64_t)skew);
    return start == MAP_FAILED ? NULL : start + skew;
}

void pages_prefault(char *start, size_t size) {
    size_t tail = pages_round(size) % HUGE_PAGE;
    if (tail) madvise(start + pages_round(size) - tail, tail, MADV_POPULATE_WRITE);
}

void pages_discard(char *start, size_t size) {
    Range range = whole_pages(start, size);
    madvise(range.start, range.size, MADV_DONTNEED);
}

void pages_unmap(char *start, size_t size) {
    Range range = whole_pages(start, size);
    /* Unmapping from the middle fails at the limit on mappings. Then only the address leaks. */
    if (munmap(range.start, range.size) != 0) pages_discard(start, size);
}

/* Emulators accept advice that they ignore, so ask the kernel to read a guarded page. */
static void probe_guards(void) {
    char *page = map_anonymous(page_size());
    if (!page) return;
    guards_work = madvise(page, page_size(), MADV_GUARD_INSTALL) == 0 && access(page, F_OK) != 0 &&
                  errno == EFAULT;
    pages_unmap(page, page_size());
}

static bool fence_with_guards(Range range) {
    static pthread_once_t probed = PTHREAD_ONCE_INIT;
    pthread_once(&probed, probe_guards);
    return guards_work && madvise(range.start, range.size, MADV_GUARD_INSTALL) == 0;
}

static bool fence_with_mapping(Range range) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
    if (fence_mappings >= MAX_FENCE_MAPPINGS) return false;
    if (mmap(range.start, range.size, PROT_NONE, flags, -1, 0) == MAP_FAILED) return false;
    fence_mappings++;
    return true;
}

bool pages_fence(char *start, size_t size) {
    Range range = whole_pages(start, size);
    /* Guards cost no mapping but keep the page tables, so they suit small ranges. */
    bool small = range.size < HUGE_PAGE / 8;
    if (small && fence_with_guards(range)) return false;
    if (fence_with_mapping(range)) return true;
    if (small || !fence_with_guards(range)) pages_discard(start, size);
    return false;
}

void pages_unmap_fence(char *start, size_t size, bool is_mapping) {
    pages_unmap(start, size);
    fence_mappings -= is_mapping;
}
