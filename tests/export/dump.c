/* Prints every tensor of an export, one to a line. Valid as C99 and as C++.
 * With LOAD defined, the first argument is the binary to load. */
#include <stdio.h>

#include "weights.h"

static void print_hex(const void *bytes, size_t size) {
    printf(" x");
    for (size_t at = 0; at < size; at++) printf("%02x", ((const unsigned char *)bytes)[at]);
}

int main(int argc, char **argv) {
#ifdef LOAD
    const char *error = weights_load(argv[1]);
    if (error) return fputs(error, stderr), 1;
#endif
    if (weights_find("no such tensor") || weights_find(NULL) || weights_name(weights_count))
        return 2;
    for (size_t index = 0; index < weights_count; index++) {
        const char *name = weights_name(index);
        const DLTensor *tensor = weights_find(name);
        size_t length = 0, size = tensor->dtype.bits / 8;
        if (tensor->device.device_type != kDLCPU || tensor->device.device_id != 0 ||
            tensor->dtype.lanes != 1 || tensor->byte_offset != 0)
            return 3;
        for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
            if (size && (size_t)tensor->strides[axis] * tensor->dtype.bits / 8 != size) return 4;
            size *= (size_t)tensor->shape[axis];
        }
        while (name[length]) length++;
        printf("%p %d %d", tensor->data, tensor->dtype.code, tensor->dtype.bits);
        print_hex(name, length);
        print_hex(tensor->data, size);
        for (int axis = 0; axis < tensor->ndim; axis++) printf(" %ld", (long)tensor->shape[axis]);
        printf("\n");
    }
    (void)argc, (void)argv;
    return 0;
}
