/* Whole reads and writes at an offset: 0, a negated errno, or ARENA_SHORT_FILE. */
#pragma once

#include <stddef.h>
#include <stdint.h>

int file_read(int fd, int64_t offset, void *to, size_t size);
int file_write(int fd, int64_t offset, const void *from, size_t size);
