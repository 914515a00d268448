/* The workloads of bench_c.py, on the arena or, with PEER defined, on malloc.
 * Usage: PROGRAM million|viewed|fragmentation|large. It prints a name and a figure on each line. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MIB = 1 << 20, MOST_TENSORS = 1000000 };

static char source[64 * MIB];
static uint64_t tensors[MOST_TENSORS];

static void require(int condition) {
    if (!condition) abort();
}

/* Both sides store copies, drop all but some, and can be asked to give memory back. */
#ifdef PEER
#include <malloc.h>
void mi_collect(_Bool force) __attribute__((weak));

static uint64_t put(char *bytes, size_t size) {
    void *copy = malloc(size);
    require(copy != NULL);
    return (uintptr_t)memcpy(copy, bytes, size);
}

static void keep_every(size_t step, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!step || i % step) free((void *)(uintptr_t)tensors[i]);
}

static void trim(void) {
    if (mi_collect)
        mi_collect(1);
    else
        malloc_trim(0);
}
#else
#include <tensor_arena.h>

static tarena *arena;

static uint64_t put(char *bytes, size_t size) {
    if (!arena) arena = tarena_open(NULL);
    DLTensor tensor = {bytes, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &(int64_t){(int64_t)size}, NULL, 0};
    tarena_id id;
    require(tarena_put(arena, &tensor, &id) == TARENA_OK);
    return id;
}

static void keep_every(size_t step, size_t count) {
    tarena_stats stats = TARENA_STATS_INIT;
    require(tarena_get_stats(arena, &stats) == TARENA_OK);
    require(stats.live_tensors == count); /* uniquing saved nothing */
    size_t kept = 0;
    for (size_t i = 0; step && i < count; i += step) tensors[kept++] = tensors[i];
    require(tarena_gc(arena, tensors, kept) == TARENA_OK);
}

static void trim(void) {
}
#endif

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static double resident(void) {
    FILE *status = fopen("/proc/self/smaps_rollup", "r");
    double kib;
    require(status && fscanf(status, "%*[^\n] Rss: %lf", &kib) == 1);
    fclose(status);
    return 1024 * kib;
}

static uint64_t next_random(void) {
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

static void report_growth(double before, double unit) {
    printf("growth %f\n", (resident() - before) / unit);
    trim();
    printf("trimmed %f\n", (resident() - before) / unit);
}

static void million(void) {
    double before = resident(), start = seconds();
    for (size_t i = 0; i < MOST_TENSORS; i++) tensors[i] = put(source + 16 * i, 16 + i % 60 * 4);
    keep_every(0, MOST_TENSORS);
    printf("seconds %f\n", seconds() - start);
    report_growth(before, MIB);
}

#ifndef PEER
/* Empty tensors, so that only the records of their shapes and views take memory. */
static void viewed(void) {
    double before = resident();
    arena = tarena_open(NULL);
    for (int64_t i = 0; i < MOST_TENSORS; i++) {
        DLTensor tensor = {NULL, {kDLCPU, 0}, 2, {kDLUInt, 8, 1}, (int64_t[]){0, i}, NULL, 0};
        DLManagedTensorVersioned *view;
        tarena_id id;
        require(!tarena_put(arena, &tensor, &id) && !tarena_view(arena, id, &view));
        tensors[i] = (uintptr_t)view;
    }
    keep_every(0, MOST_TENSORS);
    for (size_t i = 0; i < MOST_TENSORS; i++) {
        DLManagedTensorVersioned *view = (void *)(uintptr_t)tensors[i];
        view->deleter(view);
    }
    report_growth(before, MIB);
}
#endif

static void fragmentation(void) {
    enum { COUNT = 40000 };
    double before = resident(), live = 0;
    for (size_t i = 0; i < COUNT; i++) {
        size_t size = (size_t)exp2(8 + 8 * ldexp((double)next_random(), -32));
        tensors[i] = put(source + 16 * i, size);
        if (i % 10 == 0) live += (double)size;
    }
    keep_every(10, COUNT);
    report_growth(before, live);
}

/* Each copy stays, so that every one needs new pages, as a model's weights do. */
static double best_of_large_puts(void) {
    enum { COUNT = 7 };
    double best = INFINITY;
    for (size_t i = 0; i < COUNT; i++) {
        source[0]++;
        double start = seconds();
        tensors[i] = put(source, sizeof source);
        best = fmin(best, seconds() - start);
    }
    keep_every(0, COUNT);
    return 1000 * best;
}

static void large(void) {
    printf("first %f\n", best_of_large_puts());
    printf("again %f\n", best_of_large_puts());
}

int main(int count, char **arguments) {
    require(count == 2);
    /* The workloads' own memory is resident before anything is measured. */
    for (size_t i = 0; i < sizeof source; i++) source[i] = (char)next_random();
    for (size_t i = 0; i < MOST_TENSORS; i++) ((volatile uint64_t *)tensors)[i] = 0;
    if (strcmp(arguments[1], "million") == 0) million();
    if (strcmp(arguments[1], "fragmentation") == 0) fragmentation();
    if (strcmp(arguments[1], "large") == 0) large();
#ifndef PEER
    if (strcmp(arguments[1], "viewed") == 0) viewed();
#endif
}
