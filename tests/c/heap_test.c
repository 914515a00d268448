/* Random use of a heap: alone, with each fallible call failing in turn, and from eight threads. */
#include <errno.h>
#include <pthread.h>
#include <time.h>

#include "check.h"

enum { SLOTS = 24, VIEWS = 3, DEPTH = 4, KINDS = 40, LARGEST = 400000, THREADS = 8 };

/* A blob that one user knows of. Its kind gives its size and its bytes. */
typedef struct {
    arena_id id;
    int kind;
    int depth; /* of the checkpoint that holds it for this user, or 0 */
} Slot;

typedef struct {
    arena_heap *heap;
    arena_thread *thread;
    uint64_t random;
    bool is_alone, expects_faults;
    Slot slots[SLOTS];
    arena_view views[VIEWS];
    Slot viewed[VIEWS];
    int64_t checkpoints[DEPTH], checkpoints_made;
    int depth;
    time_t deadline;
} User;

static char patterns[KINDS][LARGEST];

static size_t size_of(int kind) {
    return (size_t[]){0, 70, 5000, 60000, 200000, LARGEST}[kind % 6];
}

static size_t pick(User *user, size_t count) {
    return next_random(&user->random) % count;
}

static bool succeeded(User *user, int64_t result) {
    bool is_fault = result == -ENOMEM || result == -EIO || result == -ENOSPC || result == -EMFILE;
    CHECK(result >= 0 || result == ARENA_STALE || result == ARENA_PINNED ||
          result == ARENA_OVER_BUDGET || (is_fault && user->expects_faults));
    return result >= 0;
}

static arena_id put_through_draft(User *user, int kind) {
    arena_view draft = {0};
    arena_id result = arena_draft(user->heap, size_of(kind), ARENA_TO_FILL, &draft);
    if (result) return result;
    uint64_t hash = arena_hash(draft.bytes, patterns[kind], size_of(kind));
    result = arena_find(user->heap, 1, hash, draft.bytes, size_of(kind));
    if (result >= 0) result = arena_publish(&draft, user->thread, 1, hash, result);
    arena_release(&draft);
    return result;
}

static void put(User *user, Slot *slot) {
    int kind = (int)pick(user, KINDS);
    size_t before = arena_get_stats(user->heap).live_blobs;
    arena_id id = 0;
    if (pick(user, 2)) id = arena_put(user->heap, user->thread, 1, patterns[kind], size_of(kind));
    if (!id) id = put_through_draft(user, kind);
    if (succeeded(user, id))
        *slot = (Slot){id, kind, user->depth};
    else if (user->is_alone)
        CHECK(arena_get_stats(user->heap).live_blobs == before);
}

/* Alone, a user knows that all its slots are live. Others' sweeps spare only speculative holds. */
static void check_slot(User *user, const Slot *slot) {
    if (!slot->id) return;
    char *bytes = aligned_alloc(64, LARGEST); /* which is never made to fail */
    /* Part of it, which starts and ends anywhere in the spill file's blocks. */
    size_t size = size_of(slot->kind), skipped = size ? (size_t)slot->id * 331 % size : 0;
    arena_selection part = {.item = size - skipped - (size - skipped) / 3 * (slot->id % 2)};
    int status = arena_read_blob(user->heap, slot->id, (int64_t)skipped, bytes, &part);
    if (user->is_alone || slot->depth) CHECK(status != ARENA_STALE);
    if (succeeded(user, status))
        CHECK(memcmp(bytes, patterns[slot->kind] + skipped, part.item) == 0);
    free(bytes);
}

static void view(User *user, const Slot *slot) {
    size_t which = pick(user, VIEWS);
    arena_view *view = &user->views[which];
    int kind = user->viewed[which].kind;
    if (view->heap && !view->is_loan)
        CHECK(memcmp(view->bytes, patterns[kind], size_of(kind)) == 0);
    arena_release(view);
    user->viewed[which] = *slot;
    if (succeeded(user,
                  (pick(user, 3) ? arena_view_blob : arena_lend)(user->heap, slot->id, view)) &&
        (!view->is_loan || user->is_alone))
        CHECK(memcmp(view->bytes, patterns[slot->kind], size_of(slot->kind)) == 0);
}

static void close_checkpoint(User *user, bool keep) {
    int64_t checkpoint = user->checkpoints[--user->depth];
    CHECK((keep ? arena_commit : arena_rollback)(user->thread, checkpoint) == 0);
    CHECK(arena_commit(user->thread, checkpoint) == ARENA_NO_CHECKPOINT);
    for (Slot *slot = user->slots; slot < user->slots + SLOTS; slot++)
        if (slot->depth > user->depth) *slot = (Slot){keep ? slot->id : 0, slot->kind, user->depth};
}

