/* The device's side: a two-layer perceptron whose weights are linked in.
 * Reads the input from its arguments and prints the scores. */
#include <stdio.h>
#include <stdlib.h>

#include "weights.h"

enum { MAX_WIDTH = 256 };

static const DLTensor *floats(const char *name) {
    const DLTensor *tensor = weights_find(name);
    if (!tensor || tensor->dtype.code != kDLFloat || tensor->dtype.bits != 32) {
        fprintf(stderr, "there is no float32 tensor named %s\n", name);
        exit(1);
    }
    return tensor;
}

/* out = in @ weight + bias. Returns the length of `out`. */
static int64_t dense(const float *in, const DLTensor *weight, const DLTensor *bias, float *out) {
    const float *w = weight->data, *b = bias->data;
    int64_t rows = weight->shape[0], columns = weight->shape[1];
    for (int64_t column = 0; column < columns; column++) {
        out[column] = b[column];
        for (int64_t row = 0; row < rows; row++) out[column] += in[row] * w[row * columns + column];
    }
    return columns;
}

int main(int argc, char **argv) {
    float x[MAX_WIDTH] = {0}, hidden[MAX_WIDTH], scores[MAX_WIDTH];
    for (int i = 1; i < argc && i <= MAX_WIDTH; i++) x[i - 1] = strtof(argv[i], NULL);

    int64_t width = dense(x, floats("hidden/weight"), floats("hidden/bias"), hidden);
    for (int64_t i = 0; i < width; i++) hidden[i] = hidden[i] > 0 ? hidden[i] : 0;
    width = dense(hidden, floats("scores/weight"), floats("scores/bias"), scores);

    for (int64_t i = 0; i < width; i++) printf("%.9g\n", scores[i]);
    return 0;
}
