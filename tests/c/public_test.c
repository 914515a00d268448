/* The promises of tensor_arena.h, one by one. */
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "os/os.h"

enum { KIB = 1 << 10, MIB = 1 << 20 };

static const char *folder;

static tarena_id put_tensor(tarena *arena, void *data, DLDataType dtype, int ndim, int64_t *shape,
                            int64_t *strides) {
    tarena_id id;
    CHECK(tarena_put(arena, &(DLTensor){data, {kDLCPU, 0}, ndim, dtype, shape, strides, 0}, &id) ==
          0);
    return id;
}

static tarena_mark checkpoint(tarena *arena) {
    tarena_mark mark;
    CHECK(tarena_checkpoint(arena, &mark) == TARENA_OK && mark);
    return mark;
}

static void only_equal_dtype_shape_and_bytes_are_uniqued(void) {
    struct {
        DLDataType dtype;
        int ndim;
        int64_t shape[3];
    } types[] = {
        {FLOATS, 1, {6}},
        {FLOATS, 2, {2, 3}},
        {FLOATS, 2, {3, 2}},
        {FLOATS, 3, {1, 2, 3}},
        {FLOATS, 2, {2, 2}},
        {FLOATS, 0, {0}},
        {FLOATS, 1, {1}},
        {FLOATS, 1, {0}},
        {FLOATS, 2, {0, 5}},
        {FLOATS, 2, {0, 6}},
        {{kDLInt, 32, 1}, 1, {6}},
        {{kDLFloat, 32, 2}, 1, {3}},
        {{kDLFloat, 64, 1}, 1, {3}},
        {{kDLInt, 4, 1}, 1, {5}},
        {{kDLInt, 4, 1}, 1, {6}},
        {{kDLInt, 4, 2}, 1, {3}},
    };
    enum { COUNT = sizeof types / sizeof *types };
    float data[6] = {1, 2, 3, 4, 5, 6};
    tarena *arena = tarena_open(NULL);
    tarena_id ids[2 * COUNT];
    for (size_t i = 0; i < 2 * COUNT; i++) {
        __typeof__(*types) type = types[i % COUNT];
        ids[i] = put_tensor(arena, data, type.dtype, type.ndim, type.shape, NULL);
        CHECK(ids[i] == ids[i % COUNT]);
        DLManagedTensorVersioned *view = view_of(arena, ids[i]);
        DLTensor seen = view->dl_tensor;
        CHECK(view->version.major == 1 && view->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
        CHECK(seen.device.device_type == kDLCPU && (uintptr_t)seen.data % 64 == 0 &&
              !seen.byte_offset);
        CHECK(seen.ndim == type.ndim && memcmp(&seen.dtype, &type.dtype, sizeof type.dtype) == 0);
        int64_t count = 1;
        for (int axis = seen.ndim; axis--; count *= seen.shape[axis])
            CHECK(seen.shape[axis] == type.shape[axis] && seen.strides[axis] == count);
        CHECK(memcmp(seen.data, data, (size_t)count * seen.dtype.bits * seen.dtype.lanes / 8) == 0);
        view->deleter(view);
    }
    CHECK(stats_of(arena).live_tensors == COUNT);
    close_arena(arena);
}

static void strides_and_offsets_give_the_row_major_tensor(void) {
    float grid[] = {0, 1, 2, 3, 4, 5};
    struct {
        int64_t first, strides[2];
        float expected[4];
    } cases[] = {
        {0, {1, 3}, {0, 3, 1, 4}}, {1, {3, 1}, {1, 2, 4, 5}}, {5, {-3, -2}, {5, 3, 2, 0}},
        {2, {0, 1}, {2, 3, 2, 3}}, {2, {2, 1}, {2, 3, 4, 5}},
    };
    tarena *arena = tarena_open(NULL);
    int64_t shape[] = {2, 2};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        DLTensor tensor = {
            grid, {kDLCPU, 0}, 2, FLOATS, shape, cases[i].strides, 4 * (uint64_t)cases[i].first};
        tarena_id id;
        CHECK(tarena_put(arena, &tensor, &id) == TARENA_OK);
        CHECK(id == put_tensor(arena, cases[i].expected, FLOATS, 2, shape, NULL));
    }
    /* The stride of an axis of length 1 means nothing, and producers put anything there. */
    CHECK(put_tensor(arena, grid, FLOATS, 2, (int64_t[]){1, 3}, (int64_t[]){INT64_MIN, 2}) ==
          put_tensor(arena, (float[]){0, 2, 4}, FLOATS, 2, (int64_t[]){1, 3}, NULL));
    close_arena(arena);
}

