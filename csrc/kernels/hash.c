/* The hash for uniquing, and for the spill file's checksums. It never outlives the process, so it
 * only has to be fast and to spread well: four independent lanes of 64 x 64 -> 128 bit
 * multiplications. */
#include <string.h>

#include "kernels/kernels.h"
#include "os/os.h"

enum {
    LANES = 4,
    STRIPE = 16 * LANES,
    SEAM = 2 << 20, /* halves meet at a multiple of this, so that they share no huge page */
};

/* The first fractional bits of the square roots of 2, 3, 5, 7 and 11. */
static const uint64_t SALT[LANES + 1] = {0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b,
                                         0xa54ff53a5f1d36f1, 0x510e527fade682d1};

static inline uint64_t mix(uint64_t a, uint64_t b) {
    unsigned __int128 product = (unsigned __int128)a * b;
    /* The sum keeps one side's bits in play when the other side is zero. */
    return ((uint64_t)product ^ (uint64_t)(product >> 64)) + a + b;
}

static inline void absorb(uint64_t *lanes, const char *stripe) {
#pragma GCC unroll 4
    for (int i = 0; i < LANES; i++) {
        uint64_t low, high;
        memcpy(&low, stripe + 16 * i, 8);
        memcpy(&high, stripe + 16 * i + 8, 8);
        lanes[i] = mix(low ^ lanes[i], high ^ SALT[LANES]);
    }
}

static uint64_t hash_run(void *to, const void *from, size_t size) {
    uint64_t lanes[LANES] = {SALT[0], SALT[1], SALT[2], SALT[3]};
    const char *bytes = from;
    size_t rest = size % STRIPE, bulk = size - rest;
    for (size_t done = 0; done < bulk; done += STRIPE) {
        absorb(lanes, bytes + done);
        if (to) memcpy((char *)to + done, bytes + done, STRIPE);
    }
    if (rest) {
        char last[STRIPE] = {0};
        absorb(lanes, memcpy(last, bytes + bulk, rest));
        if (to) memcpy((char *)to + bulk, last, rest);
    }
    uint64_t hash = size;
    for (int i = 0; i < LANES; i++) hash = mix(hash ^ lanes[i], SALT[LANES]);
    return hash;
}

typedef struct {
    char *to;
    const char *from;
    size_t size;
    uint64_t hash;
} HashedHalf;

static void *hash_half(void *argument) {
    HashedHalf *half = argument;
    half->hash = hash_run(half->to, half->from, half->size);
    return NULL;
}

static uint64_t hash_halves(char *to, const char *from, size_t size, bool side_by_side) {
    size_t middle = round_up(size / 2, SEAM);
    HashedHalf first = {to, from, middle, 0};
    HashedHalf second = {to ? to + middle : NULL, from + middle, size - middle, 0};
    if (side_by_side) {
        os_run_both(hash_half, &first, &second);
    } else {
        hash_half(&first);
        hash_half(&second);
    }
    return mix(first.hash ^ SALT[0], second.hash ^ SALT[1]);
}

uint64_t hash_bytes(void *to, const void *from, size_t size) {
    return size < SHARED_COPY ? hash_run(to, from, size) : hash_halves(to, from, size, false);
}

uint64_t hash_bytes_shared(void *to, const void *from, size_t size) {
    if (size < SHARED_COPY) return hash_run(to, from, size);
    return hash_halves(to, from, size, os_cpu_count() > 1);
}
