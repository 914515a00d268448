#include "kernels/cpu.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

/* Only these functions may use the instructions: the rest must run on any x86-64. */
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,f16c")
#endif

typedef __m256i Vector;

static inline __m128i load_lane(const char *from) {
    return _mm_loadu_si128((const __m128i_u *)from);
}

static inline Vector load(const char *from, int64_t lane_step) {
    return _mm256_set_m128i(load_lane(from + lane_step), load_lane(from));
}

static inline Vector load_whole(const char *from) {
    return _mm256_loadu_si256((const __m256i_u *)from);
}

static inline void store(char *to, Vector vector) {
    _mm256_storeu_si256((__m256i_u *)to, vector);
}

static inline Vector zip_low(Vector a, Vector b, int item) {
    return item == 1   ? _mm256_unpacklo_epi8(a, b)
           : item == 2 ? _mm256_unpacklo_epi16(a, b)
           : item == 4 ? _mm256_unpacklo_epi32(a, b)
                       : _mm256_unpacklo_epi64(a, b);
}

static inline Vector zip_high(Vector a, Vector b, int item) {
    return item == 1   ? _mm256_unpackhi_epi8(a, b)
           : item == 2 ? _mm256_unpackhi_epi16(a, b)
           : item == 4 ? _mm256_unpackhi_epi32(a, b)
                       : _mm256_unpackhi_epi64(a, b);
}

#include "kernels/transpose_template.h"

static void float_to_half(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 8) {
        __m256 floats = _mm256_castsi256_ps(load_whole(from + 4 * i));
        _mm_storeu_si128((__m128i_u *)(to + 2 * i),
                         _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
    }
}

static void half_to_float(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 8)
        store(to + 4 * i, _mm256_castps_si256(_mm256_cvtph_ps(load_lane(from + 2 * i))));
}

/* Adding just under half a step, plus the lowest kept bit, rounds to even.
 * That could carry a NaN over into infinity, so NaNs are made quiet instead. */
static inline Vector round_to_bfloat(Vector bits) {
    Vector upper = _mm256_srli_epi32(bits, 16);
    Vector bias =
        _mm256_add_epi32(_mm256_and_si256(upper, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7fff));
    Vector rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    Vector is_nan = _mm256_cmpgt_epi32(_mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff)),
                                       _mm256_set1_epi32(0x7f800000));
    return _mm256_blendv_epi8(rounded, _mm256_or_si256(upper, _mm256_set1_epi32(0x40)), is_nan);
}

static void float_to_bfloat(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 16) {
        Vector packed = _mm256_packus_epi32(round_to_bfloat(load_whole(from + 4 * i)),
                                            round_to_bfloat(load_whole(from + 4 * i + 32)));
        store(to + 2 * i, _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)));
    }
}

static void bfloat_to_float(char *to, const char *from, size_t count) {
    for (size_t i = 0; i < count; i += 8)
        store(to + 4 * i, _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_lane(from + 2 * i)), 16));
}

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

const Kernels *kernels_avx2(void) {
    static const Kernels avx2 = {
        "avx2",
        sizeof(Vector),
        {transpose_1, transpose_2, transpose_4, transpose_8},
        {float_to_half, half_to_float, float_to_bfloat, bfloat_to_float},
    };
    unsigned eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2") ? &avx2 : NULL;
}
#else
const Kernels *kernels_avx2(void) {
    return NULL;
}
#endif