static int fill_with_seed(void *seed, const DLTensor *out) {
    const char *bytes = out->data;
    for (int64_t i = 0; i < out->shape[0]; i++) CHECK(bytes[i] == 0);
    if (seed) fill_pattern(out->data, (size_t)out->shape[0], *(uint64_t *)seed);
    return seed ? 0 : 7;
}

static void a_built_tensor_starts_as_zeros_and_is_uniqued(void) {
    tarena *arena = tarena_open(NULL);
    for (int64_t size = 100; size < 2 * MIB; size *= 100) {
        tarena_id id;
        for (int again = 0; again < 3; again++)
            CHECK(tarena_build(arena, BYTES, 1, &size, fill_with_seed, &(uint64_t){1}, &id) == 0);
        CHECK(id == put_pattern(arena, 1, (size_t)size));
        CHECK(tarena_build(arena, BYTES, 1, &size, fill_with_seed, NULL, &id) == TARENA_CANCELLED);
        CHECK(id == 0 && strstr(tarena_last_error(), "returned 7"));
    }
    CHECK(stats_of(arena).live_tensors == 3 && stats_of(arena).pinned_bytes == 0);
    close_arena(arena);
}

static void gc_compacts_around_views_which_outlive_everything(void) {
    enum { COUNT = 2000 };
    static tarena_id ids[COUNT], roots[COUNT / 10 + 1];
    tarena *arena = tarena_open(NULL), *other = tarena_open(NULL);
    for (int i = 0; i < COUNT; i++) ids[i] = put_pattern(arena, (uint64_t)i, 3 * KIB);
    for (int i = 0; i < COUNT; i += 10) roots[i / 10] = ids[i];
    roots[COUNT / 10] = put_pattern(other, 1, 3 * KIB);
    DLManagedTensorVersioned *view = view_of(arena, ids[1001]);

    CHECK(tarena_gc(arena, roots, COUNT / 10 + 1) == TARENA_OK);
    tarena_stats stats = stats_of(arena);
    CHECK(stats.live_tensors == COUNT / 10 && stats.resident_bytes < stats.live_bytes * 3 / 2);
    for (int i = 0; i < COUNT; i++)
        CHECK(i % 10 ? is_stale(arena, ids[i]) : holds_pattern(arena, ids[i], (uint64_t)i));
    CHECK(is_stale(other, ids[0]) && is_stale(arena, 0) && is_stale(arena, UINT64_MAX));
    CHECK(put_pattern(arena, 1001, 3 * KIB) != ids[1001]);

    close_arena(arena);
    close_arena(other);
    CHECK(view->dl_tensor.shape[0] == 3 * KIB && is_pattern(view->dl_tensor.data, 1001, 3 * KIB));
    view->deleter(view);
}

typedef struct {
    tarena *arena;
    tarena_id root, newcomer;
    int result;
} Tracing;

static int trace_and_put(void *user, tarena_roots *roots) {
    Tracing *tracing = user;
    tarena_keep(roots, tracing->root);
    tracing->newcomer = put_pattern(tracing->arena, 3, 10);
    return tracing->result;
}

static void a_tracer_may_use_the_arena_or_give_up(void) {
    tarena *arena = tarena_open(NULL);
    Tracing tracing = {arena, put_pattern(arena, 1, 10), .result = -1};
    tarena_id garbage = put_pattern(arena, 2, 10);
    CHECK(tarena_gc_traced(arena, trace_and_put, &tracing) == TARENA_CANCELLED);
    CHECK(holds_pattern(arena, garbage, 2));
    tracing.result = 0;
    CHECK(tarena_gc_traced(arena, trace_and_put, &tracing) == TARENA_OK &&
          is_stale(arena, garbage));
    CHECK(holds_pattern(arena, tracing.root, 1) && holds_pattern(arena, tracing.newcomer, 3));
    close_arena(arena);
}

