/* Depth-first search for a packing within a capacity, from the bottom up.
 *
 * Any packing can be lowered until each buffer rests on another or on offset 0, so only those are
 * tried. Each unplaced buffer has a `least` offset, and the lowest `least` in a section is its
 * floor. A step picks a buffer that lies on the floor of a valley and either places it there or
 * decides that it lies higher. Invariant: a placed buffer is wholly below the `least` of each
 * unplaced buffer that it shares a section with. That alone makes every answer valid; the rest of
 * this file only makes answers come sooner:
 *
 * - In each section, the buffers that cannot start below a height must fit above it.
 * - Where no unplaced buffer crosses from one section to the next, the sides are solved apart.
 * - A dead end leaves a reason: "no packing has each buffer b at or above reason[b]". A step that
 *   raised no buffer to its reason is not to blame, so its other branch is skipped.
 *
 * Grounding and splitting follow Moffitt's MiniMalloc (ASPLOS 2023). */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "pack.h"
#include "util.h"

enum { MAX_DEPTH = 4096 }; /* keeps the C stack within about a MiB */

typedef struct {
    int32_t index, lower, upper, size;
    int32_t least;  /* it goes no lower than this */
    int32_t ground; /* the top of the placed buffers under it; at most `least` */
    int32_t reason; /* why the first branch of this step failed, kept during the second */
} item;

/* The unplaced buffers of one step, by falling `least`, and the sections that they span. */
typedef struct {
    item *items;
    int32_t count, lower, upper;
} group;

/* A run of sections with one floor, between higher ones, and the section to fill next. */
typedef struct {
    int32_t lower, upper, section;
} valley;

typedef struct {
    pack_strategy strategy;
    double deadline;
    uint32_t steps, depth;
    item *stack_end;               /* each step's items lie just after its parent's */
    int32_t *load, *floor, *tally; /* for each section; valid until the next step */
    int32_t *reason;               /* for each buffer */
    int64_t *offsets;
} search;

static pack_status solve(search *s, item *items, int32_t count);

static bool meet(const item *a, const item *b) {
    return a != b && a->lower < b->upper && b->lower < a->upper;
}

static bool covers(const item *it, int32_t section) {
    return it->lower <= section && section < it->upper;
}

/* A step raises few items, so insertion sort does little. */
static group sorted_group(item *items, int32_t count) {
    group g = {items, count, INT32_MAX, 0};
    for (int32_t i = 0; i < count; i++) {
        g.lower = MIN(g.lower, items[i].lower);
        g.upper = MAX(g.upper, items[i].upper);
        if (i == 0 || items[i - 1].least >= items[i].least) continue;
        item raised = items[i];
        int32_t j = i;
        for (; j > 0 && items[j - 1].least < raised.least; j--) items[j] = items[j - 1];
        items[j] = raised;
    }
    return g;
}

/* Finds each section's load and floor. Returns false, with a reason, if one overflows. */
static bool fits(search *s, group g) {
    int32_t *restrict load = s->load, *restrict floor = s->floor;
    double release = (double)s->strategy.reserve / s->strategy.capacity;
    memset(load + g.lower, 0, (size_t)(g.upper - g.lower) * sizeof *load);
    for (int32_t i = 0; i < g.count; i++) {
        item it = g.items[i];
        int32_t heaviest = 0;
        for (int32_t t = it.lower; t < it.upper; t++) {
            load[t] += it.size;
            floor[t] = it.least;
            heaviest = MAX(heaviest, load[t]);
        }
        int32_t room = s->strategy.capacity - heaviest;
        if (it.least <= room) room -= (int32_t)(release * (s->strategy.capacity - it.least));
        if (it.least <= room) continue;

        int32_t section = it.lower;
        while (load[section] != heaviest) section++;
        for (int32_t j = 0; j < g.count; j++)
            s->reason[g.items[j].index] = j <= i && covers(&g.items[j], section) ? room + 1 : 0;
        s->strategy.trouble[section]++;
        s->strategy.dead_ends--;
        return false;
    }
    return true;
}

/* The start of a section that no item crosses into, as near the middle as can be; or 0. */
static int32_t find_cut(search *s, group g) {
    memset(s->tally + g.lower, 0, (size_t)(g.upper - g.lower + 1) * sizeof *s->tally);
    for (int32_t i = 0; i < g.count; i++) {
        s->tally[g.items[i].lower + 1]++;
        s->tally[g.items[i].upper]--;
    }
    int32_t cut = 0, crossing = 0, ends = g.lower + g.upper;
    for (int32_t t = g.lower + 1; t < g.upper; t++) {
        crossing += s->tally[t];
        if (crossing == 0 && abs(2 * t - ends) < abs(2 * cut - ends)) cut = t;
    }
    return cut;
}

