#include "kernels/loops.h"

static int64_t step(arena_axis axis, LoopOrder order) {
    return order == IN_SOURCE_ORDER ? axis.from : axis.to;
}

static void insert_sorted(Loops *loops, arena_axis axis, LoopOrder order) {
    if (step(axis, order) < 0) {
        loops->from += (axis.count - 1) * axis.from;
        loops->to += (axis.count - 1) * axis.to;
        axis = (arena_axis){axis.count, -axis.from, -axis.to};
    }
    int at = loops->rank++;
    for (; at && step(loops->axes[at - 1], order) < step(axis, order); at--)
        loops->axes[at] = loops->axes[at - 1];
    loops->axes[at] = axis;
}

static void merge_neighbours(Loops *loops) {
    int kept = 0;
    for (int i = 0; i < loops->rank; i++) {
        arena_axis axis = loops->axes[i];
        if (kept && loops->axes[kept - 1].from == axis.count * axis.from &&
            loops->axes[kept - 1].to == axis.count * axis.to)
            axis.count *= loops->axes[--kept].count;
        loops->axes[kept++] = axis;
    }
    if (kept && loops->axes[kept - 1].from == loops->item &&
        loops->axes[kept - 1].to == loops->item)
        loops->item *= loops->axes[--kept].count;
    loops->rank = kept;
}

bool loops_simplify(Loops *loops, size_t item, const arena_axis *axes, int rank, LoopOrder order) {
    loops->from = loops->to = loops->rank = 0;
    loops->item = (int64_t)item;
    for (int i = 0; i < rank; i++) {
        if (axes[i].count == 0) return false;
        if (axes[i].count > 1) insert_sorted(loops, axes[i], order);
    }
    merge_neighbours(loops);
    return item > 0;
}
