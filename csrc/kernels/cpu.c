/* Chooses the kernels at run time. */
#include "kernels/cpu.h"

#include <stdatomic.h>
#include <string.h>

#include "kernels/kernels.h"

static const Kernels portable = {.name = "portable"};
static const Kernels *_Atomic in_use;

static const Kernels *available(int index) {
    const Kernels *all[] = {kernels_avx2(), kernels_neon(), &portable};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i] && index-- == 0) return all[i];
    return NULL;
}

const char *kernels_name(int index) {
    return available(index) ? available(index)->name : NULL;
}

void kernels_use(int index) {
    in_use = available(index);
}

const Kernels *kernels_in_use(void) {
    if (!in_use) in_use = available(0);
    return in_use;
}

bool cast_items(arena_conversion conversion, void *to, const void *from, size_t count) {
    Cast *cast = kernels_in_use()->cast[conversion];
    if (!cast) return false;
    bool narrows = conversion == ARENA_FLOAT_TO_HALF || conversion == ARENA_FLOAT_TO_BFLOAT;
    size_t from_item = narrows ? 4 : 2, to_item = narrows ? 2 : 4;
    size_t rest = count % CAST_BATCH, bulk = count - rest;
    cast(to, from, bulk);
    if (rest) {
        char in[4 * CAST_BATCH] = {0}, out[4 * CAST_BATCH];
        memcpy(in, (const char *)from + bulk * from_item, rest * from_item);
        cast(out, in, CAST_BATCH);
        memcpy((char *)to + bulk * to_item, out, rest * to_item);
    }
    return true;
}