static void sweep(User *user) {
    arena_id roots[SLOTS], freed[8];
    uint64_t began = arena_begin_marking(user->heap);
    for (int i = 0; i < SLOTS; i++) roots[i] = user->slots[i].id *= pick(user, 4) > 0;
    CHECK(arena_sweep(user->heap, user->thread, began, roots, SLOTS, &(arena_collection){0}) == 0);
    for (size_t count; (count = arena_freed(user->heap, freed, 8, &(arena_fate){0}));) {
        CHECK(arena_hold(user->heap, user->thread, freed[0]) == ARENA_STALE);
        arena_forget(user->heap, freed[count - 1]);
    }
}

static void take_step(User *user) {
    Slot *slot = &user->slots[pick(user, SLOTS)];
    size_t choice = pick(user, 20);
    if (choice < 10) {
        put(user, slot);
    } else if (choice < 12) {
        check_slot(user, slot);
    } else if (choice < 15) {
        view(user, slot);
    } else if (choice < 16) {
        arena_id operands[] = {slot->id, user->slots[0].id, slot->id, slot->id};
        succeeded(user, arena_declare(user->heap, user->thread, operands, (int)pick(user, 5)));
    } else if (choice < 17) {
        sweep(user);
    } else if (choice < 18 && user->depth < DEPTH) {
        user->checkpoints[user->depth] = ++user->checkpoints_made;
        user->depth += succeeded(user, arena_checkpoint(user->thread, user->checkpoints_made));
    } else if (user->depth) {
        close_checkpoint(user, pick(user, 2));
    }
}

static void leave(User *user) {
    for (int i = 0; i < VIEWS; i++) arena_release(&user->views[i]);
    arena_thread_delete(user->thread);
}

static void check_everything(User *user) {
    long pending = fail_after(0);
    verify(user->heap);
    for (int i = 0; i < SLOTS; i++) check_slot(user, &user->slots[i]);
    fail_after(pending);
}

/* Returns whether the fault, if there is one, was reached. */
static bool run_alone(uint64_t seed, size_t budget, const char *spill_dir, int steps, long fault) {
    fail_after(fault);
    User user = {arena_new(budget, spill_dir), .random = seed, .is_alone = true,
                 .expects_faults = fault > 0};
    if (user.heap) user.thread = arena_thread_new(user.heap);
    for (int step = 0; user.thread && step < steps; step++) {
        long before = fail_after(0);
        fail_after(before);
        take_step(&user);
        long after = fail_after(0);
        fail_after(after);
        if (!fault || (before && !after) || step == steps - 1) check_everything(&user);
    }
    /* The views outlast the heap's owner. */
    if (user.heap) arena_delete(user.heap);
    if (user.thread) leave(&user);
    return fail_after(0) == 0;
}

static void make_patterns(void) {
    for (int kind = 0; kind < KINDS; kind++) fill_pattern(patterns[kind], LARGEST, (uint64_t)kind);
}

static void test_a_hash_is_only_a_hint(void) {
    arena_heap *heap = arena_new(SIZE_MAX, NULL);
    arena_id ids[4];
    for (int i = 0; i < 4; i++) {
        arena_view draft = {0};
        CHECK(arena_draft(heap, 100, ARENA_ZEROED, &draft) == 0);
        draft.bytes[99] = (char)(i % 2);
        ids[i] = arena_publish(&draft, NULL, 1, 7, arena_find(heap, 1, 7, draft.bytes, 100));
        arena_release(&draft);
    }
    CHECK(ids[0] > 0 && ids[0] != ids[1] && ids[0] == ids[2] && ids[1] == ids[3]);
    CHECK(strncmp(arena_verify(heap), "I4", 2) == 0); /* 7 is not their hash */
    arena_delete(heap);
}

void test_heap(const char *spill_dir) {
    make_patterns();
    test_a_hash_is_only_a_hint();
    for (uint64_t seed = 0; seed < 6; seed++) {
        printf("seed %d\n", (int)seed);
        run_alone(seed, seed % 3 ? 3 << 19 : SIZE_MAX, seed % 3 == 1 ? NULL : spill_dir, 300, 0);
    }
}

void test_faults(const char *spill_dir) {
    make_patterns();
    long fault = 1;
    while (run_alone(1, 3 << 19, spill_dir, 160, fault)) fault++;
    printf("%ld calls failed in turn\n", fault - 1);
    CHECK(fault > 50);
}

static void *run_among_others(void *argument) {
    User *user = argument;
    user->thread = arena_thread_new(user->heap);
    while (time(NULL) <= user->deadline) take_step(user);
    leave(user);
    return NULL;
}

void test_threads(const char *spill_dir, int seconds) {
    make_patterns();
    arena_heap *heap = arena_new(5 << 20, spill_dir);
    User users[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        users[i] = (User){heap, .random = (uint64_t)i, .deadline = time(NULL) + seconds};
        CHECK(pthread_create(&threads[i], NULL, run_among_others, &users[i]) == 0);
    }
    for (int i = 0; i < THREADS; i++) {
        verify(heap);
        pthread_join(threads[i], NULL);
    }
    arena_close(heap);
    verify(heap);
    CHECK(arena_get_stats(heap).resident_bytes == 0);
    arena_delete(heap);
}
