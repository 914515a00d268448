/* The transposing kernels, written once for every instruction set. The including file defines:
 *
 *   Vector                           a register of one or more 16-byte lanes
 *   load(from, lane_step)            one row into each lane
 *   store(to, vector)
 *   zip_low(a, b, item), zip_high    interleave the items of half of each lane
 *
 * A lane holds n = 16 / item items. Interleaving row i with row i + n/2, log2(n) times over,
 * transposes n rows. */

static inline __attribute__((always_inline)) void
transpose_tile(char *to, int64_t to_pitch, const char *from, int64_t from_pitch, int item) {
    const int n = 16 / item;
    Vector rows[16], zipped[16];
#pragma GCC unroll 16
    for (int i = 0; i < n; i++) rows[i] = load(from + i * from_pitch, n * from_pitch);
#pragma GCC unroll 4
    for (int round = 0; round < __builtin_ctz((unsigned)n); round++) {
#pragma GCC unroll 8
        for (int i = 0; i < n / 2; i++) {
            zipped[2 * i] = zip_low(rows[i], rows[i + n / 2], item);
            zipped[2 * i + 1] = zip_high(rows[i], rows[i + n / 2], item);
        }
#pragma GCC unroll 16
        for (int i = 0; i < n; i++) rows[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; i++) store(to + i * to_pitch, rows[i]);
}

/* The last tile of a row or column overlaps its neighbour, so no edge is left for scalar code. */
static inline __attribute__((always_inline)) void transpose(char *to, int64_t to_pitch,
                                                            const char *from, int64_t from_pitch,
                                                            int64_t rows, int64_t columns,
                                                            int item) {
    const int64_t height = 16 / item, width = (int64_t)sizeof(Vector) / item;
    for (int64_t row = 0; row < rows; row += height) {
        int64_t r = row + height <= rows ? row : rows - height;
        for (int64_t column = 0; column < columns; column += width) {
            int64_t c = column + width <= columns ? column : columns - width;
            transpose_tile(to + r * to_pitch + c * item, to_pitch, from + c * from_pitch + r * item,
                           from_pitch, item);
        }
    }
}

#define DEFINE_TRANSPOSE(item)                                                                     \
    static void transpose_##item(char *to, int64_t to_pitch, const char *from, int64_t from_pitch, \
                                 int64_t rows, int64_t columns) {                                  \
        transpose(to, to_pitch, from, from_pitch, rows, columns, item);                            \
    }

DEFINE_TRANSPOSE(1)
DEFINE_TRANSPOSE(2)
DEFINE_TRANSPOSE(4)
DEFINE_TRANSPOSE(8)
