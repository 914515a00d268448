/* Every kernel set against plain loops and plain arithmetic. */
#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"

/* Copies a random permutation of a random three-axis slice, from memory and from a file. */
static void check_copy(uint64_t seed, int file) {
    static const int64_t lengths[] = {1, 2, 3, 8, 15, 16, 33, 70, 129, 300};
    static const size_t items[] = {1, 2, 4, 8, 3, 16};
    size_t item = items[next_random(&seed) % 6];
    arena_axis axes[3];
    int64_t size = (int64_t)item, start = 0, count = 1;
    for (int i = 0; i < 3; i++) {
        int64_t length = lengths[next_random(&seed) % (i == 2 ? 3 : 10)];
        int64_t step = (int64_t[]){1, 1, 1, 1, 2, -1, 0}[next_random(&seed) % 7];
        axes[i] = (arena_axis){length, step * size, 0};
        if (step < 0) start += (length - 1) * size;
        size *= length * (step == 2 ? 2 : 1);
    }
    for (int i = 2; i >= 0; i--) {
        arena_axis *other = &axes[next_random(&seed) % (size_t)(i + 1)], chosen = *other;
        *other = axes[i];
        axes[i] = (arena_axis){chosen.count, chosen.from, count * (int64_t)item};
        count *= chosen.count;
    }

    size_t total = (size_t)count * item;
    char *from = malloc((size_t)size), *expected = malloc(total), *actual = malloc(total);
    fill_pattern(from, (size_t)size, seed);
    for (int64_t n = 0; n < count; n++) {
        int64_t at = start;
        for (int i = 0; i < 3; i++)
            at += n * (int64_t)item / axes[i].to % axes[i].count * axes[i].from;
        memcpy(expected + n * (int64_t)item, from + at, item);
    }
    char window[20000];
    arena_selection selection = {item, axes, 3, NULL, 0, window, sizeof window};
    arena_read_memory(from + start, memset(actual, 0, total), &selection);
    CHECK(memcmp(actual, expected, total) == 0);
    CHECK(pwrite(file, from, (size_t)size, 0) == size);
    CHECK(arena_read_file(file, start, memset(actual, 0, total), &selection) == 0);
    CHECK(memcmp(actual, expected, total) == 0);
    free(from), free(expected), free(actual);
}

/* Large enough for a second thread, which may fail to start, as its stage may to be allocated. */
static void check_large_transpose(long fault) {
    enum { SIDE = 1501 };
    static uint32_t from[SIDE][SIDE], to[SIDE][SIDE];
    fill_pattern((char *)from, sizeof from, (uint64_t)fault);
    arena_axis axes[] = {{SIDE, 4, sizeof *to}, {SIDE, sizeof *from, 4}};
    fail_after(fault);
    arena_read_memory((char *)from, (char *)to, &(arena_selection){4, axes, .rank = 2});
    fail_after(0);
    for (int r = 0; r < SIDE; r++)
        for (int c = 0; c < SIDE; c++) CHECK(to[r][c] == from[c][r]);
}

/* The value of a positive 16-bit float. The exponent of infinity counts as one more binade. */
static float value_of(unsigned bits, int fraction_bits) {
    int bias = (1 << (14 - fraction_bits)) - 1, exponent = (int)(bits >> fraction_bits);
    unsigned fraction = bits % (1u << fraction_bits) + (exponent ? 1u << fraction_bits : 0);
    return ldexpf((float)fraction, (exponent ? exponent : 1) - bias - fraction_bits);
}

static void check_casts(arena_conversion narrow, arena_conversion widen, int fraction_bits) {
    unsigned infinity = 0x7fffu >> fraction_bits << fraction_bits;
    for (unsigned bits = 0; bits + 1 < infinity; bits++) {
        float low = value_of(bits, fraction_bits), back;
        float tie = low + (value_of(bits + 1, fraction_bits) - low) / 2;
        float in[] = {-low, nextafterf(tie, 0), tie, nextafterf(tie, INFINITY), INFINITY, NAN};
        uint16_t out[6];
        if (!arena_cast(narrow, out, in, 6)) return;
        CHECK(out[0] == (bits | 0x8000) && out[1] == bits && out[3] == bits + 1);
        CHECK(out[2] == bits + bits % 2 && out[4] == infinity && (out[5] & 0x7fff) > infinity);
        CHECK(arena_cast(widen, &back, out, 1) && back == -low);
    }
}

/* In any order, with repeats, and with items on both sides of the window's size. */
static void check_picks(int file) {
    enum { COUNT = 60 };
    static char from[COUNT * 5000], to[COUNT * 5000], window[3000];
    fill_pattern(from, sizeof from, 2);
    CHECK(pwrite(file, from, sizeof from, 0) == sizeof from);
    for (uint64_t seed = 0, random = 0; seed < 30; seed++) {
        size_t item = (size_t[]){4, 700, 5000}[seed % 3];
        int64_t picks[COUNT];
        for (int i = 0; i < COUNT; i++) picks[i] = (int64_t)(next_random(&random) % COUNT * item);
        arena_selection selection = {item, NULL, 0, picks, COUNT, window, sizeof window};
        CHECK(arena_read_file(file, 0, to, &selection) == 0);
        for (size_t i = 0; i < COUNT; i++) CHECK(memcmp(to + i * item, from + picks[i], item) == 0);
    }
}

static void check_hash(void) {
    char from[200], to[200];
    fill_pattern(from, sizeof from, 1);
    for (size_t size = 1; size <= sizeof from; size++) {
        uint64_t hash = arena_hash(to, from, size);
        CHECK(memcmp(to, from, size) == 0 && hash == arena_hash(NULL, to, size));
        for (size_t i = 0; i < size; to[i++] ^= 1) {
            to[i] ^= 1;
            CHECK((uint32_t)arena_hash(NULL, to, size) != (uint32_t)hash);
        }
    }
}

void test_kernels(void) {
    int file = memfd_create("source", 0);
    for (int set = 0; arena_kernels_name(set); set++) {
        arena_use_kernels(set);
        for (uint64_t seed = 0; seed < 600; seed++) check_copy(seed, file);
        check_casts(ARENA_FLOAT_TO_HALF, ARENA_HALF_TO_FLOAT, 10);
        check_casts(ARENA_FLOAT_TO_BFLOAT, ARENA_BFLOAT_TO_FLOAT, 7);
    }
    arena_use_kernels(0);
    for (long fault = 0; fault < 3; fault++) check_large_transpose(fault);
    check_hash();
    check_picks(file);
    close(file);
}
