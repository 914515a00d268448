/* Pages from the OS. They are mapped on demand and unmapped to free, so profilers see both. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

size_t page_size(void);

static inline size_t round_up(size_t size, size_t power_of_two) {
    return (size + power_of_two - 1) & ~(power_of_two - 1);
}

static inline size_t pages_round(size_t size) {
    return round_up(size, page_size());
}

/* Zeroed pages that will all be used, huge where they fit. NULL if the OS refuses. */
char *pages_map(size_t size);
/* Zeroed pages that become resident strictly one by one. */
char *pages_map_small(size_t size);
/* Returns the address of the byte at `offset`, or NULL with errno set. */
char *pages_map_file(int fd, int64_t offset, size_t size, bool writable);
/* Faults in, with one call, the part of a `pages_map` range that no huge page covers. */
void pages_prefault(char *start, size_t size);

/* These act on every page that the range touches. */
void pages_unmap(char *start, size_t size);
/* Gives the memory back. Afterwards the range reads as zeros, or as its file. */
void pages_discard(char *start, size_t size);
/* Gives the memory back and makes the range fault, but keeps the address taken.
 * Returns whether that cost a mapping, which `pages_unmap_fence` needs to know. */
bool pages_fence(char *start, size_t size);
void pages_unmap_fence(char *start, size_t size, bool is_mapping);
