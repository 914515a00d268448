/* AVX-512. Only `add_dots` needs VNNI, which the first CPUs with it lack. */
#include "linear/scalars.h"

#ifdef __x86_64__
#include <immintrin.h>

#define STEP static __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,popcnt")))
#define INLINE STEP inline __attribute__((always_inline))

enum { LANES = 16, TILE_VECTORS = 4 };
typedef float Floats __attribute__((vector_size(64)));
typedef double Doubles __attribute__((vector_size(64)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef Ints Weights;

INLINE Floats fused(Floats a, Floats b, Floats sum) {
    return _mm512_fmadd_ps(a, b, sum);
}

INLINE Doubles fused_doubles(Doubles a, Doubles b, Doubles sum) {
    return _mm512_fmadd_pd(a, b, sum);
}

INLINE Floats load_halves(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

INLINE Floats load_bfloats(const void *from) {
    return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

INLINE Ints load_bytes(const void *from) {
    return (Ints)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}

INLINE void store_codes(void *to, const Ints *sixteen, bool is_split) {
    const __m128i split = _mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)*sixteen);
    _mm_storeu_si128(to, is_split ? _mm_shuffle_epi8(bytes, split) : bytes);
}

INLINE float add_in_halves(Floats values) {
    const __m256 eight = _mm512_castps512_ps256(values) + _mm512_extractf32x8_ps(values, 1);
    __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
}

INLINE Ints nearest_ints(Floats values) {
    return (Ints)_mm512_cvtps_epi32(values);
}

INLINE Ints larger(Ints a, Ints b) {
    return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

INLINE Ints even_lanes(Ints a, Ints b) {
    const __m512i order =
        _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return (Ints)_mm512_permutex2var_epi32((__m512i)a, order, (__m512i)b);
}

INLINE Ints odd_lanes(Ints a, Ints b) {
    const __m512i order =
        _mm512_setr_epi32(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    return (Ints)_mm512_permutex2var_epi32((__m512i)a, order, (__m512i)b);
}

INLINE uint32_t lanes_above(Ints values, int32_t limit) {
    return _mm512_cmpgt_epi32_mask((__m512i)values, _mm512_set1_epi32(limit));
}

INLINE int centre(int bits) {
    return (void)bits, 0;
}

INLINE int rounded_vectors(int bits) {
    return (void)bits, TILE_VECTORS;
}

INLINE bool has_short_dots(int bits) {
    return (void)bits, false;
}

INLINE Weights as_weights(int bits, Ints codes) {
    return (void)bits, codes;
}

/* With the intrinsic, GCC 12 copies each sum to another register and back. */
INLINE Ints add_dots(int bits, Ints sums, Weights weights, Ints four) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(four));
    return (void)bits, sums;
}

INLINE Ints whole_dots(int bits, Ints sums) {
    return (void)bits, sums;
}

#include "linear/vector.h"

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && instructions_avx2();
}

const Instructions *instructions_avx512(void) {
    static const Instructions avx512 = INSTRUCTIONS("avx512", multiply_rounded);
    return has_avx512() && __builtin_cpu_supports("avx512vnni") ? &avx512 : NULL;
}

static void multiply_rounded_with_avx2(const Tile *tile) {
    instructions_avx2()->multiply_rounded(tile);
}

const Instructions *instructions_avx512_no_vnni(void) {
    static const Instructions no_vnni = INSTRUCTIONS("avx512-no-vnni", multiply_rounded_with_avx2);
    return has_avx512() ? &no_vnni : NULL;
}
#endif
