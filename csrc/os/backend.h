/* What the two back ends share, and what they give to the other files of this folder. */
#pragma once

#include <stdio.h>
#include <sys/mman.h>

#include "os/os.h"

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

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

typedef struct {
    char text[32];
} DescriptorPath;

/* On Linux it leads to the open file, whatever became of its name. */
static inline DescriptorPath path_of_descriptor(int fd) {
    DescriptorPath path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
    return path;
}

typedef enum {
    WRITERS_NONE,   /* the file system cannot be written at all */
    WRITERS_SEEN,   /* every write goes through this kernel */
    WRITERS_UNSEEN, /* as on NFS and FUSE */
} Writers;

INTERNAL Writers backend_writers(int fd);
/* Makes a range fault without a mapping of its own. False if the OS cannot. */
INTERNAL bool backend_guard(PageRange range);
/* A file that never has a name, or -EOPNOTSUPP. */
INTERNAL int backend_open_nameless(const char *directory);
