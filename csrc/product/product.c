#include "product/product.h"

#include <math.h>
#include <string.h>

#include "kernels/cpu.h"

/* Unrolled, the sums of a block stay in registers. */
#define UNROLLED _Pragma("GCC unroll 8")

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

#define VECTOR_BYTES 16
#define ATTRIBUTES
#define BY_LANE(fused, sum, x, y)                                                                  \
    UNROLLED for (int lane = 0; lane < LANES; lane++) sum[lane] = fused(x[lane], y[lane], sum[lane])

#define NAME multiply_floats
#define Item float
#define FUSED(sum, x, y) BY_LANE(fmaf, sum, x, y)
#include "product/product_template.h"

#define NAME multiply_doubles
#define Item double
#define FUSED(sum, x, y) BY_LANE(fma, sum, x, y)
#include "product/product_template.h"

#ifdef __x86_64__
#include <immintrin.h>

#undef VECTOR_BYTES
#undef ATTRIBUTES
#define VECTOR_BYTES 32
#define ATTRIBUTES __attribute__((target("avx2,fma")))

#define NAME multiply_floats_avx2
#define Item float
#define FUSED(sum, x, y) sum = _mm256_fmadd_ps(x, y, sum)
#include "product/product_template.h"

#define NAME multiply_doubles_avx2
#define Item double
#define FUSED(sum, x, y) sum = _mm256_fmadd_pd(x, y, sum)
#include "product/product_template.h"
#endif

void arena_multiply(const arena_product *product) {
    bool is_float = product->item == sizeof(float);
    void (*multiply)(const arena_product *, int64_t) =
        is_float ? multiply_floats : multiply_doubles;
#ifdef __x86_64__
    if (strcmp(kernels_in_use()->name, "avx2") == 0 && __builtin_cpu_supports("fma"))
        multiply = is_float ? multiply_floats_avx2 : multiply_doubles_avx2;
#endif
    for (int64_t number = 0; number < product->batch; number++) multiply(product, number);
}
