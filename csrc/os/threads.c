/* Locks and threads, over pthreads. */
#include <errno.h>

#include "os/os.h"

void os_mutex_init(OsMutex *mutex) {
    pthread_mutex_init(mutex, NULL);
}

void os_mutex_destroy(OsMutex *mutex) {
    pthread_mutex_destroy(mutex);
}

void os_lock(OsMutex *mutex) {
    pthread_mutex_lock(mutex);
}

void os_unlock(OsMutex *mutex) {
    pthread_mutex_unlock(mutex);
}

void os_condition_init(OsCondition *condition) {
    pthread_cond_init(condition, NULL);
}

void os_condition_destroy(OsCondition *condition) {
    pthread_cond_destroy(condition);
}

void os_wait(OsCondition *condition, OsMutex *mutex) {
    pthread_cond_wait(condition, mutex);
}

void os_wake_all(OsCondition *condition) {
    pthread_cond_broadcast(condition);
}

void os_once(OsOnce *once, void (*call)(void)) {
    pthread_once(once, call);
}

void os_run_both(void *(*run)(void *), void *first, void *second) {
    pthread_t helper;
    bool helped = pthread_create(&helper, NULL, run, second) == 0;
    run(first);
    if (helped)
        pthread_join(helper, NULL);
    else
        run(second);
}

/* Not the address of a thread-local variable, which macOS may free before the call at exit. */
const void *os_thread_identity(void) {
    return (const void *)pthread_self();
}

static pthread_key_t exit_key;
static bool has_exit_key;

static void call_at_exit(void *call) {
    ((void (*)(void))call)();
}

static void make_exit_key(void) {
    has_exit_key = pthread_key_create(&exit_key, call_at_exit) == 0;
}

int os_at_thread_exit(void (*call)(void)) {
    static pthread_once_t made = PTHREAD_ONCE_INIT;
    pthread_once(&made, make_exit_key);
    return has_exit_key && pthread_setspecific(exit_key, (void *)call) == 0 ? 0 : -ENOMEM;
}

void os_watch_forks(void (*before)(void), void (*in_parent)(void), void (*in_child)(void)) {
    pthread_atfork(before, in_parent, in_child);
}
