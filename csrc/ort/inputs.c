/* A node's inputs, which are checked in each run: a model may compute or feed any of them. */
#include "ort/operators.h"

#include <inttypes.h>

static OrtStatus *describe(const runtime *runtime, const OrtValue *value, tensor *out) {
    const OrtApi *api = runtime->api;
    if (runtime->has_version_24) { /* This way allocates nothing. */
        const int64_t *shape;
        TRY(api->GetTensorElementTypeAndShapeDataReference(value, &out->type, &shape, &out->rank));
        for (size_t i = 0; i < out->rank && i < MOST_AXES; i++) out->shape[i] = shape[i];
        return NULL;
    }
    OrtTensorTypeAndShapeInfo *info;
    TRY(api->GetTensorTypeAndShape(value, &info));
    OrtStatus *status = api->GetTensorElementType(info, &out->type);
    if (!status) status = api->GetDimensionsCount(info, &out->rank);
    if (!status && out->rank < MOST_AXES) status = api->GetDimensions(info, out->shape, out->rank);
    api->ReleaseTensorTypeAndShapeInfo(info);
    return status;
}

/* Leaves room in the shape for one more axis. */
OrtStatus *read_tensor(input_reader *reader, tensor *out) {
    const signature *signature = reader->node->signature;
    const OrtApi *api = signature->runtime->api;
    size_t index = reader->next++;
    const OrtValue *value;
    TRY(api->KernelContext_GetInput(reader->context, index, &value));
    if (!value) return refuse(signature, "input %zu is absent", index);
    TRY(describe(signature->runtime, value, out));
    if (out->rank >= MOST_AXES)
        return refuse(signature, "input %zu has more than %d axes", index, MOST_AXES - 1);
    ONNXTensorElementDataType type = signature->input_types[index];
    if (type != TYPE(UNDEFINED) && out->type != type)
        return refuse(signature, "input %zu has the type %d, not %d", index, out->type, type);
    return api->GetTensorMutableData((OrtValue *)value, (void **)&out->data);
}

OrtStatus *check_shape(const node *node, const char *name, const tensor *given, size_t rank,
                       const int64_t *shape) {
    if (given->rank != rank)
        return refuse(node->signature, "%s has %zu axes, not %zu", name, given->rank, rank);
    for (size_t axis = 0; axis < rank; axis++)
        if (given->shape[axis] != shape[axis])
            return refuse(node->signature, "axis %zu of %s has the length %" PRId64 ", not %" PRId64,
                          axis, name, given->shape[axis], shape[axis]);
    return NULL;
}

static int64_t divide_up(int64_t count, int64_t size) {
    return (count + size - 1) / size;
}

/* An array with `length` items for each output. With a `rank` of 4, an item is four bytes. */
static OrtStatus *read_panels(input_reader *reader, const char *name, int64_t length, size_t rank,
                              tensor *out) {
    int64_t outputs = reader->node->outputs, width = outputs < ARENA_PANEL ? outputs : ARENA_PANEL;
    TRY(read_tensor(reader, out));
    int64_t shape[] = {divide_up(outputs, width), length, width, 4};
    return check_shape(reader->node, name, out, rank, shape);
}

static OrtStatus *read_floats(input_reader *reader, arena_matrix *matrix) {
    const signature *signature = reader->node->signature;
    tensor values;
    TRY(read_panels(reader, "the matrix", matrix->inputs, 3, &values));
    matrix->values = values.data;
    if (signature->storage == BFLOAT16_BITS || values.type == TYPE(BFLOAT16))
        matrix->format = ARENA_BFLOAT16;
    else if (values.type == TYPE(FLOAT16)) matrix->format = ARENA_FLOAT16;
    else if (values.type == TYPE(FLOAT)) matrix->format = ARENA_FLOAT32;
    else return refuse(signature, "the matrix must be float32, bfloat16 or float16");
    return NULL;
}

static OrtStatus *read_codes(input_reader *reader, arena_matrix *matrix) {
    const node *node = reader->node;
    int64_t blocks = divide_up(node->inputs, node->block);
    matrix->format = node->bits == 8 ? ARENA_UINT8 : ARENA_UINT4;
    matrix->block = node->block;

    tensor array;
    TRY(read_panels(reader, "the codes", blocks * node->block * node->bits / 32, 4, &array));
    matrix->values = array.data;

    TRY(read_panels(reader, "the scales", blocks, 3, &array));
    if (array.type != TYPE(FLOAT) && array.type != TYPE(FLOAT16))
        return refuse(node->signature, "the scales must be float32 or float16");
    matrix->scale_format = array.type == TYPE(FLOAT) ? ARENA_FLOAT32 : ARENA_FLOAT16;
    matrix->scales = array.data;

    if (node->signature->storage == SYMMETRIC) return NULL;
    TRY(read_panels(reader, "the zero points", divide_up(blocks * node->bits, 8), 3, &array));
    matrix->zero_points = array.data;
    return NULL;
}

OrtStatus *read_matrix(input_reader *reader, arena_matrix *matrix) {
    const node *node = reader->node;
    *matrix = (arena_matrix){.outputs = node->outputs, .inputs = node->inputs};
    return (node->signature->storage >= SYMMETRIC ? read_codes : read_floats)(reader, matrix);
}
