/* NEON with dot products: most ARM CPUs since 2018, and all of Apple's for the Mac. */
#include "linear/tiles.h"

#ifdef __aarch64__
#ifdef __linux__
#include <sys/auxv.h>
#endif

/* Older compilers offer the intrinsic only to a whole file, and each has its own way to allow the
 * instruction in one function. */
#if defined __ARM_FEATURE_DOTPROD
#define STEP static
#define ALLOW_DOTS ""
#elif defined __clang__
#define STEP static __attribute__((target("dotprod")))
#define ALLOW_DOTS ""
#else
#define STEP static
#define ALLOW_DOTS ".arch armv8.2-a+dotprod\n\t"
#endif
#include "linear/neon.h"

INLINE Ints add_dots(int bits, Ints sums, Weights weights, Ints four) {
    __asm__ volatile(ALLOW_DOTS "sdot %0.4s, %1.16b, %2.16b"
                     : "+w"(sums)
                     : "w"(weights), "w"(four));
    return (void)bits, sums;
}

#include "linear/vector.h"

const Instructions *instructions_neon_dot(void) {
    static const Instructions neon_dot = INSTRUCTIONS("neon-dot", multiply_rounded);
#if defined __linux__
    const bool is_there = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined __APPLE__ || defined __ARM_FEATURE_DOTPROD
    const bool is_there = true;
#else
    const bool is_there = false;
#endif
    return is_there ? &neon_dot : NULL;
}
#endif
