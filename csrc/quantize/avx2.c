#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <string.h>

/* Only these functions may use the instructions: the rest must run on any x86-64. */
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2")
#endif

#define NAME "avx2"

typedef __m256 Floats;

#define splat _mm256_set1_ps
#define lesser _mm256_min_ps
#define greater _mm256_max_ps
#define truncated(a) _mm256_round_ps(a, _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC)

#define REDUCTION(name, combine)                                                                   \
    static inline float name(Floats a) {                                                           \
        __m128 four = combine(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));             \
        __m128 two = combine(four, _mm_movehl_ps(four, four));                                     \
        return _mm_cvtss_f32(combine(two, _mm_movehdup_ps(two)));                                  \
    }

REDUCTION(least, _mm_min_ps)
REDUCTION(greatest, _mm_max_ps)
REDUCTION(total, _mm_add_ps)

static inline __m128i narrowed(Floats codes) {
    __m256i words = _mm256_cvttps_epi32(codes);
    return _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
}

static inline void pack(const Floats codes[2], int bits, uint8_t *out) {
    __m128i bytes = _mm_packus_epi16(narrowed(codes[0]), narrowed(codes[1]));
    if (bits == 8) {
        _mm_storeu_si128((__m128i_u *)out, bytes);
    } else {
        __m128i pairs = _mm_maddubs_epi16(bytes, _mm_set1_epi16(0x1001)); /* even + 16 * odd */
        _mm_storel_epi64((__m128i_u *)out, _mm_packus_epi16(pairs, pairs));
    }
}

#include "template.h"

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const quantize_kernel *quantize_avx2(void) {
    return __builtin_cpu_supports("avx2") ? &kernel : NULL;
}

#else

const quantize_kernel *quantize_avx2(void) {
    return NULL;
}

#endif
