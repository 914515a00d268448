/* The bytes of the spill file.
 *
 * The file is never synced, so a disk can fail a write long after it succeeded, and give back zeros
 * or older bytes. Hence each block is stored after a checksum of its bytes, its place and its blob.
 * Blocks are small because a strided read has to check every one that it touches. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "heap/spill.h"
#include "kernels/kernels.h"

/* What one system call moves: little enough to stay in the cache while it is checked. */
enum { BATCH_BYTES = 96 * SPILL_BLOCK };

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* Where the blob's byte at `offset` lies in its extent. */
static size_t stored_at(size_t offset) {
    return offset + (offset / SPILL_BLOCK + 1) * SPILL_CHECKSUM;
}

static uint64_t checksum(const SpillStream *stream, size_t offset, uint64_t hash) {
    return hash ^ ((uint64_t)stream->id * 0x9e3779b97f4a7c15u + offset);
}

int spill_open(SpillStream *stream, Extent extent, arena_id id, size_t size) {
    *stream = (SpillStream){extent, id, size, malloc(spill_footprint(smaller(size, BATCH_BYTES)))};
    return stream->buffer ? 0 : -ENOMEM;
}

void spill_close(SpillStream *stream) {
    free(stream->buffer);
}

static int64_t block_position(const SpillStream *stream, size_t offset) {
    return stream->extent.offset + (int64_t)(stored_at(offset) - SPILL_CHECKSUM);
}

int spill_write(const SpillStream *stream, const char *bytes) {
    int status = 0;
    for (size_t start = 0; start < stream->size && !status; start += BATCH_BYTES) {
        size_t size = smaller(stream->size - start, BATCH_BYTES);
        for (size_t at = 0; at < size; at += SPILL_BLOCK) {
            char *block = stream->buffer + stored_at(at);
            uint64_t hash = hash_bytes(block, bytes + start + at, smaller(size - at, SPILL_BLOCK));
            uint64_t sum = checksum(stream, start + at, hash);
            memcpy(block - SPILL_CHECKSUM, &sum, sizeof sum);
        }
        status = os_write(stream->extent.file->fd, block_position(stream, start), stream->buffer,
                          stored_at(size - 1) + 1);
    }
    return status;
}

/* Reads whole blocks into the buffer, and checks them. */
static int load_batch(const SpillStream *stream, size_t start, size_t size) {
    int status = os_read(stream->extent.file->fd, block_position(stream, start), stream->buffer,
                         stored_at(size - 1) + 1);
    for (size_t at = 0; at < size && !status; at += SPILL_BLOCK) {
        const char *block = stream->buffer + stored_at(at);
        uint64_t hash = hash_bytes(NULL, block, smaller(size - at, SPILL_BLOCK));
        uint64_t sum = checksum(stream, start + at, hash);
        if (memcmp(block - SPILL_CHECKSUM, &sum, sizeof sum) != 0) status = ARENA_SPILL_LOST;
    }
    return status == ARENA_SHORT_FILE ? ARENA_SPILL_LOST : status;
}

int spill_read(void *context, int64_t offset, void *to, size_t size) {
    const SpillStream *stream = context;
    size_t first = (size_t)offset, end = first + size;
    ASSERT(end <= stream->size);
    size_t blocks_end = smaller(round_up(end, SPILL_BLOCK), stream->size);
    for (size_t at = first; at < end;) {
        size_t start = at - at % SPILL_BLOCK;
        int status = load_batch(stream, start, smaller(blocks_end - start, BATCH_BYTES));
        if (status) return status;
        for (size_t piece; at < smaller(end, start + BATCH_BYTES); at += piece) {
            piece = smaller(end - at, SPILL_BLOCK - at % SPILL_BLOCK);
            memcpy((char *)to + (at - first), stream->buffer + stored_at(at - start), piece);
        }
    }
    return 0;
}

int spill_equals(const SpillStream *stream, const char *bytes) {
    for (size_t start = 0; start < stream->size; start += BATCH_BYTES) {
        size_t size = smaller(stream->size - start, BATCH_BYTES);
        int status = load_batch(stream, start, size);
        if (status) return status;
        for (size_t at = 0; at < size; at += SPILL_BLOCK) {
            const char *block = stream->buffer + stored_at(at);
            if (memcmp(block, bytes + start + at, smaller(size - at, SPILL_BLOCK)) != 0) return 0;
        }
    }
    return 1;
}
