/* The shape of a node's result, names of lengths included: onnxruntime's fusions compare them. */
#include "ort/operators.h"

static OrtStatus *set_result(const OrtApi *api, OrtShapeInferContext *context, const int64_t *shape,
                             const char **names, size_t rank) {
    OrtTensorTypeAndShapeInfo *result;
    TRY(api->CreateTensorTypeAndShapeInfo(&result));
    OrtStatus *status = api->SetTensorElementType(result, TYPE(FLOAT));
    if (!status) status = api->SetDimensions(result, shape, rank);
    if (!status) status = api->SetSymbolicDimensions(result, names, rank);
    if (!status) status = api->ShapeInferContext_SetOutputTypeShape(context, 0, result);
    api->ReleaseTensorTypeAndShapeInfo(result);
    return status;
}

static OrtStatus *infer(const signature *signature, OrtShapeInferContext *context) {
    const OrtApi *api = signature->runtime->api;
    OrtTensorTypeAndShapeInfo *first;
    size_t rank, used;
    TRY(api->ShapeInferContext_GetInputTypeShape(context, 0, &first));
    TRY(api->GetDimensionsCount(first, &rank));
    /* An unknown shape looks like a scalar's here. Then the result's stays unknown too. */
    if (!rank || rank >= MOST_AXES) return NULL;

    int64_t shape[MOST_AXES];
    const char *names[MOST_AXES];
    TRY(api->GetDimensions(first, shape, rank));
    TRY(api->GetSymbolicDimensions(first, names, rank));

    const OrtOpAttr *length;
    size_t last = signature->gathers ? rank : rank - 1;
    TRY(api->ShapeInferContext_GetAttribute(context, signature->gathers ? "K" : "N", &length));
    TRY(api->ReadOpAttr(length, ORT_OP_ATTR_INT, &shape[last], sizeof shape[last], &used));
    names[last] = "";
    /* A length with no name cannot be set: onnxruntime would take its -1 for a number. */
    for (size_t axis = 0; axis <= last; axis++)
        if (shape[axis] < 0 && !*names[axis]) return NULL;
    return set_result(api, context, shape, names, last + 1);
}

/* Some versions leak a status from here. What is wrong with a node is told when it is created. */
OrtStatus *infer_shape(const OrtCustomOp *base, OrtShapeInferContext *context) {
    const signature *signature = (const void *)base;
    OrtStatus *status = infer(signature, context);
    if (status) signature->runtime->api->ReleaseStatus(status);
    return NULL;
}
