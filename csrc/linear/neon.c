/* NEON, as every 64-bit ARM CPU has it. */
#include "linear/tiles.h"

#ifdef __aarch64__
#define STEP static
#include "linear/neon.h"

INLINE Ints add_dots(int bits, Ints sums, Weights weights, Ints four) {
    const int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8((int8x16_t)four));
    const int16x8_t high = vmull_high_s8(weights, (int8x16_t)four);
    return (void)bits, vpadalq_s16(sums, vpaddq_s16(low, high));
}

#include "linear/vector.h"

const Instructions *instructions_neon(void) {
    static const Instructions neon = INSTRUCTIONS("neon", multiply_rounded);
    return &neon;
}
#endif
