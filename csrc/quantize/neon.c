#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define NAME "neon"

typedef float32x4_t Floats;

#define splat vdupq_n_f32
#define lesser vminnmq_f32
#define greater vmaxnmq_f32
#define truncated vrndq_f32
#define least vminvq_f32
#define greatest vmaxvq_f32
#define total vaddvq_f32

static inline uint8x8_t narrowed(const Floats codes[2]) {
    uint16x4_t first = vmovn_u32(vcvtq_u32_f32(codes[0]));
    return vmovn_u16(vmovn_high_u32(first, vcvtq_u32_f32(codes[1])));
}

static inline void pack(const Floats codes[4], int bits, uint8_t *out) {
    uint8x8_t first = narrowed(codes), second = narrowed(codes + 2);
    if (bits == 8)
        vst1q_u8(out, vcombine_u8(first, second));
    else
        vst1_u8(out, vsli_n_u8(vuzp1_u8(first, second), vuzp2_u8(first, second), 4));
}

#include "template.h"

const quantize_kernel *quantize_neon(void) {
    return &kernel;
}

#else

const quantize_kernel *quantize_neon(void) {
    return NULL;
}

#endif
