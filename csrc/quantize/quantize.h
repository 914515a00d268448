/* Symmetric block quantisation, with the codes and scales of onnxruntime's quantiser.
 *
 * Each row is cut into blocks, of which the last may be short. With mid = 2^(bits - 1), and m the
 * block's weight of largest magnitude (the least one on a tie):
 *
 *     scale = -m / mid
 *     code  = clamp(roundf(weight * (1 / scale) + mid), 0, 2 * mid - 1)
 *
 * Build with -ffp-contract=off. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    QUANTIZE_FLOAT_SCALES,
    QUANTIZE_HALF_WEIGHTS, /* The weights came from float16, and the scales are stored as that. */
    QUANTIZE_HALF_SCALES,  /* Each scale is rounded away from zero, to a float16. One that is
                            * beyond that type's useful range becomes NaN. */
} quantize_scales;

typedef struct {
    int bits;     /* 4 or 8 */
    size_t block; /* a multiple of 16, up to 256 */
    quantize_scales scales;
} quantize_format;

/* Each function reads `rows` rows of `length` weights, and writes the same for every row. */
typedef struct {
    const char *name;
    /* block * bits / 8 bytes a block. At 4 bits, the even weight is in the low nibble. */
    void (*codes)(quantize_format format, const float *weights, size_t rows, size_t length,
                  uint8_t *out);
    /* One scale a block. */
    void (*scales)(quantize_format format, const float *weights, size_t rows, size_t length,
                   float *out);
    /* Two sums of squares a row: of the errors, and of the weights. If a weight or a scale is not
     * finite, neither are they. Only these differ between kernels, by rounding. */
    void (*squares)(quantize_format format, const float *weights, size_t rows, size_t length,
                    double *out);
} quantize_kernel;

/* The kernels that this CPU can run, the fastest first, and then NULL. */
const quantize_kernel *quantize_kernel_at(int index);
