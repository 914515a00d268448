/* Checks the DLPack tensors that come in, and describes those that go out. */
#include "api/public.h"

/* False, with `total` spoilt, if it passes what a pointer can span. */
static bool multiply(uint64_t *total, uint64_t factor) {
    return !__builtin_mul_overflow(*total, factor, total) && *total <= PTRDIFF_MAX;
}

tarena_status check_type(DLDataType dtype, int32_t ndim, const int64_t *shape, TensorType *type) {
    size_t bits = item_bits(dtype);
    if (!bits)
        return fail(TARENA_INVALID, "the dtype has %d bits and %d lanes, but neither may be 0",
                    dtype.bits, dtype.lanes);
    if (ndim < 0 || ndim > ARENA_MAX_RANK)
        return fail(TARENA_INVALID, "ndim is %d, but must be from 0 to %d", ndim, ARENA_MAX_RANK);
    if (ndim && !shape) return fail(TARENA_INVALID, "`shape` is NULL, but ndim is %d", ndim);

    bool is_packed = bits % 8, is_empty = false;
    uint64_t size = is_packed ? bits : bits / 8;
    for (int axis = 0; axis < ndim; axis++) {
        if (shape[axis] < 0)
            return fail(TARENA_INVALID, "axis %d has the length %lld", axis,
                        (long long)shape[axis]);
        /* An empty tensor has strides too, so its other lengths still count. */
        is_empty |= !shape[axis];
        if (shape[axis] && !multiply(&size, (uint64_t)shape[axis]))
            return fail(TARENA_INVALID, "the tensor's size overflows 63 bits at axis %d", axis);
    }
    *type = (TensorType){dtype, ndim, shape, is_empty ? 0 : is_packed ? (size + 7) / 8 : size};
    return TARENA_OK;
}

static bool is_row_major(const DLTensor *tensor) {
    int64_t step = 1;
    for (int axis = tensor->ndim; tensor->strides && axis--; step *= tensor->shape[axis])
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != step) return false;
    return true;
}

static tarena_status check_strides(const DLTensor *tensor, arena_axis *axes) {
    if (item_bits(tensor->dtype) % 8)
        return fail(TARENA_INVALID, "items of %zu bits are packed, so they must be row-major",
                    item_bits(tensor->dtype));
    int64_t item = (int64_t)item_bits(tensor->dtype) / 8, step = item;
    uint64_t span = 0;
    for (int axis = tensor->ndim; axis--; step *= tensor->shape[axis]) {
        int64_t length = tensor->shape[axis], stride = length > 1 ? tensor->strides[axis] : 0;
        uint64_t reach = stride < 0 ? -(uint64_t)stride : (uint64_t)stride;
        if (!multiply(&reach, (uint64_t)(length * item)) || (span += reach) > PTRDIFF_MAX)
            return fail(TARENA_INVALID, "the tensor's strides overflow 63 bits at axis %d", axis);
        axes[axis] = (arena_axis){length, stride * item, step};
    }
    return TARENA_OK;
}

tarena_status check_source(const DLTensor *tensor, TensorType *type, arena_axis *axes, int *rank) {
    int device = tensor->device.device_type;
    if (device != kDLCPU && device != kDLCUDAHost && device != kDLROCMHost)
        return fail(TARENA_INVALID,
                    "the tensor's device_type is %d, but only CPU memory (kDLCPU) can be put",
                    device);
    tarena_status status = check_type(tensor->dtype, tensor->ndim, tensor->shape, type);
    *rank = 0;
    if (status || !type->size) return status;
    if (!tensor->data)
        return fail(TARENA_INVALID, "`data` is NULL, but the tensor has %zu bytes", type->size);
    if (tensor->byte_offset > PTRDIFF_MAX - type->size)
        return fail(TARENA_INVALID, "the tensor's byte_offset and size overflow 63 bits");
    if (is_row_major(tensor)) return TARENA_OK;
    *rank = tensor->ndim;
    return check_strides(tensor, axes);
}

DLTensor describe(const Layout *layout, size_t size, int64_t *extents) {
    int64_t *shape = extents, *strides = extents + layout->ndim, known = 1, step = 1;
    for (int axis = 0; axis < layout->ndim; axis++)
        if (layout->shape[axis] > 0) known *= layout->shape[axis];
    for (int axis = layout->ndim; axis--; step *= shape[axis]) {
        shape[axis] = layout->shape[axis];
        if (shape[axis] < 0) shape[axis] = (int64_t)(size / (item_bits(layout->dtype) / 8)) / known;
        strides[axis] = step;
    }
    return (DLTensor){NULL, {kDLCPU, 0}, layout->ndim, layout->dtype, shape, strides, 0};
}
