/* The operators of the domain `tensor_arena`: a shell around csrc/linear for onnxruntime.
 * docs/kernels.md defines them. csrc/linear trusts its caller, so every size is checked here. */
#pragma once

#include "linear/linear.h"
#include "ort/onnxruntime_abi.h"

#define TYPE(name) ONNX_TENSOR_ELEMENT_DATA_TYPE_##name

#define TRY(call)                                                                                  \
    do {                                                                                           \
        OrtStatus *failure = (call);                                                               \
        if (failure) return failure;                                                               \
    } while (0)

enum { MOST_INPUTS = 8, MOST_AXES = 64 };

/* One onnxruntime. A process may hold several, such as Python's and onnxruntime-genai's. */
typedef struct {
    const OrtApi *api;
    bool has_version_24;
    int cpus;
} runtime;

typedef enum { FLOATS, BFLOAT16_BITS, SYMMETRIC, ASYMMETRIC, STORAGES } storage;

/* No input is optional: onnxruntime's shape inference crashes on an absent one, and the function
 * that stands in for the operator could not test for it. So each combination has its own name. */
typedef struct {
    OrtCustomOp base;
    const runtime *runtime;
    storage storage;
    bool gathers, has_low_rank, has_bias;
    ONNXTensorElementDataType input_types[MOST_INPUTS];
    size_t input_count;
    char name[48];
} signature;

/* A node of a model, with its attributes checked. Runs share it, and only read it. */
typedef struct {
    const signature *signature;
    int64_t outputs, inputs, bits, block;
    float alpha;
    bool rounds;
} node;

typedef struct {
    ONNXTensorElementDataType type;
    size_t rank;
    int64_t shape[MOST_AXES];
    const void *data;
} tensor;

/* Hands out the inputs of one run of a node, in order. */
typedef struct {
    const node *node;
    OrtKernelContext *context;
    size_t next;
} input_reader;

/* node.c */
OrtStatus *refuse(const signature *, const char *format, ...) __attribute__((format(printf, 2, 3)));
OrtStatus *create_node(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *, void **created);

/* inputs.c */
OrtStatus *read_tensor(input_reader *, tensor *);
OrtStatus *check_shape(const node *, const char *name, const tensor *, size_t rank,
                       const int64_t *shape);
OrtStatus *read_matrix(input_reader *, arena_matrix *);

/* compute.c */
OrtStatus *compute_product(void *node, OrtKernelContext *);
OrtStatus *compute_gather(void *node, OrtKernelContext *);

/* shapes.c */
OrtStatus *infer_shape(const OrtCustomOp *, OrtShapeInferContext *);
