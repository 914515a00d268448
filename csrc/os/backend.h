/* What the two back ends share, and what they give to the other files of this folder. */
#pragma once

#include <sys/mman.h>

#include "os/os.h"

typedef struct {
    char *start;
    size_t size;
} PageRange;

static inline PageRange whole_pages(char *start, size_t size) {
    size_t skew = (uintptr_t)start & (os_page_size() - 1);
    return (PageRange){start - skew, pages_round(skew + size)};
}

static inline char *map_anonymous(size_t size) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

/* Puts untouched pages in the place of a range. */
static inline bool replace_pages(PageRange range, int protection) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    return mmap(range.start, range.size, protection, flags, -1, 0) != MAP_FAILED;
}

/* Makes a range fault without a mapping of its own. False if the OS cannot. */
INTERNAL bool backend_guard(PageRange range);
/* A file that never has a name, or -EOPNOTSUPP. */
INTERNAL int backend_open_nameless(const char *directory);
