/* Small records that come from malloc, one for each view, mapped tensor or layout. After a crowd of
 * them is freed, glibc keeps their pages unless it is asked for them. */
#include <stdatomic.h>
#include <stdlib.h>

#include "api/public.h"

enum { WORTH_A_TRIM = 512 << 10 };

/* Of the whole process, as malloc is. A race can only move a trim. */
static atomic_size_t record_bytes, most_since_trim;

void *record_new(size_t size) {
    void *record = malloc(size);
    if (!record) return NULL;
    size_t now = atomic_fetch_add(&record_bytes, size) + size;
    if (now > most_since_trim) most_since_trim = now;
    return record;
}

void record_free(void *record, size_t size) {
    free(record);
    size_t now = atomic_fetch_sub(&record_bytes, size) - size, most = most_since_trim;
    /* A trim walks the program's free blocks too, so it waits until most records are gone. */
    if (now > most / 4 || most - now < WORTH_A_TRIM) return;
    most_since_trim = now;
    os_trim_malloc();
}
