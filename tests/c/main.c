/* Usage: c_test FOLDER kernels|heap|faults|threads|public|stack... */
#include <unistd.h>

#include "check.h"

static void run(const char *name, const char *folder, int seconds) {
    if (strcmp(name, "kernels") == 0) {
        test_kernels();
    } else if (strcmp(name, "heap") == 0) {
        test_heap(folder);
    } else if (strcmp(name, "public") == 0) {
        test_public(folder);
        test_refusals(folder);
    } else if (strcmp(name, "faults") == 0) {
        test_faults(folder);
        test_public_faults(folder);
    } else if (strcmp(name, "threads") == 0) {
        test_threads(folder, seconds);
        test_public_threads(folder, seconds);
    } else {
        CHECK(strcmp(name, "stack") == 0);
        test_small_stack(folder);
    }
}

int main(int count, char **arguments) {
    const char *seconds = getenv("ARENA_STRESS_SECONDS");
    printf("%s, pages of %d bytes, %s kernels\n", arena_os_name(), getpagesize(),
           arena_kernels_name(0));
    for (int i = 2; i < count; i++) {
        run(arguments[i], arguments[1], seconds ? atoi(seconds) : 1);
        printf("%s passed\n", arguments[i]);
        fflush(stdout);
    }
}
