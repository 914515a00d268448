#include "heap/slab.h"

#include <stdlib.h>
#include <string.h>

void slab_set_resident(Slabs *slabs, Slab *slab, size_t resident) {
    *slabs->resident += resident - slab->resident;
    slab->resident = resident;
}

void slab_forget_garbage(Slabs *slabs, Slab *slab) {
    slabs->garbage -= slab->garbage;
    slab->garbage = 0;
}

static Slab *slab_new(Slabs *slabs) {
    Slab *slab = calloc(1, sizeof *slab);
    if (!slab) return NULL;
    if (!(slab->base = os_map_small(SLAB_SIZE))) {
        free(slab);
        return NULL;
    }
    poison(slab->base, SLAB_SIZE);
    slab->next = slabs->all;
    if (slab->next) slab->next->previous = slab;
    return slabs->all = slab;
}

void slab_delete(Slabs *slabs, Slab *slab) {
    ASSERT(!slab->live);
    if (slab->next) slab->next->previous = slab->previous;
    *(slab->previous ? &slab->previous->next : &slabs->all) = slab->next;
    if (slabs->current == slab) slabs->current = NULL;
    slab_set_resident(slabs, slab, 0);
    slab_forget_garbage(slabs, slab);
    unpoison(slab->base, SLAB_SIZE);
    os_unmap(slab->base, SLAB_SIZE);
    free(slab);
}

void slab_trim(Slabs *slabs) {
    Slab *slab = slabs->current;
    if (!slab) return;
    size_t used = pages_round(slab->top);
    if (!slab->live) {
        slab_delete(slabs, slab);
    } else if (used < slab->resident) {
        os_discard(slab->base + used, slab->resident - used);
        slab_set_resident(slabs, slab, used);
    }
}

void slab_make_current(Slabs *slabs, Slab *slab) {
    slab_trim(slabs);
    slabs->current = slab;
}

bool slab_has_room(const Slabs *slabs, size_t size) {
    return slabs->current && slabs->current->top + slab_footprint(size) <= SLAB_SIZE;
}

size_t slab_cost(const Slabs *slabs, size_t size) {
    if (!slab_has_room(slabs, size)) return pages_round(slab_footprint(size));
    size_t end = slabs->current->top + slab_footprint(size);
    return end > slabs->current->resident ? pages_round(end) - slabs->current->resident : 0;
}

size_t slab_slack(const Slabs *slabs) {
    const Slab *slab = slabs->current;
    size_t used = slab ? pages_round(slab->top) : 0;
    return slabs->garbage + (slab && slab->resident > used ? slab->resident - used : 0);
}

char *slab_allocate(Slabs *slabs, size_t size) {
    if (!slab_has_room(slabs, size)) {
        Slab *fresh = slab_new(slabs);
        if (!fresh) return NULL;
        slab_make_current(slabs, fresh);
    }
    Slab *slab = slabs->current;
    char *bytes = slab->base + slab->top;
    size_t footprint = slab_footprint(size);
    slab->top += footprint;
    slab->live += footprint;
    slabs->live += footprint;
    if (slab->top > slab->resident) slab_set_resident(slabs, slab, pages_round(slab->top));
    unpoison(bytes, size);
    return bytes;
}

void slab_free(Slabs *slabs, Slab *slab, char *bytes, size_t size) {
    size_t footprint = slab_footprint(size);
    ASSERT(slab->base <= bytes && bytes + footprint <= slab->base + slab->top); /* I7 */
    ASSERT(slab->live >= footprint);                                            /* I8 */
#ifdef TARENA_DEBUG
    memset(bytes, 0xdd, size); /* so that a pointer that outlived its view shows */
#endif
    poison(bytes, footprint);
    slab->live -= footprint;
    slabs->live -= footprint;
    if (slab != slabs->current && !slab->live) {
        slab_delete(slabs, slab);
    } else if (!slab->live) {
        slab->top = 0;
        slab_forget_garbage(slabs, slab);
    } else if (slab == slabs->current && bytes + footprint == slab->base + slab->top) {
        /* Rollback frees the youngest first, so it leaves no holes. */
        slab->top -= footprint;
    } else {
        slab->garbage += footprint;
        slabs->garbage += footprint;
    }
}
