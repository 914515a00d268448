/* What the C tests share. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/python.h"
#include "include/tensor_arena.h"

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

/* public_support.c */
extern const DLDataType BYTES, FLOATS;
tarena *open_arena(size_t budget, const char *spill_dir);
/* Checks the invariants first. */
void close_arena(tarena *arena);
void verify_arena(tarena *arena);
tarena_stats stats_of(tarena *arena);
/* A vector of bytes, which are those of `fill_pattern`. The others check their calls. */
tarena_status try_put(tarena *arena, uint64_t seed, size_t size, tarena_id *id);
tarena_id put_pattern(tarena *arena, uint64_t seed, size_t size);
DLManagedTensorVersioned *view_of(tarena *arena, tarena_id id);
bool is_pattern(const void *bytes, uint64_t seed, size_t size);
bool holds_pattern(tarena *arena, tarena_id id, uint64_t seed);
bool is_stale(tarena *arena, tarena_id id);
/* Writes a new file with a pattern, and gives its path until the next call. */
const char *pattern_file(const char *folder, const char *name, uint64_t seed, size_t size);
int open_descriptors(void);
void on_another_thread(void *(*run)(void *), void *argument, size_t stack_size);

void test_public(const char *folder);
void test_refusals(const char *folder);
void test_public_faults(const char *folder);
void test_public_threads(const char *folder, int seconds);
void test_small_stack(const char *folder);
void test_kernels(void);
void test_heap(const char *spill_dir);
void test_faults(const char *spill_dir);
void test_threads(const char *spill_dir, int seconds);
