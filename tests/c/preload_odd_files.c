/* A file system as odd as FUSE and NFS may be, for test_odd_systems.py to preload.
 * Transfers are short or interrupted, and mapping a file called "odd..." fails with ENODEV if the
 * mapping has one of the flags in REFUSED. */
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_uint transfers;

static ssize_t transfer(long call, int fd, const void *bytes, size_t size, off_t offset) {
    if (++transfers % 5 == 0) {
        errno = EINTR;
        return -1;
    }
    return syscall(call, fd, bytes, size < 3001 ? (size + 1) / 2 : 3001, offset);
}

ssize_t pread(int fd, void *to, size_t size, off_t offset) {
    return transfer(SYS_pread64, fd, to, size, offset);
}

ssize_t pwrite(int fd, const void *from, size_t size, off_t offset) {
    return transfer(SYS_pwrite64, fd, from, size, offset);
}

void *mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) {
    char link[32], path[1024] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (flags & (REFUSED) && readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/odd")) {
        errno = ENODEV;
        return MAP_FAILED;
    }
    return (void *)syscall(SYS_mmap, at, size, protection, flags, fd, offset);
}

__typeof__(pread) pread64 __attribute__((alias("pread")));
__typeof__(pwrite) pwrite64 __attribute__((alias("pwrite")));
__typeof__(mmap) mmap64 __attribute__((alias("mmap")));
