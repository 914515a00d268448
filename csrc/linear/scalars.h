/* Single numbers: their bits, float16, and the items of a panel. */
#pragma once

#include <string.h>

#include "linear/tiles.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "stored matrices are little-endian, and are read where they lie"
#endif

enum { MAGNITUDE = 0x7fffffff, INFINITE = 0x7f800000, SMALLEST_NORMAL = 0x00800000 };

/* A group with a smaller range is rounded as if it had this one, whose reciprocal is finite. */
#define LEAST_RANGE 0x1p-120f

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline double double_at(const void *address) {
    double value;
    memcpy(&value, address, sizeof value);
    return value;
}

static inline float float_of_half(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest < 0x400) return float_of_bits(sign | bits_of_float((float)rest * 0x1p-24f));
    return float_of_bits(sign | ((rest << 13) + ((rest < 0x7c00 ? 112u : 224u) << 23)));
}

static inline float float_at(arena_format format, const void *items, int64_t index) {
    if (format == ARENA_FLOAT32) return ((const float *)items)[index];
    const uint16_t item = ((const uint16_t *)items)[index];
    return format == ARENA_FLOAT16 ? float_of_half(item) : float_of_bits((uint32_t)item << 16);
}

/* Of one output in a panel that is `width` wide. */
static inline int code_at(int bits, const void *panel, int64_t width, int64_t lane, int64_t input) {
    const uint64_t bit = (uint64_t)input * (uint64_t)bits;
    const uint8_t *word = (const uint8_t *)panel + ((int64_t)(bit / 32) * width + lane) * 4;
    return word[bit % 32 / 8] >> bit % 8 & ((1 << bits) - 1);
}

static inline int zero_point_at(int bits, const uint8_t *panel, int64_t width, int64_t lane,
                                int64_t block) {
    if (!panel) return 1 << (bits - 1);
    return panel[block * bits / 8 * width + lane] >> block * bits % 8 & ((1 << bits) - 1);
}

/* The bytes of one panel in each of a matrix's arrays. */
typedef struct {
    int64_t width, values, scales, zero_points;
} PanelSizes;

static inline PanelSizes panel_sizes(const arena_matrix *matrix) {
    const int64_t width = least(matrix->outputs, ARENA_PANEL), bits = bits_of(matrix->format);
    if (!has_codes(matrix->format))
        return (PanelSizes){width, width * matrix->inputs * bits / 8, 0, 0};
    const int64_t blocks = parts_of(matrix->inputs, matrix->block);
    return (PanelSizes){width, width * blocks * matrix->block * bits / 8,
                        width * blocks * bits_of(matrix->scale_format) / 8,
                        width * parts_of(blocks * bits, 8)};
}
