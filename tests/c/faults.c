/* Makes the core's fallible calls fail in turn.
 * The C tests link it with --wrap. Python preloads it, with PRELOAD defined: then only the calls
 * that come from the extension module count. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static atomic_long countdown;

long fail_after(long calls) {
    return atomic_exchange(&countdown, calls);
}

#ifdef PRELOAD
static int is_from_core(void *caller) {
    Dl_info info;
    return dladdr(caller, &info) && strstr(info.dli_fname, "arena/_core");
}

/* dlsym may itself call calloc. */
void *__libc_calloc(size_t count, size_t size);
#define REAL(name) (strcmp(#name, "calloc") ? dlsym(RTLD_NEXT, #name) : (void *)__libc_calloc)
#define WRAPPER(name) name
#else
#define is_from_core(caller) 1
#define REAL(name) __real_##name
#define WRAPPER(name) __wrap_##name
#endif

#define FALLIBLE(type, name, failure, error, parameters, arguments)                                \
    type __real_##name parameters;                                                                 \
    type WRAPPER(name) parameters {                                                                \
        if (countdown && is_from_core(__builtin_return_address(0)) && --countdown == 0) {          \
            errno = error;                                                                         \
            return failure;                                                                        \
        }                                                                                          \
        return ((type(*) parameters)REAL(name))arguments;                                          \
    }

/* clang-format off */
FALLIBLE(void *, calloc, NULL, ENOMEM, (size_t count, size_t size), (count, size))
FALLIBLE(void *, mmap, MAP_FAILED, ENOMEM,
         (void *at, size_t size, int protection, int flags, int fd, off_t offset),
         (at, size, protection, flags, fd, offset))
FALLIBLE(ssize_t, pread, -1, EIO,
         (int fd, void *to, size_t size, off_t offset), (fd, to, size, offset))
FALLIBLE(ssize_t, pwrite, -1, ENOSPC,
         (int fd, const void *from, size_t size, off_t offset), (fd, from, size, offset))
FALLIBLE(int, pthread_create, EAGAIN, EAGAIN,
         (pthread_t *thread, const pthread_attr_t *options, void *(*run)(void *), void *argument),
         (thread, options, run, argument))
#ifndef PRELOAD
FALLIBLE(void *, malloc, NULL, ENOMEM, (size_t size), (size))
FALLIBLE(char *, realpath, NULL, ENOMEM, (const char *path, char *to), (path, to))
FALLIBLE(int, mkostemp, -1, EMFILE, (char *path, int flags), (path, flags))
FALLIBLE(int, pthread_setspecific, ENOMEM, ENOMEM, (pthread_key_t key, const void *value),
         (key, value))
FALLIBLE(int, open, -1, EMFILE, (const char *path, int flags, mode_t mode), (path, flags, mode))
#endif
