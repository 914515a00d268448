/* Every instruction set gives the reference's bits, on random problems and on any threads.
 * Each array has exactly its size, so that a sanitizer sees any read past it. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "linear/dense.h"
#include "linear/scalars.h"

enum { MOST_THREADS = 5, MOST_ARRAYS = 32 };

static uint64_t state;
static void *arrays[MOST_ARRAYS];
static int array_count;

static int64_t below(int64_t end) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int64_t)(state >> 33) % end;
}

static void *allocate(int64_t size) {
    return arrays[array_count++] = malloc((size_t)size);
}

static void *random_bytes(int64_t count) {
    uint8_t *bytes = allocate(count);
    const bool is_extreme = !below(4); /* where sums of 16 bits would overflow */
    for (int64_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)(is_extreme ? -(i / 512 % 2) : below(256));
    return bytes;
}

static void *random_floats(arena_format format, int64_t count) {
    void *items = allocate(count * bits_of(format) / 8);
    for (int64_t i = 0; i < count; i++) {
        const float value = (float)(below(20001) - 10000) / 9973;
        if (format == ARENA_BFLOAT16)
            ((uint16_t *)items)[i] = (uint16_t)(bits_of_float(value) >> 16);
        else if (format == ARENA_FLOAT16) /* of either sign, and below 2 */
            ((uint16_t *)items)[i] = (uint16_t)(below(1 << 16) & 0xbfff);
        else
            ((float *)items)[i] = value;
    }
    return items;
}

static float *random_activations(int64_t rows, int64_t inputs) {
    static const float odd[] = {0, -1, 1e-39f, 1e-37f, 20, -1000, 1e6f, 3e38f, INFINITY, NAN};
    float *x = random_floats(ARENA_FLOAT32, rows * inputs);
    for (int64_t row = 0; row < rows; row++) {
        const int64_t kind = below(20), one_in = 1 << below(8);
        for (int64_t k = 0; kind < 10 && k < inputs; k++)
            if (!below(one_in)) x[row * inputs + k] = odd[kind];
    }
    return x;
}

static arena_linear random_problem(void) {
    arena_linear linear = {.rows = below(15), .alpha = below(2) ? 1 : -0.3f, .rounds = below(3)};
    arena_matrix *matrix = &linear.matrix;
    *matrix =
        (arena_matrix){(arena_format)below(5), below(140), below(300), .block = 16 << below(5)};
    switch (below(24)) { /* one side crosses the edges of its runs, bands or slabs */
    case 0: linear.rows += 1030, matrix->outputs %= 20, matrix->inputs %= 40; break;
    case 1: matrix->inputs += 2048, matrix->outputs %= 40; break;
    case 2: linear.rank = 255 + below(4), matrix->inputs %= 40; break;
    case 3: matrix->outputs += 600, matrix->inputs += 200, linear.rows %= 3; break;
    case 4: matrix->inputs %= 3; break;
    }
    matrix->scale_format = below(2) ? ARENA_FLOAT16 : ARENA_FLOAT32;
    const PanelSizes sizes = panel_sizes(matrix);
    const int64_t panels = parts_of(matrix->outputs, ARENA_PANEL);
    if (has_codes(matrix->format)) {
        matrix->values = random_bytes(panels * sizes.values);
        matrix->scales = random_floats(matrix->scale_format,
                                       panels * sizes.scales * 8 / bits_of(matrix->scale_format));
        matrix->zero_points = below(2) ? random_bytes(panels * sizes.zero_points) : NULL;
    } else {
        matrix->values = random_floats(matrix->format, panels * sizes.width * matrix->inputs);
    }
    linear.x = random_activations(linear.rows, matrix->inputs);
    linear.bias = below(2) ? random_floats(ARENA_FLOAT32, matrix->outputs) : NULL;
    linear.output_scales = below(3) ? NULL : random_floats(ARENA_FLOAT32, matrix->outputs);
    linear.rank += below(3) ? 0 : below(20);
    linear.down = random_floats(ARENA_FLOAT32, linear.rank * matrix->inputs);
    linear.up = random_floats(ARENA_FLOAT32, linear.rank * matrix->outputs);
    return linear;
}

typedef struct {
    void (*task)(void *, size_t);
    void *argument;
    size_t next, count;
} Tasks;

