/* The verifier: walks the whole heap and checks the invariants at the top of heap.h. */
#include <stdlib.h>

#include "heap/heap.h"
#include "kernels/kernels.h"

#define TEXT(value) #value
#define LINE(value) TEXT(value)
#define REQUIRE(invariant, condition)                                                              \
    if (!(condition)) return invariant " at verify.c:" LINE(__LINE__) ": " #condition

/* Bytes that a record occupies, in memory (no file) or in a spill file. */
typedef struct {
    const SpillFile *file;
    uintptr_t start, end;
} Span;

typedef struct {
    uint32_t holds, users;
} Counts;

static const char *check_table(arena_heap *heap) {
    size_t vacant = 0, freed = 0, readers = 0;
    for (size_t i = 0; i < heap->table.count; i++) {
        const Blob *blob = &heap->table.items[i];
        REQUIRE("I1", i == 0 || blob[-1].id < blob->id);
        REQUIRE("I1", table_find(heap, blob->id) == blob && !blob->marked);
        bool is_spilled = !blob->declared && blob->spilled.file;
        if (blob_is_stored(blob)) REQUIRE("I5", blob->bytes || is_spilled);
        if (blob->pins) REQUIRE("I5", blob->bytes);
        if (!blob_is_stored(blob) && !blob->pins && !blob->readers)
            REQUIRE("I5", !blob->bytes && !blob->slab && !is_spilled);
        if (blob->loans) REQUIRE("I6", !blob->slab);
        vacant += blob_is_vacant(blob);
        freed += blob->state == BLOB_FREED;
        readers += blob->readers;
    }
    REQUIRE("I8", vacant == heap->vacant && freed == heap->freed.count && readers == heap->readers);
    for (size_t at = heap->freed.first; freed--; at = heap->table.items[at].next_freed)
        REQUIRE("I8", at < heap->table.count && heap->table.items[at].state == BLOB_FREED);
    return NULL;
}

static const char *check_references(arena_heap *heap, Counts *counts) {
    Blob *blobs = heap->table.items, *found;
    for (arena_thread *thread = heap->threads; thread; thread = thread->next) {
        REQUIRE("I3", thread->checkpoints.count || !thread->log.count);
        for (size_t i = 0; i < thread->log.count; i++)
            if (!table_find_live(heap, thread->log.items[i], &found)) counts[found - blobs].holds++;
    }
    for (size_t i = heap->table.count; i--;) {
        Blob *blob = &blobs[i];
        if (blob->state != BLOB_LIVE) continue;
        REQUIRE("I2", blob->users == counts[i].users);
        REQUIRE("I3", blob->holds == counts[i].holds);
        for (size_t k = 0; blob->declared && k < blob->operand_count; k++) {
            REQUIRE("I2", !table_find_live(heap, blob_operands(blob)[k], &found) && found < blob);
            counts[found - blobs].users++;
        }
    }
    return NULL;
}

static const char *check_index(arena_heap *heap) {
    size_t stored = 0;
    for (size_t i = 0; i < heap->table.count; i++) {
        const Blob *blob = &heap->table.items[i], *found;
        if (!blob_is_stored(blob)) continue;
        stored++;
        size_t probe = 0;
        do found = index_next(heap, blob->layout, blob->hash, blob->size, &probe);
        while (found && found != blob);
        REQUIRE("I4", found);
        if (blob->bytes)
            REQUIRE("I4", blob->hash ==
                              index_key(blob->layout, hash_bytes(NULL, blob->bytes, blob->size)));
    }
    REQUIRE("I4", stored == heap->index.count);
    return NULL;
}

