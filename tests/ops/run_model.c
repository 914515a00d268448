/* Runs a model that has no inputs with the operator library, as any C program would, and prints the
 * sum of its output. Usage: run_model MODEL LIBRARY */
#include <onnxruntime_c_api.h>
#include <stdio.h>

#define CHECK(call)                                                                                \
    for (OrtStatus *status = (call); status;)                                                      \
    return fprintf(stderr, "%s\n", api->GetErrorMessage(status)), 1

int main(int count, char **arguments) {
    if (count != 3) return 2;
    const OrtApi *api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    OrtEnv *environment;
    OrtSessionOptions *options;
    OrtSession *session;
    CHECK(api->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "test", &environment));
    CHECK(api->CreateSessionOptions(&options));
    CHECK(api->RegisterCustomOpsLibrary_V2(options, arguments[2]));
    CHECK(api->CreateSession(environment, arguments[1], options, &session));

    const char *name = "y";
    OrtValue *result = NULL;
    float *sum;
    CHECK(api->Run(session, NULL, NULL, NULL, 0, &name, 1, &result));
    CHECK(api->GetTensorMutableData(result, (void **)&sum));
    printf("%f\n", *sum);
    return 0;
}
