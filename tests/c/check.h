/* What the C tests share. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/python.h"

#define CHECK(condition)                                                                           \
    ((condition)                                                                                   \
         ? (void)0                                                                                 \
         : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), abort()))

static inline uint64_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 24;
}

static inline void fill_pattern(char *bytes, size_t size, uint64_t seed) {
    for (size_t done = 0; done < size; done += 4) {
        uint64_t word = next_random(&seed);
        memcpy(bytes + done, &word, size - done < 4 ? size - done : 4);
    }
}

static inline void verify(arena_heap *heap) {
    const char *fault = arena_verify(heap);
    if (fault) fprintf(stderr, "%s\n", fault);
    CHECK(!fault);
}

/* faults.c: makes the nth fallible call from now fail, or none for 0. Returns the calls that the
 * previous order still had to go. */
long fail_after(long calls);

void test_kernels(void);
void test_heap(const char *spill_dir);
void test_faults(const char *spill_dir);
void test_threads(const char *spill_dir, int seconds);
