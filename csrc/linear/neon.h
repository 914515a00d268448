/* What NEON with and without dot products share: all but STEP and `add_dots`. */
#pragma once

#include <arm_neon.h>

#include "linear/scalars.h"

#define INLINE STEP inline __attribute__((always_inline))

enum { LANES = 4, TILE_VECTORS = 4 };
typedef float32x4_t Floats;
typedef float64x2_t Doubles;
typedef int32x4_t Ints;
typedef int8x16_t Weights;

INLINE Floats fused(Floats a, Floats b, Floats sum) {
    return vfmaq_f32(sum, a, b);
}

INLINE Doubles fused_doubles(Doubles a, Doubles b, Doubles sum) {
    return vfmaq_f64(sum, a, b);
}

INLINE Floats load_halves(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE Floats load_bfloats(const void *from) {
    return (Floats)vshll_n_u16(vld1_u16(from), 16);
}

INLINE Ints load_bytes(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (Ints)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word))));
}

INLINE void store_codes(void *to, const Ints *sixteen, bool is_split) {
    const uint8x16_t split = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    const int16x8_t low = vmovn_high_s32(vmovn_s32(sixteen[0]), sixteen[1]);
    const int16x8_t high = vmovn_high_s32(vmovn_s32(sixteen[2]), sixteen[3]);
    const int8x16_t bytes = vmovn_high_s16(vmovn_s16(low), high);
    vst1q_s8(to, is_split ? vqtbl1q_s8(bytes, split) : bytes);
}

INLINE float add_in_halves(Floats values) {
    return vaddv_f32(vget_low_f32(values) + vget_high_f32(values));
}

INLINE Ints nearest_ints(Floats values) {
    return vcvtnq_s32_f32(values);
}

INLINE Ints larger(Ints a, Ints b) {
    return vmaxq_s32(a, b);
}

INLINE Ints even_lanes(Ints a, Ints b) {
    return vuzp1q_s32(a, b);
}

INLINE Ints odd_lanes(Ints a, Ints b) {
    return vuzp2q_s32(a, b);
}

INLINE uint32_t lanes_above(Ints values, int32_t limit) {
    return vaddvq_u32(vcgtq_s32(values, vdupq_n_s32(limit)) & (uint32x4_t){1, 2, 4, 8});
}

/* Both factors are signed. */
INLINE int centre(int bits) {
    return bits == 8 ? 128 : 0;
}

INLINE int rounded_vectors(int bits) {
    return (void)bits, TILE_VECTORS;
}

INLINE bool has_short_dots(int bits) {
    return (void)bits, false;
}

INLINE Weights as_weights(int bits, Ints codes) {
    return (Weights)(bits == 8 ? codes ^ (int32_t)0x80808080 : codes);
}

INLINE Ints whole_dots(int bits, Ints sums) {
    return (void)bits, sums;
}