static void rollback_restores_and_confines_gc(void) {
    tarena *arena = tarena_open(NULL);
    tarena_id older = put_pattern(arena, 1, 100);
    tarena_mark outer = checkpoint(arena);
    tarena_id between = put_pattern(arena, 2, 100);
    tarena_mark inner = checkpoint(arena);
    tarena_id kept = put_pattern(arena, 3, MIB), garbage = put_pattern(arena, 4, 100);
    CHECK(put_pattern(arena, 1, 100) == older);

    CHECK(tarena_gc(arena, &kept, 1) == TARENA_OK && is_stale(arena, garbage));
    CHECK(tarena_commit(arena, inner) == TARENA_OK && holds_pattern(arena, kept, 3));
    CHECK(holds_pattern(arena, between, 2));
    CHECK(tarena_rollback(arena, outer) == TARENA_OK);
    CHECK(is_stale(arena, between) && is_stale(arena, kept) && holds_pattern(arena, older, 1));
    checkpoint(arena); /* close takes it along */
    close_arena(arena);
}

typedef struct {
    tarena *arena;
    tarena_mark mark;
    tarena_id id;
} Errand;

static void *collect_and_speculate(void *argument) {
    Errand *errand = argument;
    CHECK(*tarena_last_error() == 0);
    CHECK(tarena_gc(errand->arena, NULL, 0) == TARENA_OK);
    CHECK(tarena_rollback(errand->arena, errand->mark) == TARENA_NO_CHECKPOINT);
    checkpoint(errand->arena);
    CHECK(tarena_commit(errand->arena, errand->mark) == TARENA_NO_CHECKPOINT);
    errand->id = put_pattern(errand->arena, 2, 100);
    return NULL;
}

static void checkpoints_belong_to_a_thread_whose_exit_commits_them(void) {
    tarena *arena = tarena_open(NULL);
    Errand errand = {arena, checkpoint(arena), 0};
    tarena_id mine = put_pattern(arena, 1, 100);
    on_another_thread(collect_and_speculate, &errand, 0);
    CHECK(holds_pattern(arena, mine, 1));
    CHECK(tarena_rollback(arena, errand.mark) == TARENA_OK && holds_pattern(arena, errand.id, 2));
    CHECK(tarena_gc(arena, NULL, 0) == TARENA_OK && is_stale(arena, errand.id));
    close_arena(arena);
}

