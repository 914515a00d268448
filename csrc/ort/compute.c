/* One run of a node, on the session's threads. */
#include "ort/operators.h"

#include <inttypes.h>
#include <stdlib.h>

enum { STACK_SCRATCH = 32 << 10 }; /* Enough for decoding a token, which then allocates nothing. */

typedef struct {
    const OrtApi *api;
    const OrtKernelContext *context;
    OrtStatus *status;
} session_pool;

static void run_tasks(void *opaque, void (*task)(void *, size_t), void *argument, size_t count) {
    session_pool *pool = opaque;
    if (pool->status) return;
    pool->status = pool->api->KernelContext_ParallelFor(pool->context, task, count, 0, argument);
}

/* onnxruntime does not tell how many threads a session has. More than the CPUs would not help. */
static arena_threads threads_of(const input_reader *reader, session_pool *pool) {
    const runtime *runtime = reader->node->signature->runtime;
    *pool = (session_pool){runtime->api, reader->context, NULL};
    return (arena_threads){run_tasks, pool, runtime->cpus};
}

/* Unsigned, since the other axes of an empty tensor may be of any length. */
static int64_t count_items(const int64_t *shape, size_t rank) {
    uint64_t count = 1;
    for (size_t axis = 0; axis < rank; axis++) count *= (uint64_t)shape[axis];
    return (int64_t)count;
}

static OrtStatus *make_result(const input_reader *reader, const int64_t *shape, size_t rank,
                              float **data) {
    const OrtApi *api = reader->node->signature->runtime->api;
    OrtValue *result;
    TRY(api->KernelContext_GetOutput(reader->context, 0, shape, rank, &result));
    if (!result) return refuse(reader->node->signature, "it has no output");
    return api->GetTensorMutableData(result, (void **)data);
}

static OrtStatus *read_low_rank(input_reader *reader, arena_linear *linear) {
    const node *node = reader->node;
    tensor array;
    TRY(read_tensor(reader, &array));
    linear->rank = array.rank ? array.shape[0] : 0;
    TRY(check_shape(node, "down", &array, 2, (int64_t[]){linear->rank, node->inputs}));
    linear->down = array.data;

    TRY(read_tensor(reader, &array));
    TRY(check_shape(node, "up", &array, 2, (int64_t[]){linear->rank, node->outputs}));
    linear->up = array.data;

    TRY(read_tensor(reader, &array));
    if (array.rank == 1 && array.shape[0] == 1) {
        linear->alpha *= *(const float *)array.data;
        return NULL;
    }
    linear->output_scales = array.data;
    return check_shape(node, "scale", &array, 1, &node->outputs);
}

static OrtStatus *run_linear(const input_reader *reader, const arena_linear *linear) {
    session_pool pool;
    arena_threads threads = threads_of(reader, &pool);
    char stack[STACK_SCRATCH];
    size_t size = arena_linear_scratch(linear, &threads);
    void *scratch = size <= sizeof stack ? stack : malloc(size);
    if (!scratch) return pool.api->CreateStatus(ORT_FAIL, "out of memory for a product's scratch");
    arena_linear_run(linear, &threads, scratch);
    if (scratch != stack) free(scratch);
    return pool.status;
}

OrtStatus *compute_product(void *opaque, OrtKernelContext *context) {
    const node *node = opaque;
    const signature *signature = node->signature;
    input_reader reader = {node, context, 0};
    tensor x;
    TRY(read_tensor(&reader, &x));
    if (!x.rank || x.shape[x.rank - 1] != node->inputs)
        return refuse(signature, "the last axis of x must have the length %" PRId64, node->inputs);
    arena_linear linear = {
        .rows = count_items(x.shape, x.rank - 1),
        .x = x.data,
        .alpha = node->alpha,
        .rounds = node->rounds,
    };
    TRY(read_matrix(&reader, &linear.matrix));
    if (signature->has_low_rank) TRY(read_low_rank(&reader, &linear));
    if (signature->has_bias) {
        tensor bias;
        TRY(read_tensor(&reader, &bias));
        TRY(check_shape(node, "the bias", &bias, 1, &node->outputs));
        linear.bias = bias.data;
    }
    x.shape[x.rank - 1] = node->outputs;
    TRY(make_result(&reader, x.shape, x.rank, &linear.y));
    return linear.rows ? run_linear(&reader, &linear) : NULL;
}

OrtStatus *compute_gather(void *opaque, OrtKernelContext *context) {
    const node *node = opaque;
    input_reader reader = {node, context, 0};
    tensor indices;
    TRY(read_tensor(&reader, &indices));
    bool is_wide = indices.type == TYPE(INT64);
    if (!is_wide && indices.type != TYPE(INT32))
        return refuse(node->signature, "the indices must be int32 or int64");
    arena_gather gather = {
        .count = count_items(indices.shape, indices.rank),
        .indices = indices.data,
        .index_size = is_wide ? 8 : 4,
    };
    TRY(read_matrix(&reader, &gather.matrix));
    indices.shape[indices.rank] = node->inputs;
    TRY(make_result(&reader, indices.shape, indices.rank + 1, &gather.to));
    if (!gather.count) return NULL;

    session_pool pool;
    arena_threads threads = threads_of(&reader, &pool);
    int64_t bad = arena_gather_run(&gather, &threads);
    if (bad < 0) return pool.status;
    int64_t index = is_wide ? ((const int64_t *)indices.data)[bad]
                            : ((const int32_t *)indices.data)[bad];
    return refuse(node->signature, "the index %" PRId64 " is out of bounds for %" PRId64 " rows",
                  index, node->outputs);
}