/* The side with more trouble goes first: if it fails, the other was not solved in vain. */
static pack_status solve_sides(search *s, group g, int32_t cut) {
    float trouble[2] = {0, 0};
    for (int32_t t = g.lower; t < g.upper; t++)
        trouble[t >= cut] = MAX(trouble[t >= cut], s->strategy.trouble[t]);
    for (int turn = 0; turn < 2; turn++) {
        bool side = turn ^ (trouble[1] > trouble[0]);
        item *next = g.items + g.count;
        int32_t count = 0;
        for (int32_t i = 0; i < g.count; i++)
            if ((g.items[i].lower >= cut) == side) next[count++] = g.items[i];
        pack_status status = solve(s, next, count);
        if (status == PACK_PLACED) continue;
        for (int32_t i = 0; i < g.count; i++)
            if ((g.items[i].lower >= cut) != side) s->reason[g.items[i].index] = 0;
        return status;
    }
    return PACK_PLACED;
}

static valley choose_valley(search *s, group g) {
    const int32_t *floor = s->floor;
    int32_t *choices = s->tally;
    memset(choices + g.lower, 0, (size_t)(g.upper - g.lower + 1) * sizeof *choices);
    for (int32_t i = 0; i < g.count; i++) {
        if (g.items[i].least != floor[g.items[i].lower]) continue;
        choices[g.items[i].lower]++;
        choices[g.items[i].upper]--;
    }
    for (int32_t t = g.lower + 1; t < g.upper; t++) choices[t] += choices[t - 1];

    valley best = {0};
    double best_cost = INFINITY, percent = 100.0 / s->strategy.capacity;
    for (int32_t lower = g.lower, upper; lower < g.upper; lower = upper) {
        for (upper = lower + 1; upper < g.upper && floor[upper] == floor[lower];) upper++;
        if (lower > g.lower && floor[lower - 1] < floor[lower]) continue;
        if (upper < g.upper && floor[upper] < floor[lower]) continue;
        for (int32_t t = lower; t < upper; t++) {
            /* Room to spare counts as choices, since the floor may then stay empty. */
            double spare = (s->strategy.capacity - floor[t] - s->load[t]) * percent;
            double calm = 1.0 / (1 + s->strategy.trouble[t]);
            double cost = s->strategy.lowest_first ? floor[t] + calm / 2
                                                   : (choices[t] - 0.9 + MIN(spare, 3)) * calm;
            if (cost < best_cost) best_cost = cost, best = (valley){lower, upper, t};
        }
    }
    return best;
}

/* 1 if `top` is level with the floor of the section, and towards 0 the further off it is. */
static float levelness(const search *s, int32_t section, int32_t top) {
    return 1 / (1 + 60 * (float)abs(s->floor[section] - top) / (float)s->strategy.capacity);
}

static item *choose_item(search *s, group g) {
    valley v = choose_valley(s, g);
    item *best = NULL;
    float best_score = 0;
    for (item *it = g.items; it < g.items + g.count; it++) {
        bool inside = v.lower <= it->lower && it->upper <= v.upper;
        if (!inside || it->least != s->floor[v.lower]) continue;
        if (!s->strategy.lowest_first && !covers(it, v.section)) continue;
        if (it->ground < it->least) return it; /* it floats: there is only one branch */
        int32_t top = it->least + it->size;
        bool left = it->lower == v.lower, right = it->upper == v.upper;
        float level = 0;
        if (left && v.lower > g.lower) level += levelness(s, v.lower - 1, top);
        if (right && v.upper < g.upper) level += levelness(s, v.upper, top);
        float score = s->strategy.rank[it->index] + s->strategy.for_edge * (float)(left + right) +
                      s->strategy.for_level * level;
        if (!best || score > best_score) best = it, best_score = score;
    }
    return best;
}

/* An item that spans the whole group can be moved under all the others in any packing. */
static item *find_foundation(group g) {
    int32_t lowest = g.items[g.count - 1].least;
    for (int32_t i = g.count - 1; i >= 0 && g.items[i].least == lowest; i--)
        if (g.items[i].lower == g.lower && g.items[i].upper == g.upper) return &g.items[i];
    return NULL;
}

static pack_status place(search *s, group g, const item *chosen) {
    item *next = g.items + g.count;
    int32_t count = 0, top = chosen->least + chosen->size;
    for (const item *it = g.items; it < g.items + g.count; it++) {
        if (it == chosen) continue;
        next[count] = *it;
        if (meet(it, chosen)) {
            next[count].least = MAX(it->least, top);
            next[count].ground = MAX(it->ground, top);
        }
        count++;
    }
    s->offsets[chosen->index] = chosen->least;
    return solve(s, next, count);
}

