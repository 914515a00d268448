/* The kernel that runs anywhere, and the choice among all of them. */
#include "kernels.h"

#define NAME "portable"

typedef float Floats;

static inline float splat(float x) {
    return x;
}

static inline float lesser(float a, float b) {
    return a < b ? a : b;
}

static inline float greater(float a, float b) {
    return a > b ? a : b;
}

static inline float truncated(float a) {
    return (float)(int)a;
}

#define least splat
#define greatest splat
#define total splat

static inline void pack(const float codes[16], int bits, uint8_t *out) {
    if (bits == 8)
        for (int i = 0; i < 16; i++) out[i] = (uint8_t)codes[i];
    else
        for (int i = 0; i < 8; i++) out[i] = (uint8_t)(codes[2 * i] + 16 * codes[2 * i + 1]);
}

#include "template.h"

const quantize_kernel *quantize_kernel_at(int index) {
    const quantize_kernel *all[] = {quantize_avx2(), quantize_neon(), &kernel};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i] && index-- == 0) return all[i];
    return NULL;
}
