/* Bad arguments give a status and a message, and change nothing. */
#include <sys/stat.h>
#include <unistd.h>

#include "check.h"

#define REFUSED(call, status, words) CHECK((call) == (status) && strstr(tarena_last_error(), words))

static int do_not_fill(void *user, const DLTensor *out) {
    (void)user, (void)out;
    abort();
}

static int do_not_trace(void *user, tarena_roots *roots) {
    (void)user, (void)roots;
    abort();
}

static void null_arguments(tarena *arena, const char *path) {
    DLTensor scalar = {&(float){1}, {kDLCPU, 0}, 0, FLOATS, NULL, NULL, 0};
    DLManagedTensorVersioned *view = &(DLManagedTensorVersioned){0};
    tarena_id id = 1;
    tarena_mark mark = 1;
    REFUSED(tarena_put(NULL, &scalar, &id), TARENA_INVALID, "tarena_put: `arena` is NULL");
    REFUSED(tarena_put(arena, NULL, &id), TARENA_INVALID, "`tensor`");
    REFUSED(tarena_put(arena, &scalar, NULL), TARENA_INVALID, "`id`");
    REFUSED(tarena_build(NULL, FLOATS, 0, NULL, do_not_fill, NULL, &id), TARENA_INVALID, "`arena`");
    REFUSED(tarena_build(arena, FLOATS, 0, NULL, NULL, NULL, &id), TARENA_INVALID, "`fill`");
    REFUSED(tarena_build(arena, FLOATS, 0, NULL, do_not_fill, NULL, NULL), TARENA_INVALID, "`id`");
    REFUSED(tarena_map_file(NULL, FLOATS, 0, NULL, path, 0, &id), TARENA_INVALID, "`arena`");
    REFUSED(tarena_map_file(arena, FLOATS, 0, NULL, NULL, 0, &id), TARENA_INVALID, "`path`");
    REFUSED(tarena_map_file(arena, FLOATS, 0, NULL, path, 0, NULL), TARENA_INVALID, "`id`");
    REFUSED(tarena_view(NULL, 1, &view), TARENA_INVALID, "`arena`");
    REFUSED(tarena_view(arena, 1, NULL), TARENA_INVALID, "`view`");
    REFUSED(tarena_gc(NULL, NULL, 0), TARENA_INVALID, "`arena`");
    REFUSED(tarena_gc(arena, NULL, 1), TARENA_INVALID, "`roots`");
    REFUSED(tarena_gc(arena, &id, SIZE_MAX), TARENA_INVALID, "overflows");
    REFUSED(tarena_gc_traced(NULL, do_not_trace, NULL), TARENA_INVALID, "`arena`");
    REFUSED(tarena_gc_traced(arena, NULL, NULL), TARENA_INVALID, "`trace`");
    REFUSED(tarena_keep(NULL, 1), TARENA_INVALID, "`roots`");
    REFUSED(tarena_checkpoint(NULL, &mark), TARENA_INVALID, "`arena`");
    REFUSED(tarena_checkpoint(arena, NULL), TARENA_INVALID, "`mark`");
    REFUSED(tarena_commit(NULL, 1), TARENA_INVALID, "`arena`");
    REFUSED(tarena_rollback(NULL, 1), TARENA_INVALID, "`arena`");
    REFUSED(tarena_get_stats(NULL, &(tarena_stats)TARENA_STATS_INIT), TARENA_INVALID, "`arena`");
    REFUSED(tarena_get_stats(arena, NULL), TARENA_INVALID, "`stats`");
    CHECK(!id && !view && !mark && !tarena_is_live(NULL, 1));
    tarena_close(NULL);
}

static void malformed_types(tarena *arena, const char *path) {
    const int64_t huge = (int64_t)1 << 32;
    struct {
        DLDataType dtype;
        int ndim;
        int64_t *shape;
        const char *words;
    } cases[] = {
        {{kDLFloat, 0, 1}, 0, NULL, "0 bits"},
        {{kDLFloat, 32, 0}, 0, NULL, "0 lanes"},
        {FLOATS, -1, NULL, "ndim is -1"},
        {FLOATS, 65, (int64_t[65]){0}, "ndim is 65"},
        {FLOATS, 1, NULL, "`shape` is NULL"},
        {FLOATS, 2, (int64_t[]){0, -1}, "length -1"},
        {FLOATS, 2, (int64_t[]){huge, huge}, "overflows"},
        {FLOATS, 1, (int64_t[]){INT64_MAX / 4 + 1}, "overflows"},
        {FLOATS, 3, (int64_t[]){0, huge, huge}, "overflows"},
        {{kDLInt, 4, 1}, 1, (int64_t[]){INT64_MAX}, "overflows"},
    };
    tarena_id id;
    for (__typeof__(*cases) *it = cases; it < cases + sizeof cases / sizeof *cases; it++) {
        DLTensor tensor = {&id, {kDLCPU, 0}, it->ndim, it->dtype, it->shape, NULL, 0};
        REFUSED(tarena_put(arena, &tensor, &id), TARENA_INVALID, it->words);
        REFUSED(tarena_build(arena, it->dtype, it->ndim, it->shape, do_not_fill, NULL, &id),
                TARENA_INVALID, it->words);
        REFUSED(tarena_map_file(arena, it->dtype, it->ndim, it->shape, path, 0, &id),
                TARENA_INVALID, it->words);
    }
}

