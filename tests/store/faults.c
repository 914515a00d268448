/* Preloaded, this makes the nth call that changes a file go wrong: SQLite's calls too. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stddef.h>

/* Not from <signal.h>, which also declares the calls below, with other types. */
int raise(int signal);
#define SIGKILL 9

enum fault { FAIL_ONCE, DISK_FULL, KILL };

static _Atomic long calls;
static long chosen = -1;
static enum fault fault;

/* Gives the number of calls since it was last armed. */
long arm(long call, int kind) {
    long counted = calls;
    calls = 0;
    chosen = call;
    fault = kind;
    return counted;
}

static int strikes(int needs_room) {
    long call = calls++;
    if (chosen < 0 || call < chosen) return 0;
    if (fault == KILL) raise(SIGKILL);
    if (fault == DISK_FULL ? !needs_room : call > chosen) return 0;
    errno = fault == DISK_FULL ? ENOSPC : EIO;
    return 1;
}

#define WRAP(needs_room, type, name, parameters, arguments)                                        \
    type name parameters {                                                                         \
        if (strikes(needs_room)) return -1;                                                        \
        return ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments;                             \
    }

WRAP(1, long, write, (int file, const void *data, size_t size), (file, data, size))
WRAP(1, long, pwrite, (int file, const void *data, size_t size, long at), (file, data, size, at))
WRAP(1, long, pwrite64, (int file, const void *data, size_t size, long at), (file, data, size, at))
WRAP(1, int, fsync, (int file), (file))
WRAP(1, int, fdatasync, (int file), (file))
WRAP(1, int, syncfs, (int file), (file))
WRAP(1, int, mkdir, (const char *path, unsigned mode), (path, mode))
WRAP(1, int, rename, (const char *from, const char *to), (from, to))
WRAP(0, int, ftruncate64, (int file, long size), (file, size))
WRAP(0, int, chmod, (const char *path, unsigned mode), (path, mode))
WRAP(0, int, unlink, (const char *path), (path))
WRAP(0, int, unlinkat, (int folder, const char *path, int flags), (folder, path, flags))
WRAP(0, int, rmdir, (const char *path), (path))
