/* The plain POSIX back end, for macOS. It lacks only what makes linux.c faster or thriftier. */
#include "os/backend.h"

#if !OS_LINUX
#include <errno.h>
#include <unistd.h>

size_t os_page_size(void) {
    return (size_t)sysconf(_SC_PAGESIZE);
}

char *os_map(size_t size) {
    return map_anonymous(size);
}

char *os_map_small(size_t size) {
    return map_anonymous(size);
}

void os_prefault(char *start, size_t size) {
    (void)start, (void)size;
}

/* Advice frees nothing for certain outside Linux, but a new mapping does. */
void os_discard(char *start, size_t size) {
    replace_pages(whole_pages(start, size), PROT_READ | PROT_WRITE);
}

void os_trim_malloc(void) {
}

bool backend_guard(PageRange range) {
    (void)range;
    return false;
}

Writers backend_writers(int fd) {
    (void)fd;
    return WRITERS_UNSEEN;
}

int backend_open_nameless(const char *directory) {
    (void)directory;
    return -EOPNOTSUPP;
}

void os_punch_hole(int fd, int64_t offset, int64_t size) {
    (void)fd, (void)offset, (void)size;
}

int os_cpu_count(void) {
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}
#endif
