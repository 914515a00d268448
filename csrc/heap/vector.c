#include "heap/vector.h"

#include <errno.h>
#include <string.h>

int vector_resize(void *items_field, size_t *capacity, size_t count, size_t item, size_t wanted) {
    char *old, *fresh = NULL;
    memcpy(&old, items_field, sizeof old);
    size_t size = pages_round(wanted * item);
    if (size && !(fresh = os_map(size))) return -ENOMEM;
    if (count) memcpy(fresh, old, count * item);
    if (old) os_unmap(old, *capacity * item);
    memcpy(items_field, &fresh, sizeof fresh);
    *capacity = size / item;
    return 0;
}