/* After `place` failed: restates the reason for this step, and tells if the step is to blame. */
static bool blame_placement(search *s, group g, item *chosen) {
    bool to_blame = false;
    s->reason[chosen->index] = 0;
    for (item *it = g.items; it < g.items + g.count; it++) {
        if (s->reason[it->index] > it->least) {
            to_blame = true;
            s->reason[it->index] = chosen->least - it->size + 1; /* too high to go underneath */
        }
        it->reason = s->reason[it->index];
    }
    if (to_blame) s->reason[chosen->index] = chosen->least;
    return to_blame;
}

/* The other branch: the item lies higher, and so rests on one that is not placed yet. */
static pack_status postpone(search *s, group g, const item *chosen) {
    int32_t lowest_start = INT32_MAX, lowest_top = INT32_MAX;
    for (const item *it = g.items; it < g.items + g.count; it++) {
        if (!meet(it, chosen)) continue;
        lowest_start = MIN(lowest_start, it->least);
        lowest_top = MIN(lowest_top, it->least + it->size);
    }
    int32_t top_if_dropped = chosen->ground + chosen->size;
    bool would_drop = lowest_start >= top_if_dropped; /* into a gap that nothing else can use */
    if (would_drop) {
        s->strategy.dead_ends--;
    } else {
        item *next = memcpy(g.items + g.count, g.items, (size_t)g.count * sizeof(item));
        next[chosen - g.items].least = lowest_top;
        pack_status status = solve(s, next, g.count);
        if (status != PACK_INFEASIBLE || s->reason[chosen->index] <= chosen->least) return status;
    }
    int32_t too_high = s->reason[chosen->index];
    for (const item *it = g.items; it < g.items + g.count; it++) {
        int32_t reason = would_drop ? it->reason : MAX(it->reason, s->reason[it->index]);
        int32_t as_support = would_drop ? top_if_dropped : too_high - it->size;
        s->reason[it->index] = meet(it, chosen) ? MAX(reason, as_support) : reason;
    }
    s->reason[chosen->index] = chosen->least;
    return PACK_INFEASIBLE;
}

static pack_status step(search *s, group g) {
    if (!fits(s, g)) return PACK_INFEASIBLE;
    int32_t cut = find_cut(s, g);
    if (cut) return solve_sides(s, g, cut);

    item *foundation = find_foundation(g);
    item *chosen = foundation ? foundation : choose_item(s, g);
    if (foundation || chosen->ground == chosen->least) {
        pack_status status = place(s, g, chosen);
        if (status != PACK_INFEASIBLE || !blame_placement(s, g, chosen) || foundation)
            return status;
    } else {
        for (int32_t i = 0; i < g.count; i++) g.items[i].reason = 0;
    }
    return postpone(s, g, chosen);
}

static pack_status solve(search *s, item *items, int32_t count) {
    if (count <= 0) return PACK_PLACED;
    if (s->strategy.dead_ends < 0 || s->depth == MAX_DEPTH || s->stack_end - items < 2 * count ||
        (++s->steps % 64 == 0 && clock_seconds() > s->deadline))
        return PACK_GAVE_UP;
    s->depth++;
    pack_status status = step(s, sorted_group(items, count));
    s->depth--;
    return status;
}

pack_status pack_search(pack_problem problem, pack_strategy strategy, int64_t *offsets) {
    size_t count = (size_t)problem.count, row = (size_t)problem.sections + 1;
    size_t stack_size = count * MIN(3 * count + 16, (size_t)MAX_DEPTH);
    item *stack = malloc(stack_size * sizeof *stack);
    int32_t *rows = calloc(3 * row + count, sizeof *rows);
    pack_status status = PACK_NO_MEMORY;
    if (stack && rows) {
        search s = {
            .strategy = strategy,
            .deadline = clock_seconds() + strategy.seconds,
            .stack_end = stack + stack_size,
            .load = rows,
            .floor = rows + row,
            .tally = rows + 2 * row,
            .reason = rows + 3 * row,
            .offsets = offsets,
        };
        for (int32_t i = 0; i < problem.count; i++) {
            pack_buffer b = problem.buffers[i];
            stack[i] = (item){i, (int32_t)b.lower, (int32_t)b.upper, (int32_t)b.size, 0, 0, 0};
        }
        status = solve(&s, stack, problem.count);
    }
    free(stack);
    free(rows);
    return status;
}