static void malformed_tensors(tarena *arena) {
    const DLTensor good = {(float[4]){0}, {kDLCPU, 0}, 2, FLOATS, (int64_t[]){2, 2}, NULL, 0};
    DLTensor bad[] = {good, good, good, good, good, good, good};
    tarena_id id;
    bad[0].data = NULL;
    REFUSED(tarena_put(arena, &bad[0], &id), TARENA_INVALID, "`data` is NULL");
    bad[1].device.device_type = kDLCUDA;
    REFUSED(tarena_put(arena, &bad[1], &id), TARENA_INVALID, "device_type is 2");
    bad[2].byte_offset = UINT64_MAX - 8;
    REFUSED(tarena_put(arena, &bad[2], &id), TARENA_INVALID, "byte_offset");
    bad[3].strides = (int64_t[]){INT64_MIN, 1};
    REFUSED(tarena_put(arena, &bad[3], &id), TARENA_INVALID, "strides overflow");
    bad[4].strides = (int64_t[]){INT64_MAX / 9, INT64_MAX / 9};
    REFUSED(tarena_put(arena, &bad[4], &id), TARENA_INVALID, "strides overflow");
    bad[5].dtype.bits = 4;
    bad[5].strides = (int64_t[]){1, 2};
    REFUSED(tarena_put(arena, &bad[5], &id), TARENA_INVALID, "packed");

    /* A size that no machine has is refused before a byte of it is read. */
    bad[6].shape = (int64_t[]){(int64_t)1 << 30, (int64_t)1 << 30};
    REFUSED(tarena_put(arena, &bad[6], &id), TARENA_NO_MEMORY, "4611686018427387904 bytes");
    tarena *tight = open_arena(1 << 20, NULL);
    REFUSED(tarena_put(tight, &bad[6], &id), TARENA_OVER_BUDGET, "budget of 1048576");
    close_arena(tight);
}

static void unfit_files(tarena *arena, const char *folder, const char *path) {
    int64_t ten = 10;
    tarena_id id;
    REFUSED(tarena_map_file(arena, FLOATS, 1, &ten, path, 61, &id), TARENA_BAD_FILE,
            "has only 100");
    REFUSED(tarena_map_file(arena, FLOATS, 1, &ten, path, UINT64_MAX - 8, &id), TARENA_BAD_FILE,
            "has only 100");
    REFUSED(tarena_map_file(arena, FLOATS, 1, &ten, folder, 0, &id), TARENA_BAD_FILE, "regular");
    CHECK(unlink(path) == 0 && mkfifo(path, 0600) == 0);
    REFUSED(tarena_map_file(arena, FLOATS, 1, &ten, path, 0, &id), TARENA_BAD_FILE, "regular");
    REFUSED(tarena_open(&(tarena_options){sizeof(tarena_options), 0, path}), NULL,
            "Not a directory");
    CHECK(unlink(path) == 0);
    REFUSED(tarena_map_file(arena, FLOATS, 1, &ten, path, 0, &id), TARENA_IO_ERROR, "No such file");
    REFUSED(tarena_open(&(tarena_options){sizeof(tarena_options), 0, path}), NULL, "No such file");
}

static void closed_and_foreign_marks(tarena *arena) {
    tarena *other = tarena_open(NULL);
    tarena_mark outer, foreign, inner;
    REFUSED(tarena_commit(arena, 1), TARENA_NO_CHECKPOINT, "is closed");
    CHECK(!tarena_checkpoint(arena, &outer) && !tarena_checkpoint(other, &foreign) &&
          !tarena_checkpoint(arena, &inner));
    tarena_mark wrong[] = {0, foreign, inner + 1, UINT64_MAX};
    for (int i = 0; i < 4; i++)
        REFUSED(tarena_rollback(arena, wrong[i]), TARENA_NO_CHECKPOINT, "another thread or arena");
    CHECK(tarena_commit(arena, outer) == TARENA_OK);
    REFUSED(tarena_rollback(arena, inner), TARENA_NO_CHECKPOINT, "is closed");
    REFUSED(tarena_commit(arena, outer), TARENA_NO_CHECKPOINT, "is closed");
    CHECK(tarena_rollback(other, foreign) == TARENA_OK);
    close_arena(other);
}

static void structs_of_older_and_newer_callers(tarena *arena) {
    REFUSED(tarena_open(&(tarena_options){0}), NULL, "TARENA_OPTIONS_INIT");
    REFUSED(tarena_get_stats(arena, &(tarena_stats){0}), TARENA_INVALID, "TARENA_STATS_INIT");

    close_arena(tarena_open(&(tarena_options){offsetof(tarena_options, spill_dir), 0, "unread"}));
    struct {
        tarena_options known;
        size_t later;
    } options = {{.size = sizeof options}, 0};
    close_arena(tarena_open(&options.known));
    options.later = 1;
    REFUSED(tarena_open(&options.known), NULL, "does not have");

    tarena_stats older = {.size = offsetof(tarena_stats, live_bytes), .live_bytes = 77};
    CHECK(tarena_get_stats(arena, &older) == 0 && older.live_tensors == 1 &&
          older.live_bytes == 77);
    tarena_stats newer[2] = {{.size = sizeof newer}};
    CHECK(tarena_get_stats(arena, newer) == 0 && newer->size == sizeof *newer);
}

void test_refusals(const char *folder) {
    int descriptors = open_descriptors();
    tarena *arena = tarena_open(NULL);
    tarena_id bystander = put_pattern(arena, 1, 100);
    const char *path = pattern_file(folder, "short", 1, 100);
    null_arguments(arena, path);
    malformed_types(arena, path);
    malformed_tensors(arena);
    unfit_files(arena, folder, path);
    closed_and_foreign_marks(arena);
    structs_of_older_and_newer_callers(arena);
    CHECK(stats_of(arena).live_tensors == 1 && holds_pattern(arena, bystander, 1));
    CHECK(open_descriptors() == descriptors && tarena_version() == TARENA_VERSION);
    close_arena(arena);
}
