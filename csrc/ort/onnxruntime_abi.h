/* The part of onnxruntime's C interface that the operators use. Its wheel ships no header.
 *
 * `OrtApi` is a table that only grows, so an entry keeps its place in every later version.
 * A test builds the library against onnxruntime's own header too, and compares the places. */
#ifndef TARENA_ORT_ABI_H
#define TARENA_ORT_ABI_H

#ifdef TARENA_ORT_OWN_HEADER
#include <onnxruntime_c_api.h>
#else

#include <stddef.h>
#include <stdint.h>

typedef struct OrtCustomOp OrtCustomOp;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtOpAttr OrtOpAttr;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtShapeInferContext OrtShapeInferContext;
typedef struct OrtStatus OrtStatus; /* NULL means success. */
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtValue OrtValue;

typedef enum { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 } OrtErrorCode;
typedef enum { ORT_OP_ATTR_INT = 1 } OrtOpAttrType;
typedef enum { OrtMemTypeDefault = 0 } OrtMemType;
typedef enum { INPUT_OUTPUT_REQUIRED = 0 } OrtCustomOpInputOutputCharacteristic;

typedef enum {
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT = 1,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 = 2,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16 = 4,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 = 6,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 = 7,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 = 10,
    ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16 = 16,
} ONNXTensorElementDataType;

#define UNUSED_ENTRIES(first, last) void (*unused_from_##first[(last) - (first) + 1])(void)

typedef struct OrtApi {
    OrtStatus *(*CreateStatus)(OrtErrorCode, const char *message);
    UNUSED_ENTRIES(1, 25);
    OrtStatus *(*CreateCustomOpDomain)(const char *name, OrtCustomOpDomain **);
    OrtStatus *(*CustomOpDomain_Add)(OrtCustomOpDomain *, const OrtCustomOp *);
    OrtStatus *(*AddCustomOpDomain)(OrtSessionOptions *, OrtCustomOpDomain *);
    UNUSED_ENTRIES(29, 50);
    OrtStatus *(*GetTensorMutableData)(OrtValue *, void **);
    UNUSED_ENTRIES(52, 56);
    OrtStatus *(*CreateTensorTypeAndShapeInfo)(OrtTensorTypeAndShapeInfo **);
    OrtStatus *(*SetTensorElementType)(OrtTensorTypeAndShapeInfo *, ONNXTensorElementDataType);
    OrtStatus *(*SetDimensions)(OrtTensorTypeAndShapeInfo *, const int64_t *, size_t);
    OrtStatus *(*GetTensorElementType)(const OrtTensorTypeAndShapeInfo *,
                                       ONNXTensorElementDataType *);
    OrtStatus *(*GetDimensionsCount)(const OrtTensorTypeAndShapeInfo *, size_t *);
    OrtStatus *(*GetDimensions)(const OrtTensorTypeAndShapeInfo *, int64_t *, size_t);
    OrtStatus *(*GetSymbolicDimensions)(const OrtTensorTypeAndShapeInfo *, const char **, size_t);
    UNUSED_ENTRIES(64, 64);
    OrtStatus *(*GetTensorTypeAndShape)(const OrtValue *, OrtTensorTypeAndShapeInfo **);
    UNUSED_ENTRIES(66, 84);
    OrtStatus *(*KernelInfoGetAttribute_float)(const OrtKernelInfo *, const char *, float *);
    OrtStatus *(*KernelInfoGetAttribute_int64)(const OrtKernelInfo *, const char *, int64_t *);
    UNUSED_ENTRIES(87, 89);
    OrtStatus *(*KernelContext_GetInput)(const OrtKernelContext *, size_t, const OrtValue **);
    OrtStatus *(*KernelContext_GetOutput)(OrtKernelContext *, size_t, const int64_t *shape,
                                          size_t rank, OrtValue **);
    UNUSED_ENTRIES(92, 92);
    void (*ReleaseStatus)(OrtStatus *);
    UNUSED_ENTRIES(94, 98);
    void (*ReleaseTensorTypeAndShapeInfo)(OrtTensorTypeAndShapeInfo *);
    UNUSED_ENTRIES(100, 100);
    void (*ReleaseCustomOpDomain)(OrtCustomOpDomain *);
    UNUSED_ENTRIES(102, 267);
    OrtStatus *(*ShapeInferContext_GetInputTypeShape)(const OrtShapeInferContext *, size_t,
                                                      OrtTensorTypeAndShapeInfo **borrowed);
    OrtStatus *(*ShapeInferContext_GetAttribute)(const OrtShapeInferContext *, const char *,
                                                 const OrtOpAttr **);
    OrtStatus *(*ShapeInferContext_SetOutputTypeShape)(const OrtShapeInferContext *, size_t,
                                                       const OrtTensorTypeAndShapeInfo *);
    OrtStatus *(*SetSymbolicDimensions)(OrtTensorTypeAndShapeInfo *, const char **, size_t);
    OrtStatus *(*ReadOpAttr)(const OrtOpAttr *, OrtOpAttrType, void *, size_t size, size_t *used);
    UNUSED_ENTRIES(273, 273);
    OrtStatus *(*KernelContext_ParallelFor)(const OrtKernelContext *, void (*)(void *, size_t),
                                            size_t count, size_t batches, void *argument);
    /* The entries above are in version 17, and the one below in 24. */
    UNUSED_ENTRIES(275, 413);
    OrtStatus *(*GetTensorElementTypeAndShapeDataReference)(const OrtValue *,
                                                            ONNXTensorElementDataType *,
                                                            const int64_t **shape, size_t *rank);
} OrtApi;

typedef struct OrtApiBase {
    const OrtApi *(*GetApi)(uint32_t version);
    const char *(*GetVersionString)(void);
} OrtApiBase;

/* As of version 17. onnxruntime reads no later field of an operator that says so. */
struct OrtCustomOp {
    uint32_t version;
    UNUSED_ENTRIES(0, 0);
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    ONNXTensorElementDataType (*GetInputType)(const OrtCustomOp *, size_t);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    ONNXTensorElementDataType (*GetOutputType)(const OrtCustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    UNUSED_ENTRIES(7, 7);
    void (*KernelDestroy)(void *kernel);
    OrtCustomOpInputOutputCharacteristic (*GetInputCharacteristic)(const OrtCustomOp *, size_t);
    OrtCustomOpInputOutputCharacteristic (*GetOutputCharacteristic)(const OrtCustomOp *, size_t);
    OrtMemType (*GetInputMemoryType)(const OrtCustomOp *, size_t);
    UNUSED_ENTRIES(12, 15);
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const OrtApi *, const OrtKernelInfo *,
                                 void **kernel);
    OrtStatus *(*KernelComputeV2)(void *kernel, OrtKernelContext *);
    OrtStatus *(*InferOutputShapeFn)(const OrtCustomOp *, OrtShapeInferContext *);
    UNUSED_ENTRIES(19, 20);
};

#endif
#endif
