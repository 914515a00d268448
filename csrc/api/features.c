#include "api/features.h"

#include <string.h>

#if defined __x86_64__
#include <cpuid.h>

static void read_features(uint64_t *words) {
    unsigned a, b, c, d;
    __cpuid(1, a, b, c, d);
    words[0] = c & (bit_SSE3 | bit_SSSE3 | bit_FMA | bit_SSE4_1 | bit_SSE4_2 | bit_AVX | bit_F16C);
    if (c & bit_OSXSAVE) { /* which registers the system saves: AVX, AVX-512 and AMX */
        __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
        words[0] |= (uint64_t)(a & 0x600e6) << 32;
    }
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
    words[1] = b & 0xdc230020;                /* AVX2, and the first parts of AVX-512 */
    words[1] |= (uint64_t)(c & 0x5942) << 32; /* VBMI, VBMI2, GFNI, VNNI, BITALG, POPCNT */
    words[2] = d & 0x03c00000;                /* AMX, and AVX-512 on float16 */
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d))
        words[3] = (a & 0xa00030) | (uint64_t)(d & 0x80430) << 32; /* bfloat16, later VNNI, AVX10 */
}

#elif defined __linux__
#include <sys/auxv.h>

static void read_features(uint64_t *words) {
    words[0] = getauxval(AT_HWCAP);
    words[1] = getauxval(AT_HWCAP2);
}

#elif defined __APPLE__
#include <sys/sysctl.h>

static void read_features(uint64_t *words) {
    size_t size = sizeof *words;
    sysctlbyname("hw.cpufamily", words, &size, NULL, 0);
}

#else
static void read_features(uint64_t *words) {
    (void)words;
}
#endif

void arena_cpu_features(uint64_t *words) {
    memset(words, 0, ARENA_CPU_WORDS * sizeof *words);
    read_features(words);
}
