/* Chooses the instruction set at run time. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "linear/tiles.h"

static const Instructions *_Atomic chosen;

static const Instructions *available(int index) {
    const Instructions *all[] = {
#if defined __x86_64__
        instructions_avx512(), instructions_avx512_no_vnni(), instructions_avx2(),
#elif defined __aarch64__
        instructions_neon_dot(), instructions_neon(),
#endif
        instructions_reference()};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i] && index-- == 0) return all[i];
    return NULL;
}

const char *arena_linear_available(int index) {
    return available(index) ? available(index)->name : NULL;
}

bool arena_linear_use(const char *name) {
    for (int i = 0; available(i); i++) {
        if (strcmp(available(i)->name, name) != 0) continue;
        chosen = available(i);
        return true;
    }
    return false;
}

const Instructions *instructions_in_use(void) {
    if (!chosen) {
        const char *wanted = getenv("ARENA_INSTRUCTIONS");
        if (!wanted || !arena_linear_use(wanted)) chosen = available(0);
    }
    return chosen;
}

const char *arena_linear_in_use(void) {
    return instructions_in_use()->name;
}
