/* Telling whether an open file was written, whatever its dates say.
 *
 * A write moves the change time, but so do rename, chmod and unlink, which are harmless. inotify
 * tells them apart. It needs no thread: its events wait in a queue until the next check. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/backend.h"

struct arena_watch {
    arena_watch *next;
    int fd;
    int subscription;   /* inotify's, or -1 */
    struct stat seen;   /* when the file was last found unchanged */
    bool is_changed;    /* for good */
    bool may_miss_some; /* the events do not tell of every write */
    char path[];
};

static OsMutex watches_lock = OS_MUTEX_INIT;
static arena_watch *watches;

#if OS_LINUX
#include <sys/inotify.h>

/* Stays open, since closing it makes the kernel wait for some milliseconds. */
static int event_queue = -1;

static void take_event(const struct inotify_event *event) {
    for (arena_watch *watch = watches; watch; watch = watch->next) {
        if (event->wd != watch->subscription && !(event->mask & IN_Q_OVERFLOW)) continue;
        if (event->mask & IN_MODIFY)
            watch->is_changed = true;
        else /* A writer that closes may have written through a mapping, which has no event. */
            watch->may_miss_some = true;
    }
}

static void take_events(void) {
    struct inotify_event events[64]; /* those of a file have no name after them */
    for (ssize_t size; event_queue >= 0 && (size = read(event_queue, events, sizeof events)) > 0;)
        for (size_t i = 0; i < (size_t)size / sizeof *events; i++) take_event(&events[i]);
}

static int subscribe(int fd) {
    if (event_queue < 0) event_queue = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    return inotify_add_watch(event_queue, path_of_descriptor(fd).text, IN_MODIFY | IN_CLOSE_WRITE);
}

static void unsubscribe(int subscription) {
    for (arena_watch *other = watches; other; other = other->next)
        if (other->subscription == subscription) return;
    inotify_rm_watch(event_queue, subscription);
}

static void leave_queue_to_parent(void) {
    if (event_queue >= 0) close(event_queue);
    event_queue = -1;
}
#else
static void take_events(void) {
}

static int subscribe(int fd) {
    (void)fd;
    return -1;
}

static void unsubscribe(int subscription) {
    (void)subscription;
}

static void leave_queue_to_parent(void) {
}
#endif

arena_watch *os_watch(int fd, const char *path) {
    arena_watch *watch = calloc(1, sizeof *watch + strlen(path) + 1);
    if (!watch) return NULL;
    strcpy(watch->path, path);
    watch->fd = fd;
    os_lock(&watches_lock);
    take_events(); /* those of earlier writes are not for this watch */
    watch->subscription = subscribe(fd);
    watch->may_miss_some = watch->subscription < 0 || backend_writers(fd) == WRITERS_UNSEEN;
    watch->is_changed = fstat(fd, &watch->seen) != 0;
    watch->next = watches;
    watches = watch;
    os_unlock(&watches_lock);
    return watch;
}

void os_unwatch(arena_watch *watch) {
    os_lock(&watches_lock);
    arena_watch **link = &watches;
    while (*link != watch) link = &(*link)->next;
    *link = watch->next;
    if (watch->subscription >= 0) unsubscribe(watch->subscription);
    os_unlock(&watches_lock);
    free(watch);
}

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* Whether something other than a write accounts for a new change time. */
static bool has_new_name_or_mode(const arena_watch *watch, const struct stat *now) {
    const struct stat *seen = &watch->seen;
    struct stat named;
    return now->st_mode != seen->st_mode || now->st_uid != seen->st_uid ||
           now->st_gid != seen->st_gid || now->st_nlink != seen->st_nlink ||
           stat(watch->path, &named) != 0 || named.st_ino != now->st_ino;
}

static bool looks_written(const arena_watch *watch, const struct stat *now) {
    if (now->st_size != watch->seen.st_size || !is_same_time(now->st_mtim, watch->seen.st_mtim))
        return true;
    return watch->may_miss_some && !is_same_time(now->st_ctim, watch->seen.st_ctim) &&
           !has_new_name_or_mode(watch, now);
}

int os_has_changed(arena_watch *watch) {
    struct stat now;
    os_lock(&watches_lock);
    int result = fstat(watch->fd, &now) == 0 ? 0 : -errno;
    if (!result) {
        take_events();
        result = watch->is_changed |= looks_written(watch, &now);
        watch->seen = now;
    }
    os_unlock(&watches_lock);
    return result;
}

void os_watches_at_fork(OsForkStep step) {
    if (step == OS_BEFORE_FORK) {
        os_lock(&watches_lock);
        take_events();
        return;
    }
    if (step == OS_IN_CHILD) {
        leave_queue_to_parent();
        for (arena_watch *watch = watches; watch; watch = watch->next) {
            struct stat now;
            watch->subscription = subscribe(watch->fd);
            /* What happened since the fork went to the parent's queue. */
            watch->may_miss_some |= watch->subscription < 0 || fstat(watch->fd, &now) != 0 ||
                                    !is_same_time(now.st_ctim, watch->seen.st_ctim);
        }
    }
    os_unlock(&watches_lock);
}
