/* The quantiser, written once for every instruction set.
 *
 * The including file defines NAME, `Floats` (a float, or a vector of them), and these for it:
 *
 *     splat(x)                 x in every lane
 *     lesser, greater(a, b)    lane by lane; b where a is NaN
 *     truncated(a)             the whole part of numbers that are not negative
 *     least, greatest, total   of the lanes
 *     pack(codes, bits, out)   BATCH codes as bytes or nibbles
 */
#include <math.h>
#include <string.h>

enum { LANES = sizeof(Floats) / sizeof(float), BATCH = 16, MAX_BLOCK = 256 };

static inline Floats load(const float *from) {
    Floats lanes;
    memcpy(&lanes, from, sizeof lanes);
    return lanes;
}

static inline float mid_of(quantize_format format) {
    return format.bits == 4 ? 8.0f : 128.0f;
}

/* A short block is filled up with zeros in `spare`. They change neither scale nor error. */
static inline const float *whole_block(const float *weights, size_t left, size_t block,
                                       float *spare) {
    if (left >= block) return weights;
    memset(spare, 0, block * sizeof *spare);
    return memcpy(spare, weights, left * sizeof *spare);
}

/* Away from zero, so that the block's peak still has a code. */
static inline float as_half(float scale) {
    float size = fabsf(scale);
    if (size == 0) return scale;
    if (!(size >= 0x1p-22f && size <= 65504)) return NAN;
    if (size < 0x1p-14f) return copysignf(ceilf(size * 0x1p24f) * 0x1p-24f, scale);
    uint32_t word, dropped = (1 << 13) - 1;
    memcpy(&word, &scale, sizeof word);
    word = (word + dropped) & ~dropped;
    memcpy(&scale, &word, sizeof word);
    return scale;
}

static inline float scale_of(quantize_format format, const float *block) {
    Floats low = load(block), high = low;
    for (size_t i = LANES; i < format.block; i += LANES) {
        low = lesser(load(block + i), low);
        high = greater(load(block + i), high);
    }
    /* Either end is as likely to be the peak, so an index is quicker than a branch. */
    float ends[] = {least(low), greatest(high)};
    float peak = ends[ends[1] > -ends[0]];
    if (peak == 0) peak = block[0]; /* Of zeros, onnxruntime keeps the first one's sign. */
    float scale = peak * (format.bits == 4 ? -1.0f / 8 : -1.0f / 128);
    if (format.scales == QUANTIZE_HALF_SCALES) return as_half(scale);
    /* Dividing a float16 by a power of two is exact, except among the subnormals. Those are the
     * multiples of 2^-24, to which a sum near 0.75 is rounded. */
    if (format.scales == QUANTIZE_HALF_WEIGHTS && fabsf(scale) < 0x1p-14f)
        scale = copysignf(scale + 0.75f - 0.75f, scale);
    return scale;
}

static inline float inverse_of(float scale) {
    return scale == 0 ? 0 : 1 / scale;
}

static inline Floats encode(Floats weights, float inverse, float mid) {
    Floats code = lesser(greater(weights * inverse + mid, splat(0)), splat(2 * mid - 1));
    /* This is roundf. Adding a whole 0.5 would carry the float just below 0.5 up to 1. */
    return truncated(code + 0x1.fffffep-2f);
}

static inline void encode_block(quantize_format format, const float *block, uint8_t *out) {
    float inverse = inverse_of(scale_of(format, block)), mid = mid_of(format);
    for (size_t i = 0; i < format.block; i += BATCH) {
        Floats batch[BATCH / LANES];
        for (size_t j = 0; j < BATCH / LANES; j++)
            batch[j] = encode(load(block + i + j * LANES), inverse, mid);
        pack(batch, format.bits, out + i * (size_t)format.bits / 8);
    }
}

/* No runtime reads the codes past a row's end, but equal files need onnxruntime's there too.
 * They are zeros, except that the spare half of a byte repeats that of the byte before, within
 * each pair of blocks. */
static void fill_padding(quantize_format format, size_t length, uint8_t *row, uint8_t *end) {
    uint8_t *padding = row + (length * (size_t)format.bits + 7) / 8;
    memset(padding, 0, (size_t)(end - padding));
    if (format.bits == 4 && length % 2) {
        padding[-1] &= 0x0f;
        if (length % (2 * format.block) != 1) padding[-1] |= padding[-2] & 0xf0;
    }
}

static void codes(quantize_format format, const float *weights, size_t rows, size_t length,
                  uint8_t *out) {
    float spare[MAX_BLOCK];
    bool is_padded = length % format.block;
    for (; rows--; weights += length) {
        uint8_t *row = out;
        for (size_t at = 0; at < length; at += format.block) {
            encode_block(format, whole_block(weights + at, length - at, format.block, spare), out);
            out += format.block * (size_t)format.bits / 8;
        }
        if (is_padded) fill_padding(format, length, row, out);
    }
}

static void scales(quantize_format format, const float *weights, size_t rows, size_t length,
                   float *out) {
    float spare[MAX_BLOCK];
    for (; rows--; weights += length)
        for (size_t at = 0; at < length; at += format.block)
            *out++ = scale_of(format, whole_block(weights + at, length - at, format.block, spare));
}

static inline void add_squares(quantize_format format, const float *block, double sums[2]) {
    float scale = scale_of(format, block), inverse = inverse_of(scale), mid = mid_of(format);
    if (!isnormal(scale)) { /* Zeros, weights so small that they count as lost, or not finite. */
        double lost = isnan(scale) ? scale : 0;
        for (size_t i = 0; i < format.block; i++) lost += (double)block[i] * block[i];
        sums[0] += lost;
        sums[1] += lost;
        return;
    }
    /* In units of the scale, so that no square overflows or vanishes. */
    Floats errors = splat(0), sizes = splat(0);
    for (size_t i = 0; i < format.block; i += LANES) {
        Floats weights = load(block + i), size = weights * inverse;
        Floats error = (weights - (encode(weights, inverse, mid) - mid) * scale) * inverse;
        errors += error * error;
        sizes += size * size;
    }
    sums[0] += (double)scale * scale * total(errors);
    sums[1] += (double)scale * scale * total(sizes);
}

static void squares(quantize_format format, const float *weights, size_t rows, size_t length,
                    double *out) {
    float spare[MAX_BLOCK];
    for (; rows--; weights += length, out += 2) {
        out[0] = out[1] = 0;
        for (size_t at = 0; at < length; at += format.block)
            add_squares(format, whole_block(weights + at, length - at, format.block, spare), out);
    }
}

static const quantize_kernel kernel = {NAME, codes, scales, squares};