static const char *check_statistics(arena_heap *heap) {
    arena_stats sum = {0}, *stats = &heap->stats;
    size_t in_slabs = 0, slab_live = 0, garbage = 0;
    for (size_t i = 0; i < heap->table.count; i++) {
        const Blob *blob = &heap->table.items[i];
        sum.live_blobs += blob->state == BLOB_LIVE;
        sum.pinned_bytes += blob_pinned_bytes(blob);
        if (blob_is_stored(blob)) sum.live_bytes += blob->size;
        if (blob_is_stored(blob) && !blob->bytes) sum.spilled_bytes += blob->size;
        if (blob->slab)
            in_slabs += slab_footprint(blob->size);
        else if (blob->bytes && !blob->on_file)
            sum.resident_bytes += pages_round(blob_mapped_size(blob));
    }
    for (const Slab *slab = heap->slabs.all; slab; slab = slab->next) {
        REQUIRE("I8", slab->live <= slab->top && slab->live <= slab->resident);
        REQUIRE("I8", slab == heap->slabs.current ? !slab->punched : slab->live > 0);
        sum.resident_bytes += slab->resident;
        slab_live += slab->live;
        garbage += slab->garbage;
    }
    REQUIRE("I8", slab_live == in_slabs && slab_live == heap->slabs.live);
    REQUIRE("I8", garbage == heap->slabs.garbage);
    REQUIRE("I8", sum.live_blobs == stats->live_blobs && sum.live_bytes == stats->live_bytes);
    REQUIRE("I8", sum.pinned_bytes == stats->pinned_bytes);
    REQUIRE("I8", sum.spilled_bytes == stats->spilled_bytes);
    REQUIRE("I8", sum.resident_bytes == stats->resident_bytes);
    REQUIRE("I8", stats->resident_bytes <= stats->peak_resident_bytes);
    REQUIRE("I8", stats->peak_resident_bytes <= heap->budget);
    return NULL;
}

static int by_place(const void *left, const void *right) {
    const Span *a = left, *b = right;
    if (a->file != b->file) return (uintptr_t)a->file < (uintptr_t)b->file ? -1 : 1;
    return (a->start > b->start) - (a->start < b->start);
}

static const char *check_overlaps(arena_heap *heap, Span *spans) {
    size_t count = 0;
    for (size_t i = 0; i < heap->table.count; i++) {
        const Blob *blob = &heap->table.items[i];
        size_t size = slab_footprint(blob->size);
        if (blob->bytes && !blob->on_file) {
            uintptr_t start = (uintptr_t)blob->bytes;
            REQUIRE("I7", start % (blob->slab ? BLOB_ALIGNMENT : os_page_size()) == 0);
            if (blob->slab) REQUIRE("I7", blob->slab->base <= blob->bytes);
            if (blob->slab) REQUIRE("I7", blob->bytes + size <= blob->slab->base + blob->slab->top);
            spans[count++] = (Span){NULL, start, start + size};
        }
        if (!blob->declared && blob->spilled.file) {
            uintptr_t start = (uintptr_t)blob->spilled.offset;
            spans[count++] = (Span){blob->spilled.file, start, start + spill_footprint(blob->size)};
        }
    }
    for (size_t i = 0; i < heap->spill.gaps.count; i++) {
        Gap gap = heap->spill.gaps.items[i];
        REQUIRE("I7", gap.size > 0 && gap.offset + gap.size <= heap->spill.end);
        spans[count++] =
            (Span){heap->spill.file, (uintptr_t)gap.offset, (uintptr_t)(gap.offset + gap.size)};
    }
    qsort(spans, count, sizeof *spans, by_place);
    for (size_t i = 1; i < count; i++)
        REQUIRE("I7", spans[i - 1].file != spans[i].file || spans[i - 1].end <= spans[i].start);
    return NULL;
}

const char *heap_verify(arena_heap *heap) {
    Counts *counts = calloc(heap->table.count + 1, sizeof *counts);
    Span *spans = calloc(2 * heap->table.count + heap->spill.gaps.count + 1, sizeof *spans);
    const char *fault = counts && spans ? check_table(heap) : "no memory for the verifier";
    if (!fault) fault = check_references(heap, counts);
    if (!fault) fault = check_statistics(heap);
    if (!fault) fault = check_overlaps(heap, spans);
    if (!fault) fault = check_index(heap);
    free(counts);
    free(spans);
    return fault;
}
