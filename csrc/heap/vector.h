/* Growable arrays. They live on pages of their own, so shrinking one really gives memory back. */
#pragma once

#include "os/os.h"

#define VECTOR(type)                                                                               \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count, capacity;                                                                    \
    }

/* Makes room for `extra` more items. 0, or -ENOMEM with the vector as it was.
 * It triples, since every move copies to fresh pages while untouched ones cost nothing. */
#define vector_reserve(v, extra)                                                                   \
    ((v)->count + (extra) <= (v)->capacity ? 0 : vector_resize_(v, 3 * ((v)->count + (extra))))

/* Shrinks a vector that is mostly empty, if the smaller pages can be had. */
#define vector_trim(v)                                                                             \
    ((void)((v)->count < (v)->capacity / 4 &&                                                      \
            (v)->capacity * sizeof *(v)->items > os_page_size() &&                                 \
            vector_resize_(v, 2 * (v)->count + 1)))

#define vector_free(v) ((v)->count = 0, (void)vector_resize_(v, 0))

#define vector_resize_(v, wanted)                                                                  \
    vector_resize(&(v)->items, &(v)->capacity, (v)->count, sizeof *(v)->items, wanted)

INTERNAL int vector_resize(void *items_field, size_t *capacity, size_t count, size_t item,
                           size_t wanted);
