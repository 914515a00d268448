/* A node's attributes, which are checked once, when a session is made. */
#include "ort/operators.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

OrtStatus *refuse(const signature *signature, const char *format, ...) {
    char message[256];
    int used = snprintf(message, sizeof message, "%s: ", signature->name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof message - (size_t)used, format, arguments);
    va_end(arguments);
    return signature->runtime->api->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

static OrtStatus *read_integer(const signature *signature, const OrtKernelInfo *info,
                               const char *name, int64_t least, int64_t most, int64_t *value) {
    const OrtApi *api = signature->runtime->api;
    OrtStatus *absent = api->KernelInfoGetAttribute_int64(info, name, value);
    if (absent) {
        api->ReleaseStatus(absent);
        return refuse(signature, "it needs the integer attribute %s", name);
    }
    if (least <= *value && *value <= most) return NULL;
    return refuse(signature, "%s is %" PRId64 ", and must be from %" PRId64 " to %" PRId64, name,
                  *value, least, most);
}

static OrtStatus *read_blocks(const OrtKernelInfo *info, node *node) {
    const signature *signature = node->signature;
    TRY(read_integer(signature, info, "bits", 4, 8, &node->bits));
    if (node->bits % 4) return refuse(signature, "bits must be 4 or 8");
    TRY(read_integer(signature, info, "block_size", 16, 256, &node->block));
    if (node->block & (node->block - 1)) return refuse(signature, "block_size must be a power of 2");
    if (signature->gathers) return NULL;
    int64_t rounds;
    TRY(read_integer(signature, info, "round_activations", 0, 1, &rounds));
    node->rounds = rounds;
    return NULL;
}

OrtStatus *create_node(const OrtCustomOp *base, const OrtApi *api, const OrtKernelInfo *info,
                       void **created) {
    const signature *signature = (const void *)base;
    node checked = {.signature = signature};
    TRY(read_integer(signature, info, "N", 1, INT32_MAX, &checked.outputs));
    TRY(read_integer(signature, info, "K", 1, INT32_MAX, &checked.inputs));
    if (signature->storage >= SYMMETRIC) TRY(read_blocks(info, &checked));
    if (!signature->gathers) {
        OrtStatus *absent = api->KernelInfoGetAttribute_float(info, "alpha", &checked.alpha);
        if (absent) {
            api->ReleaseStatus(absent);
            return refuse(signature, "it needs the float attribute alpha");
        }
    }
    *created = malloc(sizeof checked);
    if (!*created) return api->CreateStatus(ORT_FAIL, "out of memory");
    *(node *)*created = checked;
    return NULL;
}
