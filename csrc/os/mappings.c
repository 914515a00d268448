/* Mappings of files that keep their bytes, whoever writes to the file.
 *
 * A mapping shows what is written to its file, and faults past a new end. So the file is leased:
 * the kernel holds up whoever opens it to write, and tells a thread of ours. That thread moves each
 * mapping onto a nameless copy, at the same address, and only then lets the writer in. Where there
 * is no lease to be had, the copy is made at once. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "os/backend.h"

#ifndef MAP_NORESERVE
#define MAP_NORESERVE 0
#endif

enum { COPY_STEP = 2 << 20 };

typedef struct {
    PageRange range;
    bool writable;
    const char *spill_dir;
} Mapping;

static bool map_range(Mapping *mapping, int fd, int64_t offset) {
    int protection = mapping->writable ? PROT_READ | PROT_WRITE : PROT_READ;
    /* Unwritten private pages are the page cache's too, and FUSE may refuse shared ones. */
    int flags = MAP_PRIVATE | MAP_NORESERVE | (mapping->range.start ? MAP_FIXED : 0);
    char *start = mmap(mapping->range.start, mapping->range.size, protection, flags, fd, offset);
    if (start != MAP_FAILED) mapping->range.start = start;
    return start != MAP_FAILED;
}

/* Closes `copy`. A write fails where a read of the same pages would fault. */
static bool move_onto(Mapping *mapping, int copy) {
    if (copy < 0) return false;
    int status = 0;
    for (size_t done = 0, left; !status && done < mapping->range.size; done += COPY_STEP) {
        left = mapping->range.size - done;
        PageRange step = {mapping->range.start + done, left < COPY_STEP ? left : COPY_STEP};
        status = os_write(copy, (int64_t)done, step.start, step.size);
        if (!mapping->writable) os_rest_file_pages(step.start, step.size);
    }
    bool is_moved = !status && map_range(mapping, copy, 0);
    close(copy);
    return is_moved;
}

/* /tmp comes last, since it is often memory. */
static bool move_to_disk(Mapping *mapping) {
    const char *folders[] = {mapping->spill_dir, "/var/tmp", "/tmp"};
    for (size_t i = 0; i < sizeof folders / sizeof *folders; i++)
        if (folders[i] && move_onto(mapping, os_open_nameless(folders[i]))) return true;
    return false;
}

#if OS_LINUX
#include <sys/syscall.h>

/* It goes to our thread alone, which has it blocked. Should it stray, it is ignored by default. */
#define LEASE_SIGNAL SIGURG

/* A lease belongs to one opening of a file, so it has a descriptor of its own. */
typedef struct Lease {
    struct Lease *next;
    dev_t device;
    ino_t inode;
    int fd, fd_for_child;
    OsTenant *tenants;
} Lease;

struct OsTenant {
    OsTenant *next, **link;
    Lease *lease; /* NULL once the mapping is on a copy */
    Mapping mapping;
};

static OsMutex leases_lock = OS_MUTEX_INIT; /* taken after a heap's own */
static Lease *leases;
static struct {
    OsCondition started;
    pthread_t thread;
    bool is_starting;
    pid_t id; /* 0 while there is no such thread */
} listener = {.started = PTHREAD_COND_INITIALIZER};

static void end_lease(Lease *lease) {
    Lease **link = &leases;
    while (*link != lease) link = &(*link)->next;
    *link = lease->next;
    for (OsTenant *tenant = lease->tenants; tenant; tenant = tenant->next) {
        Mapping *mapping = &tenant->mapping;
        if (!move_to_disk(mapping) && !move_onto(mapping, memfd_create("arena", MFD_CLOEXEC)))
            replace_pages(mapping->range, PROT_NONE); /* a fault is better than other bytes */
        tenant->lease = NULL;
    }
    fcntl(lease->fd, F_SETLEASE, F_UNLCK); /* a child may have the descriptor until its exec */
    close(lease->fd);
    free(lease);
}

static void *listen_for_writers(void *unused) {
    /* It lingers, so that a loop of short-lived views does not start a thread for each. */
    const struct timespec linger = {.tv_nsec = 50 * 1000 * 1000};
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, LEASE_SIGNAL);
    os_lock(&leases_lock);
    listener.id = (pid_t)syscall(SYS_gettid);
    listener.is_starting = false;
    os_wake_all(&listener.started);
    for (bool was_woken = true; leases || was_woken;) {
        const struct timespec *timeout = leases ? NULL : &linger;
        os_unlock(&leases_lock);
        was_woken = sigtimedwait(&signals, NULL, timeout) > 0;
        os_lock(&leases_lock);
        for (Lease *lease = leases, *next; lease; lease = next) {
            next = lease->next;
            if (fcntl(lease->fd, F_GETLEASE) != F_RDLCK) end_lease(lease);
        }
    }
    listener.id = 0;
    os_unlock(&leases_lock);
    return unused;
}