static void *fork_and_collect(void *argument) {
    Errand *errand = argument;
    pid_t child = fork();
    if (!child) {
        bool reads = holds_pattern(errand->arena, errand->id, 0);
        tarena_gc(errand->arena, NULL, 0);
        bool frees = stats_of(errand->arena).live_tensors == 0;
        for (uint64_t seed = 100; seed < 108; seed++) put_pattern(errand->arena, seed, MIB);
        _exit(!(reads && frees));
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    return NULL;
}

static void a_forked_child_has_an_arena_of_its_own(void) {
    tarena *arena = open_arena(2 * MIB, folder);
    checkpoint(arena);
    tarena_id ids[6];
    for (uint64_t i = 0; i < 6; i++) ids[i] = put_pattern(arena, i, MIB);
    on_another_thread(fork_and_collect, &(Errand){arena, 0, ids[0]}, 0);
    for (uint64_t i = 0; i < 6; i++) CHECK(holds_pattern(arena, ids[i], i));
    close_arena(arena);
}

static void put_spills_and_spilled_tensors_stay_uniqued(void) {
    for (size_t size = 5 * KIB + 1; size < MIB; size *= 100) {
        tarena *arena = open_arena(MIB, folder);
        tarena_id first = put_pattern(arena, 0, size);
        for (uint64_t seed = 1; seed < 3 * MIB / size; seed++) put_pattern(arena, seed, size);
        CHECK(stats_of(arena).spilled_bytes > MIB && stats_of(arena).peak_resident_bytes <= MIB);
        CHECK(put_pattern(arena, 0, size) == first && holds_pattern(arena, first, 0));
        close_arena(arena);
    }
}

static void a_full_budget_says_why_and_still_finds_equal_tensors(void) {
    tarena *arena = open_arena(MIB, NULL);
    tarena_id whole = put_pattern(arena, 1, MIB), id;
    CHECK(try_put(arena, 2, 10, &id) == TARENA_OVER_BUDGET &&
          strstr(tarena_last_error(), "spill_dir"));
    CHECK(put_pattern(arena, 1, MIB) == whole);
    CHECK(tarena_gc(arena, NULL, 0) == TARENA_OK &&
          holds_pattern(arena, put_pattern(arena, 2, 10), 2));
    close_arena(arena);
}

static void a_spill_that_the_disk_lost_is_an_error(void) {
    int spill = dup(0); /* the lowest free number, which the spill file gets next */
    close(spill);
    tarena *arena = open_arena(MIB, folder);
    tarena_id lost = put_pattern(arena, 1, MIB), id = put_pattern(arena, 2, MIB);
    CHECK(pwrite(spill, "rot", 3, MIB / 2) == 3);
    DLManagedTensorVersioned *view;
    CHECK(tarena_view(arena, lost, &view) == TARENA_IO_ERROR &&
          strstr(tarena_last_error(), "lost"));
    CHECK(holds_pattern(arena, id, 2) && tarena_gc(arena, &id, 1) == TARENA_OK);
    CHECK(holds_pattern(arena, put_pattern(arena, 1, MIB), 1));
    close_arena(arena);
}

static tarena_id map_floats(tarena *arena, const char *path, uint64_t offset, int64_t count) {
    tarena_id id;
    CHECK(tarena_map_file(arena, FLOATS, 1, &count, path, offset, &id) == TARENA_OK);
    return id;
}

static void mapped_tensors_share_a_file_that_views_keep_open(void) {
    static char bytes[100 * KIB];
    fill_pattern(bytes, sizeof bytes, 1);
    const char *path = pattern_file(folder, "weights", 1, sizeof bytes);
    tarena *arena = tarena_open(NULL);
    map_floats(arena, path, 0, 1); /* opens the process's queue of events */
    CHECK(tarena_gc(arena, NULL, 0) == TARENA_OK);
    int descriptors = open_descriptors();
    uint64_t offsets[] = {0, 70004, 4097, sizeof bytes};
    tarena_id ids[4];
    DLManagedTensorVersioned *views[4];
    for (int i = 0; i < 4; i++) ids[i] = map_floats(arena, path, offsets[i], i < 3 ? 5000 : 0);
    CHECK(unlink(path) == 0 && open_descriptors() == descriptors + 1);
    for (int i = 0; i < 4; i++) views[i] = view_of(arena, ids[i]);
    /* With a lease, only the misaligned one is a copy. */
    CHECK(stats_of(arena).pinned_bytes == (OS_LINUX ? 20000 : 60000));
    close_arena(arena);
    for (int i = 0; i < 4; i++) {
        DLTensor seen = views[i]->dl_tensor;
        CHECK((uintptr_t)seen.data % 4 == 0 && seen.shape[0] == (i < 3 ? 5000 : 0));
        CHECK(memcmp(seen.data, bytes + offsets[i], 4 * (size_t)seen.shape[0]) == 0);
        views[i]->deleter(views[i]);
    }
    CHECK(open_descriptors() == descriptors);
}

static void a_mapped_file_that_changed_is_refused(void) {
    const char *path = pattern_file(folder, "weights", 1, 64 * KIB);
    tarena *arena = tarena_open(NULL);
    DLManagedTensorVersioned *view;
    tarena_id touched = map_floats(arena, path, 0, 100);
    CHECK(utimensat(AT_FDCWD, path, (struct timespec[]){{1, 0}, {1, 0}}, 0) == 0);
    CHECK(tarena_view(arena, touched, &view) == TARENA_BAD_FILE &&
          strstr(tarena_last_error(), "rewritten"));
    tarena_id cut[] = {map_floats(arena, path, 0, 8000), map_floats(arena, path, 1, 8000)};
    CHECK(!is_stale(arena, cut[0]) && truncate(path, 100) == 0);
    for (int i = 0; i < 2; i++)
        CHECK(tarena_view(arena, cut[i], &view) == TARENA_BAD_FILE &&
              strstr(tarena_last_error(), "cut short"));
    close_arena(arena);
}

static void views_keep_their_bytes_when_their_file_is_overwritten(void) {
    static char bytes[MIB];
    fill_pattern(bytes, sizeof bytes, 1);
    for (int is_open_for_writing = 0; is_open_for_writing < 2; is_open_for_writing++) {
        const char *path = pattern_file(folder, "weights", 1, sizeof bytes);
        int writer = is_open_for_writing ? open(path, O_WRONLY) : -1;
        tarena *arena = tarena_open(NULL), *other = tarena_open(NULL);
        DLManagedTensorVersioned *view = view_of(arena, map_floats(arena, path, 4, 200000));
        DLManagedTensorVersioned *twin = view_of(other, map_floats(other, path, 4, 200000));
        CHECK(stats_of(arena).resident_bytes == 0 && truncate(path, 0) == 0);
        twin->deleter(twin); /* its lock shows a sanitizer the order that the lease gave */
        close_arena(other);
        CHECK(memcmp(view->dl_tensor.data, bytes + 4, 800000) == 0);
        view->deleter(view);
        close_arena(arena);
        if (is_open_for_writing) close(writer);
    }
}

static void many_shapes_come_and_go(void) {
    tarena *arena = tarena_open(NULL);
    for (int64_t length = 0; length < 3000; length++)
        put_tensor(arena, NULL, FLOATS, 2, (int64_t[]){0, length}, NULL);
    tarena_id kept = put_tensor(arena, NULL, FLOATS, 2, (int64_t[]){0, 77}, NULL);
    CHECK(stats_of(arena).live_tensors == 3000 && tarena_gc(arena, &kept, 1) == TARENA_OK);
    CHECK(put_tensor(arena, NULL, FLOATS, 2, (int64_t[]){0, 77}, NULL) == kept);
    close_arena(arena);
}

static void large_and_deep_transposes_are_right(void) {
    enum { SIDE = 512, RANK = 18 };
    static uint32_t from[SIDE * SIDE];
    for (uint32_t i = 0; i < SIDE * SIDE; i++) from[i] = i;
    int64_t twos[RANK], reversed[RANK];
    for (int axis = 0; axis < RANK; axis++) twos[axis] = 2, reversed[axis] = 1 << axis;
    tarena *arena = tarena_open(NULL);
    DLManagedTensorVersioned *views[] = {
        view_of(arena,
                put_tensor(arena, from, FLOATS, 2, (int64_t[]){SIDE, SIDE}, (int64_t[]){1, SIDE})),
        view_of(arena, put_tensor(arena, from, FLOATS, RANK, twos, reversed)),
    };
    const uint32_t *transposed = views[0]->dl_tensor.data, *bit_reversed = views[1]->dl_tensor.data;
    for (uint32_t i = 0; i < SIDE * SIDE; i++) {
        CHECK(transposed[i] == i % SIDE * SIDE + i / SIDE);
        CHECK(bit_reversed[bit_reversed[i]] == i && bit_reversed[i] % 2 == i >> (RANK - 1));
    }
    for (int i = 0; i < 2; i++) views[i]->deleter(views[i]);
    close_arena(arena);
}

static int fill_with_pattern(void *seed, const DLTensor *out) {
    fill_pattern(out->data, (size_t)out->shape[0], *(uint64_t *)seed);
    return 0;
}

static void a_tensor_that_two_threads_store_is_whole_and_uniqued(void) {
    enum { SIZE = 8 * MIB + 77 };
    tarena *arena = tarena_open(NULL);
    tarena_id id = put_pattern(arena, 1, SIZE), built;
    CHECK(holds_pattern(arena, id, 1));
    CHECK(tarena_build(arena, BYTES, 1, &(int64_t){SIZE}, fill_with_pattern, &(uint64_t){1},
                       &built) == TARENA_OK);
    CHECK(built == id);
    close_arena(arena); /* whose verifier hashes on one thread */
}

static void *keep_promises(void *scratch_folder) {
    folder = scratch_folder;
    only_equal_dtype_shape_and_bytes_are_uniqued();
    strides_and_offsets_give_the_row_major_tensor();
    large_and_deep_transposes_are_right();
    a_built_tensor_starts_as_zeros_and_is_uniqued();
    a_tensor_that_two_threads_store_is_whole_and_uniqued();
    views_keep_their_bytes_when_their_file_is_overwritten();
    many_shapes_come_and_go();
    gc_compacts_around_views_which_outlive_everything();
    a_tracer_may_use_the_arena_or_give_up();
    rollback_restores_and_confines_gc();
    checkpoints_belong_to_a_thread_whose_exit_commits_them();
    a_forked_child_has_an_arena_of_its_own();
    put_spills_and_spilled_tensors_stay_uniqued();
    a_full_budget_says_why_and_still_finds_equal_tensors();
    a_spill_that_the_disk_lost_is_an_error();
    mapped_tensors_share_a_file_that_views_keep_open();
    a_mapped_file_that_changed_is_refused();
    return NULL;
}

void test_public(const char *scratch_folder) {
    keep_promises((void *)scratch_folder);
}

void test_small_stack(const char *scratch_folder) {
    size_t least = PTHREAD_STACK_MIN;
    on_another_thread(keep_promises, (void *)scratch_folder, least > 32 * KIB ? least : 32 * KIB);
}
