/* Usage: core_test SPILL_DIR kernels|heap|faults|threads... */
#include <unistd.h>

#include "check.h"

int main(int count, char **arguments) {
    const char *spill_dir = arguments[1], *seconds = getenv("ARENA_STRESS_SECONDS");
    printf("pages of %d bytes, %s kernels\n", getpagesize(), arena_kernels_name(0));
    for (int i = 2; i < count; i++) {
        if (strcmp(arguments[i], "kernels") == 0)
            test_kernels();
        else if (strcmp(arguments[i], "heap") == 0)
            test_heap(spill_dir);
        else if (strcmp(arguments[i], "faults") == 0)
            test_faults(spill_dir);
        else if (strcmp(arguments[i], "threads") == 0)
            test_threads(spill_dir, seconds ? atoi(seconds) : 2);
        else
            CHECK(!"a known test");
        printf("%s passed\n", arguments[i]);
    }
}
