/* Opening, reading and writing files. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/backend.h"

/* macOS refuses a read or write of 2 GiB, where others make it short. */
static size_t one_transfer(size_t size) {
    return size < 1u << 30 ? size : 1u << 30;
}

int os_open_to_read(const char *path) {
    /* Opening a pipe would wait for its writer. */
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return fd >= 0 ? fd : -errno;
}

int os_open_nameless(const char *directory) {
    int fd = backend_open_nameless(directory);
    if (fd != -EOPNOTSUPP) return fd;

    /* NFS, FAT and macOS have no nameless files, so there it has a name for two system calls. */
    static const char name[] = "/.arena-XXXXXX";
    char *path = malloc(strlen(directory) + sizeof name);
    if (!path) return -ENOMEM;
    fd = mkostemp(strcat(strcpy(path, directory), name), O_CLOEXEC);
    if (fd >= 0)
        unlink(path);
    else
        fd = -errno;
    free(path);
    return fd;
}

void os_close(int fd) {
    close(fd);
}

int os_file_version(int fd, OsFileVersion *version) {
    struct stat status;
    if (fstat(fd, &status) != 0) return -errno;
    /* Not the change time: renaming or deleting a file moves that too. */
    *version = (OsFileVersion){(uint64_t)status.st_dev, status.st_ino, status.st_size,
                               status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
    return S_ISREG(status.st_mode) ? 0 : ARENA_UNMAPPABLE;
}

int os_find_directory(const char *path, char **absolute) {
    struct stat status;
    if (stat(path, &status) != 0) return -errno;
    if (!S_ISDIR(status.st_mode)) return -ENOTDIR;
    return (*absolute = realpath(path, NULL)) ? 0 : -errno;
}

int os_read(int fd, int64_t offset, void *to, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pread(fd, (char *)to + done, one_transfer(size - done), offset + (int64_t)done);
        if (count == 0) return ARENA_SHORT_FILE;
        if (count < 0 && errno != EINTR) return -errno;
        if (count > 0) done += (size_t)count;
    }
    return 0;
}

int os_write(int fd, int64_t offset, const void *from, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pwrite(fd, (const char *)from + done, one_transfer(size - done),
                               offset + (int64_t)done);
        if (count == 0) return -ENOSPC; /* it would never get further */
        if (count < 0 && errno != EINTR) return -errno;
        if (count > 0) done += (size_t)count;
    }
    return 0;
}