static void *work(void *shared) {
    Tasks *tasks = shared;
    for (size_t i; (i = __atomic_fetch_add(&tasks->next, 1, __ATOMIC_RELAXED)) < tasks->count;)
        tasks->task(tasks->argument, tasks->count - 1 - i);
    return NULL;
}

static void run_on_two_threads(void *pool, void (*task)(void *, size_t), void *argument,
                               size_t count) {
    Tasks tasks = {task, argument, 0, count};
    pthread_t other;
    if (pthread_create(&other, pool, work, &tasks)) abort();
    work(&tasks);
    pthread_join(other, NULL);
}

static void *result_of(arena_linear linear, const char *instructions, int thread_count) {
    const arena_threads threads = {run_on_two_threads, NULL, thread_count};
    const size_t size = arena_linear_scratch(&linear, &threads), shift = (size_t)below(64);
    char *scratch = memset(malloc(size + shift), 0xff, size + shift);
    linear.y = allocate(linear.rows * linear.matrix.outputs * 4);
    if (!arena_linear_use(instructions)) abort();
    arena_linear_run(&linear, &threads, scratch + shift);
    free(scratch);
    return linear.y;
}

static bool are_equal(const float *a, const float *b, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (bits_of_float(a[i]) != bits_of_float(b[i]) && !(isnan(a[i]) && isnan(b[i])))
            return false;
    return true;
}

/* A product with the rows of the identity gives the weights too. */
static bool gather_agrees(const arena_matrix *matrix) {
    if (!matrix->outputs || !matrix->inputs) return true;
    const int64_t k = below(matrix->inputs), index = below(2 * matrix->outputs) - matrix->outputs;
    float *row = allocate(matrix->inputs * 4),
          *x = memset(allocate(matrix->inputs * 4), 0, (size_t)matrix->inputs * 4);
    x[k] = 1;
    const float *column =
        result_of((arena_linear){*matrix, 1, .x = x, .alpha = 1}, arena_linear_available(0), 1);
    return arena_gather_run(&(arena_gather){*matrix, 1, &index, 8, row}, NULL) == -1 &&
           row[k] == column[(index + matrix->outputs) % matrix->outputs];
}

/* As halves of a double, random floats make finite doubles. */
static bool dense_products_agree(void) {
    arena_dense dense = {4 << below(2),
                         .batch = 1 + below(2),
                         .rows = 1 + below(8),
                         .depth = 1 + below(below(8) ? 20 : 300),
                         .columns = 1 + below(90),
                         .adds = below(2)};
    dense.pitch = dense.columns + below(3);
    const int64_t floats = (int64_t)dense.item / 4 * dense.batch;
    const size_t size = (size_t)(floats * dense.rows * dense.pitch) * 4;
    dense.a = random_floats(ARENA_FLOAT32, floats * dense.rows * dense.depth);
    dense.b = random_floats(ARENA_FLOAT32, floats * dense.depth * dense.columns);
    const void *before = random_floats(ARENA_FLOAT32, (int64_t)size / 4);
    void *scratch = allocate((int64_t)arena_dense_scratch(&dense));
    for (int i = 0; arena_linear_available(i); i++) {
        const void *previous = dense.c;
        dense.c = memcpy(allocate((int64_t)size), before, size);
        arena_linear_use(arena_linear_available(i));
        arena_dense_run(&dense, scratch);
        if (previous && memcmp(previous, dense.c, size)) return false;
    }
    return true;
}

int main(int argc, char **argv) {
    for (int seed = 0; argc == 2 && seed < atoi(argv[1]); seed++) {
        state = (uint64_t)seed * 0x9e3779b97f4a7c15u;
        const arena_linear linear = random_problem();
        const void *expected = result_of(linear, "reference", 1);
        const char *failed = gather_agrees(&linear.matrix) ? NULL : "the gather", *name;
        for (int i = 0; arena_linear_available(i + 1); i++) {
            const void *y =
                result_of(linear, name = arena_linear_available(i), 1 + (int)below(MOST_THREADS));
            if (!are_equal(y, expected, linear.rows * linear.matrix.outputs))
                failed = name;
        }
        if (!dense_products_agree()) failed = "a dense product";
        if (failed) return printf("%s differs at seed %d\n", failed, seed), 1;
        while (array_count) free(arrays[--array_count]);
    }
    for (int i = 0; arena_linear_available(i); i++) printf("%s ", arena_linear_available(i));
    return 0;
}