/* May drop the lock. */
static bool start_listener(void) {
    while (!listener.id) {
        if (!listener.is_starting) {
            sigset_t all, before;
            sigfillset(&all);
            pthread_sigmask(SIG_SETMASK, &all, &before);
            int failure = pthread_create(&listener.thread, NULL, listen_for_writers, NULL);
            pthread_sigmask(SIG_SETMASK, &before, NULL);
            if (failure) return false;
            pthread_detach(listener.thread);
            listener.is_starting = true;
        }
        os_wait(&listener.started, &leases_lock);
    }
    return true;
}

static bool report_to_listener(int fd) {
    return fcntl(fd, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, listener.id}) == 0 &&
           fcntl(fd, F_SETSIG, LEASE_SIGNAL) == 0;
}

/* Fails for a file of another user, and for one that is open for writing. */
static int open_leased(int fd) {
    int leased = os_open_to_read(path_of_descriptor(fd).text);
    if (leased < 0) return -1;
    if (report_to_listener(leased) && fcntl(leased, F_SETLEASE, F_RDLCK) == 0) return leased;
    close(leased);
    return -1;
}

static Lease *lease_of(int fd) {
    struct stat file;
    if (fstat(fd, &file) != 0 || !start_listener()) return NULL;
    for (Lease *lease = leases; lease; lease = lease->next)
        if (lease->device == file.st_dev && lease->inode == file.st_ino) return lease;
    Lease *lease = malloc(sizeof *lease);
    if (lease) *lease = (Lease){leases, file.st_dev, file.st_ino, open_leased(fd), -1, NULL};
    if (lease && lease->fd >= 0) return leases = lease;
    free(lease);
    return NULL;
}

static OsTenant *join_lease(int fd, Mapping mapping) {
    OsTenant *tenant = malloc(sizeof *tenant);
    if (!tenant) return NULL;
    os_lock(&leases_lock);
    Lease *lease = lease_of(fd);
    if (lease) {
        *tenant = (OsTenant){lease->tenants, &lease->tenants, lease, mapping};
        if (tenant->next) tenant->next->link = &tenant->next;
        lease->tenants = tenant;
    }
    os_unlock(&leases_lock);
    if (lease) return tenant;
    free(tenant);
    return NULL;
}

void os_leave_lease(OsTenant *tenant) {
    if (!tenant) return;
    os_lock(&leases_lock);
    if (tenant->lease) {
        if ((*tenant->link = tenant->next)) tenant->next->link = tenant->link;
        if (!tenant->lease->tenants) end_lease(tenant->lease);
        if (!leases && listener.id) pthread_kill(listener.thread, LEASE_SIGNAL);
    }
    os_unlock(&leases_lock);
    free(tenant);
}

/* The child's leases are taken before it exists, so that no writer slips in between. */
void os_leases_at_fork(OsForkStep step) {
    if (step == OS_BEFORE_FORK) os_lock(&leases_lock);
    if (step == OS_IN_CHILD) {
        os_condition_init(&listener.started);
        listener.id = 0;
        listener.is_starting = false;
        for (Lease *lease = leases; lease; lease = lease->next) {
            close(lease->fd);
            lease->fd = lease->fd_for_child;
        }
    }
    bool listens = step == OS_IN_CHILD && leases && start_listener();
    for (Lease *lease = leases, *next; lease; lease = next) {
        next = lease->next;
        if (step == OS_IN_PARENT)
            close(lease->fd_for_child);
        else if (step == OS_BEFORE_FORK ? (lease->fd_for_child = open_leased(lease->fd)) < 0
                                        : !listens || !report_to_listener(lease->fd))
            end_lease(lease);
    }
    if (listens) pthread_kill(listener.thread, LEASE_SIGNAL); /* a writer may be waiting already */
    if (step != OS_BEFORE_FORK) os_unlock(&leases_lock);
}
#else
static OsTenant *join_lease(int fd, Mapping mapping) {
    (void)fd, (void)mapping;
    return NULL;
}

void os_leave_lease(OsTenant *tenant) {
    (void)tenant;
}

void os_leases_at_fork(OsForkStep step) {
    (void)step;
}
#endif

int os_map_file(int fd, int64_t offset, size_t size, int options, const char *spill_dir,
                OsFileMapping *result) {
    size_t skew = (size_t)offset & (os_page_size() - 1);
    Mapping mapping = {{NULL, pages_round(skew + size)}, options & ARENA_MAP_WRITABLE, spill_dir};
    if (!map_range(&mapping, fd, offset - (int64_t)skew))
        return errno == ENODEV ? ARENA_UNMAPPABLE : -errno;
    Writers writers = options & ARENA_MAP_TRUSTED ? WRITERS_NONE : backend_writers(fd);
    OsTenant *tenant = writers == WRITERS_SEEN ? join_lease(fd, mapping) : NULL;
    if (writers == WRITERS_NONE || tenant ||
        (options & ARENA_MAP_MAY_COPY && move_to_disk(&mapping))) {
        *result = (OsFileMapping){mapping.range.start + skew, tenant};
        return 0;
    }
    os_unmap(mapping.range.start, mapping.range.size);
    return ARENA_UNMAPPABLE;
}
