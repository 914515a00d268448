/* All that the heap, the kernels and the entry points ask of the operating system.
 *
 * The functions marked "back end" come from linux.c, or from posix.c on other systems and under
 * TARENA_PLAIN_POSIX.
 * An int result is 0, a negated errno, or an `arena_status`. */
#pragma once

#include <pthread.h>

#include "base.h"

#if defined(__linux__) && !defined(TARENA_PLAIN_POSIX)
#define OS_LINUX 1
#define OS_NAME "linux"
#else
#define OS_LINUX 0
#define OS_NAME "posix"
#endif

/* ---- Pages. They are mapped on demand and unmapped to free, so profilers see both. ---- */

INTERNAL size_t os_page_size(void); /* back end */

static inline size_t round_up(size_t size, size_t power_of_two) {
    return (size + power_of_two - 1) & ~(power_of_two - 1);
}

static inline size_t pages_round(size_t size) {
    return round_up(size, os_page_size());
}

/* Zeroed pages that will all be used, huge where they fit. NULL if the OS refuses. */
INTERNAL char *os_map(size_t size); /* back end */
/* Zeroed pages that become resident strictly one by one. */
INTERNAL char *os_map_small(size_t size); /* back end */
/* Faults in a range from `os_map`, where the OS does that faster than touching it would. */
INTERNAL void os_prefault(char *start, size_t size); /* back end */

/* These act on every page that the range touches. */

/* Takes a whole mapping, never a part of one. */
INTERNAL void os_unmap(char *start, size_t size);
/* Gives the memory back. The range stays usable, with bytes that mean nothing. */
INTERNAL void os_discard(char *start, size_t size); /* back end */
/* Hints that part of a read-only mapping of a file need not stay resident. */
INTERNAL void os_rest_file_pages(char *start, size_t size);
/* Gives the memory back and makes the range fault, but keeps the address taken.
 * If the OS has no way to, it returns false and the bytes stay. */
INTERNAL bool os_fence(char *start, size_t size);

/* Gives back the pages of what was freed, where malloc would keep them. */
INTERNAL void os_trim_malloc(void); /* back end */

/* ---- Files. Those that open one return its descriptor. ---- */

/* Tells files apart, and a file from what it was before it changed. */
typedef struct {
    uint64_t device, inode;
    int64_t size, modified_seconds, modified_nanoseconds;
} OsFileVersion;

INTERNAL int os_open_to_read(const char *path);
/* A new file that vanishes however the process ends. */
INTERNAL int os_open_nameless(const char *directory);
INTERNAL void os_close(int fd);
/* ARENA_UNMAPPABLE for a folder, a pipe or a device. */
INTERNAL int os_file_version(int fd, OsFileVersion *version);
/* The absolute path of a folder that exists. The caller frees it. */
INTERNAL int os_find_directory(const char *path, char **absolute);
/* These move all the bytes, in as many calls as it takes. */
INTERNAL int os_read(int fd, int64_t offset, void *to, size_t size);
INTERNAL int os_write(int fd, int64_t offset, const void *from, size_t size);
/* Gives a range's blocks back to the disk, where the file system can. */
INTERNAL void os_punch_hole(int fd, int64_t offset, int64_t size); /* back end */

/* ---- Files that others may write to ---- */

/* The descriptor has to stay open until `os_unwatch`. NULL if memory ran out. */
INTERNAL arena_watch *os_watch(int fd, const char *path);
INTERNAL void os_unwatch(arena_watch *watch);
/* 1 if the file's bytes may differ from those that it had when the watch began. */
INTERNAL int os_has_changed(arena_watch *watch);

/* A mapping's share in the lease of its file. */
typedef struct OsTenant OsTenant;
typedef struct {
    char *start;      /* the byte at the offset that was asked for */
    OsTenant *tenant; /* may be NULL */
} OsFileMapping;

/* A mapping that no later write to the file changes, and through which none reaches the file.
 * `options` are of `arena_map_option`. `spill_dir` may be NULL, and else has to outlive it. */
INTERNAL int os_map_file(int fd, int64_t offset, size_t size, int options, const char *spill_dir,
                         OsFileMapping *result);
/* Call it before the mapping is unmapped. */
INTERNAL void os_leave_lease(OsTenant *tenant);

typedef enum { OS_BEFORE_FORK, OS_IN_PARENT, OS_IN_CHILD } OsForkStep;
INTERNAL void os_watches_at_fork(OsForkStep step);
INTERNAL void os_leases_at_fork(OsForkStep step);

/* ---- Threads ---- */

typedef pthread_mutex_t OsMutex;
typedef pthread_cond_t OsCondition;
typedef pthread_once_t OsOnce;
#define OS_MUTEX_INIT PTHREAD_MUTEX_INITIALIZER
#define OS_ONCE_INIT PTHREAD_ONCE_INIT

INTERNAL void os_mutex_init(OsMutex *mutex);
INTERNAL void os_mutex_destroy(OsMutex *mutex);
INTERNAL void os_lock(OsMutex *mutex);
INTERNAL void os_unlock(OsMutex *mutex);
INTERNAL void os_condition_init(OsCondition *condition);
INTERNAL void os_condition_destroy(OsCondition *condition);
INTERNAL void os_wait(OsCondition *condition, OsMutex *mutex);
INTERNAL void os_wake_all(OsCondition *condition);
INTERNAL void os_once(OsOnce *once, void (*call)(void));

/* The CPUs that this thread may run on. */
INTERNAL int os_cpu_count(void); /* back end */
/* Calls `run` on both arguments, side by side if a second thread can start. */
INTERNAL void os_run_both(void *(*run)(void *), void *first, void *second);

/* Differs from that of every other running thread, and stays the same across a fork. */
INTERNAL const void *os_thread_identity(void);
/* Has `call` made on the calling thread when that ends. A thread has only one such call. */
INTERNAL int os_at_thread_exit(void (*call)(void));
INTERNAL void os_watch_forks(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));
