/* Greedy packing. Both trees are implicit: the root is node 1, and node i has 2i and 2i + 1. */
#include <stdlib.h>

#include "pack.h"
#include "util.h"

typedef struct {
    int64_t start, end;
} extent;

typedef struct {
    pack_problem problem;
    int64_t *offsets;
    int64_t *latest; /* a tree over the buffers: the greatest `upper` of those placed below */
    extent *taken;   /* the bytes that the neighbours of one buffer hold */
    size_t taken_count;
} placer;

/* A node of a tree over the sections. */
typedef struct {
    int64_t everywhere; /* every section below is filled at least this high */
    int64_t somewhere;  /* and one of them this high */
} skyline;

static size_t leaves_for(int32_t count) {
    size_t leaves = 1;
    while (leaves < (size_t)count) leaves *= 2;
    return leaves;
}

static void find_neighbours(placer *p, pack_buffer buffer, size_t node, size_t first,
                            size_t width) {
    if (p->latest[node] <= buffer.lower || p->problem.buffers[first].lower >= buffer.upper) return;
    if (width == 1) {
        int64_t start = p->offsets[first];
        p->taken[p->taken_count++] = (extent){start, start + p->problem.buffers[first].size};
        return;
    }
    find_neighbours(p, buffer, 2 * node, first, width / 2);
    find_neighbours(p, buffer, 2 * node + 1, first + width / 2, width / 2);
}

static int by_start(const void *left, const void *right) {
    int64_t a = ((const extent *)left)->start, b = ((const extent *)right)->start;
    return (a > b) - (a < b);
}

static int64_t lowest_gap(extent *taken, size_t count, int64_t size) {
    qsort(taken, count, sizeof *taken, by_start);
    int64_t offset = 0;
    for (size_t i = 0; i < count && taken[i].start < offset + size; i++)
        offset = MAX(offset, taken[i].end);
    return offset;
}

/* Raises the buffer's sections to at least `top`, and returns their greatest height before. */
static int64_t raise_to(skyline *tree, pack_buffer buffer, int64_t top, size_t node, int64_t first,
                        int64_t width) {
    if (buffer.upper <= first || first + width <= buffer.lower) return 0;
    int64_t before = tree[node].somewhere;
    tree[node].somewhere = MAX(before, top);
    if (buffer.lower <= first && first + width <= buffer.upper) {
        tree[node].everywhere = MAX(tree[node].everywhere, top);
        return before;
    }
    int64_t left = raise_to(tree, buffer, top, 2 * node, first, width / 2);
    int64_t right = raise_to(tree, buffer, top, 2 * node + 1, first + width / 2, width / 2);
    return MAX(tree[node].everywhere, MAX(left, right));
}

static pack_status stack_the_rest(pack_problem problem, const int32_t *order, int32_t placed,
                                  int64_t *offsets) {
    size_t leaves = leaves_for(problem.sections);
    skyline *tree = calloc(2 * leaves, sizeof *tree);
    if (!tree) return PACK_NO_MEMORY;
    for (int32_t i = 0; i < problem.count; i++) {
        pack_buffer buffer = problem.buffers[order[i]];
        if (i >= placed) offsets[order[i]] = raise_to(tree, buffer, 0, 1, 0, (int64_t)leaves);
        raise_to(tree, buffer, offsets[order[i]] + buffer.size, 1, 0, (int64_t)leaves);
    }
    free(tree);
    return PACK_PLACED;
}

pack_status pack_first_fit(pack_problem problem, const int32_t *order, double seconds,
                           int64_t *offsets) {
    double deadline = clock_seconds() + seconds;
    size_t leaves = leaves_for(problem.count);
    placer p = {problem, offsets, calloc(2 * leaves, sizeof(int64_t)),
                malloc(leaves * sizeof(extent)), 0};
    int32_t placed = 0;
    for (; p.latest && p.taken && placed < problem.count; placed++) {
        if (placed % 16 == 0 && clock_seconds() > deadline) break;
        pack_buffer buffer = problem.buffers[order[placed]];
        p.taken_count = 0;
        find_neighbours(&p, buffer, 1, 0, leaves);
        offsets[order[placed]] = lowest_gap(p.taken, p.taken_count, buffer.size);
        for (size_t node = leaves + (size_t)order[placed]; node > 0; node /= 2)
            p.latest[node] = MAX(p.latest[node], buffer.upper);
    }
    free(p.latest);
    free(p.taken);
    return placed == problem.count ? PACK_PLACED : stack_the_rest(problem, order, placed, offsets);
}
