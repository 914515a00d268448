/* The Linux back end: huge pages, guard pages, nameless files, and holes in files. */
#include "os/backend.h"

#if OS_LINUX
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Linux 5.14 and 6.13. Older kernels answer EINVAL, and older headers lack the names. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif

enum { HUGE_PAGE = 2 << 20 };

static bool guards_work;

size_t os_page_size(void) {
    return (size_t)getpagesize();
}

char *os_map(size_t size) {
    size = pages_round(size);
    if (size < HUGE_PAGE) return map_anonymous(size);

    /* Only aligned ranges get huge pages, so ask for more and trim both ends. */
    size_t slack = HUGE_PAGE - os_page_size();
    char *mapping = map_anonymous(size + slack);
    if (!mapping) return NULL;
    size_t head = round_up((uintptr_t)mapping, HUGE_PAGE) - (uintptr_t)mapping;
    if (head) munmap(mapping, head);
    if (head < slack) munmap(mapping + head + size, slack - head);
    madvise(mapping + head, size, MADV_HUGEPAGE);
    return mapping + head;
}

char *os_map_small(size_t size) {
    char *start = map_anonymous(size);
    if (start) madvise(start, size, MADV_NOHUGEPAGE);
    return start;
}

/* Huge pages fault cheaply enough, so this takes only the tail that none covers. */
void os_prefault(char *start, size_t size) {
    size_t tail = pages_round(size) % HUGE_PAGE;
    if (tail) madvise(start + pages_round(size) - tail, tail, MADV_POPULATE_WRITE);
}

void os_discard(char *start, size_t size) {
    PageRange range = whole_pages(start, size);
    madvise(range.start, range.size, MADV_DONTNEED);
}

/* Weak, since musl lacks it, and a static program with another malloc must not pull in glibc's. */
int malloc_trim(size_t spared) __attribute__((weak));

void os_trim_malloc(void) {
    if (malloc_trim) malloc_trim(0);
}

/* Emulators accept advice that they ignore, so ask the kernel to read a guarded page. */
static void probe_guards(void) {
    char *page = map_anonymous(os_page_size());
    if (!page) return;
    guards_work = madvise(page, os_page_size(), MADV_GUARD_INSTALL) == 0 &&
                  access(page, F_OK) != 0 && errno == EFAULT;
    munmap(page, os_page_size());
}

bool backend_guard(PageRange range) {
    static pthread_once_t probed = PTHREAD_ONCE_INIT;
    pthread_once(&probed, probe_guards);
    return guards_work && madvise(range.start, range.size, MADV_GUARD_INSTALL) == 0;
}

Writers backend_writers(int fd) {
    struct statfs system;
    switch (fstatfs(fd, &system) == 0 ? (uint32_t)system.f_type : 0) {
    case 0x73717368: /* SquashFS */
    case 0xe0f5e1e2: /* EROFS */
    case 0x9660: /* ISO 9660 */ return WRITERS_NONE;
    case 0xef53:     /* ext2 to ext4 */
    case 0x58465342: /* XFS */
    case 0x9123683e: /* Btrfs */
    case 0x2fc12fc1: /* ZFS */
    case 0xca451a4e: /* bcachefs */
    case 0xf2f52010: /* F2FS */
    case 0x24051905: /* UBIFS */
    case 0x4d44:     /* FAT */
    case 0x2011bab0: /* exFAT */
    case 0x01021994: /* tmpfs */
    case 0x858458f6: /* ramfs */
    case 0x794c7630: /* overlayfs */ return WRITERS_SEEN;
    default: return WRITERS_UNSEEN;
    }
}

int backend_open_nameless(const char *directory) {
    int fd = open(directory, O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    return fd >= 0 ? fd : -errno;
}

void os_punch_hole(int fd, int64_t offset, int64_t size) {
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
}

int os_cpu_count(void) {
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
}
#endif
