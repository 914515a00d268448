#include "kernels/cpu.h"

#ifdef __aarch64__
#include <arm_neon.h>

typedef uint8x16_t Vector;

static inline Vector load(const char *from, int64_t lane_step) {
    (void)lane_step; /* there is one lane */
    return vld1q_u8((const uint8_t *)from);
}

static inline void store(char *to, Vector vector) {
    vst1q_u8((uint8_t *)to, vector);
}

#define ZIP(zip, bits)                                                                             \
    vreinterpretq_u8_u##bits(                                                                      \
        zip##_u##bits(vreinterpretq_u##bits##_u8(a), vreinterpretq_u##bits##_u8(b)))

static inline Vector zip_low(Vector a, Vector b, int item) {
    return item == 1   ? vzip1q_u8(a, b)
           : item == 2 ? ZIP(vzip1q, 16)
           : item == 4 ? ZIP(vzip1q, 32)
                       : ZIP(vzip1q, 64);
}

static inline Vector zip_high(Vector a, Vector b, int item) {
    return item == 1   ? vzip2q_u8(a, b)
           : item == 2 ? ZIP(vzip2q, 16)
           : item == 4 ? ZIP(vzip2q, 32)
                       : ZIP(vzip2q, 64);
}

#include "kernels/transpose_template.h"

static void float_to_half(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 4) {
        float16x4_t halves = vcvt_f16_f32(vreinterpretq_f32_u8(load(from + 4 * i, 0)));
        vst1_u8((uint8_t *)to + 2 * i, vreinterpret_u8_f16(halves));
    }
}

static void half_to_float(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 4) {
        float16x4_t halves = vreinterpret_f16_u8(vld1_u8((const uint8_t *)from + 2 * i));
        store(to + 4 * i, vreinterpretq_u8_f32(vcvt_f32_f16(halves)));
    }
}

/* Rounds as avx2.c explains. */
static void float_to_bfloat(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 4) {
        uint32x4_t bits = vreinterpretq_u32_u8(load(from + 4 * i, 0));
        uint32x4_t lowest_kept = vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1));
        uint32x4_t rounded = vaddq_u32(bits, vaddq_u32(lowest_kept, vdupq_n_u32(0x7fff)));
        uint32x4_t is_nan =
            vcgtq_u32(vandq_u32(bits, vdupq_n_u32(0x7fffffff)), vdupq_n_u32(0x7f800000));
        uint32x4_t result = vbslq_u32(is_nan, vorrq_u32(bits, vdupq_n_u32(0x400000)), rounded);
        vst1_u8((uint8_t *)to + 2 * i, vreinterpret_u8_u16(vshrn_n_u32(result, 16)));
    }
}

static void bfloat_to_float(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 4) {
        uint16x4_t upper = vreinterpret_u16_u8(vld1_u8((const uint8_t *)from + 2 * i));
        store(to + 4 * i, vreinterpretq_u8_u32(vshll_n_u16(upper, 16)));
    }
}

const Kernels *kernels_neon(void) {
    static const Kernels neon = {
        "neon",
        sizeof(Vector),
        {transpose_1, transpose_2, transpose_4, transpose_8},
        {float_to_half, half_to_float, float_to_bfloat, bfloat_to_float},
    };
    return &neon;
}
#else
const Kernels *kernels_neon(void) {
    return NULL;
}
#endif
