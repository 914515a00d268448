/* The ways to give pages back. */
#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

#include "os/backend.h"

enum {
    /* Guards cost no mapping but keep the page tables, so they suit ranges smaller than this. */
    SMALL_FENCE = 256 << 10,
    /* Linux allows 65,530 by default, and the rest of the program needs some. */
    MAX_MAPPINGS = 32768,
    FENCES_BETWEEN_COUNTS = 4096,
};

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

static size_t count_mappings(void) {
    size_t count = 0;
    char text[2048];
    int fd = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return 0;
    for (ssize_t size; (size = read(fd, text, sizeof text)) > 0;)
        while (size--) count += text[size] == '\n';
    close(fd);
    return count;
}

/* A fence can split one mapping into three, but neighbours merge. So only counting tells. */
static bool has_mappings_to_spare(void) {
    static atomic_size_t fences;
    static atomic_bool are_scarce;
    if (++fences % FENCES_BETWEEN_COUNTS == 0) are_scarce = count_mappings() > MAX_MAPPINGS;
    return !are_scarce;
}

bool os_fence(char *start, size_t size) {
    PageRange range = whole_pages(start, size);
    bool small = range.size < SMALL_FENCE;
    return (small && backend_guard(range)) ||
           (has_mappings_to_spare() && replace_pages(range, PROT_NONE)) ||
           (!small && backend_guard(range));
}
