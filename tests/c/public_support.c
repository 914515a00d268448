/* What the tests of tensor_arena.h share. They look behind it only to run the verifier. */
#include <fcntl.h>
#include <limits.h>
#include <unistd.h>

#include "api/public.h"
#include "check.h"

const DLDataType BYTES = {kDLUInt, 8, 1}, FLOATS = {kDLFloat, 32, 1};

tarena *open_arena(size_t budget, const char *spill_dir) {
    tarena *arena = tarena_open(&(tarena_options){sizeof(tarena_options), budget, spill_dir});
    CHECK(arena);
    return arena;
}

void verify_arena(tarena *arena) {
    long pending = fail_after(0);
    verify(arena->heap);
    fail_after(pending);
}

void close_arena(tarena *arena) {
    verify_arena(arena);
    CHECK(arena->heap->freed.count == 0);
    tarena_close(arena);
}

tarena_stats stats_of(tarena *arena) {
    tarena_stats stats = TARENA_STATS_INIT;
    CHECK(tarena_get_stats(arena, &stats) == TARENA_OK);
    return stats;
}

static char *new_pattern(uint64_t seed, size_t size) {
    char *bytes = aligned_alloc(64, round_up(size + 1, 64)); /* which is never made to fail */
    fill_pattern(bytes, size, seed);
    return bytes;
}

tarena_status try_put(tarena *arena, uint64_t seed, size_t size, tarena_id *id) {
    DLTensor tensor = {new_pattern(seed, size),   {kDLCPU, 0}, 1, BYTES,
                       &(int64_t){(int64_t)size}, NULL,        0};
    tarena_status status = tarena_put(arena, &tensor, id);
    free(tensor.data);
    return status;
}

tarena_id put_pattern(tarena *arena, uint64_t seed, size_t size) {
    tarena_id id;
    CHECK(try_put(arena, seed, size, &id) == TARENA_OK && id);
    return id;
}

DLManagedTensorVersioned *view_of(tarena *arena, tarena_id id) {
    DLManagedTensorVersioned *view;
    CHECK(tarena_view(arena, id, &view) == TARENA_OK);
    return view;
}

bool is_pattern(const void *bytes, uint64_t seed, size_t size) {
    char *expected = new_pattern(seed, size);
    bool equal = memcmp(bytes, expected, size) == 0;
    free(expected);
    return equal;
}

bool holds_pattern(tarena *arena, tarena_id id, uint64_t seed) {
    DLManagedTensorVersioned *view = view_of(arena, id);
    bool equal = is_pattern(view->dl_tensor.data, seed, (size_t)view->dl_tensor.shape[0]);
    view->deleter(view);
    return equal;
}

bool is_stale(tarena *arena, tarena_id id) {
    DLManagedTensorVersioned *view;
    tarena_status status = tarena_view(arena, id, &view);
    if (view) view->deleter(view);
    CHECK(tarena_is_live(arena, id) == (status != TARENA_STALE));
    return status == TARENA_STALE;
}

const char *pattern_file(const char *folder, const char *name, uint64_t seed, size_t size) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    unlink(path);
    char *bytes = new_pattern(seed, size);
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    free(bytes);
    return path;
}

int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < 64; fd++) count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

void on_another_thread(void *(*run)(void *), void *argument, size_t stack_size) {
    pthread_attr_t options;
    pthread_t thread;
    pthread_attr_init(&options);
    if (stack_size) CHECK(pthread_attr_setstacksize(&options, stack_size) == 0);
    CHECK(pthread_create(&thread, &options, run, argument) == 0);
    pthread_join(thread, NULL);
    pthread_attr_destroy(&options);
}
