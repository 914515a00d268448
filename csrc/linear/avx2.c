/* AVX2 with FMA. Every CPU that has both converts float16 too. */
#include "linear/scalars.h"

#ifdef __x86_64__
#include <immintrin.h>

#define STEP static __attribute__((target("avx2,fma,f16c,popcnt")))
#define INLINE STEP inline __attribute__((always_inline))

enum { LANES = 8, TILE_VECTORS = 2 };
typedef float Floats __attribute__((vector_size(32)));
typedef double Doubles __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef Ints Weights;

INLINE Floats fused(Floats a, Floats b, Floats sum) {
    return _mm256_fmadd_ps(a, b, sum);
}

INLINE Doubles fused_doubles(Doubles a, Doubles b, Doubles sum) {
    return _mm256_fmadd_pd(a, b, sum);
}

INLINE Floats load_halves(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

INLINE Floats load_bfloats(const void *from) {
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

INLINE Ints load_bytes(const void *from) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}

INLINE void store_codes(void *to, const Ints *sixteen, bool is_split) {
    const __m256i shorts = _mm256_packs_epi32((__m256i)sixteen[0], (__m256i)sixteen[1]);
    const __m128i bytes =
        _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256(shorts, 1));
    /* Packing has swapped the two middle words. */
    const __m128i order = is_split
                              ? _mm_setr_epi8(0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15)
                              : _mm_setr_epi8(0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
    _mm_storeu_si128(to, _mm_shuffle_epi8(bytes, order));
}

INLINE float add_in_halves(Floats values) {
    __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
    four += _mm_movehl_ps(four, four);
    return four[0] + four[1];
}

INLINE Ints nearest_ints(Floats values) {
    return (Ints)_mm256_cvtps_epi32(values);
}

INLINE Ints larger(Ints a, Ints b) {
    return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

INLINE Ints even_lanes(Ints a, Ints b) {
    return (Ints)_mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps((Floats)a, (Floats)b, 0x88),
                                          0xd8);
}

INLINE Ints odd_lanes(Ints a, Ints b) {
    return (Ints)_mm256_permute4x64_epi64((__m256i)_mm256_shuffle_ps((Floats)a, (Floats)b, 0xdd),
                                          0xd8);
}

INLINE uint32_t lanes_above(Ints values, int32_t limit) {
    return (uint32_t)_mm256_movemask_ps((Floats)(values > limit));
}

/* vpmaddubsw adds pairs of products in 16 bits. Those hold a whole group of 4-bit codes, but one
 * pair of 8-bit codes only if they are centred. Their signs then go to the other factor. */
INLINE int centre(int bits) {
    return bits == 8 ? 128 : 0;
}

INLINE int rounded_vectors(int bits) {
    return bits == 8 ? 1 : 2;
}

INLINE bool has_short_dots(int bits) {
    return bits == 4;
}

INLINE Weights as_weights(int bits, Ints codes) {
    return bits == 8 ? codes ^ (int32_t)0x80808080 : codes;
}

INLINE Ints widen_pairs(__m256i shorts) {
    return (Ints)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

INLINE Ints add_dots(int bits, Ints sums, Weights weights, Ints four) {
    const __m256i w = (__m256i)weights, x = (__m256i)four;
    if (bits == 8)
        sums += widen_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)));
    else
        sums = (Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16(w, x));
    __asm__ volatile(
        ""
        : "+x"(sums)); /* or the compiler adds later, and spills the products meanwhile */
    return sums;
}

INLINE Ints whole_dots(int bits, Ints sums) {
    return bits == 8 ? sums : widen_pairs((__m256i)sums);
}

#include "linear/vector.h"

const Instructions *instructions_avx2(void) {
    static const Instructions avx2 = INSTRUCTIONS("avx2", multiply_rounded);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &avx2 : NULL;
}
#endif
