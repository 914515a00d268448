/* The library's one entry point, which tells onnxruntime of each operator. */
#include "ort/operators.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    OLDEST_VERSION = 17, /* The first with shape inference and threads for custom operators. */
    /* A gather, and a product with and without each of two extras. */
    SIGNATURES = STORAGES * (1 + 4),
};

/* Never freed: sessions keep pointers into it, and do not say when they end. */
typedef struct registration {
    struct registration *next;
    runtime runtime;
    OrtCustomOpDomain *domain;
    signature signatures[SIGNATURES];
} registration;

static const signature *signature_of(const OrtCustomOp *base) {
    return (const void *)base;
}

static const char *name(const OrtCustomOp *base) {
    return signature_of(base)->name;
}

static size_t input_count(const OrtCustomOp *base) {
    return signature_of(base)->input_count;
}

static ONNXTensorElementDataType input_type(const OrtCustomOp *base, size_t index) {
    return signature_of(base)->input_types[index];
}

#define UNUSED __attribute__((unused))

static size_t output_count(UNUSED const OrtCustomOp *base) {
    return 1;
}

static ONNXTensorElementDataType output_type(UNUSED const OrtCustomOp *base, UNUSED size_t index) {
    return TYPE(FLOAT);
}

static const char *provider(UNUSED const OrtCustomOp *base) {
    return "CPUExecutionProvider";
}

static OrtCustomOpInputOutputCharacteristic required(UNUSED const OrtCustomOp *base,
                                                     UNUSED size_t index) {
    return INPUT_OUTPUT_REQUIRED;
}

static OrtMemType memory_type(UNUSED const OrtCustomOp *base, UNUSED size_t index) {
    return OrtMemTypeDefault;
}

/* An undefined type admits any, which inputs.c then narrows down. */
static void list_inputs(signature *s) {
    ONNXTensorElementDataType *next = s->input_types;
    *next++ = s->gathers ? TYPE(UNDEFINED) : TYPE(FLOAT);
    if (s->storage >= SYMMETRIC) *next++ = TYPE(UINT8);
    *next++ = s->storage == BFLOAT16_BITS ? TYPE(UINT16) : TYPE(UNDEFINED);
    if (s->storage == ASYMMETRIC) *next++ = TYPE(UINT8);
    for (int i = 0; s->has_low_rank && i < 3; i++) *next++ = TYPE(FLOAT);
    if (s->has_bias) *next++ = TYPE(FLOAT);
    s->input_count = (size_t)(next - s->input_types);
}

static OrtStatus *add_operator(OrtCustomOpDomain *domain, signature *s) {
    static const char *const storages[] = {"Float", "Bfloat16Bits", "Symmetric", "Asymmetric"};
    snprintf(s->name, sizeof s->name, "%s%s%s%s_v%d", s->gathers ? "Gather" : "MatMul",
             storages[s->storage], s->has_low_rank ? "LowRank" : "", s->has_bias ? "Bias" : "",
             ARENA_LAYOUT_VERSION);
    list_inputs(s);
    s->base = (OrtCustomOp){
        .version = OLDEST_VERSION,
        .GetName = name,
        .GetExecutionProviderType = provider,
        .GetInputType = input_type,
        .GetInputTypeCount = input_count,
        .GetOutputType = output_type,
        .GetOutputTypeCount = output_count,
        .GetInputCharacteristic = required,
        .GetOutputCharacteristic = required,
        .GetInputMemoryType = memory_type,
        .InferOutputShapeFn = infer_shape,
        .CreateKernelV2 = create_node,
        .KernelComputeV2 = s->gathers ? compute_gather : compute_product,
        .KernelDestroy = free,
    };
    return s->runtime->api->CustomOpDomain_Add(domain, &s->base);
}

static OrtStatus *add_operators(registration *r) {
    TRY(r->runtime.api->CreateCustomOpDomain("tensor_arena", &r->domain));
    signature *next = r->signatures;
    for (storage storage = FLOATS; storage < STORAGES; storage++) {
        for (int form = 0; form < SIGNATURES / STORAGES; form++) {
            *next = (signature){
                .runtime = &r->runtime,
                .storage = storage,
                .has_bias = form & 1,
                .has_low_rank = form & 2,
                .gathers = form & 4,
            };
            TRY(add_operator(r->domain, next++));
        }
    }
    return NULL;
}

static int count_cpus(void) {
    long count = sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (int)count : 1;
}

static OrtStatus *find_domain(runtime runtime, OrtCustomOpDomain **domain) {
    static registration *registrations;
    registration *r = registrations;
    while (r && r->runtime.api != runtime.api) r = r->next;
    if (!r) {
        if (!(r = malloc(sizeof *r))) return runtime.api->CreateStatus(ORT_FAIL, "out of memory");
        *r = (registration){.next = registrations, .runtime = runtime};
        OrtStatus *status = add_operators(r);
        if (status) {
            runtime.api->ReleaseCustomOpDomain(r->domain);
            free(r);
            return status;
        }
        registrations = r;
    }
    *domain = r->domain;
    return NULL;
}

__attribute__((visibility("default"))) OrtStatus *RegisterCustomOps(OrtSessionOptions *options,
                                                                    const OrtApiBase *base) {
    /* Asking for a version that onnxruntime lacks makes it print a complaint. */
    int major = 0, minor = 0;
    sscanf(base->GetVersionString(), "%d.%d", &major, &minor);
    bool has_version_24 = major > 1 || minor >= 24;
    const OrtApi *api = base->GetApi(has_version_24 ? 24 : OLDEST_VERSION);
    if (!api)
        return base->GetApi(1)->CreateStatus(ORT_FAIL, "arena's operators need onnxruntime 1.17");

    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    OrtCustomOpDomain *domain = NULL;
    pthread_mutex_lock(&lock);
    OrtStatus *status = find_domain((runtime){api, has_version_24, count_cpus()}, &domain);
    pthread_mutex_unlock(&lock);
    return status ? status : api->AddCustomOpDomain(options, domain);
}
